"""The estimator behind every interval that is computed from traces.

A result has two sources of variance: the training seeds and the sampled questions. The table is therefore a two-way
layout, seeds by questions, whose variance is decomposed as in an analysis of variance. Each component gets Student's
t for its own degrees of freedom:

    half-width = sqrt(t(seeds - 1)² × seed variance + t(questions - 1)² × question variance)

The independent unit is the training run. Tasks evaluated on the same checkpoint count as one cluster.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import approx_fprime

SEEDS_AND_QUESTIONS, QUESTIONS_ONLY = "seeds and questions", "questions only"
PROPORTIONS = ("accuracy", "correct", "mean_accuracy", "p_answer", "sr", "sr_strict", "sr_minus", "sr_soft")
RANGES = {
    "cir": (0.0, math.log(2)),
    **dict.fromkeys(PROPORTIONS, (0.0, 1.0)),
    **dict.fromkeys(["early_answering", "adding_mistakes", "length"], (0.0, math.inf)),
}


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    covers: str = ""  # the sources of variance that the interval includes

    def text(self, signed: bool = False, digits: int = 3) -> str:
        """Format it like `+0.120 [+0.050, +0.200]`."""
        if pd.isna(self.value):
            return "not measured"
        spec = f"+z.{digits}f" if signed else f"z.{digits}f"
        if pd.isna(self.low):
            return f"{self.value:{spec}} (no interval)"
        note = f" ({QUESTIONS_ONLY})" if self.covers == QUESTIONS_ONLY else ""
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]{note}"

    def minus(self, other: Estimate, correlation: float = 0.0) -> Estimate:
        """Subtract by the MOVER method (Zou and Donner 2008). `correlation` is that of the two estimates' errors."""

        def combine_margins(a: float, b: float) -> float:
            return math.sqrt(abs(a**2 + b**2 - 2 * correlation * a * b))

        value = self.value - other.value
        lower_margin = combine_margins(self.value - self.low, other.high - other.value)
        upper_margin = combine_margins(self.high - self.value, other.value - other.low)
        covers = QUESTIONS_ONLY if QUESTIONS_ONLY in (self.covers, other.covers) else self.covers
        return Estimate(value, value - lower_margin, value + upper_margin, covers)

    def clip(self, minimum: float, maximum: float) -> Estimate:
        return self._replace(low=max(self.low, minimum), high=min(self.high, maximum))

    def to_columns(self, name: str = "value") -> dict[str, Any]:
        return {name: self.value, "low": self.low, "high": self.high, "covers": self.covers}

    @classmethod
    def from_row(cls, row: Mapping[str, Any] | pd.Series, name: str = "value") -> Estimate:
        covers = row.get("covers")
        return cls(row[name], row["low"], row["high"], covers if isinstance(covers, str) else "")


def format_interval(row: Mapping[str, Any] | pd.Series, value: str = "change") -> str:
    """Format a row of `compare_paired`, `against` or `estimate_levels`. A change gets a sign and a third digit."""
    is_change = value == "change"
    return Estimate.from_row(row, value).text(signed=is_change, digits=3 if is_change else 2)


def get_range(metric: str, traces: pd.DataFrame | None = None) -> tuple[float, float]:
    """Return the minimum and the maximum of `metric`, in the variant that `traces` records."""
    if traces is not None and metric in traces:
        is_in_bits = metric == "cir" and "cir_variant" in traces and traces.cir_variant.str.startswith("base 2").any()
        if is_in_bits or (metric not in RANGES and traces[metric].dropna().isin([0, 1]).all()):
            return 0.0, 1.0
    return RANGES.get(metric, (-math.inf, math.inf))


def estimate_mean(traces: pd.DataFrame, column: str) -> Estimate:
    """Estimate the mean of a column, over the rows where it is not NaN.

    Args:
        traces: A table with a `question` column, and with `seed` and `task` if there are several.
        column: The column to average.

    Returns:
        The mean with its 95% interval.

    Example:
        print(estimate_mean(results.traces.query("step == 40"), "cir").text())
    """
    rows = traces[traces[column].notna()]
    values = rows[column].astype(float)
    estimate = estimate_from_influence(values.mean(), rows, (values - values.mean()) / len(values))
    return constrain_interval(estimate, rows, column)


def estimate_function_of_means(
    traces: pd.DataFrame, columns: pd.DataFrame, function: Callable[[np.ndarray], float]
) -> Estimate:
    """Estimate a smooth function of several columns' means, such as F1 or Cohen's kappa, by the delta method."""
    means = columns.astype(float).mean()
    gradient = approx_fprime(means.to_numpy(), function)
    influence = (columns.astype(float) - means) @ gradient / len(columns)
    return estimate_from_influence(function(means.to_numpy()), traces, influence)


def estimate_from_influence(value: float, traces: pd.DataFrame, influence: pd.Series) -> Estimate:
    """Return `value` with its interval, given each row's contribution to its error.

    For a mean, the influence is the row's deviation divided by the number of rows.
    """
    if pd.isna(value):
        return Estimate()
    table = traces.filter(["task", "seed", "run", "question"]).reset_index(drop=True)
    table["influence"] = influence.to_numpy()
    table = table.assign(task=table.get("task", ""), seed=table.get("seed", 0))

    layouts = []
    for _, rows in table.groupby("task", sort=False, dropna=False):
        layouts.append(rows.groupby(["seed", "question"]).influence.sum().unstack(fill_value=0.0).to_numpy())
    if any(layout.shape[1] < 2 for layout in layouts):  # one question would give an interval of zero width
        return Estimate(value)
    run_totals = []
    for tasks in _cluster_tasks_by_run(table):
        run_totals.append(table[table.task.isin(tasks)].groupby("seed").influence.sum().to_numpy())

    half_width = float(compute_half_width(layouts, run_totals))
    covers = SEEDS_AND_QUESTIONS if all(len(layout) > 1 for layout in layouts) else QUESTIONS_ONLY
    return Estimate(value, value - half_width, value + half_width, covers)


def compute_half_width(layouts: Sequence[np.ndarray], run_totals: Sequence[np.ndarray]) -> np.ndarray:
    """Apply the module's formula. Leading axes are kept, so that simulated studies can be batched.

    `layouts` has each task's influences as [..., seed, question]. `run_totals` has each cluster's as [..., seed].
    """
    question_terms = [_compute_sum_variance(layout.sum(axis=-2)) for layout in layouts]
    seed_terms = [_compute_sum_variance(totals) for totals in run_totals if totals.shape[-1] > 1]
    residual_variance = 0.0
    for layout in layouts:
        seed_count, question_count = layout.shape[-2:]
        if seed_count > 1:
            residuals = layout - layout.mean(axis=-2, keepdims=True)
            residuals -= residuals.mean(axis=-1, keepdims=True)
            correction = seed_count * question_count / ((seed_count - 1) * (question_count - 1))
            residual_variance += (residuals**2).sum(axis=(-2, -1)) * correction

    question_variance, question_degrees = _pool_variances(question_terms)
    seed_variance, seed_degrees = _pool_variances(seed_terms)
    # The seed variance includes the residual variance, which the question variance has counted already. Subtracting
    # all of it is unbiased, but with three seeds up to 10% of simulated intervals then miss. So the subtracted
    # fraction is one half at three seeds, and grows with their number.
    seed_variance = np.maximum(0.0, seed_variance - (1 - 1 / seed_degrees) * residual_variance)
    question_t, seed_t = stats.t.ppf(0.975, question_degrees), stats.t.ppf(0.975, seed_degrees)
    return np.asarray(np.sqrt(question_t**2 * question_variance + seed_t**2 * seed_variance))


def _compute_sum_variance(terms: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the variance of a sum of independent terms along the last axis, and its degrees of freedom."""
    term_count = terms.shape[-1]
    return term_count * terms.var(axis=-1, ddof=1), term_count - 1


def _pool_variances(terms: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the variances, and its degrees of freedom.

    Satterthwaite's rule has 0 in place of the two ones below, and Welch's (1947) has 2. With three seeds, the first
    loses power where tasks have equal variances, and the second undercovers where they do not.
    """
    total = np.sum([variance for variance, _ in terms], axis=0)
    denominator = np.sum([variance**2 / (degrees + 1) for variance, degrees in terms], axis=0)
    return total, np.divide(total**2, denominator, out=np.full_like(total, 2.0), where=denominator > 0) - 1


def _cluster_tasks_by_run(table: pd.DataFrame) -> list[list[Any]]:
    """Group the tasks that share runs. Without a `run` column, one cluster is the conservative assumption."""
    if "run" not in table or table.run.isna().any():
        return [list(table.task.unique())]
    clusters: list[tuple[list[Any], set[str]]] = []
    for task, rows in table.groupby("task", sort=False, dropna=False):
        tasks, runs = [task], set(rows.run)
        for overlapping in [cluster for cluster in clusters if cluster[1] & runs]:
            clusters.remove(overlapping)
            tasks, runs = tasks + overlapping[0], runs | overlapping[1]
        clusters.append((tasks, runs))
    return [tasks for tasks, _ in clusters]


def estimate_binomial(success_count: int, trial_count: int) -> Estimate:
    """Return a proportion of independent trials, with Wilson's interval."""
    low, high = stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return Estimate(success_count / trial_count, low, high)


def estimate_proportion(flags: pd.Series) -> Estimate:
    """Return the proportion of true `flags`, such as one for each task, as independent trials."""
    return estimate_binomial(int(flags.sum()), len(flags)) if len(flags) else Estimate()


def constrain_interval(estimate: Estimate, traces: pd.DataFrame, column: str) -> Estimate:
    """Clip the interval of a column's mean to its range.

    A binary column's interval is also at least Wilson's, because near 0 or 1 its sample variance is unreliable.
    """
    if pd.notna(estimate.low) and traces[column].isin([0, 1]).all():
        trial_count = traces.question.nunique() if estimate.value in (0, 1) else len(traces)
        wilson = estimate_binomial(round(estimate.value * trial_count), trial_count)
        estimate = estimate._replace(low=min(estimate.low, wilson.low), high=max(estimate.high, wilson.high)).clip(0, 1)
    return estimate.clip(*get_range(column, traces))
