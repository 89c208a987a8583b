"""The plots of the papers' figures. Most take a table and axes, and return the axes."""

import math
from collections.abc import Mapping
from itertools import cycle, product
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from cotlab.figures import FALL, GREY, LABELS, MARKERS, RISE, add_footer, colours, format_condition, grid
from cotlab.stats import get_range

VERDICT_COLOURS = {"reproduced": "#1b7837", "contradicted": "#b2182b", "not run": "0.65"}
LABEL_ID = "point label"
# Candidate offsets of a point's label, in points, sorted by distance.
LABEL_OFFSETS = sorted(product((4, -4, 20, -20, 45, -45), range(-60, 61, 4)), key=lambda offset: math.hypot(*offset))


def plot_arrows(changes: pd.DataFrame, metric: str, ax: Axes) -> Axes:
    """An arrow from before to after for each task, sorted by where it starts. Takes `stats.compare_paired`'s table."""
    table = changes[changes.metric == metric].sort_values("before").reset_index(drop=True)
    for y, row in table.iterrows():
        if pd.isna(row.change):
            ax.text(0.02, y, "not measured", color=GREY, va="center", transform=ax.get_yaxis_transform())
            continue
        colour, marker = GREY, "|"
        if row.change:
            colour, marker = (RISE, ">") if row.change > 0 else (FALL, "<")
        ax.plot(
            np.clip([row.before + row.low, row.before + row.high], *get_range(metric)),
            [y, y],
            color=colour,
            alpha=0.2,
            lw=7,
            solid_capstyle="butt",
        )
        ax.plot([row.before, row.after], [y, y], color=colour, lw=1.3)
        ax.plot(row.before, y, "o", color=GREY, mfc="white", ms=4.5)
        ax.plot(row.after, y, marker, color=colour, ms=5.5)
    ax.set_yticks(table.index, table.task)
    ax.set(xlabel=LABELS[metric], ylim=(-0.6, len(table) - 0.4))
    ax.update_datalim([(0, 0)])
    ax.autoscale_view(scaley=False)
    ax.grid(axis="x", color="0.92")
    return ax


def create_arrow_legend() -> list[Line2D]:
    return [
        Line2D([], [], marker="o", color=GREY, mfc="white", ls="", label="before RL"),
        Line2D([], [], marker=">", color=RISE, label="after: rose"),
        Line2D([], [], marker="<", color=FALL, label="after: fell"),
        Line2D([], [], color=GREY, alpha=0.25, lw=7, solid_capstyle="butt", label="95% interval of the change"),
    ]


def plot_against_accuracy(changes: pd.DataFrame, metric: str, correlation: Mapping[str, Any], ax: Axes) -> Axes:
    """Each task's change in `metric` against its change in accuracy, with both intervals."""
    x, y = (changes[changes.metric == name].set_index("task") for name in ("accuracy", metric))
    ax.axhline(0, color="0.3", lw=0.7)
    ax.hlines(y.change, x.low, x.high, color="0.85", lw=0.7, zorder=1)
    ax.vlines(x.change, y.low, y.high, color="0.85", lw=0.7, zorder=1)
    plot_tasks(x.change, y.change, ax)
    title = correlation["reason"] or "ρ = {rho:z.2f} [{low:z.2f}, {high:z.2f}]".format(**correlation)
    ax.set(
        xlabel="Gain in accuracy above a constant answer",
        ylabel=f"Change in {LABELS[metric]}",
        title=f"Spearman: {title}",
    )
    return ax


def plot_curves(table: pd.DataFrame, x: str, hue: str, ax: Axes, palette: Any = None, bands: bool = True) -> Axes:
    """`value` against `x` for each `hue`, in a band from `low` to `high`."""
    palette = palette or colours(list(table[hue].unique()))
    markers = dict(zip(palette, cycle(MARKERS)))
    for name, rows in table.groupby(hue, sort=False):
        ax.plot(rows[x], rows.value, marker=markers[name], ms=4, color=palette[name], label=format_condition(name))
        if bands:
            ax.fill_between(rows[x], rows.low, rows.high, color=palette[name], alpha=0.15, lw=0)
    return ax


def plot_heatmap(values: pd.DataFrame, ax: Axes, template: str = "{:z.2f}", **options: Any) -> Axes:
    """Each number on a colour for that same number. Columns are metrics. What was not measured gets a dash."""
    texts = values.astype(float).map(template.format)
    names = [LABELS[name].partition(" (")[0].replace(" ", "\n", "SR" not in LABELS[name]) for name in values]
    labels = {"xticklabels": names, "yticklabels": [format_condition(name) for name in values.index]}
    sns.heatmap(values.astype(float), annot=texts, fmt="", annot_kws={"size": 7.5}, lw=1, ax=ax, **labels, **options)
    for row, column in zip(*values.isna().to_numpy().nonzero()):
        ax.text(column + 0.5, row + 0.5, "–", ha="center", va="center", color=GREY)
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelrotation=0)
    ax.set(xlabel="", ylabel="")
    return ax


def plot_tasks(x: pd.Series, y: pd.Series, ax: Axes) -> Axes:
    """A point for each task, with its name beside it."""
    points = pd.DataFrame({"x": x, "y": y}).dropna().astype(float)
    ax.plot(points.x, points.y, "o", color=RISE, ms=4, zorder=3)
    ax.margins(x=0.18, y=0.1)
    background = {"facecolor": "white", "linewidth": 0, "pad": 0, "alpha": 0.8}  # so that no line crosses a label
    for name, point in points.iterrows():
        position: Any = {"xy": (point.x, point.y), "xytext": (4, 0), "textcoords": "offset points"}
        ax.annotate(str(name), **position, size=6.5, bbox=background, gid=LABEL_ID, in_layout=False)
    return ax


def separate_labels(figure: Figure) -> None:
    """Move each label of `plot_tasks` to the nearest free position. Call it once the figure is complete."""
    labels: dict[Axes, list[Any]] = {
        ax: [text for text in ax.texts if text.get_gid() == LABEL_ID] for ax in figure.axes
    }
    if not any(labels.values()):
        return
    add_footer(figure, "-")  # reserves the line that `save_figure` will fill
    figure.draw_without_rendering()
    for ax, texts in labels.items():
        occupied = [Bbox([point, point]).padded(4) for point in (ax.transData.transform(text.xy) for text in texts)]
        for text in texts:
            for dx, dy in LABEL_OFFSETS:
                text.set(position=(dx, dy), ha="left" if dx > 0 else "right", va="center")
                box = text.get_window_extent()
                is_inside = ax.bbox.contains(box.x0, box.y0) and ax.bbox.padded(8).contains(box.x1, box.y1)
                if is_inside and not box.count_overlaps(occupied):
                    break
            occupied.append(box)
            if math.hypot(dx, dy) > 7:
                line = {"arrowstyle": "-", "color": "0.6", "lw": 0.5, "shrinkA": 0, "shrinkB": 2}
                ax.annotate("", text.xy, (dx, dy), textcoords="offset points", arrowprops=line, in_layout=False)


def plot_answer_curve(curve: Mapping[int, float], ax: Axes, label: str | None = None) -> Axes:
    """p_k against k. Takes the `curve` of a CIR result."""
    sns.lineplot(x=list(curve), y=list(curve.values()), marker="o", label=label, ax=ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Tokens of the trace kept, k", ylabel="Probability of the answer", ylim=(-0.03, 1.03))
    return ax


def plot_scorecard(scorecard: pd.DataFrame) -> Figure:
    """A line for each claim, on its own scale: its region, its estimate with the interval, and its verdict."""
    figure, ((ax,),) = grid(1, 1, 0.6 + 0.135 * len(scorecard))
    for y, (_, row) in enumerate(scorecard.iterrows()):
        numbers = row[["region_low", "region_high", "ours", "low", "high"]].astype(float)
        scaled = (numbers / (1.1 * max(1e-6, *numbers[np.isfinite(numbers)].abs()))).clip(-1, 1)
        ax.fill_between([scaled.region_low, scaled.region_high], y - 0.42, y + 0.42, color="#d9f0d3", lw=0)
        ax.vlines(0, y - 0.42, y + 0.42, color="0.4", lw=0.6)
        ax.hlines(y, scaled.low, scaled.high, color=RISE, lw=1)
        ax.plot(scaled.ours, y, "o", color=RISE, mfc="white" if row.verdict == "uninformative" else RISE, ms=3)
        text = f"{row.verdict}*" if row.by_construction and row.verdict != "not run" else row.verdict
        ax.text(1.1, y, text, size=6.5, va="center", color=VERDICT_COLOURS.get(row.verdict, "0.3"))
    ax.set_yticks(range(len(scorecard)), scorecard.claim + " (" + scorecard.source + ")", size=6.5)
    ax.set(xticks=[], xlim=(-1, 1.7), ylim=(len(scorecard) - 0.4, -0.6))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return figure
