"""Reading a user's questions: their text, options, system prompts and gold answers."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from cotlab.storage.readers import (
    DecimalComma,
    get_nested_value,
    is_missing,
    list_records,
    normalize_header,
    read_valid_rows,
    to_text,
)
from cotlab.tasks.grader import CHOICE, normalize_answer
from cotlab.traces import find_marked_answer
from cotlab.utils import validate_names

type Questions = str | os.PathLike[str] | pd.DataFrame | Iterable[tuple[str, Any] | Mapping[str, Any] | str]
type Options = dict[str, str]  # the text of each option, by its label in the data

# For each field, the first of these columns that a table has is used.
COLUMNS = {
    "question": ("question", "problem", "prompt"),
    "gold": ("gold", "answer", "target", "ground_truth", "answerkey"),
    "choices": ("choices", "options"),
    "system": ("system", "system_prompt"),
}
OPTION_COLUMN = re.compile(r"(?:(?:option|choice|op)[ _]?)?([a-z])|(?:option|choice)[ _]?(\d\d?)")
GOLD_KEYS = ("ground_truth", "answer", "target", "value")  # within a gold answer that is an object, as in verl
NO_GOLD = re.compile(r"|#?n/a|#(?:ref!|value!|div/0!|name\?|num!|null!|spill!|error!|#+)", re.IGNORECASE)
QUOTED_STRING = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")


@dataclass(frozen=True)
class Question:
    text: str  # with its options, if it has any. It is empty if the row has no question
    gold: Any = None  # unparsed
    system: str | None = None
    other_columns: Mapping[str, Any] = field(default_factory=dict)


def read_questions(source: Questions, columns: Mapping[str, str] | None = None) -> list[Question]:
    """Return a question for each row. `columns` maps a field to the row's column for it, or to "" to ignore it."""
    columns = columns or {}
    validate_names(columns, COLUMNS, "field in `columns`:")
    names = COLUMNS | {name: (column,) for name, column in columns.items()}
    rows = _load_question_rows(source, [*names["question"], *names["gold"]])
    for name in ["question", *(name for name, column in columns.items() if column)]:
        if rows and all(_find_column(row, names[name]) is None for row in rows):
            raise ValueError(f"There is no column `{names[name][0]}`. The columns are {', '.join(map(str, rows[0]))}.")

    def get_value(row: Mapping[str, Any], name: str) -> Any:
        column = _find_column(row, names[name])
        return None if column is None else get_nested_value(row, column)

    all_options = [parse_options(row, get_value(row, "choices")) if names["choices"][0] else {} for row in rows]
    golds = resolve_choices([get_value(row, "gold") for row in rows], all_options)
    questions = []
    for row, options, gold in zip(rows, all_options, golds):
        text, system = get_value(row, "question"), get_value(row, "system")
        text = append_options(text, options) if isinstance(text, str) and text.strip() else ""
        used = [normalize_header(_find_column(row, names[name])) for name in ("question", "gold")]
        other_columns = {str(name): value for name, value in row.items() if normalize_header(name) not in used}
        questions.append(Question(text, gold, system if isinstance(system, str) and system else None, other_columns))
    if questions and not any(question.text for question in questions):
        raise ValueError(f"No row has a `{names['question'][0]}` that is text.")
    return questions


def _load_question_rows(source: Questions, expected: list[str]) -> list[Mapping[str, Any]]:
    if isinstance(source, str | os.PathLike):
        return [*read_valid_rows(Path(source), expected)]
    rows = [(row, None) if isinstance(row, str) else row for row in list_records(source)]
    return [row if isinstance(row, Mapping) else dict(zip(("question", "gold"), row, strict=True)) for row in rows]


def _find_column(row: Mapping[str, Any], names: Iterable[str]) -> str | None:
    for name in filter(None, names):
        with suppress(KeyError):
            get_nested_value(row, name)
            return name
    return None


def parse_options(row: Mapping[str, Any], choices: Any) -> Options:
    """Return the options in `choices`, or else in the row's columns such as `A` or `option_1`.

    A value of another shape, such as an API's `choices` or sampling `options`, holds no options.
    """
    if isinstance(choices, str) and choices.strip():
        choices = _parse_list(choices)
    if isinstance(choices, Mapping) and {"label", "text"} <= choices.keys():  # as in ARC
        pairs = list(zip(choices["label"], choices["text"]))
    elif isinstance(choices, Mapping):
        pairs = [(label, text) for label, text in choices.items() if len(str(label)) == 1]
    elif isinstance(choices, list | tuple | np.ndarray):
        if len(choices) > len(ascii_uppercase):
            raise ValueError(f"A question has {len(choices)} choices, and the limit is {len(ascii_uppercase)}.")
        pairs = []
        for letter, item in zip(ascii_uppercase, choices):
            pairs.append((item.get("label"), item.get("text")) if isinstance(item, Mapping) else (letter, item))
    else:
        pairs = _get_option_columns(row)
    return {
        str(label).upper(): to_text(text).strip() for label, text in pairs if not any(map(_is_blank, (label, text)))
    }


def _get_option_columns(row: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Return each option's label and text. Bare `a`, `b` and `c` are operands, unless a cell names one of them."""
    matches = {str(name): match for name in row if (match := OPTION_COLUMN.fullmatch(normalize_header(name)))}
    names = {match[1] or match[2]: name for name, match in matches.items()}
    labels = sorted(names, key=lambda label: (len(label), label))
    has_label = any(normalize_header(value).strip("()") in labels for value in row.values() if isinstance(value, str))
    if not "".join(labels).startswith(("ab", "12", "01")) or (set(matches) <= {"a", "b", "c"} and not has_label):
        return []
    if labels[0] == "a":  # a later letter, such as `n` or `x`, is another column
        labels = [label for label, expected in zip(labels, ascii_lowercase) if label == expected]
    return [(label, row[names[label]]) for label in labels]


def _parse_list(cell: str) -> Any:
    """Parse a CSV cell that holds JSON, or a list of strings as Python or NumPy prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if not re.fullmatch(r"\[[\s,]*\]", QUOTED_STRING.sub("", cell).strip()):
        raise ValueError(f'`choices` must be a list such as ["tin", "wax"], and not {cell[:80]!r}.')
    return [re.sub(r"""\\(["'\\])""", r"\1", single or double) for single, double in QUOTED_STRING.findall(cell)]


def _is_blank(value: Any) -> bool:
    return is_missing(value) or not to_text(value).strip()


def append_options(question: str, options: Options) -> str:
    """Return `question` with a line for each option, lettered from A, unless it shows those lines already."""
    texts = dict(zip(ascii_uppercase, options.values()))
    is_shown = all(re.search(rf"\b{letter}[.:)] *{re.escape(text)}", question) for letter, text in texts.items())
    return question if is_shown else "\n".join([question, *(f"({letter}) {text}" for letter, text in texts.items())])


def resolve_choices(golds: Sequence[Any], all_options: Sequence[Options]) -> list[Any]:
    """Replace the gold answer of each question that has options by its option's letter and text.

    A gold answer is a label, an option's text, or an index from 0 or 1. The first reading that fits all rows is used.
    """
    rows = {index: gold for index, gold in enumerate(golds) if all_options[index] and parse_gold_answers(gold)}
    if not rows:
        return list(golds)
    for keys in zip(*(_list_option_keys(all_options[index]) for index in rows)):
        positions = {index: _find_key(gold, row_keys) for (index, gold), row_keys in zip(rows.items(), keys)}
        if None not in positions.values():
            break
    else:
        raise ValueError(
            "The gold answers are not all labels, all texts or all indices of their questions' choices. "
            'To ignore the choices, pass columns={"choices": ""}.'
        )
    resolved = list(golds)
    for index, position in positions.items():
        text = list(all_options[index].values())[position or 0]
        is_letter = re.fullmatch(r"\(?[A-Za-z]\)?", normalize_answer(text))  # it would name another option
        resolved[index] = {"ground_truth": [ascii_uppercase[position or 0], *([] if is_letter else [text])]}
    return resolved


def _list_option_keys(options: Options) -> list[list[Any]]:
    """Return, for each reading in order of precedence, the gold answer that would name each option."""
    indices = range(len(options))
    return [
        list(options),
        list(ascii_uppercase[: len(options)]),
        list(indices),
        [text.upper() for text in options.values()],
        [str(index) for index in indices],
        [str(index + 1) for index in indices],
    ]


def _find_key(gold: Any, keys: list[Any]) -> int | None:
    """A number in the data matches an integer key, and its text matches a string key."""
    is_index = isinstance(gold, int | float | np.number) and not isinstance(gold, bool) and float(gold).is_integer()
    text = to_text(int(gold) if is_index else gold).strip().upper()
    key = int(gold) if is_index and isinstance(keys[0], int) else text.strip("()") if CHOICE.fullmatch(text) else text
    return keys.index(key) if key in keys else None


def parse_gold_answers(value: Any) -> list[str]:
    """Return the accepted answers in a cell. A list of strings holds alternatives, and a solution ends in one."""
    if isinstance(value, DecimalComma):
        return [str(value), value.replace(",", ".")]
    if isinstance(value, str) and re.match(r'\s*(\{|\[)\s*"', value):  # JSON in a CSV cell
        with suppress(ValueError, RecursionError):
            return [value, *parse_gold_answers(json.loads(value))]
    if isinstance(value, Mapping):
        return parse_gold_answers(next((value[key] for key in GOLD_KEYS if key in value), None))
    if isinstance(value, list | tuple | np.ndarray):
        items = list(value)
        if len(items) == 1 or all(isinstance(item, str) for item in items):
            return [answer for item in items for answer in parse_gold_answers(item)]
        return [str(np.asarray(items, dtype=object).tolist())]
    if pd.isna(value) or NO_GOLD.fullmatch(text := to_text(value).strip()):
        return []
    span = find_marked_answer(text)
    return [text] if isinstance(span, str) else [text[span.answer]]
