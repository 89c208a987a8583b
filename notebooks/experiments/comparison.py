"""Comparing the conditions of any grid with its baseline, which is its first condition."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from cotlab import figures, stats
from cotlab.study import say

from experiments.claims import Finding, Uninformative
from experiments.learning import find_learned_tasks

SWEEP_NAME = re.compile(r"(.+)_(\d+(?:\.\d+)?)")  # such as cir_0.8


def group_conditions(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names such as `cir_0.8` and `cir_1.0` by prefix, in increasing order. Any other name is its own group."""
    groups: dict[str, list[tuple[float, str]]] = {}
    for name in names:
        prefix, number = match.groups() if (match := SWEEP_NAME.fullmatch(name)) else (name, 0)
        groups.setdefault(prefix, []).append((float(number), name))
    return {prefix: [name for _, name in sorted(members)] for prefix, members in groups.items()}


def estimate_effect(final: pd.DataFrame, baseline: str, condition: str, metric: str) -> Finding:
    """Return `condition` minus `baseline` as a mean over tasks. For accuracy, one of the two must learn the task."""
    rows = final[final.condition.isin([baseline, condition])]
    if rows.condition.nunique() < 2:
        return f"the grid does not have both {baseline} and {condition}"

    def compare_rows(rows: pd.DataFrame) -> stats.Estimate:
        return stats.overall(stats.compare_paired(rows, "condition", baseline, condition, [metric], mean=True))

    if metric not in ("accuracy", "mean_accuracy"):
        return compare_rows(rows)
    is_learned = find_learned_tasks(rows)
    if not is_learned.any():
        return Uninformative(compare_rows(rows), "neither condition learns any task")
    return compare_rows(rows[rows.task.map(is_learned)])


def estimate_largest(final: pd.DataFrame, prefix: str, metric: str) -> Finding:
    """Return the effect of the largest of the conditions `prefix`_<number>, against outcomes alone."""
    names = group_conditions(final.condition.unique()).get(prefix)
    return estimate_effect(final, "outcome", names[-1], metric) if names else f"the grid has no {prefix}_<number>"


def estimate_trend(final: pd.DataFrame, prefix: str, metric: str) -> Finding:
    """Return the largest of the conditions `prefix`_<number> minus the smallest."""
    names = group_conditions(final.condition.unique()).get(prefix, [])
    if len(names) < 2:
        return f"the grid has fewer than two conditions {prefix}_<number>"
    return estimate_effect(final, names[0], names[-1], metric)


def plot_training(metrics: pd.DataFrame, plotted: Sequence[str], rows: Mapping[str, Sequence[str]]) -> Figure:
    """Plot each metric in `plotted` over training. `rows` maps each row's title to its conditions."""
    palette = get_palette(metrics.condition.unique())
    figure, axes = figures.grid(len(rows), len(plotted), 1.1 + 1.7 * len(rows), sharex=True, sharey="col")
    for row_axes, (title, names) in zip(axes, rows.items()):
        for ax, metric in zip(row_axes, plotted):
            figures.over_training(metrics[metrics.condition.isin(names)], metric, "condition", ax, palette)
        row_axes[0].set_title(title, loc="left")
    figures.one_legend(axes, columns=3)
    return figure


def plot_effects(effects: pd.DataFrame, plotted: Sequence[str], baseline: str) -> Figure:
    """Plot `stats.against`'s table, with a line for each task."""
    palette = get_palette([baseline, *effects.condition.unique()])
    height = 1.3 + 0.12 * len(palette) * effects.task.nunique()
    figure, axes = figures.grid(1, len(plotted), height, sharey=True)
    for ax, metric in zip(axes.flat, plotted):
        figures.intervals(effects[effects.metric == metric], "task", ax, "condition", palette)
        ax.set(xlabel=f"{figures.LABELS[metric]}, minus\n{figures.format_condition(baseline)}")
    figures.one_legend(axes, columns=4)
    return figure


def get_palette(names: Iterable[str]) -> dict[str, Any]:
    """The colours follow the sorted names, so that they do not depend on the order of a table."""
    names = list(names)
    return figures.colours(names, "outcome", first=sorted(names))


def describe_effects(effects: pd.DataFrame, plotted: Sequence[str]) -> None:
    """Display a sentence for each condition in `stats.against`'s table. A direction needs an interval without 0."""
    for condition in effects.condition.unique():
        clauses = []
        for metric in plotted:
            change = stats.overall(effects, condition=condition, metric=metric)
            direction = "is higher" if change.low > 0 else "is lower" if change.high < 0 else "does not clearly differ"
            label = figures.LABELS[metric].partition(" (")[0]
            clauses.append(f"{label} {direction}, {change.text(signed=True, digits=2)}.")
        say(f"{figures.format_condition(condition)}: {' '.join(clauses)}")
