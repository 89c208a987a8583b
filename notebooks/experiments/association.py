"""Association between two measurements: correlations across tasks, and agreement trace by trace."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from cotlab.stats.estimate import Estimate, estimate_function_of_means

MIN_TASKS = 4


def compute_spearman(x: pd.Series, y: pd.Series) -> dict[str, Any]:
    """Spearman's rho across tasks, with a permutation p-value and a 95% interval that takes each task as one draw."""
    return _compute_correlation(x, y, on_ranks=True)


def compute_pearson(x: pd.Series, y: pd.Series) -> dict[str, Any]:
    """Like `compute_spearman`, on the values and not their ranks."""
    return _compute_correlation(x, y, on_ranks=False)


def compare_spearman(a: pd.Series, b: pd.Series, shared: pd.Series) -> Estimate:
    """Return `a`'s correlation with `shared` minus `b`'s, across the same tasks, with Zou's (2007) interval."""
    table = pd.concat([a, b, shared], axis=1, keys=["a", "b", "shared"]).dropna()
    first, second = [Estimate.from_row(compute_spearman(table[name], table.shared), "rho") for name in ("a", "b")]
    if math.isnan(first.value - second.value):
        return Estimate()
    # The two correlations rest on the same tasks, so their errors are themselves correlated.
    r, s, correlation_ab = first.value, second.value, table.a.corr(table.b, method="spearman")
    covariance = (correlation_ab - r * s / 2) * (1 - r**2 - s**2 - correlation_ab**2) + correlation_ab**3
    scale = (1 - r**2) * (1 - s**2)
    return first.minus(second, correlation=float(np.clip(covariance / scale, -1, 1)) if scale > 1e-9 else 0.0)


def clip_or_drop(estimate: Estimate, minimum: float, maximum: float) -> Estimate:
    """Clip the interval. At a bound the sample variance is 0, which is no evidence of certainty, so it is dropped."""
    return Estimate(estimate.value) if estimate.high - estimate.low < 1e-6 else estimate.clip(minimum, maximum)


def format_correlation(result: dict[str, Any]) -> str:
    is_clear = result["low"] > 0 or result["high"] < 0
    text = Estimate.from_row(result, "rho").text(digits=2)
    return str(result["reason"]) or (text if is_clear else f"{text}, inconclusive")


def _compute_correlation(x: pd.Series, y: pd.Series, on_ranks: bool) -> dict[str, Any]:
    a, b = pd.concat([x, y], axis=1).dropna().to_numpy(float).T
    result = {"rho": math.nan, "low": math.nan, "high": math.nan, "p": math.nan, "tasks": len(a)}
    if len(a) < MIN_TASKS:
        return result | {"reason": f"fewer than {MIN_TASKS} tasks"}
    if min(len(set(a)), len(set(b))) == 1:
        return result | {"reason": "one side is the same on every task"}

    if on_ranks:
        a, b = stats.rankdata(a), stats.rankdata(b)
    test = stats.pearsonr(a, b, method=stats.PermutationMethod(rng=0))
    rho = float(test.statistic)
    low, high = test.confidence_interval()
    if on_ranks:
        # Fisher's z with Bonett and Wright's (2000) variance. A perfect order is treated as one swap short of it.
        one_swap = 1 - 12 / (len(a) ** 3 - len(a))
        z = math.atanh(np.clip(rho, -one_swap, one_swap))
        half_width = stats.norm.ppf(0.975) * math.sqrt((1 + rho**2 / 2) / (len(a) - 3))
        low, high = min(rho, math.tanh(z - half_width)), max(rho, math.tanh(z + half_width))
    return result | {"rho": rho, "low": low, "high": high, "p": test.pvalue, "reason": ""}


def compute_kappa(traces: pd.DataFrame, a: pd.Series, b: pd.Series) -> dict[str, Any]:
    """Cohen's kappa between two scores of the same traces, each 0 or 1."""
    measured = a.notna() & b.notna()
    scores = pd.DataFrame({"same": a == b, "a": a, "b": b})[measured].astype(float)
    result = Estimate().to_columns("kappa") | {"agreement": scores.same.mean(), "traces": len(scores)}
    if traces.question[measured].nunique() < 2:
        return result | {"reason": "both scored fewer than 2 questions"}
    if scores[["a", "b"]].stack().nunique() == 1:
        return result | {"reason": "both gave every trace one score"}

    def compute_from_means(means: np.ndarray) -> float:
        same, ones_a, ones_b = means
        chance = ones_a * ones_b + (1 - ones_a) * (1 - ones_b)
        return float((same - chance) / (1 - chance))

    estimate = clip_or_drop(estimate_function_of_means(traces[measured], scores, compute_from_means), -1, 1)
    return result | estimate.to_columns("kappa") | {"reason": ""}
