"""Tasks whose questions and gold answers come from a user's data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from typing import Any

from cotlab.storage.readers import to_text
from cotlab.tasks.grader import is_same_answer
from cotlab.tasks.questions import Questions, parse_gold_answers, read_questions
from cotlab.tasks.task import Problem, Task, is_held_out
from cotlab.tasks.worker import Call
from cotlab.utils import compute_hash

type Item = tuple[str, ...]  # a question, and then its accepted answers


@dataclass(frozen=True, repr=False)
class ListedTask(Task):
    """A task with your own questions. Create one with `of`."""

    generator: str = "own"
    training: tuple[Item, ...] = ()
    held_out: tuple[Item, ...] = ()
    is_right: Callable[[str, str], bool] = is_same_answer

    @classmethod
    def of(
        cls,
        name: str,
        items: Questions,
        is_right: Callable[[str, str], bool] = is_same_answer,
        columns: Mapping[str, str] | None = None,
    ) -> ListedTask:
        """Create a task from your own questions.

        Args:
            name: In tables and figures.
            items: Pairs of a question and its answer, or a table as for `cotlab.evaluate`, without a `system` column.
            is_right: Compares the model's answer with the gold answer. If it raises a ValueError, the answer is wrong.
            columns: Your names for the columns, as in {"question": "problem", "gold": "solution"}.

        Returns:
            The task. One question in five is held out, by a hash of its text.

        Example:
            ListedTask.of("mine", "mine.csv", is_right=lambda answer, gold: float(answer) == float(gold))
        """
        by_question: dict[str, Item] = {}
        for row_number, question in enumerate(read_questions(items, columns), 1):
            gold = question.gold  # only an object holds alternatives here, since a list may be the answer itself
            answers = [to_text(gold)] if isinstance(gold, list | tuple) else parse_gold_answers(gold)
            answers = answers if isinstance(gold, Mapping) else answers[:1]
            if not (question.text and answers):
                raise ValueError(f"Question {row_number} of {name} has no {'answer' if question.text else 'text'}.")
            if question.system:
                raise ValueError(f"{name} has a `system` column. For training, put the system prompt in the format.")
            item = (question.text, *answers)
            if by_question.setdefault(question.text, item) != item:
                raise ValueError(f"{name} has a question with two different answers: {question.text[:80]!r}")
        held_out = tuple(item for item in sorted(by_question.values()) if is_held_out(item[0]))
        training = tuple(sorted(set(by_question.values()) - set(held_out)))
        if not (training and held_out):
            raise ValueError(f"{name} has too few distinct questions ({len(by_question)}) for a held-out split.")
        return cls("own", name=name, training=training, held_out=held_out, is_right=is_right)

    def __repr__(self) -> str:
        return f"{self.name}: {len(self.training)} problems to train on, {len(self.held_out)} held out"

    @property
    def is_builtin(self) -> bool:
        return type(self) is ListedTask and self.is_right is is_same_answer

    def get_config(self) -> list[Any]:
        return [*super().get_config(), compute_hash(self.training, self.held_out)]

    def create_problem(self, question: str, answers: Sequence[str], system: str | None = None) -> Problem:
        """`answers` are the accepted ones. With none, the problem is not graded."""
        entry = {"question": question, "answer": next(iter(answers), None), "alternatives": list(answers[1:])}
        return Problem(self, "default", entry | {"system": system})

    def can_grade(self, problem: Problem) -> bool:
        return problem.gold is not None

    def get_grading_call(self, problem: Problem, answer: str) -> Call:
        return self._matches_any, (answer, [problem.gold, *problem.alternatives])

    def _matches_any(self, answer: str, golds: Sequence[str]) -> bool:
        return any(self.is_right(answer, gold) for gold in golds)

    def _draw_problems(self, n: int, seed: int, held_out: bool) -> list[Problem]:
        items = self.held_out if held_out else self.training
        shuffled = Random(seed).sample(items, len(items))
        drawn = islice(shuffled if held_out else cycle(shuffled), n)
        return [self.create_problem(question, answers) for question, *answers in drawn]
