"""Means and differences with 95% intervals, from tables that have a row for each trace."""

from cotlab.stats.comparisons import (
    MEAN,
    against,
    compare_at_equal_length,
    compare_paired,
    count_directions,
    estimate_levels,
    format_table,
    overall,
)
from cotlab.stats.estimate import Estimate, estimate_mean, estimate_proportion, format_interval, get_range
from cotlab.stats.summaries import (
    BASELINES,
    COLUMNS,
    METRICS,
    add_baselines,
    count_missing,
    list_metrics,
    summarize,
    tabulate_learning,
    typical_question,
)

__all__ = [
    "BASELINES",
    "COLUMNS",
    "MEAN",
    "METRICS",
    "Estimate",
    "add_baselines",
    "against",
    "compare_at_equal_length",
    "compare_paired",
    "count_directions",
    "count_missing",
    "estimate_levels",
    "estimate_mean",
    "estimate_proportion",
    "format_interval",
    "format_table",
    "get_range",
    "list_metrics",
    "overall",
    "summarize",
    "tabulate_learning",
    "typical_question",
]
