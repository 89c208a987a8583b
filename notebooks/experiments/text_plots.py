"""Questions and traces as panels of wrapped text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cotlab.figures import WIDTH, format_condition

CHARACTER_INCHES = 0.056
MARGIN_INCHES = 0.3  # of each panel


def plot_text_grid(rows: Sequence[Sequence[tuple[str, str]]], width: int | None = None, max_lines: int = 16) -> Figure:
    """Titled panels of text, each row as tall as its longest. By default they fill the width of a paper's text."""
    width = width or int((WIDTH / len(rows[0]) - MARGIN_INCHES) / CHARACTER_INCHES)
    heights = [max(len(_wrap_text(text, width, max_lines)) for _, text in row) + 1 for row in rows]
    size = (len(rows[0]) * (CHARACTER_INCHES * width + MARGIN_INCHES), 0.115 * sum(heights) + 0.45 * len(rows) + 0.35)
    figure, axes = plt.subplots(len(rows), len(rows[0]), figsize=size, height_ratios=heights, squeeze=False)
    for ax, (title, text) in zip(axes.flat, (panel for row in rows for panel in row)):
        plot_text(title, text, ax, width, max_lines)
    for ax in axes.flat[sum(map(len, rows)) :]:
        ax.set_axis_off()
    return figure


def plot_text(title: str, text: str, ax: Axes, width: int = 44, max_lines: int = 16) -> Axes:
    """Text as written, wrapped to `width`. Past `max_lines`, the middle is left out and says so."""
    position: dict[str, Any] = {
        "xy": (0, 1),
        "xycoords": "axes fraction",
        "xytext": (5, -5),
        "textcoords": "offset points",
    }
    ax.annotate(
        "\n".join(_wrap_text(text, width, max_lines)),
        **position,
        family="monospace",
        size=6.5,
        va="top",
        in_layout=False,
    )
    ax.set_title(title, loc="left", size=7.5)
    ax.set(xticks=[], yticks=[], facecolor="0.96")
    sns.despine(ax=ax, left=True, bottom=True)
    return ax


def describe_trace(label: str, row: Any) -> tuple[str, str]:
    """A title and a text for one row of a table of traces."""
    scores = ["right" if row.accuracy else "wrong"]
    for name, template in (("cir", "CIR {:.2f}"), ("sr", "SR {:.0f}")):
        if pd.notna(getattr(row, name, None)):
            scores.append(template.format(getattr(row, name)))
    return f"{format_condition(label)}\n{', '.join(scores)}", row.completion


def plot_traces(examples: Mapping[str, pd.DataFrame], column: str, names: Mapping[Any, str] | None = None) -> Figure:
    """A row for each example: its question, and then its traces side by side.

    Args:
        examples: By title, tables such as `stats.typical_question` returns.
        column: What tells an example's traces apart, such as "step" or "condition".
        names: Titles for that column's values.
    """
    rows = []
    for title, table in examples.items():
        labels = [(names or {}).get(value, value) for value in table[column]]
        rows.append([(title, table.question.iloc[0]), *map(describe_trace, labels, table.itertuples())])
    return plot_text_grid(rows)


def _wrap_text(text: str, width: int, max_lines: int) -> list[str]:
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    lines = [part for line in printable for part in textwrap.wrap(line, width) or [""]]
    half = (max_lines - 1) // 2
    if len(lines) > max_lines:
        return [*lines[:half], f"[{len(lines) - 2 * half} lines left out]", *lines[-half:]]
    return lines
