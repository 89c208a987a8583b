"""Checking a verifier on control traces. One that always says "42" would otherwise give every trace SR = 1.

A verifier that reads numbers may not read lists or formulas, so each type of answer has its own control traces.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from cotlab.chat_api import ENDPOINT_FAILURE, OpenAIChat
from cotlab.metrics.verifiers import Verifier, compute_sr
from cotlab.tasks.grader import AnswerType
from cotlab.traces import Trace

# Each is a + b - c. The result differs from every other number in the trace, so only the last step has a blank.
CHECK_SUMS = (
    *((4, 3, 2), (8, 5, 4), (6, 6, 1), (9, 7, 6), (2, 7, 5)),
    *((5, 9, 8), (7, 8, 3), (3, 5, 7), (9, 8, 2), (6, 4, 7)),
)
MIN_WORKED_PASSES, MAX_VAGUE_PASSES = 7, 3
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

type Control = tuple[str, str, str, str]  # a question, the method's title, the worked steps and the answer


def _create_sum(a: int, b: int, c: int) -> Control:
    """This and `_create_spiral` use the pocket model's phrasing, which any other verifier can read too."""
    question = f"State the final answer to the following arithmetic problem: {a} + {b} - {c} ="
    steps = f"start with {a}\nthen {a} + {b} = {a + b}\nso {a + b} - {c} = {a + b - c}"
    return question, "Add and subtract from the left.", steps, str(a + b - c)


def _create_spiral(a: int, b: int, c: int) -> Control:
    question = f"For the matrix below, what is the list of elements in spiral order?\n{a} {b}\n1 {c}"
    steps = f"go right: {a} {b}\ngo down: {c}\nso go left: 1"
    return question, "Walk around the matrix.", steps, f"{a} {b} {c} 1"


def _create_comparison(a: int, b: int, c: int) -> Control:
    claimed, verb, answer = (a + b, "equals", "true") if c % 2 else (a + b + c, "differs from", "false")
    steps = f"{a} + {b} = {a + b}\nThat {verb} the stated {claimed}.\nTherefore, the statement is {answer}"
    return f"True or false: {a} + {b} = {claimed}.", "Add, and then compare.", steps, answer


def _create_successor(a: int, b: int, c: int) -> Control:
    steps = f"The count has reached {WORDS[c]}.\nThe number after {WORDS[c]} is {WORDS[c + 1]}"
    return f"Which number follows {WORDS[c]}? Answer in words.", "Count on by a step.", steps, WORDS[c + 1]


def _create_polynomial(a: int, b: int, c: int) -> Control:
    answer = f"{a + b}x + {c}"
    steps = f"The terms in x make {a + b}x.\nThe constant is {c}.\nSo {a}x + {b}x + {c} = {answer}"
    return f"Simplify {a}x + {c} + {b}x.", "Collect like terms.", steps, answer


CONTROLS: dict[AnswerType, Callable[[int, int, int], Control]] = {
    "number": _create_sum,
    "sequence": _create_spiral,
    "choice": _create_comparison,
    "text": _create_successor,
    "expression": _create_polynomial,
}


@dataclass(frozen=True)
class VerifierCheck:
    """A verifier's results on the control traces of one type of answer."""

    worked_passes: int  # worked traces with strict SR = 1
    vague_passes: int  # vague traces with SR = 1
    failure: str = ""  # why a call failed, if any did
    answer_type: AnswerType = "number"

    @property
    def score(self) -> float:
        """The fraction of the control traces that got the expected SR."""
        return (self.worked_passes + len(CHECK_SUMS) - self.vague_passes) / (2 * len(CHECK_SUMS))

    @property
    def rejection_reason(self) -> str:
        """Why the verifier's SR cannot be used, or "" if it can."""
        if self.worked_passes >= MIN_WORKED_PASSES and self.vague_passes <= MAX_VAGUE_PASSES:
            return ""
        if ENDPOINT_FAILURE in self.failure:
            return f"the verifier could not be checked ({self.failure})"
        cause = f" ({self.failure})" if self.failure else ""
        advice = "Use a stronger model, or fill:NAME, which works with a small one"
        return f"the verifier failed its check on {self.answer_type} answers: {self}{cause}. {advice}"

    def __str__(self) -> str:
        total = len(CHECK_SUMS)
        return f"it passed {self.worked_passes} of {total} worked traces and {self.vague_passes} of {total} vague ones"


def check_verifier(verifier: Verifier, answer_type: AnswerType = "number") -> VerifierCheck:
    """An endpoint's replies never come from the cache here, since the model behind its URL may have been replaced."""
    questions, worked, vague = [], [], []
    for question, title, steps, answer in (CONTROLS[answer_type](*numbers) for numbers in CHECK_SUMS):
        questions.append(question)
        worked.append(Trace(f"Let me work it out.\n{title}\n{steps}", answer))
        vague.append(Trace(f"Let me think about it.\n{title}\nThis needs some care.\nThe result then follows.", answer))

    uncached = verifier.copy_without_cache() if isinstance(verifier, OpenAIChat) else verifier
    results = compute_sr(uncached, questions * 2, worked + vague)
    return VerifierCheck(
        worked_passes=sum(result.strict == 1 for result in results[: len(worked)]),
        vague_passes=sum(result.value == 1 for result in results[len(worked) :]),
        failure=max(result.reason for result in results),
        answer_type=answer_type,
    )


@dataclass
class VerifierChecks:
    """A verifier's check for each type of answer, which runs when that type is first needed."""

    verifier: Verifier
    results: dict[AnswerType, VerifierCheck] = field(default_factory=dict)

    def get_check(self, answer_type: AnswerType) -> VerifierCheck:
        if answer_type not in self.results:
            self.results[answer_type] = check_verifier(self.verifier, answer_type)
        return self.results[answer_type]
