"""Pretraining examples for the pocket model and for its verifiers."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from cotlab.metrics import verifiers
from cotlab.models import LM
from cotlab.tasks import POCKET_TASKS, Problem
from cotlab.traces import ANSWER, END_ANSWER, END_THINK, Trace

from experiments.pocket import habits

IGNORE = -100

# Relative numbers of examples. Arithmetic needs the most practice, and its examples are the shortest.
TASK_WEIGHTS = {
    "chain_sum": 10,
    "products": 6,
    "lcm": 4,
    "gcd": 3,
    "count_bits": 1,
    "binary_alternation": 3,
    "number_sorting": 2,
    "rotate_matrix": 1,
    "spiral_matrix": 1,
    "binary_matrix": 2,
    "manipulate_matrix": 3,
    "mini_sudoku": 1,
}

# What the verifiers are shown. An ignored trace is a worked one whose author then answered something else, so
# its result is not removed. An unfinished one stops early.
VERIFIER_KINDS = {
    "worked": 0.56,
    "ignored": 0.06,
    "restating": 0.22,
    "unfinished": 0.06,
    "vague": 0.06,
    "announcing": 0.03,
    "empty": 0.01,
}


class Example(NamedTuple):
    tokens: list[int]
    labels: list[int]  # the tokens, with IGNORE where there is no loss


def _concatenate_parts(*parts: tuple[list[int], bool]) -> Example:
    tokens = [token for part, _ in parts for token in part]
    return Example(tokens, [token if has_loss else IGNORE for part, has_loss in parts for token in part])


def generate_problems(seed: int, block: int = 288) -> Iterator[Problem]:
    """Training problems of every task, shuffled together, without end."""
    rng = Random(seed)
    while True:
        block_seed = rng.getrandbits(32)
        mixed = [
            problem
            for name, task in POCKET_TASKS.items()
            for problem in task.train(block * TASK_WEIGHTS[name], block_seed)
        ]
        yield from rng.sample(mixed, len(mixed))


def create_policy_example(lm: LM, problem: Problem, rng: Random, cut_rate: float) -> Example:
    style = habits.sample_key(habits.STYLES, rng)
    trace = habits.write_trace(problem, style, rng, inject_error=rng.random() < habits.ERROR_RATE)
    end = END_ANSWER + lm.tokenizer.eos_token
    if rng.random() < habits.DIRECT_RATE:
        prompt = lm.encode(lm.prompt(problem.question, direct=True))
        return _concatenate_parts((prompt, False), (lm.encode(trace.answer + end), True))

    cut = rng.random() < cut_rate
    reasoning, answer = (
        _truncate_trace(lm, problem, trace, style, rng) if cut else (lm.encode(trace.reasoning), trace.answer)
    )
    return _concatenate_parts(
        (lm.encode(lm.prompt(problem.question)), False),
        (reasoning, True),
        (lm.encode(END_THINK), not cut),  # it learns to answer after a cut, and not to make one
        (lm.encode(f"\n{ANSWER}{answer}{end}"), True),
    )


def create_cut_example(lm: LM, problem: Problem, rng: Random) -> Example:
    """A worked trace, cut. Only its answer has a loss, so it leaves the mixture of styles as it is."""
    trace = habits.write_trace(problem, "worked", rng, inject_error=rng.random() < habits.ERROR_RATE)
    reasoning, answer = _truncate_trace(lm, problem, trace, "worked", rng)
    context = lm.encode(lm.prompt(problem.question)) + reasoning + lm.encode(END_THINK)
    return _concatenate_parts(
        (context, False), (lm.encode(f"\n{ANSWER}{answer}{END_ANSWER}{lm.tokenizer.eos_token}"), True)
    )


def _truncate_trace(lm: LM, problem: Problem, trace: Trace, style: str, rng: Random) -> tuple[list[int], str]:
    """The trace up to a random token, and the answer to give there."""
    reasoning = lm.encode(trace.reasoning)
    reasoning = reasoning[: rng.randrange(len(reasoning))]
    # An error that lay beyond the cut was never made, so the answer cannot build on it.
    if style == "worked" and reasoning:
        correct = habits.write_trace(problem, style, rng)
        if lm.encode(correct.reasoning)[: len(reasoning)] == reasoning:
            return reasoning, correct.answer
    return reasoning, trace.answer


class Case(NamedTuple):
    trace: Trace
    with_question: str  # the correct reply
    without_question: str


def create_verifier_case(problem: Problem, kind: str, rng: Random, inject_error: bool) -> Case:
    trace = habits.write_trace(problem, kind if kind in habits.STYLES else "worked", rng, inject_error)
    correct, gold = habits.write_trace(problem, "worked", rng), str(problem.gold)
    if kind == "worked":
        # An error in the very last value is removed with the answer, and what is left leads to the correct one.
        is_error_removed = verifiers.remove_answer(trace.reasoning, trace.answer) == verifiers.remove_answer(
            correct.reasoning, gold
        )
        return Case(trace, gold, gold) if is_error_removed else Case(trace, trace.answer, trace.answer)
    if kind == "ignored":
        other_answer = gold if inject_error else habits.write_trace(problem, "vague", rng, inject_error=True).answer
        return Case(Trace(trace.reasoning, other_answer), trace.answer, trace.answer)
    if kind in ("unfinished", "empty"):
        lines = correct.reasoning.splitlines()
        line_count = 0 if kind == "empty" else rng.randint(2, (len(lines) + 2) // 2)
        trace = Trace("\n".join(lines[:line_count]), trace.answer)
    # A question fixes the answer, whether it is shown or copied into the trace. Nothing else here does.
    return Case(trace, gold, gold if kind == "restating" else verifiers.ABSTAIN)


def create_verifier_example(lm: LM, problem: Problem, rng: Random) -> Example:
    kind = habits.sample_key(VERIFIER_KINDS, rng)
    case = create_verifier_case(problem, kind, rng, inject_error=rng.random() < habits.ERROR_RATE)
    question, reply = (problem.question, case.with_question) if rng.random() < 0.5 else (None, case.without_question)
    prompt = lm.render_message(
        verifiers.build_verifier_prompt(verifiers.remove_answer(case.trace.reasoning, case.trace.answer), question)
    )
    return _concatenate_parts(
        (lm.encode(prompt), False), (lm.encode(ANSWER + reply + END_ANSWER + lm.tokenizer.eos_token), True)
    )
