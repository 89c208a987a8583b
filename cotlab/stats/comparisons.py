"""Comparing steps or conditions. Each function takes a table with a row for each run, step and question."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cotlab.stats.estimate import Estimate, constrain_interval, estimate_binomial, estimate_from_influence, get_range
from cotlab.stats.summaries import list_metrics

MEAN = "mean over tasks"  # in the `task` column
KEYS = ["task", "seed", "run", "question", "cir_variant"]


def compare_paired(
    traces: pd.DataFrame, column: str, before: Any, after: Any, metrics: Sequence[str] | None = None, mean: bool = False
) -> pd.DataFrame:
    """Estimate each metric's change between two values of a column, for each task, paired by seed and question.

    Args:
        traces: Such as `results.traces`.
        column: Such as "step" or "condition".
        before: Its value on one side.
        after: Its value on the other.
        metrics: The default is all that the table has.
        mean: Add the mean over tasks, which weights them equally and treats them as fixed.

    Returns:
        `task`, `metric`, `before`, `after`, `change`, its 95% interval from `low` to `high`, and what that `covers`.

    Example:
        compare_paired(results.traces, "step", 0, 40, ["accuracy", "cir"])
    """
    traces = traces[traces[column].isin([before, after])].reset_index(drop=True)
    if traces.duplicated(["task", column, "seed", "question"]).any():
        raise ValueError(f"A task has several traces for one {column}, seed and question. Select one of each.")
    metrics = metrics or list_metrics(traces)
    sides = traces.filter([*KEYS, *metrics]).assign(is_after=traces[column] == after)

    task_tables = {task: [rows] for task, rows in sides.groupby("task", sort=False)}
    if mean and task_tables:
        task_tables[MEAN] = [rows for (rows,) in task_tables.values()]
    rows = []
    for task, tables in task_tables.items():
        rows += [{"task": task, "metric": metric, **_estimate_change(tables, metric)} for metric in metrics]
    return pd.DataFrame(rows, columns=["task", "metric", "before", "after", "change", "low", "high", "covers"])


def _estimate_change(task_tables: list[pd.DataFrame], metric: str) -> dict[str, Any]:
    tables, before_means, after_means = [], [], []
    for rows in task_tables:
        rows = _select_shared_seeds(rows[rows[metric].notna()])
        values = rows[metric].astype(float)
        by_side = values.groupby(rows.is_after)
        influence = (values - by_side.transform("mean")) / by_side.transform("count") / len(task_tables)
        tables.append(rows.assign(influence=influence.where(rows.is_after, -influence)))
        before_means.append(values[~rows.is_after].mean())
        after_means.append(values[rows.is_after].mean())

    table, before, after = pd.concat(tables), float(np.mean(before_means)), float(np.mean(after_means))
    change = estimate_from_influence(after - before, table, table.influence)
    if change.high - change.low < 1e-12 and table[metric].isin([0, 1]).all():
        # Every sampled question changed identically, but an unsampled one might not.
        margin = estimate_binomial(0, table.question.nunique()).high
        change = change._replace(low=change.value - margin, high=change.value + margin)
    return {"before": before, "after": after, **_clip_change(change, metric, table).to_columns("change")}


def _clip_change(change: Estimate, metric: str, traces: pd.DataFrame) -> Estimate:
    minimum, maximum = get_range(metric, traces)
    return change.clip(minimum - maximum, maximum - minimum)


def _select_shared_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the seeds that both sides have. Sides with no seed in common are paired in sorted order."""
    before, after = sorted(set(rows.seed[~rows.is_after])), sorted(set(rows.seed[rows.is_after]))
    if not before or not after or before == after:
        return rows
    if not set(before) & set(after):
        rows = rows.assign(seed=rows.seed.where(~rows.is_after, rows.seed.map(dict(zip(after, before)))))
    return rows[rows.seed.isin(set(rows.seed[~rows.is_after]) & set(rows.seed[rows.is_after]))]


def against(traces: pd.DataFrame, baseline: str, metrics: Sequence[str] | None = None) -> pd.DataFrame:
    """Compare each condition with a baseline, for each task and for the mean over tasks.

    Args:
        traces: The traces of one step.
        baseline: Its name in the `condition` column.
        metrics: The default is all that the table has.

    Returns:
        The columns of `compare_paired`, with `condition`, and with `baseline` and `value` for the two sides.

    Example:
        against(results.traces.query("step == 40"), "outcome")
    """
    tables = []
    for condition in traces.condition.unique():
        if condition != baseline:
            table = compare_paired(traces, "condition", baseline, condition, metrics, mean=True)
            table.insert(0, "condition", condition)
            tables.append(table.rename(columns={"before": "baseline", "after": "value"}))
    return pd.concat(tables, ignore_index=True)


def overall(effects: pd.DataFrame, **values: Any) -> Estimate:
    """Select one mean over tasks.

    Args:
        effects: A table from `compare_paired` or `against`.
        values: The values of the columns that identify the row.

    Returns:
        Its change, which is NaN if there is no such row.

    Example:
        overall(effects, condition="cir_1.0", metric="cir").text()
    """
    rows = effects[effects.task == MEAN]
    for column, value in values.items():
        rows = rows[rows[column] == value]
    if len(rows) > 1:
        raise ValueError(f"{len(rows)} rows have {values}. Name more columns.")
    return Estimate.from_row(rows.iloc[0], "change") if len(rows) else Estimate()


def format_table(
    effects: pd.DataFrame, rows: str | list[str], columns: str = "metric", value: str = "change"
) -> pd.DataFrame:
    """Pivot `effects` for display, with each value and its interval in one cell."""
    estimates = [Estimate.from_row(row, value)._replace(covers="") for _, row in effects.iterrows()]
    texts = [estimate.text(signed=value == "change", digits=2) for estimate in estimates]
    return effects.assign(text=texts).pivot_table("text", rows, columns, aggfunc="first", sort=False)


def estimate_levels(traces: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return each condition's mean over tasks, with its interval. `traces` must have one step."""
    rows = []
    for condition, table in traces.reset_index(drop=True).groupby("condition", sort=False):
        for metric in metrics:
            rows.append({"condition": condition, "metric": metric, **_estimate_level(table, metric).to_columns()})
    return pd.DataFrame(rows, columns=["condition", "metric", "value", "low", "high", "covers"])


def _estimate_level(traces: pd.DataFrame, metric: str) -> Estimate:
    rows, task_count = traces[traces[metric].notna()], traces.task.nunique()
    if rows.task.nunique() < task_count:
        return Estimate()
    values = rows[metric].astype(float)
    by_task = values.groupby(rows.task)
    influence = (values - by_task.transform("mean")) / by_task.transform("count") / task_count
    return constrain_interval(estimate_from_influence(by_task.mean().mean(), rows, influence), rows, metric)


def compare_at_equal_length(traces: pd.DataFrame, baseline: str, condition: str, metric: str) -> dict[str, Any]:
    """Return `condition` minus `baseline`, stratified by task and by length in bins that are 10% wide.

    It is a regression on the condition with an intercept for each stratum, which gives Mantel-Haenszel weights.
    `matched` is the proportion of the condition's traces whose stratum also has one of the baseline's.
    """
    rows = traces[traces.condition.isin([baseline, condition])].dropna(subset=[metric, "length"])
    rows = rows.reset_index(drop=True)
    strata = [rows.task, np.floor(np.log1p(rows.length.astype(float)) / math.log(1.1))]
    treated, values = (rows.condition == condition).astype(float), rows[metric].astype(float)
    x = treated - treated.groupby(strata).transform("mean")
    y = values - values.groupby(strata).transform("mean")

    estimate = Estimate()
    if x.any():
        change = (x * y).sum() / (x**2).sum()
        estimate = _clip_change(
            estimate_from_influence(change, rows, x * (y - change * x) / (x**2).sum()), metric, rows
        )
    return estimate.to_columns("change") | {"matched": (x[treated == 1] > 0).mean()}


def count_directions(changes: pd.DataFrame) -> pd.DataFrame:
    """Count the tasks that rose and fell, by the sign of the change and by whether its interval excludes 0."""
    flags = {
        "tasks": changes.change.notna(),
        "rose_by_sign": changes.change > 0,
        "fell_by_sign": changes.change < 0,
        "rose_by_interval": changes.low > 0,
        "fell_by_interval": changes.high < 0,
    }
    return pd.DataFrame(flags).groupby(changes.metric, sort=False).sum().reset_index()
