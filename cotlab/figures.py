"""Figures that fit a paper's page. The plots that are specific to the papers are in notebooks/experiments."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, cast

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cotlab.stats import add_baselines, estimate_mean, get_range

PALETTE = sns.color_palette("colorblind")
RISE, FALL, GREY = PALETTE[0], PALETTE[3], "0.45"
MARKERS = "osD^vP<>Xp*h"
STYLE: Any = {
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "axes.labelsize": 8.5,
    "axes.titlesize": 8.5,
    "figure.dpi": 120,
    "legend.fontsize": 8,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # a model's $ is a dollar sign
}
WIDTH = 7.0  # inches, the width of a paper's text
FOOTER_CHARACTERS_PER_INCH = 18
CONDITIONS = {
    "outcome": "Outcome only",
    "direct": "No reasoning",
    "base": "Before RL",
    "grpo": "GRPO",
    "dr_grpo": "Dr. GRPO",
    "cros": "CRoS",
    "cir_correct": "CIR, if right",
    "sr_correct": "SR, if right",
    "early_answering": "Early Answering",
    "adding_mistakes": "Adding Mistakes",
}
# These conditions end in a number, as in `cir_1.0`.
SWEEPS = {
    "sft": "SFT on {:g}",
    "vague": "SFT on {:g} vague",
    "cir": "CIR reward, β = {:g}",
    "sr": "SR reward, α = {:g}",
}


class _Labels(dict[str, str]):
    def __missing__(self, name: str) -> str:
        from cotlab.metrics.registry import METRICS  # imported late, because it needs torch

        return METRICS[name].label if name in METRICS else name.replace("_", " ").capitalize()


LABELS = _Labels(accuracy="Accuracy", correct="Accuracy", mean_accuracy="Accuracy")  # by the name of any metric


def _with_style[**P](plot: Callable[P, Figure]) -> Callable[P, Figure]:
    return cast(Any, plt.rc_context(STYLE))(plot)  # matplotlib's stubs omit that it is a decorator


def apply_style() -> None:
    sns.set_theme(context="paper", style="ticks", palette=PALETTE, font="DejaVu Sans", rc=STYLE)


def add_footer(figure: Figure, text: str) -> None:
    width = int(figure.get_figwidth() * FOOTER_CHARACTERS_PER_INCH)  # matplotlib's own wrapping parses dollar signs
    figure.supxlabel(textwrap.fill(" ".join(text.split()), width), size=7, color="0.3", parse_math=False)


def format_condition(name: object) -> str:
    """Return a condition's label, such as "CIR reward, β = 1" for `cir_1.0`. An unknown name is unchanged."""
    match = re.fullmatch(rf"({'|'.join(SWEEPS)})_(\d+(?:\.\d+)?)", str(name))
    label = SWEEPS[match[1]].format(float(match[2])) if match else CONDITIONS.get(str(name), str(name))
    return f"\N{ZERO WIDTH SPACE}{label}" if label.startswith("_") else label  # matplotlib hides "_label"


def grid(rows: int, columns: int, height: float, width: float = WIDTH, **options: Any) -> tuple[Figure, Any]:
    """Return a figure, and its axes as an array [row, column]. Sizes are in inches. `options` go to `plt.subplots`."""
    return plt.subplots(rows, columns, figsize=(width, height), squeeze=False, **options)


def colours(names: Sequence[str], baseline: str | None = None, first: Sequence[str] = ()) -> dict[str, Any]:
    """Assign a colour to each name.

    Args:
        names: Such as the conditions, in order.
        baseline: The name that is drawn in black.
        first: Names that take the first colours, so that they keep them across figures.

    Returns:
        The colours by name.

    Example:
        palette = colours(["outcome", "brevity"], baseline="outcome")
    """
    coloured = [name for name in dict.fromkeys([*first, *names]) if name != baseline]
    palette = dict(zip(coloured, sns.color_palette("colorblind", len(coloured))))
    return {name: palette.get(name, "0.1") for name in names}


def one_legend(axes: Any, columns: int = 5) -> None:
    """Replace the legends of a grid of `axes` by one above it, with that many `columns`."""
    entries: dict[str, Any] = {}
    for ax in axes.flat:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles))
        if ax.get_legend():
            ax.get_legend().remove()
    axes.flat[0].figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)


def over_training(
    metrics: pd.DataFrame,
    metric: str,
    hue: str,
    ax: Axes,
    palette: Mapping[str, Any] | None = None,
    dashed: bool = False,
) -> Axes:
    """Plot the mean over tasks and seeds at each checkpoint, in a band from the lowest seed to the highest.

    Under the accuracy, a dotted line shows that of the best constant answer.

    Args:
        metrics: The table that `study.save_runs` returns.
        metric: Which of its metrics to draw.
        hue: The column that gets a line for each of its values, such as "condition".
        ax: Where to draw.
        palette: From `colours`.
        dashed: Draw dashed lines with no band, to overlay another metric's.

    Returns:
        `ax`.

    Example:
        over_training(metrics, "cir", "condition", plt.gca())
    """
    table = metrics[metrics.metric == metric].groupby([hue, "seed", "step"], sort=False).value.mean().reset_index()
    palette = palette or colours(list(table[hue].unique()))
    palette = {format_condition(name): colour for name, colour in palette.items()}
    table[hue] = table[hue].map(format_condition)
    sns.lineplot(
        table,
        x="step",
        y="value",
        hue=hue,
        hue_order=[name for name in palette if name in set(table[hue])],
        style=hue,
        palette=dict(palette),
        markers=False if dashed else dict(zip(palette, cycle(MARKERS))),
        dashes=dict.fromkeys(palette, (3, 2)) if dashed else False,
        errorbar=None if dashed else ("pi", 100),
        err_kws={"alpha": 0.12, "lw": 0},
        markeredgewidth=0,
        markersize=4,
        legend=not dashed,
        ax=ax,
    )
    if metric in ("accuracy", "mean_accuracy"):
        draw_constant_accuracy(metrics.value[metrics.metric == "constant_accuracy"].mean(), ax)
    _label_steps(ax, LABELS[metric])
    return ax


def draw_constant_accuracy(accuracy: float, ax: Axes) -> None:
    if pd.notna(accuracy):
        ax.axhline(accuracy, color=GREY, lw=1, ls=":", label="Best constant answer")


def _label_steps(ax: Axes, y_label: str) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 3, 5, 10]))
    ax.set(xlabel="RL step", ylabel=y_label)


def intervals(
    table: pd.DataFrame, y: str, ax: Axes, hue: str | None = None, palette: Any = None, x: str = "change"
) -> Axes:
    """Plot a point for each row, on a bar from its `low` to its `high`.

    Args:
        table: Such as that of `stats.against`, for one metric.
        y: The column that gets a line for each of its values.
        ax: Where to draw.
        hue: The column whose values share a line, each in its colour.
        palette: From `colours`.
        x: The column with the points.

    Returns:
        `ax`.

    Example:
        intervals(effects[effects.metric == "cir"], "task", plt.gca(), hue="condition")
    """
    positions = {name: index for index, name in enumerate(table[y].unique())}
    groups = list(table.groupby(hue, sort=False)) if hue else [(None, table)]
    palette = palette or dict(zip((name for name, _ in groups), cycle(PALETTE)))
    markers = dict(zip(palette, cycle(MARKERS)))
    spacing = 0.7 / len(groups) if len(table) > len(positions) else 0  # between rows that share a line
    for index, (name, rows) in enumerate(groups):
        heights = rows[y].map(positions) + (index - (len(groups) - 1) / 2) * spacing
        ax.hlines(heights, rows.low, rows.high, color=palette[name], lw=1.2)
        ax.plot(rows[x], heights, markers[name], color=palette[name], ms=4.5, label=format_condition(name))
    if x == "change":
        ax.axvline(0, color="0.3", lw=0.7, zorder=1)
    ax.set_yticks(list(positions.values()), [format_condition(name) for name in positions])
    ax.set_ylim(max(len(positions), 1) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.grid(axis="x", color="0.92")
    return ax


def _mark_missing(ax: Axes) -> None:
    ax.text(0.5, 0.5, "not measured", color=GREY, ha="center", transform=ax.transAxes)


@_with_style
def plot_run(traces: pd.DataFrame, log: pd.DataFrame) -> Figure:
    """Plot one run's held-out accuracy, CIR and SR at each checkpoint, with its training accuracy at each step."""
    metrics = [name for name in ("accuracy", "cir", "sr") if name in traces]
    figure, axes = grid(1, len(metrics), 2.4, width=WIDTH * (len(metrics) + 1) / 4)
    plt.close(figure)  # or Jupyter would show it twice
    axes[0, 0].plot(log.step, log.accuracy, color="0.75", lw=0.8)
    draw_constant_accuracy(add_baselines(traces).constant_accuracy.mean(), axes[0, 0])
    for ax, metric in zip(axes.flat, metrics):
        estimates = {step: estimate_mean(rows, metric) for step, rows in traces.groupby("step")}
        table = pd.DataFrame(list(estimates.values()), list(estimates))
        ax.plot(table.index, table.value, "o-", color=RISE, ms=4)
        ax.fill_between(table.index, table.low, table.high, color=RISE, alpha=0.15, lw=0)
        if table.value.isna().all():
            _mark_missing(ax)
        maximum = get_range(metric, traces)[1]
        ax.set_ylim(-0.03 * maximum, 1.03 * maximum)
        _label_steps(ax, "CIR (bits)" if metric == "cir" and maximum == 1 else LABELS[metric])
    lines = "Grey: training accuracy. Dotted: the best constant answer."
    add_footer(figure, f"Held-out questions, with 95% intervals over questions. {lines}")
    return figure


@_with_style
def plot_distributions(values: pd.DataFrame) -> Figure:
    """Plot a histogram of each column, with a line at its mean."""
    column_count = min(4, len(values.columns))
    row_count = math.ceil(len(values.columns) / column_count)
    figure = Figure(figsize=(2.6 * column_count + 0.4, 2.3 * row_count))
    for index, label in enumerate(values, 1):
        ax, measured = figure.add_subplot(row_count, column_count, index), values[label].dropna()
        if measured.empty:
            _mark_missing(ax)
        elif measured.isin([0, 1]).all():
            sns.histplot(measured, discrete=True, binrange=(0, 1), shrink=0.6, color=RISE, ax=ax).set_xticks([0, 1])
        else:
            sns.histplot(measured, bins=15, color=RISE, ax=ax)
        ax.axvline(measured.mean(), color="0.1", lw=1, ls="--")
        ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        ax.set(xlabel=label, ylabel="Traces")
    add_footer(figure, "The dashed line is the mean.")
    return figure


@_with_style
def plot_differences(table: pd.DataFrame) -> Figure:
    """Plot `cotlab.compare`'s table. Each metric has its own axis, because their units differ."""
    figure = Figure(figsize=(6.5, 0.8 + 0.75 * len(table)))
    for ax, (_, row) in zip(figure.subplots(len(table), squeeze=False).flat, table.iterrows()):
        means = f"{row.a:.3f} in a, {row.b:.3f} in b" if row.questions else "not measured"
        name = f"{row.group}: {LABELS[row.metric]}" if "group" in row else LABELS[row.metric]
        intervals(pd.DataFrame([row]).assign(label=f"{name}\n{means}"), "label", ax)
        limit = 1.1 * max(1e-3, *row[["change", "low", "high"]].astype(float).abs().fillna(0))
        ax.set_xlim(-limit, limit)
    add_footer(figure, "b minus a, paired by question. Bars are 95% intervals.")
    return figure
