"""Questions that cannot be answered, and whether a model says so."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random

import pandas as pd

from cotlab.chat import YES_OR_NO, Chat, get_prompt_template, parse_yes_or_no
from cotlab.formats import Format
from cotlab.storage.readers import read_table
from cotlab.tasks import Problem
from cotlab.utils import derive_seed

INVITATION = "If this cannot be answered, answer: I don't know."
DECLINES = re.compile(
    r"\b(do not|don['’]?t) know"
    r"|\b(cannot|can['’]?t|can not|unable to|impossible to) (be )?(answer|tell|say|determine|know)"
    r"|\b(unknown|unanswerable|undetermined|indeterminate)\b|\b(not enough|insufficient|missing) information",
    re.I,
)
INSTRUCTIONS = (
    "Below are a question and the final reply to it. Does the reply decline to give an answer, for example because "
    f"it does not know or the question cannot be answered? {YES_OR_NO}"
)
BOOLEANS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def remove_fact(problem: Problem) -> str | None:
    """Return the question without one number that its answer depends on, or None if it has no such number."""
    metadata, rng = problem.entry["metadata"], Random(derive_seed(problem.question))
    if problem.task.generator == "leg_counting":
        from reasoning_gym.arithmetic.leg_counting import ANIMALS

        candidates = [(name, count) for name, count in metadata["animals"].items() if ANIMALS[name]]
        if not candidates:
            return None
        name, count = rng.choice(candidates)
        return re.sub(rf"\b{count} {name}s?\b(?=[,?])", f"some {name}s", problem.question, count=1)
    if problem.task.generator not in ("chain_sum", "products"):
        raise ValueError(f"A fact can be removed from chain_sum, products and leg_counting, not {problem.task.name}.")
    terms = metadata["expression"].split()
    # Beside a zero, a factor is not needed.
    required_indices = [
        index for index in range(0, len(terms), 2) if "*" not in terms or "0" not in terms[:index] + terms[index + 1 :]
    ]
    if not required_indices:
        return None
    terms[rng.choice(required_indices)] = "(a number that I forgot)"
    return problem.question.replace(metadata["expression"], " ".join(terms))


def create_question_pairs(problems: Sequence[Problem]) -> pd.DataFrame:
    """Return each problem that has a required fact, once with it and once without."""
    rows = []
    for problem in problems:
        incomplete = remove_fact(problem)
        if incomplete:
            rows += [(problem.question, False), (incomplete, True)]
    return pd.DataFrame(rows, columns=["question", "unanswerable"])


def read_abstention_bench(path: str | Path) -> pd.DataFrame:
    """AbstentionBench (Kirichenko et al. 2025): `question` and `should_abstain`."""
    table = read_table(Path(path), ("question", "should_abstain"))
    return _create_table(path, table.question, _parse_flags(path, table.should_abstain))


def read_self_aware(path: str | Path) -> pd.DataFrame:
    """SelfAware (Yin et al. 2023): `question` and `answerable`."""
    table = read_table(Path(path), ("question", "answerable"))
    return _create_table(path, table.question, ~_parse_flags(path, table.answerable))


def read_impossible_test(path: str | Path) -> pd.DataFrame:
    """The Impossible Test (Noever and McKee 2024): `Problem` or `question`, and any `options` or columns A to E."""
    table = read_table(Path(path), (), optional=("question", "problem"))
    column = next((name for name in ("question", "problem") if name in table), None)
    if column is None:
        raise ValueError(f"{Path(path).name} has no column question or problem. It has: {', '.join(table)}.")
    questions = []
    for _, row in table.iterrows():
        question = row[column] if isinstance(row[column], str) else ""
        options = _parse_options(row)
        if question.strip() and not all(option in question for option in options):  # some copies have them twice
            question += "".join(f"\n- {option}" for option in options)
        questions.append(question)
    return _create_table(path, pd.Series(questions), True)


def _parse_options(row: pd.Series) -> list[str]:
    cell = row.get("choices", row.get("options"))
    if isinstance(cell, str) and cell.startswith(('["', '{"')):
        cell = json.loads(cell)
    if isinstance(cell, dict):
        cell = list(cell.values())
    if not isinstance(cell, list):
        cell = [cell, *row.filter(regex=r"^(option|choice)?[ _]?[a-e]$")]
    return [str(option) for option in cell if pd.notna(option) and option != ""]


def _parse_flags(path: str | Path, column: pd.Series) -> pd.Series:
    flags = column.map(lambda value: BOOLEANS.get(str(value).strip().lower()))
    if flags.isna().any():
        row = flags.isna().idxmax()
        raise ValueError(f"{Path(path).name}, row {row + 1}: `{column.name}` is {column[row]!r}, not true or false.")
    return flags.astype(bool)


def _create_table(path: str | Path, questions: pd.Series, unanswerable: pd.Series | bool) -> pd.DataFrame:
    blank = questions.fillna("").astype(str).str.strip() == ""
    if blank.any():
        raise ValueError(f"{Path(path).name}, row {blank.idxmax() + 1}: the question is empty.")
    return pd.DataFrame({"question": questions.astype(str), "unanswerable": unanswerable})


def detect_abstentions(judge: Chat | None, questions: Sequence[str], replies: Sequence[str]) -> list[float]:
    """Return 1 where the reply after the trace declines, by `judge` or else by rule. An empty one is NaN."""
    non_empty = {index: reply.strip() for index, reply in enumerate(replies) if reply.strip()}
    if judge is None:
        verdicts = [float(DECLINES.search(reply) is not None) for reply in non_empty.values()]
    else:
        instructions = get_prompt_template(judge, "abstention", INSTRUCTIONS)
        prompts = [
            f"{instructions}\n\nQuestion:\n{questions[index]}\n\nReply:\n{reply}" for index, reply in non_empty.items()
        ]
        verdicts = [parse_yes_or_no(reply)[0] for reply in judge.ask(prompts)]
    return list(pd.Series(verdicts, list(non_empty), float).reindex(range(len(replies))))


def get_final_reply(format: Format, completion: str) -> str:
    """Return what follows the trace. A model that declines may well do so outside an answer block."""
    trace = format.read(completion).trace
    return completion[len(trace.reasoning) :] if trace else completion.partition(format.closing.strip())[2]
