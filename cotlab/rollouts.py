"""A rollout is one completion of one question, parsed and graded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import zip_longest
from typing import Any

import pandas as pd

from cotlab.chat_templates import Tokenizer
from cotlab.formats import Format, Tags
from cotlab.models import LM
from cotlab.sampling import sample_sequences
from cotlab.tasks import Problem, grade
from cotlab.tasks.grader import AnswerType, get_answer_type, normalize_answer
from cotlab.tasks.spellings import extract_bare_answer
from cotlab.traces import Trace
from cotlab.utils import compute_hash


@dataclass(frozen=True)
class Rollout:
    """One completion of one question, as metrics and rewards receive it.

    Attributes:
        question: None if only the whole prompt is known.
        prompt: The text that the model continued.
        completion: The text that it wrote.
        trace: The parsed completion, or None if it has no answer.
        reasoning: The trace's reasoning, or "".
        answer: The trace's answer, or "".
        status: "ok", or the reason why `trace` is None.
        correct: None if there is no gold answer.
        well_formed: Whether it has reasoning, an answer and nothing else.
        cut_off: Whether it reached `max_tokens`.
        direct: Whether the model was asked to answer without reasoning.
        format: The format that it was parsed in.
        gold: The gold answer, if there is one.
    """

    question: str | None
    prompt: str
    completion: str
    trace: Trace | None
    status: str = "ok"
    correct: bool | None = None
    well_formed: bool = False
    cut_off: bool = False
    direct: bool = False
    format: Format = field(default_factory=Tags, hash=False)
    gold: str | None = None

    @property
    def reasoning(self) -> str:
        return self.trace.reasoning if self.trace else ""

    @property
    def answer(self) -> str:
        return self.trace.answer if self.trace else ""

    @cached_property
    def answer_type(self) -> AnswerType:
        """The type of the gold answer if there is one, so that a malformed answer counts with its question's type."""
        return get_answer_type(normalize_answer(self.gold or extract_bare_answer(self.answer)))

    def compute_signature(self) -> str:
        """Hash everything that the format contributes to this rollout, for comparison in a replay."""
        format, parsed = self.format, self.trace and [self.reasoning, self.answer, self.trace.ending]
        stopping = [format.answer_tokens, format.forced_ending(self.reasoning), format.has_answered(self.completion)]
        return compute_hash(self.prompt, self.completion, parsed, self.well_formed, format.closing, stopping)


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: Sequence[int] = ()  # the sampled token ids, if known
    cut_off: bool = False


def get_traces(rollouts: Sequence[Rollout]) -> list[Trace]:
    """Return the traces of rollouts that all have one, such as those that a metric receives."""
    traces = [rollout.trace for rollout in rollouts if rollout.trace]
    if len(traces) < len(rollouts):
        raise ValueError(f"{len(rollouts) - len(traces)} of {len(rollouts)} rollouts have no trace.")
    return traces


def build_prompts(
    tokenizer: Tokenizer, format: Format, questions: Sequence[str], direct: bool, systems: Sequence[str | None] = ()
) -> list[str]:
    """Return each question's prompt. Its system prompt, if any, precedes that of the format."""

    @cache
    def build_prompt(question: str, system: str | None) -> str:
        turns = format.build_turns(question, direct)
        if system:
            instructions = [system, *(turn["content"] for turn in turns if turn["role"] == "system")]
            other_turns = [turn for turn in turns if turn["role"] != "system"]
            turns = [{"role": "system", "content": "\n\n".join(instructions)}, *other_turns]
        return format.prompt(tokenizer, turns, direct)

    return [build_prompt(question, system) for question, system in zip_longest(questions, systems)]


def parse_completions(
    tokenizer: Tokenizer,
    format: Format,
    questions: Sequence[str],
    completions: Sequence[Completion],
    direct: bool,
    systems: Sequence[str | None] = (),
) -> list[Rollout]:
    """Return an ungraded rollout for each question and its completion."""
    prompts = build_prompts(tokenizer, format, questions, direct, systems)
    rollouts = []
    for question, prompt, completion in zip(questions, prompts, completions, strict=True):
        reading = format.read(completion.text, direct)
        rollout = Rollout(
            question=question,
            prompt=prompt,
            completion=completion.text,
            trace=reading.trace and replace(reading.trace, tokens=tuple(map(int, completion.tokens))),
            status=reading.status,
            well_formed=reading.well_formed,
            cut_off=completion.cut_off,
            direct=direct,
            format=format,
        )
        rollouts.append(rollout)
    return rollouts


def grade_rollouts(problems: Sequence[Problem], rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Set `correct` on each rollout whose problem can be graded. A rollout with no answer is wrong."""
    verdicts = grade(problems, [rollout.answer or None for rollout in rollouts])
    graded = []
    for problem, rollout, verdict in zip(problems, rollouts, verdicts):
        graded.append(replace(rollout, correct=verdict if problem.task.can_grade(problem) else None, gold=problem.gold))
    return graded


def build_rollouts(
    tokenizer: Tokenizer,
    format: Format,
    problems: Sequence[Problem],
    completions: Sequence[Completion],
    direct: bool = False,
) -> list[Rollout]:
    """Parse and grade one completion for each problem."""
    questions, systems = [problem.question for problem in problems], [problem.system for problem in problems]
    return grade_rollouts(problems, parse_completions(tokenizer, format, questions, completions, direct, systems))


def generate_rollouts(
    lm: LM, problems: Sequence[Problem], max_tokens: int, *, direct: bool = False, prefill: str = "", **sampling: Any
) -> list[Rollout]:
    """Sample one completion for each problem, parse it and grade it.

    Args:
        lm: The model, which is prompted in its format.
        problems: Such as `task.eval(100)`.
        max_tokens: The limit for each completion.
        direct: Ask for the answer without reasoning.
        prefill: The text that each completion starts with.
        sampling: `temperature`, `top_p`, `seed` or `batch_size`.

    Returns:
        A rollout for each problem.

    Example:
        rollouts = generate_rollouts(load("pocket"), POCKET_TASKS["gcd"].eval(10), max_tokens=80)
    """
    questions, systems = [problem.question for problem in problems], [problem.system for problem in problems]
    prompts = build_prompts(lm.tokenizer, lm.format, questions, direct, systems)
    completions = []
    for sequence in sample_sequences(lm, prompts, max_tokens, direct=direct, prefill=prefill, **sampling):
        completions.append(Completion(prefill + sequence.text, () if prefill else sequence.tokens, sequence.cut_off))
    return build_rollouts(lm.tokenizer, lm.format, problems, completions, direct)


def tabulate_rollouts(rollouts: Sequence[Rollout]) -> pd.DataFrame:
    """Return a row for each rollout. `accuracy` is NaN only where there is no gold answer."""
    text_columns = {
        "question": [rollout.question for rollout in rollouts],
        "completion": [rollout.completion for rollout in rollouts],
        "reasoning": [rollout.reasoning if rollout.trace and not rollout.direct else None for rollout in rollouts],
        "answer": [rollout.answer or None for rollout in rollouts],
        "status": [rollout.status for rollout in rollouts],
    }
    flags = {
        "readable": [rollout.trace is not None for rollout in rollouts],
        "cut_off": [rollout.cut_off for rollout in rollouts],
        "accuracy": [rollout.correct for rollout in rollouts],
    }
    return pd.DataFrame(text_columns, dtype="str").join(pd.DataFrame(flags, dtype=float))
