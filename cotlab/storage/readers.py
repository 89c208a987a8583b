"""Reading a user's table. Text is never converted, and a malformed row does not affect the others."""

import codecs
import csv
import gzip
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from cotlab.storage.files import FORMULA
from cotlab.utils import validate_names

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
MAX_BYTES = 2**30  # of a decompressed file
TOO_LARGE = f"its unpacked size is over the limit of {MAX_BYTES // 2**20:,} MiB. Split it."
BYTES_PER_ROW, BYTES_PER_VALUE = 200, 8  # at least, in Python
MAX_TITLE_ROWS = 20  # above the header
MAX_INTEGER_DIGITS = 100  # a longer integer stays a string
ROW_SEPARATOR = re.compile(r"[\s,]*")


def _decode_as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error("cp1252_fallback", _decode_as_cp1252)  # Excel's default encoding


class RowError(ValueError):
    """A row cannot be used. The message becomes its status."""


type RawRow = dict[str, Any] | RowError


class LiteralFloat(float):
    """A number that keeps its spelling in the file: as an answer, 1.50 is not 1.5."""

    def __init__(self, literal: str) -> None:
        self.literal = literal


class DecimalComma(str):
    """A cell such as `18,5` in a CSV file with semicolons, which spreadsheets write where the comma is decimal."""


def to_text(value: object) -> str:
    return value.literal if isinstance(value, LiteralFloat) else str(value)


def normalize_header(name: object) -> str:
    return str(name).strip().casefold()


def get_nested_value(row: Mapping[str, Any], path: str) -> Any:
    """Return a column, ignoring case, or a nested field such as `choices.0.message`. Raises KeyError."""
    if path in row:
        return row[path]
    by_header = {normalize_header(name): value for name, value in row.items()}
    if normalize_header(path) in by_header:
        return by_header[normalize_header(path)]
    column, *keys = path.split(".")
    value = by_header[normalize_header(column)]
    for key in keys:
        if isinstance(value, Mapping):
            value = value[key]
        elif isinstance(value, list | np.ndarray) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            raise KeyError(path)
    return value


def read_rows(path: Path, expected: Collection[str]) -> list[RawRow]:
    """Return each row of a file, or of all files in a directory, with a RowError in place of a malformed one.

    A row has at least one of the `expected` columns. They distinguish a header from a title, and a row from a wrapper.
    """
    if path.is_dir():
        return _read_directory(path, expected)
    expected = {normalize_header(part) for name in expected for part in (name, name.partition(".")[0])}
    suffix = _get_suffix(path)
    if suffix not in SUFFIXES:
        raise ValueError(f"{path.name} must end in one of {', '.join(SUFFIXES)}, optionally followed by .gz.")
    try:
        content = _read_bytes(path)
        if suffix == ".parquet":
            return _parse_parquet(content)
        if suffix == ".xlsx":
            return _parse_workbook(content, expected)
        text = content.decode(json.detect_encoding(content), errors="cp1252_fallback")
        return list(_parse_csv(text, expected) if suffix in (".csv", ".tsv") else _parse_json(text, expected))
    except FileNotFoundError:
        raise
    except Exception as error:  # each file type's library has its own exception classes
        raise ValueError(f"{path.name} cannot be read: {error}") from None


def is_missing(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def list_records(rows: pd.DataFrame | Iterable[Any]) -> list[Any]:
    """Return the rows of a DataFrame, a Dataset or any other iterable in memory."""
    if isinstance(rows, Mapping):
        raise ValueError("Pass rows, and not a dict. Of a DatasetDict, pass one split.")
    return rows.rename(columns=str).to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)


def get_group_labels(table: pd.DataFrame, group_by: str) -> pd.Series:
    """Return the column `group_by`, ignoring case. A file's values may be text, so all labels are."""
    names = {normalize_header(name): name for name in table.columns}
    validate_names([normalize_header(group_by)], names, "column in `group_by`:")
    column = table[names[normalize_header(group_by)]]
    if column.name == "correct":
        verdicts = pd.to_numeric(column.replace({"True": 1, "False": 0}), errors="coerce").astype(float)
        return verdicts.map({1: "correct", 0: "wrong"}).fillna("not graded")
    return column.astype("str").fillna("")


def read_valid_rows(path: Path, expected: Collection[str]) -> list[dict[str, Any]]:
    """Like `read_rows`, but raise a ValueError at the first malformed row."""
    rows = []
    for row in read_rows(path, expected):
        if isinstance(row, RowError):
            raise ValueError(f"{path.name}: {row}")
        rows.append(row)
    return rows


def read_table(path: Path, required: Collection[str], optional: Collection[str] = ()) -> pd.DataFrame:
    """Return a file as a table with lower-case headers. Raise a ValueError if a `required` column is missing."""
    table = pd.DataFrame(read_valid_rows(path, [*required, *optional])).rename(columns=normalize_header)
    missing = [name for name in required if name not in table]
    if missing:
        raise ValueError(f"{path.name} has no column {', '.join(missing)}. It has: {', '.join(table)}.")
    return table


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size <= MAX_BYTES:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) <= MAX_BYTES:
            return content
    raise ValueError(TOO_LARGE)


def _parse_parquet(content: bytes) -> list[RawRow]:
    """Repeated values compress to almost nothing, so the size is checked before and during decoding."""
    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    groups = file.metadata.to_dict()["row_groups"]
    columns = [column for group in groups for column in group["columns"]]
    encoded_bytes = sum(column["total_uncompressed_size"] for column in columns)
    min_bytes = BYTES_PER_ROW * file.metadata.num_rows + BYTES_PER_VALUE * sum(item["num_values"] for item in columns)
    if max(encoded_bytes, min_bytes) > MAX_BYTES:
        raise ValueError(TOO_LARGE)

    def iterate_batches() -> Iterator[Any]:
        return iter(file.iter_batches(batch_size=min(1024, max(1, MAX_BYTES // 16 // max(1, encoded_bytes)))))

    if any(total > MAX_BYTES for total in accumulate(batch.nbytes for batch in iterate_batches())):
        raise ValueError(TOO_LARGE)
    return list(file.read().to_pylist())


def _read_directory(directory: Path, expected: Collection[str]) -> list[RawRow]:
    paths = [path for path in directory.iterdir() if _get_suffix(path) in SUFFIXES and not path.name.startswith(".")]
    if not paths:
        raise ValueError(f"The directory {directory.name} has no file that ends in one of {', '.join(SUFFIXES)}.")
    rows: list[RawRow] = []
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):  # verl names files by step number
        for row in read_rows(path, expected):
            rows.append(RowError(f"{path.name}: {row}") if isinstance(row, RowError) else {"file": path.name, **row})
    return rows


def _is_header(cells: Iterable[str], expected: Collection[str]) -> bool:
    return any(normalize_header(cell).strip('"') in expected for cell in cells)


def _parse_workbook(content: bytes, expected: Collection[str]) -> list[RawRow]:
    if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
        raise ValueError(TOO_LARGE)
    sheets = pd.read_excel(io.BytesIO(content), sheet_name=None, header=None, dtype=str, keep_default_na=False)
    tables = {}
    for name, sheet in sheets.items():
        lines = sheet.to_numpy().tolist()
        header_indices = [index for index, cells in enumerate(lines[:MAX_TITLE_ROWS]) if _is_header(cells, expected)]
        if header_indices:
            tables[name] = list(enumerate(lines, 1))[header_indices[0] :]
    if len(tables) != 1:
        raise ValueError(f"exactly one sheet must have such rows, and {len(tables)} do: {', '.join(tables or sheets)}.")
    return list(_apply_header(*tables.values()))


def _parse_csv(text: str, expected: Collection[str]) -> Iterator[RawRow]:
    if text.count("\n") == text.count("\r\n"):  # the line endings inside cells were converted too
        text = re.sub(r"\r\n?", "\n", text)
    lines = io.StringIO(text, newline="").readlines()
    header_index, delimiter = 0, ","
    for index, line in enumerate(lines[:MAX_TITLE_ROWS]):
        candidate = max(",;\t|", key=line.count)
        if _is_header(line.split(candidate), expected):
            header_index, delimiter = index, candidate
            break

    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(lines[header_index:], delimiter=delimiter, strict=True)
    rows: list[tuple[int, Sequence[str] | RowError]] = []
    while header_index + reader.line_num < len(lines):
        line_number = header_index + reader.line_num + 1
        try:
            rows.append((line_number, [_parse_cell(cell, delimiter) for cell in next(reader)]))
        except csv.Error as error:
            rows.append((line_number, RowError(f"line {line_number} is truncated or has unbalanced quotes ({error})")))
    return _apply_header(rows)


def _parse_cell(cell: str, delimiter: str) -> str:
    if delimiter == ";" and re.fullmatch(r"-?\d+,\d+", cell):
        return DecimalComma(cell)
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _apply_header(rows: Iterable[tuple[int, Sequence[str] | RowError]]) -> Iterator[RawRow]:
    """Convert pairs of a line number and its cells to dicts. The first non-empty row is the header."""
    names: Sequence[str] = []
    for line_number, cells in rows:
        if isinstance(cells, RowError):
            yield cells
        elif not any(cell.strip() for cell in cells):
            continue
        elif not names:
            names = cells
            duplicates = [name for name in names if name.strip() and names.count(name) > 1]
            if duplicates:
                raise ValueError(f"it has two columns called {duplicates[0]!r}.")
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            yield RowError(f"line {line_number} has {len(cells)} fields, and the header has {len(names)}")
        else:
            yield {name: cell for name, cell in zip(names, cells) if name.strip() or cell}


def _parse_json(text: str, expected: Collection[str]) -> Iterator[RawRow]:
    """Parse JSON lines, an array of rows, or an object that holds such an array, whatever the file's suffix."""
    text += "\n"
    decoder = json.JSONDecoder(parse_float=LiteralFloat, parse_int=_parse_integer)
    array_start = re.match(r"\s*\[", text)
    is_in_array, offset = bool(array_start), array_start.end() if array_start else 0
    line_number, counted_offset = 1, 0
    while (offset := ROW_SEPARATOR.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        if is_in_array and text[offset] == "]":
            is_in_array, offset = False, offset + 1
            continue
        line_number, counted_offset = line_number + text.count("\n", counted_offset, offset), offset
        line_end = offset if is_in_array else text.find("\n", offset)
        # A row is parsed within its line, so that a truncated one cannot consume the next.
        line = text[offset:line_end].rstrip()
        source, start = (text, offset) if is_in_array or line.endswith(("{", "[", ",")) else (line, 0)
        try:
            value, stop = decoder.raw_decode(source, start)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            yield RowError(f"line {line_number} is not JSON, or is truncated: {cause}")
            if is_in_array or line == "{":  # the start of the next row is unknown
                return
            offset = line_end
            continue
        offset += stop - start
        yield from _unwrap_rows(value, line_number, expected)


def _parse_integer(literal: str) -> int | str:
    return int(literal) if len(literal) <= MAX_INTEGER_DIGITS else literal


def _unwrap_rows(value: Any, line_number: int, expected: Collection[str]) -> Iterator[RawRow]:
    if not isinstance(value, dict):
        yield RowError(f"line {line_number} is not a JSON object")
        return
    keys = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    keys = [key for key in keys if _is_header(value[key][0], expected) and normalize_header(key) not in expected]
    if len(keys) > 1:
        raise ValueError(f"its rows could be those under `{keys[0]}` or those under `{keys[1]}`. Keep one list.")
    # A wrapper's metadata can be named like a field, as in `"thinking": true`. A row has text in two fields.
    text_fields = [key for key, item in value.items() if isinstance(item, str | list) and _is_header([key], expected)]
    if keys and len(text_fields) < 2 and "messages" not in text_fields:
        for row in value[keys[0]]:
            yield from _unwrap_rows(row, line_number, expected)
        return
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        yield RowError(f"line {line_number} has an unpaired Unicode surrogate")
    else:
        yield value
