"""A metric: a function over rollouts, with its columns, its required models and its label."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from cotlab.metrics.context import ROLES, ModelContext
from cotlab.rollouts import Rollout
from cotlab.utils import validate_names


@dataclass(frozen=True)
class Metric:
    """Create one with the `metric` decorator."""

    name: str  # of its column
    function: Callable[..., Sequence[Any]]
    label: str  # in figures
    columns: tuple[str, ...]  # the values that `function` returns for a rollout, before any reason
    variant: str = ""  # a description for summaries, which may refer to roles in braces
    meaning: str = ""  # how to interpret its values, for summaries
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # keyword arguments, or sources of roles

    @cached_property
    def required_models(self) -> list[str]:
        """The parameters of `function` after the rollouts that are roles or have no default."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        return [item.name for item in parameters if item.name in ROLES or item.default is inspect.Parameter.empty]

    @property
    def is_builtin(self) -> bool:
        return getattr(self.function, "__module__", "").startswith("cotlab.metrics.")

    @property
    def reason_column(self) -> str:
        """The column that explains a NaN. Metrics that one function computes together share it."""
        return f"{self.columns[0]}_reason"

    def __call__(self, *arguments: Any, **options: Any) -> Sequence[Any]:
        return self.function(*arguments, **options)

    def with_options(self, **options: Any) -> Metric:
        """Return a copy that passes `options` to its function, such as `shuffles=6` or `corrupter="frozen"`."""
        return replace(self, options={**self.options, **options})

    def get_config(self, context: ModelContext) -> list[Any] | None:
        """Return what determines the values of a built-in metric, as JSON, or None if a model has no version."""
        context = context.with_options(self.options)
        versions = {role: context.get_version(role) for role in self.required_models}
        options = {name: value for name, value in self.options.items() if name not in ROLES}
        return None if None in versions.values() else [self.function.__name__, self.columns, options, versions]

    def compute(self, rollouts: Sequence[Rollout], context: ModelContext) -> pd.DataFrame:
        """Return a row for each rollout. One without a trace gets NaN with the reason."""
        distinct = list(dict.fromkeys(rollout for rollout in rollouts if rollout.trace and not rollout.direct))
        results: Sequence[Any] = []
        if distinct:
            models = {role: context.with_options(self.options).get(role) for role in self.required_models}
            results = list(self.function(distinct, **{**self.options, **models}))
        if len(results) != len(distinct):
            raise ValueError(f"The metric {self.name} must return one value for each of {len(distinct)} rollouts.")

        rows = dict(zip(distinct, map(self._to_row, results)))
        reasons = ["a direct answer has no trace" if rollout.direct else rollout.status for rollout in rollouts]
        return self._to_table([rows.get(rollout) or self._to_nan_row(text) for rollout, text in zip(rollouts, reasons)])

    def create_nan_table(self, row_count: int, reason: str) -> pd.DataFrame:
        return self._to_table([self._to_nan_row(reason)] * row_count)

    def _to_table(self, rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
        table = pd.DataFrame(rows, columns=[*self.columns, self.reason_column])
        return table.astype({self.name: float, self.reason_column: "str"})

    def _to_nan_row(self, reason: str) -> list[Any]:
        return [*[math.nan] * len(self.columns), reason]

    def _to_row(self, result: Any) -> list[Any]:
        values = list(result) if isinstance(result, tuple) else [result]
        reason = values.pop() if len(values) > len(self.columns) else ""
        return [*values, reason or ("the metric gave no value" if pd.isna(values[0]) else "")]


def metric(function: Callable[..., Sequence[Any]]) -> Metric:
    """Turn a function into a metric, which works in `score`, at every checkpoint of a run, and as a reward.

    Args:
        function: Takes a list of `Rollout`s, each of which has a trace, and returns a number for each. Where there is
            no value, it returns None or (None, "the reason"). To receive a model, name it as a further parameter:
            `policy`, `frozen`, `tokenizer`, `verifier` or `judge`.

    Returns:
        The metric, which is named after the function.

    Example:
        @metric
        def equations(rollouts):
            return [rollout.reasoning.count("=") for rollout in rollouts]
    """
    name = getattr(function, "__name__", type(function).__name__)
    result = Metric(name, function, label=name.replace("_", " ").capitalize(), columns=(name,), variant="user-defined")
    validate_names(result.required_models, ROLES, f"parameter of the metric {name}:")
    return result
