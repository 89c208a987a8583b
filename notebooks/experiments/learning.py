"""Separating learning from a collapse to the most frequent answer. The tables come from `stats.tabulate_learning`."""

import pandas as pd

from cotlab import figures, stats
from cotlab.stats.summaries import MIN_LEARNED_GAIN

MARK = "†"
MARK_NOTE = f"{MARK}: accuracy ends less than {MIN_LEARNED_GAIN} above the best constant answer's."


def get_task_labels(is_learned: pd.Series) -> dict[str, str]:
    """Return each task's name, followed by MARK if `is_learned` is False."""
    return {str(task): f"{task}{'' if flag else MARK}" for task, flag in is_learned.fillna(True).items()}


def mark_unlearned(table: pd.DataFrame, is_learned: pd.Series) -> pd.DataFrame:
    return table.assign(task=table.task.map(get_task_labels(is_learned)))


def find_learned_tasks(traces: pd.DataFrame) -> pd.Series:
    """Return, for each task, whether any condition in `traces` learns it."""
    learning = stats.tabulate_learning(traces, ["task", "condition"])
    return learning.is_learned.groupby("task", sort=False).any()


def discount_constant(changes: pd.DataFrame, constant_accuracy: pd.Series) -> pd.DataFrame:
    """Return `stats.compare_paired`'s table, counting only the part of each change in accuracy above the constant's."""
    changes, rows = changes.copy(), changes[changes.metric == "accuracy"]
    floor = rows.task.map(constant_accuracy)
    for column in ("change", "low", "high"):
        changes.loc[rows.index, column] = (rows.before + rows[column]).clip(floor) - rows.before.clip(floor)
    return changes


def format_learning(traces: pd.DataFrame) -> pd.DataFrame:
    """Return each condition's final accuracy on each task, with MARK unless it is learned, and the constant's."""
    learning = stats.tabulate_learning(traces, ["condition", "task"])
    texts = learning.accuracy.map("{:.2f}".format)
    table = texts.where(learning.is_learned.fillna(True), texts + MARK).unstack(sort=False)
    table.loc["Best constant answer"] = learning.constant_accuracy.groupby("task").mean().map("{:.2f}".format)
    return table.rename(index=figures.format_condition).rename_axis(index=None, columns=None)
