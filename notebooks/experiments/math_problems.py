"""MATH (Hendrycks et al. 2021), from the hub or from a file, graded by math-verify."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cotlab.storage.readers import read_table
from cotlab.tasks.grader import get_last_box
from cotlab.tasks.listed import ListedTask
from cotlab.tasks.task import is_held_out

HUB_NAME = "EleutherAI/hendrycks_math"
SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
COLUMNS = ("problem", "level", "solution")


@dataclass(frozen=True, repr=False)
class MathTask(ListedTask):
    skipped: int = 0  # rows of this level with no problem, or no boxed answer

    @property
    def is_builtin(self) -> bool:
        return type(self) is MathTask  # its grader is cotlab's


def load_math(source: str | Path | None = None, level: int = 5) -> MathTask:
    """Load one level of MATH: from the hub, or from a file with `problem`, `level` and `solution`.

    Rows whose `split` is `test` are held out. Without that column, one question in five is, by its text.
    """
    table = _download_math() if source is None else read_table(Path(source), COLUMNS)
    table = table[table.level.astype(str).str.extract(r"(\d+)", expand=False) == str(level)].copy()
    table["problem"] = table.problem.astype("str").str.strip().replace("", None)
    table["gold"] = table.solution.astype("str").fillna("").map(get_last_box)
    usable = table.dropna(subset=["problem", "gold"])
    if "split" in usable:
        is_test = usable.split.astype("str").str.strip().str.lower() == "test"
    else:
        is_test = usable.problem.map(is_held_out)
    held_out = {question: gold for question, gold, test in zip(usable.problem, usable.gold, is_test) if test}
    training = {question: gold for question, gold in zip(usable.problem, usable.gold) if question not in held_out}
    if not (training and held_out):
        counts = f"{len(training)} level {level} problems to train on and {len(held_out)} to hold out"
        raise ValueError(f"There are {counts}. Each side needs at least one, with a \\boxed answer.")
    return MathTask(
        "math",
        name=f"math_level_{level}",
        training=tuple(sorted(training.items())),
        held_out=tuple(sorted(held_out.items())),
        skipped=len(table) - len(usable),
    )


def _download_math() -> pd.DataFrame:
    from datasets import load_dataset

    tables = []
    for subject in SUBJECTS:
        for split, rows in load_dataset(HUB_NAME, subject).items():
            tables.append(rows.to_pandas().assign(split=split))
    return pd.concat(tables)
