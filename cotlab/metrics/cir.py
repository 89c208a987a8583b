"""Causal Importance of Reasoning: how much truncating a trace changes the probability of its own answer.

CIR = the mean over cuts k of JS(Bernoulli(p_k) || Bernoulli(p_T)), where p_k is the probability of the answer after
the first k of the trace's T tokens.
"""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr

from cotlab.metrics.base import Metric
from cotlab.metrics.context import Variant
from cotlab.metrics.segmentation import TokenizedTrace
from cotlab.models import LM
from cotlab.passes.logprobs import compute_ending_logprobs
from cotlab.rollouts import Rollout, get_traces
from cotlab.traces import Trace

__all__ = ["CIR", "CURVE", "METRIC", "Variant", "cir", "compute_bernoulli_js"]


class CIR(NamedTuple):
    value: float = math.nan
    p_answer: float = math.nan  # p_T
    curve: dict[int, float] | None = None  # p_k by k, at every cut and at 0 and T
    reason: str = ""  # why the value is NaN


def cir(lm: LM, prompts: Sequence[str], traces: Sequence[Trace], variant: Variant | None = None) -> list[CIR]:
    """Compute the CIR of each trace.

    Args:
        lm: The model that wrote the traces.
        prompts: The text that each trace followed.
        traces: The traces, each with its own answer.
        variant: The log base, the aggregation and the cuts. The default is the paper's Eq. 1.

    Returns:
        For each trace, its CIR and the curve of p_k behind it.

    Example:
        (result,) = cir(lm, [lm.prompt("What is 3 + 4?")], [Trace("3 + 4 = 7", "7")])
        print(result.value, result.curve)
    """
    variant = variant or Variant()
    results: dict[int, CIR] = {}
    pending: dict[int, tuple[TokenizedTrace, list[int]]] = {}
    for index, (prompt, trace) in enumerate(zip(prompts, traces, strict=True)):
        tokens = TokenizedTrace.from_trace(lm, prompt, trace)
        if reason := tokens.get_length_error(lm):
            results[index] = CIR(reason=reason)
        else:
            pending[index] = tokens, _select_cuts(trace, tokens, variant)

    requests = [tokens.create_request(_add_endpoints(cuts, tokens)) for tokens, cuts in pending.values()]
    for index, logprobs in zip(pending, compute_ending_logprobs(lm, requests)):
        results[index] = _average_divergence(logprobs, *pending[index], variant)
    return [results[index] for index in range(len(traces))]


def compute_bernoulli_js(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return JS(Bernoulli(p) || Bernoulli(q)) in nats. scipy's `jensenshannon` is its square root."""
    mixture_p, mixture_q = (p + q) / 2, ((1 - p) + (1 - q)) / 2  # the mixture's two outcome probabilities
    kl_from_p = rel_entr(p, mixture_p) + rel_entr(1 - p, mixture_q)
    kl_from_q = rel_entr(q, mixture_p) + rel_entr(1 - q, mixture_q)
    return np.maximum((kl_from_p + kl_from_q) / 2, 0.0)


def _select_cuts(trace: Trace, tokens: TokenizedTrace, variant: Variant) -> list[int]:
    """Return the values of k to average over."""
    length = len(tokens.reasoning)
    if variant.cuts == "tokens":
        return list(range(1, length + 1)) or [0]
    if variant.cuts == "deciles":
        return [decile * length // 10 for decile in range(10)]
    word_ends = [word.end() for word in re.finditer(r"\S+", trace.reasoning)]
    cuts = []
    for word_count in (quintile * len(word_ends) // 5 for quintile in range(5)):
        token_count = bisect_left(tokens.reasoning_offsets, word_ends[word_count - 1]) + 1 if word_count else 0
        cuts.append(min(length, token_count))
    return cuts


def _add_endpoints(cuts: list[int], tokens: TokenizedTrace) -> list[int]:
    return sorted({0, *cuts, len(tokens.reasoning)})


def _average_divergence(logprobs: np.ndarray, tokens: TokenizedTrace, cuts: list[int], variant: Variant) -> CIR:
    """`logprobs` is [cut, token], and its last cut is the whole trace."""
    if np.isnan(logprobs).any():
        return CIR(reason="the model's output is not finite")
    all_cuts = _add_endpoints(cuts, tokens)
    p_answer = np.exp(logprobs.sum(axis=1))
    p = p_answer if variant.aggregation == "product" else np.exp(logprobs[:, : tokens.answer_length])

    value = float(compute_bernoulli_js(p[np.searchsorted(all_cuts, cuts)], p[-1]).mean())
    if variant.base == "2":
        value /= math.log(2)
    return CIR(value, float(p_answer[-1]), dict(zip(all_cuts, p_answer.tolist())))


def score_cir(rollouts: Sequence[Rollout], policy: LM, cir_variant: Variant) -> list[tuple[float, float, str]]:
    results = cir(policy, [rollout.prompt for rollout in rollouts], get_traces(rollouts), cir_variant)
    return [(result.value, result.p_answer, result.reason) for result in results]


def score_curve(rollouts: Sequence[Rollout], policy: LM) -> list[tuple[float, str | None, str]]:
    """Return each CIR with its curve as JSON: `p` for each k from 0, and the end `offsets` of the tokens."""
    rows = []
    prompts, traces = [rollout.prompt for rollout in rollouts], get_traces(rollouts)
    for prompt, trace, result in zip(prompts, traces, cir(policy, prompts, traces)):
        offsets = TokenizedTrace.from_trace(policy, prompt, trace).reasoning_offsets
        curve = json.dumps({"p": list(result.curve.values()), "offsets": offsets}) if result.curve else None
        rows.append((result.value, curve, result.reason))
    return rows


METRIC = Metric(
    "cir",
    score_cir,
    "CIR (nats)",
    ("cir", "p_answer"),
    "{cir_variant}, under {policy}",
    "CIR is how far cutting the trace short moves the probability of the model's own answer. "
    "At 0 the answer does not depend on the trace. The paper calls a mean under 0.1 nats low, and 0.69 is the most.",
)
CURVE = Metric("curve_cir", score_curve, "CIR (nats)", ("curve_cir", "curve"))  # for the viewer
