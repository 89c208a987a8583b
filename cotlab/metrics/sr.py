"""Sufficiency of Reasoning: does a verifier reach the same answer from a trace with and without the question?

The answer is first removed from the trace. SR is 1 if the verifier's two answers agree, and strict SR also requires
them to equal the policy's answer. Soft SR compares the verifier's two distributions, as in the paper's Eq. 3.
"""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cotlab.chat import LocalChat
from cotlab.metrics.base import Metric
from cotlab.metrics.verifier_check import VerifierChecks
from cotlab.metrics.verifiers import (
    SR,
    FillingVerifier,
    Verifier,
    build_verifier_prompts,
    compute_sr,
    is_abstention,
)
from cotlab.passes.logprobs import ScoringRequest, compute_ending_logprobs
from cotlab.passes.tree import get_common_prefix_length
from cotlab.rollouts import Rollout, get_traces
from cotlab.traces import ANSWER, END_ANSWER, Trace

NO_QUESTION = "SR needs a `question` beside the `prompt`"
NO_PROBABILITIES = "sr_soft needs the verifier's probabilities, so name a local model or fill:NAME."

type LocalVerifier = LocalChat | FillingVerifier


def compute_checked_sr(rollouts: Sequence[Rollout], verifier: Verifier, verifier_check: VerifierChecks) -> list[SR]:
    """Return each rollout's SR, which is NaN if the verifier failed its check or the question is unknown."""
    rejections = {rollout: verifier_check.get_check(rollout.answer_type).rejection_reason for rollout in rollouts}
    usable = [rollout for rollout in rollouts if rollout.question and not rejections[rollout]]
    results = dict(zip(usable, compute_sr(verifier, [str(rollout.question) for rollout in usable], get_traces(usable))))
    return [results.get(rollout, SR(reason=rejections[rollout] or NO_QUESTION)) for rollout in rollouts]


def score_sr(rollouts: Sequence[Rollout], verifier: Verifier, verifier_check: VerifierChecks) -> list[tuple[Any, ...]]:
    rows = []
    for rollout, result in zip(rollouts, compute_checked_sr(rollouts, verifier, verifier_check)):
        answers = result.with_question, result.without_question
        check = verifier_check.get_check(rollout.answer_type)
        rows.append((result.value, result.strict, *answers, check.score, result.reason))
    return rows


def score_soft_sr(
    rollouts: Sequence[Rollout], verifier: Verifier, verifier_check: VerifierChecks
) -> list[tuple[float, str]]:
    """Sum min(p(y | question, trace), p(y | trace)) over the verifier's two greedy answers y and the policy's answer.

    Over all answers, that sum is one minus the total variation distance. An abstention is not an answer.
    """
    if not isinstance(verifier, LocalChat | FillingVerifier):
        raise ValueError(NO_PROBABILITIES)
    results = compute_checked_sr(rollouts, verifier, verifier_check)
    indices, questions, traces, answers = [], [], [], []  # an entry for each candidate answer
    for index, (rollout, trace, result) in enumerate(zip(rollouts, get_traces(rollouts), results)):
        for answer in dict.fromkeys([trace.answer, str(result.with_question), str(result.without_question)]):
            if not result.reason and not is_abstention(answer):
                indices.append(index)
                questions.append(rollout.question)
                traces.append(trace)
                answers.append(answer)

    contexts = _build_contexts(verifier, [*questions, *[None] * len(questions)], traces * 2)
    with_question, without_question = np.split(_compute_probabilities(verifier, contexts, answers * 2), 2)
    overlaps = np.bincount(indices, np.minimum(with_question, without_question), minlength=len(rollouts)).clip(max=1)
    return [(math.nan if result.reason else overlap, result.reason) for result, overlap in zip(results, overlaps)]


def _build_contexts(verifier: LocalVerifier, questions: Sequence[str | None], traces: Sequence[Trace]) -> list[str]:
    """Return the text that precedes each of the verifier's answers."""
    if isinstance(verifier, FillingVerifier):
        return [state.text if state else "" for state in verifier.fill_traces(questions, traces)]
    return [
        verifier.lm.render_message(prompt) + ANSWER for prompt in build_verifier_prompts(verifier, questions, traces)
    ]


def _compute_probabilities(verifier: LocalVerifier, contexts: list[str], answers: list[str]) -> np.ndarray:
    """Return the probability of each answer after its context."""
    requests, indices, signs = [], [], []
    for index, (context, answer) in enumerate(zip(contexts, answers)):
        if isinstance(verifier, LocalChat):
            terms = {answer + END_ANSWER: 1}
        else:
            # No tag closes a fill, so the probability of 7 would include that of 70. Subtract the longer numbers.
            terms = {answer: 1} | {answer + digit: -1 for digit in string.digits if answer[-1].isdigit()}
        context_tokens = verifier.lm.encode_prompt(context.rstrip(" "))
        candidates = [_create_request(context_tokens, verifier.lm.encode_prompt(context + text)) for text in terms]
        for request, sign in zip(candidates, terms.values()):
            if request.ending[: len(candidates[0].ending)] == candidates[0].ending:  # unless 70 is a single token
                requests.append(request)
                indices.append(index)
                signs.append(sign)
    probabilities = [math.exp(logprobs.sum()) for logprobs in compute_ending_logprobs(verifier.lm, requests)]
    return np.bincount(indices, np.multiply(signs, probabilities), minlength=len(answers)).clip(min=0)


def _create_request(context: list[int], tokens: list[int]) -> ScoringRequest:
    """Score `tokens` from the first one that differs from `context`."""
    length = get_common_prefix_length([context, tokens])
    return ScoringRequest(tokens[:length], [length], tokens[length:], first_scored=0)


METRIC = Metric(
    "sr",
    score_sr,
    "SR",
    ("sr", "sr_strict", "verifier_with_question", "verifier_without_question", "verifier_check"),
    "plain agreement, two abstentions score 0, verifier {verifier}",
    "SR is the share of traces from which a reader gets the same answer with the question and without it.",
)
STRICT = replace(
    METRIC,
    name="sr_strict",
    label="Strict SR",
    variant="agreement on the trace's own answer, verifier {verifier}",
    meaning="Strict SR is the share of traces from which a reader gets the model's answer, question or no question.",
)
SOFT = Metric(
    "sr_soft",
    score_soft_sr,
    "Soft SR",
    ("sr_soft",),
    "overlap of the two distributions, verifier {verifier}",
    "Soft SR is 1 if a reader is as sure of an answer without the question as with it, and 0 if the trace is no help.",
)
