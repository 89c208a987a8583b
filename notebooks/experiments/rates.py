"""Rates, with the counts behind them. One that rests on too few cases is NaN, and says so."""

from typing import Any

import numpy as np
import pandas as pd

from cotlab.stats.estimate import Estimate, estimate_function_of_means, estimate_mean

from experiments.association import clip_or_drop

MIN_CASES = 20


def estimate_rate(traces: pd.DataFrame, column: str) -> dict[str, Any]:
    """Estimate the mean of a column of zeros and ones, or of differences between two such. Questions may recur."""
    count, case_count = int(traces[column].sum()), int(traces[column].count())
    return _create_row(estimate_mean(traces, column) if case_count >= MIN_CASES else None, count, case_count)


def estimate_f1(traces: pd.DataFrame, prediction: str, label: str) -> dict[str, Any]:
    """Estimate the F1 of two binary columns. `count` and `cases` are those of recall."""
    rows = traces[traces[prediction].notna()]
    predicted, actual = rows[prediction].astype(bool), rows[label].astype(bool)
    cells = pd.DataFrame({"hit": predicted & actual, "error": predicted != actual})

    def compute_f1(means: np.ndarray) -> float:
        hits, errors = means
        return float(2 * hits / (2 * hits + errors))

    estimate = (
        clip_or_drop(estimate_function_of_means(rows, cells, compute_f1), 0, 1) if actual.sum() >= MIN_CASES else None
    )
    return _create_row(estimate, int(cells.hit.sum()), int(actual.sum()))


def format_rate(row: pd.Series | dict[str, Any]) -> str:
    return f"{row['note'] or Estimate.from_row(row).text(digits=2)} ({row['count']} of {row['cases']})"


def _create_row(estimate: Estimate | None, count: int, case_count: int) -> dict[str, Any]:
    note = "too few cases" if estimate is None else ""
    return (estimate or Estimate()).to_columns() | {"count": count, "cases": case_count, "note": note}
