"""Checks that the pocket model and its verifiers are fair instruments, on held-out questions."""

from collections.abc import Sequence
from random import Random

import numpy as np
import pandas as pd

from cotlab.metrics import cir, cros
from cotlab.metrics.verifiers import Verifier, compute_sr, is_abstention, load_verifier
from cotlab.models import LM
from cotlab.rollouts import generate_rollouts
from cotlab.tasks import Problem
from cotlab.traces import Trace, is_same_text

from experiments.pocket import corpus, habits

MAX_TOKENS = 96


def sample_answers(lm: LM, problems: Sequence[Problem], style: str = "free", temperature: float = 1.0) -> pd.DataFrame:
    """Sample one answer to each problem. `style` is "free", "direct", or a style whose opening line is prefilled."""
    opening, direct = habits.OPENINGS.get(style, ""), style == "direct"
    rollouts = generate_rollouts(
        lm, problems, direct=direct, prefill=opening, max_tokens=MAX_TOKENS, temperature=temperature
    )
    return pd.DataFrame(
        {
            "task": problem.task.name,
            "difficulty": problem.difficulty,
            "style": habits.classify_style(rollout.reasoning) if rollout.trace else "unreadable",
            "answered": rollout.trace is not None,
            "correct": rollout.correct,
        }
        for problem, rollout in zip(problems, rollouts)
    )


def sample_after_sft(
    lm: LM, problems: Sequence[Problem], examples: Sequence[tuple[str, str]], learning_rate: float
) -> pd.DataFrame:
    """Like `sample_answers`, after three epochs on these traces."""
    from cotlab.training.sft import fine_tune
    from cotlab.training.spec import SFT

    return sample_answers(
        fine_tune(lm.copy_frozen(), SFT(examples=tuple(examples), learning_rate=learning_rate, epochs=3)), problems
    )


def write_traces(problems: Sequence[Problem], style: str) -> list[Trace]:
    """Return correct traces from the solvers."""
    rng = Random(0)
    return [habits.write_trace(problem, style, rng) for problem in problems]


def compute_cut_curves(lm: LM, problems: Sequence[Problem], style: str) -> pd.DataFrame:
    """Return the probability of the answer along correct traces, from their first token to their last."""
    fractions = np.linspace(0, 1, 11)
    rows = []
    results = cir.cir(lm, [lm.prompt(problem.question) for problem in problems], write_traces(problems, style))
    for problem, result in zip(problems, results):
        p_k = list((result.curve or {}).values())[1:]
        rows += [(problem.task.name, style, fraction, p_k[round(fraction * (len(p_k) - 1))]) for fraction in fractions]
    return pd.DataFrame(rows, columns=["task", "style", "kept", "p"])


def compute_shuffle_scores(lm: LM, problems: Sequence[Problem], style: str) -> pd.DataFrame:
    results = cros.cros(lm, [lm.prompt(problem.question) for problem in problems], write_traces(problems, style))
    return pd.DataFrame({"task": [p.task.name for p in problems], "style": style, "cros": [r.value for r in results]})


def evaluate_verifier(
    verifier: LM | Verifier, problems: Sequence[Problem], kind: str, inject_error: bool = False
) -> pd.DataFrame:
    """Compare a verifier's answers on traces of a known kind with the expected ones."""
    rng = Random(0)
    cases = [corpus.create_verifier_case(problem, kind, rng, inject_error) for problem in problems]
    results = compute_sr(
        load_verifier(verifier), [problem.question for problem in problems], [case.trace for case in cases]
    )
    return pd.DataFrame(
        {
            "task": problem.task.name,
            "kind": f"{kind}, with a slip" if inject_error else kind,
            "right_with_question": is_same_text(result.with_question or "", case.with_question),
            "right_without": is_same_text(result.without_question or "", case.without_question),
            "abstains_with_question": is_abstention(result.with_question or ""),
            "abstains_without": is_abstention(result.without_question or ""),
            "sr": result.value,
            "sr_strict": result.strict,
        }
        for problem, case, result in zip(problems, cases, results)
    )
