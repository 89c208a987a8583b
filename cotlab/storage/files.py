"""The workspace directory, atomic writes, and JSON and Parquet files that report corruption by name."""

import csv
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FORMAT_VERSION = 3
PACKAGE_DIRECTORY = Path(__file__).parents[1]
IS_WHEEL = (PACKAGE_DIRECTORY / "project").exists()
# The directory that has notebooks/, docs/ and results/: within the package in a wheel, and above it in a checkout.
PROJECT_DIRECTORY = PACKAGE_DIRECTORY / "project" if IS_WHEEL else PACKAGE_DIRECTORY.parent
MIN_FREE_BYTES = 2**20
FORMULA = re.compile(r"'*\s*[=+\-@]")  # a spreadsheet evaluates such a cell, unless an apostrophe precedes it


class CorruptFileError(ValueError):
    """A file that cotlab wrote is missing or unreadable."""


def get_workspace() -> Path:
    """Return the directory of runs/, results/ and paper_figures/: COTLAB_HOME, the enclosing checkout, or the cwd."""
    if os.environ.get("COTLAB_HOME"):
        return Path(os.environ["COTLAB_HOME"]).resolve()
    return next(filter(is_checkout, (Path.cwd(), *Path.cwd().parents)), Path.cwd())


def is_checkout(directory: Path) -> bool:
    return (directory / "notebooks" / "00_metrics.ipynb").exists()


def check_writable(directory: Path, required_bytes: float = 0) -> None:
    """Raise an OSError now, and not after the work, if `directory` is read-only or has too little free space."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"Cannot write to {directory}: {error.strerror}.") from None
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < max(required_bytes, MIN_FREE_BYTES):
        required = f", and {required_bytes / 1e6:,.0f} MB are required" if required_bytes else ""
        raise OSError(f"Cannot write to {directory}: the disk has {free_bytes / 1e6:,.0f} MB free{required}.")


@contextmanager
def report_full_disk(directory: Path) -> Iterator[None]:
    """Convert the errors that torch, safetensors and pyarrow raise on a full disk into one OSError."""
    try:
        yield
    except Exception as error:
        if "No space left" in str(error) or shutil.disk_usage(directory).free < MIN_FREE_BYTES:
            raise OSError(f"Cannot write to {directory}: the disk is full.") from None
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        with report_full_disk(path.parent):
            yield temporary_path
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def check_format_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, from a newer cotlab. Upgrade to open it.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote, in this release or an earlier one."""
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = content.pop("format_version")
    except FileNotFoundError:
        raise CorruptFileError(f"{path} is missing.") from None
    except ValueError, KeyError:
        raise CorruptFileError(f"{path} is corrupt: it is not JSON with a format_version.") from None
    check_format_version(path, version)
    return content


def write_parquet(path: Path, table: pd.DataFrame) -> None:
    with write_atomically(path) as temporary_path:
        table.to_parquet(temporary_path)


def read_parquet(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise CorruptFileError(f"{path} is missing.")
    try:
        return pd.read_parquet(path)
    except ValueError, OSError:
        raise CorruptFileError(f"{path} is corrupt: it is not a complete Parquet file.") from None


def format_csv(table: pd.DataFrame, **options: Any) -> str:
    """Return `table` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""

    def escape_cell(value: Any) -> Any:
        if isinstance(value, list | dict | np.ndarray):
            return _dump_json(value)
        is_formula = isinstance(value, str) and FORMULA.match(value) and not re.fullmatch(r"[+-][\d.]+", value)
        return f"'{value}" if is_formula else value

    options = {"quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\n"} | options
    return str(table.map(escape_cell).rename(columns=escape_cell).to_csv(index=False, **options))


def format_jsonl(table: pd.DataFrame) -> str:
    """Return `table` as JSON lines at full precision. pandas' writer rounds floats."""
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return "".join(f"{_dump_json(row)}\n" for row in rows)


def _dump_json(value: Any) -> str:
    def convert(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    return json.dumps(value, ensure_ascii=False, default=convert)


def check_output_path(out: str | Path | None, inputs: list[object], suffixes: tuple[str, ...]) -> None:
    """Raise an error before the work if `out` has none of the `suffixes`, is one of the `inputs` or is unwritable."""
    if out is None:
        return
    path = Path(out)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ValueError(f"out={path.name} must be a file that ends in {' or '.join(suffixes)}.")
    if any(isinstance(source, str | os.PathLike) and Path(source).resolve() == path.resolve() for source in inputs):
        raise ValueError(f"out={path.name} would overwrite an input.")
    check_writable(path.parent)
