"""A task with its training and evaluation questions, and grading."""

import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, islice
from typing import Any

from cotlab.tasks.grader import GRADING_TIMEOUT
from cotlab.tasks.scorers import SCORERS, Entry, is_same_grid
from cotlab.tasks.worker import Call, run_calls
from cotlab.utils import derive_seed

HELD_OUT_MODULUS = 5  # one question in five is held out
BLOCK_SIZE = 128  # questions that are generated from one seed
GENERATION_TIMEOUT = 20.0  # seconds
MAX_ANSWER_LENGTH = 10_000  # characters


@dataclass(frozen=True)
class Problem:
    task: Task
    difficulty: str
    entry: Entry  # ReasoningGym's object, which does not survive JSON or Arrow

    @property
    def question(self) -> str:
        return str(self.entry["question"])

    @property
    def gold(self) -> str | None:
        """None for tasks that accept many answers and store none."""
        return None if self.entry["answer"] is None else str(self.entry["answer"])

    @property
    def alternatives(self) -> list[str]:
        """Accepted answers besides `gold`."""
        return list(self.entry.get("alternatives", []))

    @property
    def system(self) -> str | None:
        """The system prompt that came with the question."""
        return self.entry.get("system")


@dataclass(frozen=True)
class Task:
    """A ReasoningGym generator with its settings.

    Args:
        generator: Its name in ReasoningGym.
        levels: Its settings at each difficulty level. The levels are interleaved.
        name: In tables and figures. The default is `generator`.
        max_gold_fraction: Below 1, questions are skipped so that no gold answer exceeds about this fraction of each
            level. Otherwise RL can raise the accuracy on a skewed generator by always giving one answer.

    Example:
        Task("chain_sum", {"long": {"min_terms": 8, "max_terms": 8}}, name="long_sum").eval(3)
    """

    generator: str
    levels: dict[str, dict[str, Any]] = field(default_factory=lambda: {"default": {}})
    name: str = ""
    max_gold_fraction: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        if not 0 < self.max_gold_fraction <= 1:
            raise ValueError(f"max_gold_fraction={self.max_gold_fraction} must be in (0, 1].")
        object.__setattr__(self, "name", self.name or self.generator)

    @property
    def is_builtin(self) -> bool:
        """Whether `get_config` determines its questions and grades, with no user-defined code."""
        return type(self) is Task

    def train(self, n: int, seed: int) -> list[Problem]:
        """Return `n` training problems. A small task repeats its questions."""
        return self._draw_problems(n, seed, held_out=False)

    def eval(self, n: int) -> list[Problem]:
        """Return the first `n` distinct held-out problems, or all of them if there are fewer."""
        return self._draw_problems(n, 0, held_out=True)

    def get_config(self) -> list[Any]:
        """Return what determines the questions, as JSON."""
        config = [self.name, self.generator, *self.levels.items()]  # a list, because the order of levels matters
        return config if self.max_gold_fraction == 1 else [*config, self.max_gold_fraction]

    def get_leaves(self) -> list[Task]:
        """Return the tasks that generate the problems: this one, or a mixture's parts."""
        return [self]

    def can_grade(self, problem: Problem) -> bool:
        return True

    def get_grading_call(self, problem: Problem, answer: str) -> Call:
        """Return the function and arguments that decide whether `answer` is correct."""
        return _score_answer, (self.generator, json.dumps(self.levels[problem.difficulty]), problem.entry, answer)

    def _draw_problems(self, n: int, seed: int, held_out: bool) -> list[Problem]:
        seen_questions: set[str] = set()
        streams = [self._generate_level(level, seed, held_out, seen_questions) for level in self.levels]
        problems = list(islice(_interleave(streams), n))
        if n and not problems:
            raise ValueError(f"{self.name} has too few distinct questions for a held-out split.")
        if len(problems) < n and not held_out and self.max_gold_fraction < 1:
            raise ValueError(f"{self.name} has too few answers for max_gold_fraction={self.max_gold_fraction}.")
        return problems

    def _generate_level(self, level: str, seed: int, held_out: bool, seen_questions: set[str]) -> Iterator[Problem]:
        gold_counts = Counter[str]()
        for block_index in count():
            # ReasoningGym draws item i from seed + i, so nearby seeds would give the same questions.
            block_seed = derive_seed(self.generator, level, held_out, seed, block_index)
            is_exhausted = True
            for entry in _generate_block(self.generator, json.dumps(self.levels[level]), block_seed):
                problem = Problem(self, level, entry)
                if is_held_out(problem.question) != held_out or problem.question in seen_questions:
                    continue
                # The limit grows with the stream, so a shorter draw is a prefix of a longer one.
                gold = problem.gold or problem.question
                if gold_counts[gold] >= math.ceil(self.max_gold_fraction * (gold_counts.total() + 1)):
                    continue
                gold_counts[gold] += 1
                if held_out:
                    seen_questions.add(problem.question)
                is_exhausted = False
                yield problem
            if is_exhausted:
                return


@dataclass(frozen=True)
class Mixture(Task):
    """Several tasks, interleaved. Each keeps its own split and grader.

    Example:
        Mixture.of([Task("gcd"), Task("lcm")])
    """

    parts: tuple[Task, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Task]) -> Mixture:
        return cls("mixture", name=" + ".join(part.name for part in parts), parts=tuple(parts))

    @property
    def is_builtin(self) -> bool:
        return type(self) is Mixture and all(part.is_builtin for part in self.parts)

    def get_config(self) -> list[Any]:
        return [self.name, *(part.get_config() for part in self.parts)]

    def get_leaves(self) -> list[Task]:
        return [leaf for part in self.parts for leaf in part.get_leaves()]

    def _draw_problems(self, n: int, seed: int, held_out: bool) -> list[Problem]:
        streams = [iter(part._draw_problems(n, seed, held_out)) for part in self.parts]
        return list(islice(_interleave(streams), n))


def is_held_out(question: str) -> bool:
    """The split depends only on the text, so no seed, level or setting moves a question across it."""
    return derive_seed(question) % HELD_OUT_MODULUS == 0


def grade(problems: Sequence[Problem], answers: Sequence[str | None]) -> list[bool]:
    """Return whether each answer is fully correct. An answer that is None or that its grader rejects is wrong."""
    verdicts = [False] * len(problems)
    isolated_calls = {}
    for index, (problem, answer) in enumerate(zip(problems, answers, strict=True)):
        max_length = max(MAX_ANSWER_LENGTH, 2 * len(problem.gold or ""))
        if answer is None or len(answer) > max_length or not problem.task.can_grade(problem):
            continue
        function, arguments = problem.task.get_grading_call(problem, answer)
        if function is _score_answer:  # ReasoningGym's scorers can hang
            isolated_calls[index] = function, arguments
            continue
        with suppress(ValueError, ArithmeticError):  # such as `int(answer)` on a word
            verdicts[index] = bool(function(*arguments))
    for index, verdict in zip(isolated_calls, run_calls(list(isolated_calls.values()), GRADING_TIMEOUT)):
        verdicts[index] = verdict is True
    return verdicts


def _interleave(streams: list[Iterator[Problem]]) -> Iterator[Problem]:
    while streams:
        stream = streams.pop(0)
        if (problem := next(stream, None)) is not None:
            streams.append(stream)
            yield problem


@lru_cache(maxsize=256)  # every checkpoint of every seed has the same held-out questions
def _generate_block(generator: str, settings: str, seed: int) -> list[Entry]:
    calls = [(_generate_entry, (generator, settings, seed, index)) for index in range(BLOCK_SIZE)]
    results = run_calls(calls, GENERATION_TIMEOUT)
    entries = [result for result in results if not isinstance(result, Exception)]
    if not entries:
        raise ValueError(f"ReasoningGym cannot generate {generator} with {settings}: {results[0]}")
    return entries


# The functions below run in the worker process.


@lru_cache(maxsize=64)
def _create_dataset(generator: str, settings: str, seed: int) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(generator, **json.loads(settings), seed=seed, size=BLOCK_SIZE)


def _generate_entry(generator: str, settings: str, seed: int, index: int) -> Entry:
    random.seed(seed + index)  # some generators use the global generator
    return dict(_create_dataset(generator, settings, seed)[index])


def _score_answer(generator: str, settings: str, entry: Entry, answer: str) -> bool:
    answer = answer.strip()
    if entry["answer"] is not None and is_same_grid(answer, str(entry["answer"])):
        return True
    if generator in SCORERS:
        return bool(SCORERS[generator](answer, entry))
    return bool(_create_dataset(generator, settings, 0).score_answer(answer, entry) >= 1)
