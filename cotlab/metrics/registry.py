"""The built-in metrics, by name. To add one, define its `Metric` in this package and list it here."""

from collections.abc import Callable, Iterable
from typing import Any

from cotlab.metrics import cir, cros, descriptive, interventions, sr, sr_minus
from cotlab.metrics.base import Metric, metric
from cotlab.utils import validate_names

METRICS = {
    item.name: item
    for item in (
        cir.METRIC,
        sr.METRIC,
        sr.STRICT,
        sr.SOFT,
        sr_minus.METRIC,
        cros.METRIC,
        cros.LAST_HELD,
        interventions.EARLY_ANSWERING,
        interventions.ADDING_MISTAKES,
        *descriptive.METRICS,
    )
}
RESERVED_COLUMNS = {"question", "prompt", "completion", "reasoning", "answer", "gold", "status", "correct", "accuracy"}
RESERVED_COLUMNS |= {
    "readable",
    "cut_off",
    "difficulty",
    "task",
    "condition",
    "seed",
    "step",
    "model",
    "algorithm",
    "run",
}

type MetricLike = str | Metric | Callable[..., Any]


def get_metrics(requested: MetricLike | Iterable[MetricLike]) -> list[Metric]:
    """Resolve names, a comma-separated string of names, or user-defined functions."""
    if isinstance(requested, str):
        requested = [name.strip() for name in requested.split(",")]
    elif callable(requested):
        requested = [requested]
    metrics: dict[str, Metric] = {}
    for item in requested:
        if isinstance(item, str):
            validate_names([item], METRICS, "metric")
            item = METRICS[item]
        elif not isinstance(item, Metric):
            item = metric(item)
        if item.name in RESERVED_COLUMNS or metrics.setdefault(item.name, item) != item:
            raise ValueError(f"A column is called {item.name} already. Give your metric another name.")
    return list(metrics.values())


def deduplicate_metrics(metrics: Iterable[Metric]) -> list[Metric]:
    """Keep one of each set of metrics that a single function computes together, such as SR and strict SR."""
    return list({item.columns: item for item in metrics}.values())
