"""The gates that a design must pass. Each asks whether an experiment can show anything, and never what it shows."""

import math
import re

import pandas as pd
from scipy import stats

from cotlab.stats.summaries import MIN_LEARNED_GAIN, add_baselines

MIN_VERIFIER_SR, MIN_VARIED_FRACTION, MIN_HEADROOM = 0.7, 0.5, 0.1
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def compute_copy_accuracy(traces: pd.DataFrame) -> float:
    """Return the accuracy of always answering with the question's k-th number, for the best k."""
    numbers = pd.DataFrame([NUMBER.findall(question) for question in traces.question], traces.index, dtype=float)
    is_gold = numbers.eq(pd.to_numeric(traces.gold, errors="coerce"), axis="index")
    return float(max(is_gold.mean(), default=0.0))


def tabulate_gains(traces: pd.DataFrame) -> pd.DataFrame:
    """Compare one policy's accuracy on each task with both trivial strategies: a constant answer, and copying."""
    by_task = add_baselines(traces).groupby("task", sort=False)
    table = by_task[["accuracy", "constant_accuracy"]].mean()
    table["copy_accuracy"] = pd.Series({task: compute_copy_accuracy(rows) for task, rows in by_task}, dtype=float)
    gain = table.accuracy - table[["constant_accuracy", "copy_accuracy"]].max(axis=1)
    return table.assign(is_learned=gain >= MIN_LEARNED_GAIN)


def choose_low_tasks(table: pd.DataFrame, task_count: int) -> list[str]:
    """Return the tasks with the lowest `cir`, of those that are `learned` and whose `verifier_sr` passes its gate."""
    eligible = table[table.learned & (table.verifier_sr >= MIN_VERIFIER_SR)]
    return list(eligible.cir.nsmallest(task_count).index)


def pool_seed_deviation(run_means: pd.DataFrame) -> pd.Series:
    """Return each metric's standard deviation between seeds, pooled over tasks. The rows are by task and seed."""
    return run_means.groupby("task").var().mean() ** 0.5


def predict_half_width(deviation: pd.Series, task_count: int, seed_count: int) -> pd.Series:
    """Return the half-width of the 95% interval of a difference between two conditions, as a mean over tasks."""
    quantile = float(stats.t.ppf(0.975, task_count * (seed_count - 1)))
    return quantile * deviation * math.sqrt(2 / (task_count * seed_count))


def compute_headroom(final: pd.DataFrame) -> pd.Series:
    """Return each task's distance from 1, in accuracy or in strict SR, whichever is nearer."""
    return 1 - final.groupby("task", sort=False)[["accuracy", "sr_strict"]].mean().max(axis=1)
