"""CRoS: how much less likely the answer becomes when the trace's steps are shuffled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import kendalltau

from cotlab.metrics.base import Metric
from cotlab.metrics.segmentation import MIN_STEPS, Steps, TokenizedTrace
from cotlab.models import LM
from cotlab.passes.logprobs import compute_ending_logprobs
from cotlab.rollouts import Rollout, get_traces
from cotlab.traces import Trace
from cotlab.utils import derive_seed

SHUFFLES = 2
MAX_TAU = 0.3  # Kendall's rank correlation between a shuffle and the original order
MAX_DRAWS = 200


class CRoS(NamedTuple):
    value: float = math.nan
    reason: str = ""  # why the value is NaN


def cros(
    lm: LM, prompts: Sequence[str], traces: Sequence[Trace], hold_last: bool = False, shuffles: int = SHUFFLES
) -> list[CRoS]:
    """Compute the CRoS of each trace.

    Args:
        lm: The scoring model. The paper uses the model before RL.
        prompts: The text that each trace followed.
        traces: The traces, each with its own answer.
        hold_last: Keep the last step in place, which is our control.
        shuffles: The number of permutations.

    Returns:
        For each trace, the answer's mean token log-probability after it, minus the mean of that over the shuffles.

    Example:
        (result,) = cros(lm, [lm.prompt(question)], [trace])
    """
    results: dict[int, CRoS] = {}
    pending: dict[int, list[TokenizedTrace]] = {}  # the original first, and then its shuffles
    for index, (prompt, trace) in enumerate(zip(prompts, traces, strict=True)):
        texts = shuffle_steps(trace.reasoning, hold_last, shuffles)
        versions = [TokenizedTrace.from_trace(lm, prompt, trace.with_reasoning(text)) for text in texts]
        if reason := _get_skip_reason(lm, versions):
            results[index] = CRoS(reason=reason)
        else:
            pending[index] = versions

    requests = [tokens.create_request([len(tokens.reasoning)]) for versions in pending.values() for tokens in versions]
    logprobs = iter(compute_ending_logprobs(lm, requests))
    for index, versions in pending.items():
        original, *shuffled = [next(logprobs)[0, : tokens.answer_length].mean() for tokens in versions]
        value = float(original - np.mean(shuffled))
        results[index] = CRoS(value) if math.isfinite(value) else CRoS(reason="the model's output is not finite")
    return [results[index] for index in range(len(traces))]


def shuffle_steps(reasoning: str, hold_last: bool = False, shuffles: int = SHUFFLES) -> list[str]:
    """Return `reasoning` rejoined from its steps, followed by its shuffles. Empty if it has too few steps."""
    steps = Steps.from_text(reasoning)
    if len(steps.items) < MIN_STEPS:
        return []
    original = steps.join(steps.items)
    movable_count = len(steps.items) - 1 if hold_last else len(steps.items)
    rng = np.random.default_rng(derive_seed(original.strip()))  # independent of the trace's position in a batch

    taus: dict[str, float] = {}  # by distinct shuffle
    for _ in range(MAX_DRAWS):
        order = rng.permutation(movable_count)
        shuffled = steps.join([steps.items[index] for index in order] + steps.items[movable_count:])
        if shuffled != original and shuffled not in taus:
            taus[shuffled] = kendalltau(np.arange(movable_count), order).statistic
        if sum(tau <= MAX_TAU for tau in taus.values()) == shuffles:
            break
    return [original, *sorted(taus, key=lambda text: taus[text])[:shuffles]]


def _get_skip_reason(lm: LM, versions: list[TokenizedTrace]) -> str:
    if not versions:
        return f"fewer than {MIN_STEPS} lines or sentences"
    if len(versions) == 1:
        return "every step is the same"
    return max(tokens.get_length_error(lm) for tokens in versions)


def score_cros(
    rollouts: Sequence[Rollout], frozen: LM, hold_last: bool = False, shuffles: int = SHUFFLES
) -> list[CRoS]:
    return cros(frozen, [rollout.prompt for rollout in rollouts], get_traces(rollouts), hold_last, shuffles)


VARIANT = f"{SHUFFLES} shuffles at τ ≤ {MAX_TAU}, under {{frozen}}"
MEANING = "CRoS is how much less likely the answer is when the steps are shuffled. At 0 their order does not matter."
METRIC = Metric("cros", score_cros, "CRoS (nats)", ("cros",), VARIANT, MEANING)
LAST_HELD = Metric(
    "cros_last_held",
    score_cros,
    "CRoS, last step held",
    ("cros_last_held",),
    f"the last step held in place, {VARIANT}",
    "If it is near 0 where CRoS is high, CRoS shows only that the answer is in the last step.",
    {"hold_last": True},
)
