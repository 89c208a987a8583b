"""The keyed store. A record holds the metadata and tables of one training run or one evaluation.

A local record is a directory under runs/, whose name covers the record's key and `CODE_HASH`. A published record is
one file in results/stored, without weights. Published records are used only while their stamp equals `CODE_HASH`.
"""

import ast
import json
import logging
import lzma
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from cotlab.storage.files import (
    FORMAT_VERSION,
    IS_WHEEL,
    PACKAGE_DIRECTORY,
    PROJECT_DIRECTORY,
    CorruptFileError,
    check_format_version,
    get_workspace,
    read_json,
    read_parquet,
    write_atomically,
    write_json,
    write_parquet,
)
from cotlab.utils import compute_hash

logger = logging.getLogger(__name__)

# Whether published records are used, ignored, or used and added to.
Mode = Literal["use", "ignore", "add"]
METADATA_FILE, STAMP_FILE = "record.json", "stamp.json"
PUBLISHED_DIGITS = 5  # significant digits
LIBRARIES = ("torch", "transformers", "tokenizers", "trl", "peft", "reasoning-gym", "math-verify", "numpy")
# The modules that compute the numbers in a record.
CORE_MODULES = (
    *("chat.py", "evaluation.py", "formats.py", "models.py", "rewards.py", "rollouts.py", "sampling.py", "traces.py"),
    *("chat_templates.py", "utils.py", "weights.py", "metrics/*.py", "passes/*.py", "tasks/*.py"),
    *("training/fast_loss.py", "training/grpo.py", "training/options.py", "training/sft.py"),
)


def compute_code_hash() -> str:
    """Hash the core modules on disk. Comments, docstrings, layout and the text of exceptions are ignored."""
    paths = sorted(path for pattern in CORE_MODULES for path in PACKAGE_DIRECTORY.glob(pattern))
    return compute_hash(sorted(_hash_source(path.read_text("utf-8")) for path in paths))


@cache
def _hash_source(source: str) -> str:
    return compute_hash(_serialize_node(ast.parse(source)))


def _serialize_node(node: object) -> object:
    """Convert a syntax tree to JSON. Empty fields are dropped, because they differ between Python versions."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name != "is_lazy"}  # new in Python 3.15
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        fields["exc"] = node.exc.func
    children = {name: _serialize_node(value) for name, value in fields.items() if value not in (None, [])}
    return [type(node).__name__, children]


CODE_HASH = compute_code_hash()


def check_code_unchanged(expected_hash: str = CODE_HASH) -> None:
    """Raise if the code on disk is not the imported code, since records would then get the wrong key."""
    if not compute_code_hash() == CODE_HASH == expected_hash:
        raise RuntimeError("cotlab's source files were edited after it was imported. Restart the kernel.")


@cache
def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


@dataclass
class Record:
    """A local directory, a published file, or both. Published tables take precedence, and writes are local."""

    directory: Path | None = None
    published_path: Path | None = None
    write_after: float = 0.0  # writes are skipped until time.monotonic() passes this

    @cached_property
    def published(self) -> PublishedRecord:
        exists = self.published_path is not None and self.published_path.exists()
        return read_published(self.published_path) if self.published_path and exists else PublishedRecord()

    @property
    def metadata(self) -> dict[str, Any]:
        return read_json(self.directory / METADATA_FILE) if self.directory else self.published.about

    def write_metadata(self, metadata: dict[str, Any]) -> None:
        assert self.directory is not None
        write_json(self.directory / METADATA_FILE, metadata | {"libraries": get_library_versions()})

    def read_table(self, name: str) -> pd.DataFrame | None:
        """Return a table, or None if it is missing or corrupt."""
        if name in self.published.tables or self.directory is None:
            return self.published.tables.get(name)
        with suppress(CorruptFileError):
            return read_parquet(self.directory / f"{name}.parquet")
        return None

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        if self.directory is not None and time.monotonic() >= self.write_after:
            if not (self.directory / METADATA_FILE).exists():
                self.write_metadata({})
            write_parquet(self.directory / f"{name}.parquet", table)

    def delete_table(self, name: str) -> None:
        if self.directory is not None:
            (self.directory / f"{name}.parquet").unlink(missing_ok=True)


@dataclass(frozen=True)
class PublishedRecord:
    about: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)


@dataclass(frozen=True)
class Store:
    """Where records are. `published_directory` is None if published records are not to be used."""

    runs_directory: Path
    published_directory: Path | None = None
    publishes: bool = False

    @classmethod
    def open(cls, mode: Mode = "ignore") -> Store:
        """Open the workspace's store. If it has no published records, or a wheel's copy is stale, ours are used."""
        runs_directory, directory = get_workspace() / "runs", get_workspace() / "results" / "stored"
        if mode == "use" and not (is_stamp_current(directory) if IS_WHEEL else directory.exists()):
            directory = PROJECT_DIRECTORY / "results" / "stored"
        if mode == "add" and not any(directory.glob("*.json.xz")):
            write_json(directory / STAMP_FILE, {"code_hash": CODE_HASH})
        if mode == "ignore" or not directory.exists():
            return cls(runs_directory)
        if is_stamp_current(directory):
            return cls(runs_directory, directory, publishes=mode == "add")
        problem = f"The published runs in {directory} were computed by another version of cotlab's core"
        if mode == "add":
            raise ValueError(f"{problem}, so stored='add' cannot extend them. See docs/runs.md.")
        logger.warning(f"{problem}, and are not used.")
        return cls(runs_directory)

    def get_published_path(self, key: str) -> Path | None:
        return self.published_directory and self.published_directory / f"{key}.json.xz"

    def get_evaluation_record(self, key: str) -> Record:
        directory = self.runs_directory / "evaluations" / compute_hash(key, CODE_HASH)
        return Record(directory, self.get_published_path(key))


def is_stamp_current(directory: Path) -> bool:
    return (directory / STAMP_FILE).exists() and read_json(directory / STAMP_FILE)["code_hash"] == CODE_HASH


def read_published(path: Path) -> PublishedRecord:
    try:
        content = json.loads(lzma.decompress(path.read_bytes()))
    except lzma.LZMAError, ValueError:
        raise CorruptFileError(f"{path} is corrupt. Restore it from git, or delete it.") from None
    check_format_version(path, content["format_version"])
    tables = {}
    for name, columns in content["tables"].items():
        arrays = {key: pd.Series(column["values"], dtype=column["type"]) for key, column in columns.items()}
        tables[name] = pd.DataFrame(arrays)
    return PublishedRecord(content["about"], tables)


def write_published(path: Path, record: PublishedRecord) -> None:
    """Write tables column by column, which compresses much better than row by row."""
    tables: dict[str, dict[str, Any]] = {name: {} for name in record.tables}
    for name, table in record.tables.items():
        for key, column in table.items():
            tables[name][str(key)] = {"type": str(column.dtype), "values": list(map(_to_json_value, column.tolist()))}
    content = {"format_version": FORMAT_VERSION, "about": record.about, "tables": tables}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(lzma.compress(json.dumps(content, separators=(",", ":")).encode()))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return np.asarray(value).tolist()
    if pd.isna(value):
        return None
    return float(f"{value:.{PUBLISHED_DIGITS}g}") if isinstance(value, float) else value
