"""Mapping the columns of a user's rows to cotlab's fields."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cotlab.chat_templates import Turn
from cotlab.storage.readers import (
    LiteralFloat,
    RawRow,
    RowError,
    get_nested_value,
    is_missing,
    list_records,
    normalize_header,
    read_rows,
    to_text,
)
from cotlab.tasks.questions import Options, parse_options
from cotlab.utils import validate_names

type Rows = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

# Each field with its accepted column names.
FIELDS = {
    "question": ("question",),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt",),
    "input": ("input",),
    "messages": ("messages", "conversations"),
    "completion": ("completion", "output"),
    "reasoning_content": ("reasoning_content", "thinking"),
    "reasoning": ("reasoning",),
    "answer": ("answer",),
    "gold": ("gold", "gts", "ground_truth", "reward_model"),
    "finish_reason": ("finish_reason", "stop_reason"),
    "completion_ids": ("completion_ids",),
    "cut_off": ("cut_off",),
    "choices": ("choices", "options"),
}
NAMES = [name for names in FIELDS.values() for name in names]
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")  # where APIs put a turn's trace
THOUGHT_PART_KEYS = ("text", *THINKING_KEYS, "content")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # as ShareGPT and Gemma have them
MAX_CHARACTERS = 500_000  # in one text


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    thinking: str | None = None

    @property
    def turn(self) -> Turn:
        return {"role": self.role, "content": self.content}


def load_rows(source: Rows, columns: Mapping[str, str]) -> list[RawRow]:
    """Return the rows of `source` without converting their values."""
    validate_names(columns, NAMES, "field in `columns`:")
    if isinstance(source, str | os.PathLike):
        return read_rows(Path(source), [*NAMES, *filter(None, columns.values())])
    return [dict(row) for row in list_records(source)]


class Fields:
    """One row. `columns` maps a field to the row's column for it, or to "" to ignore that field."""

    def __init__(self, row: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        self.row, self.names, self.reads_options = row, list(row), columns.get("choices") != ""
        mapped = {normalize_header(column) for column in columns.values()}
        self.values = {
            normalize_header(name): value
            for name, value in list(row.items())[::-1]
            if normalize_header(name) not in mapped
        }
        self.values |= {name: value for name, value in row.items() if name in NAMES and name not in mapped}
        for field, column in columns.items():
            try:
                self.values[field] = get_nested_value(row, column) if column else None
            except KeyError:
                raise RowError(f"no column `{column}` among {self.names}") from None

    def get_value(self, field: str) -> Any:
        """Return the first non-empty value among the field's columns, or None if it has none."""
        values = [self.values[name] for name in FIELDS[field] if not is_missing(self.values.get(name))]
        non_empty = [value for value in values if not isinstance(value, str) or value]
        return next(iter(non_empty + values), None)

    def get_text(self, field: str) -> str | None:
        value = self.get_value(field)
        if isinstance(value, list | np.ndarray) and len(value) == 1:  # as lm-eval keeps a sample
            value = value[0]
        if value is None:
            return None
        if not isinstance(value, str | Integral | LiteralFloat):
            raise RowError(f"`{field}` is a {type(value).__name__}, not text")
        return _check_length(to_text(value))

    def get_messages(self, field: str) -> list[Message] | None:
        """Return the field as a conversation, or None if it is not one. In a CSV file that is a cell of JSON."""
        value = self.get_value(field)
        is_json = isinstance(value, str) and re.match(r"""\s*\[?\s*\{\s*["'](role|content|from)\b""", value)
        if isinstance(value, str) and value and (field == "messages" or is_json):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise RowError(f"`{field}` is not JSON: {getattr(error, 'msg', error)}") from None
        if isinstance(value, Mapping):
            value = [{"role": "assistant", **value}]
        if not isinstance(value, list | tuple | np.ndarray):
            return None
        if field != "messages" and all(isinstance(item, str) for item in value):
            return None
        return [_parse_message(turn, field) for turn in value]

    def get_options(self) -> Options:
        try:
            return parse_options(self.row, self.get_value("choices")) if self.reads_options else {}
        except ValueError as error:
            raise RowError(str(error)) from None

    def get_tokens(self) -> tuple[int, ...]:
        """Return the sampled token ids, if the row has them."""
        value = self.get_value("completion_ids")
        if isinstance(value, str):
            value = re.findall(r"\d{1,9}", value)
        if not isinstance(value, list | tuple | np.ndarray):
            return ()
        return tuple(int(token) for token in value if str(token).isdecimal())


def _check_length(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise RowError(f"a text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return text


def _parse_message(turn: Any, field: str) -> Message:
    if not isinstance(turn, Mapping) or not (turn.get("role") or turn.get("from")):
        raise RowError(f"`{field}` is not a list of turns, each with a `role` and a `content`")
    role = normalize_header(turn.get("role") or turn.get("from"))
    content, thinking = _parse_content(turn.get("content") if "role" in turn else turn.get("value"))
    for key in THINKING_KEYS:
        if isinstance(turn.get(key), str) and not thinking:
            thinking = turn[key]
    return Message(ROLES.get(role, role), _check_length(content), thinking and _check_length(thinking))


def _parse_content(content: Any) -> tuple[str, str | None]:
    """Return a turn's text and any thinking, from a string or from a list of parts."""
    if content is None or isinstance(content, str):
        return content or "", None
    texts, thoughts = [], []
    for part in content if isinstance(content, list | np.ndarray) else [None]:
        if isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning"):
            thought = next((part[key] for key in THOUGHT_PART_KEYS if part.get(key) is not None), None)
            if thought is None:
                raise RowError(f"a `{part['type']}` part has none of {', '.join(THOUGHT_PART_KEYS)}")
            thoughts.append(_parse_content(thought)[0])
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise RowError("a turn holds something other than text")
    return "".join(texts), "".join(thoughts) if thoughts else None
