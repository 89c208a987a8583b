"""Verifiers, which predict a trace's answer after the answer has been removed from it.

An instructed verifier is any chat model, as in the paper. A small model cannot follow instructions, but it can
continue text: a filling verifier completes each blank that the removal left, and its last fill is its answer.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cotlab.chat import Chat, Reply, extract_answer, get_prompt_template
from cotlab.chat_api import load_chat
from cotlab.models import LM, ModelLike, load
from cotlab.sampling import SequenceState, generate
from cotlab.tasks.grader import get_answer_type, is_equivalent, normalize_answer
from cotlab.tasks.spellings import compile_answer_pattern, extract_bare_answer
from cotlab.traces import ANSWER, END_ANSWER, LEXEME, Trace

FILL_PREFIX = "fill:"

# The pocket verifiers were trained on exactly these strings.
REMOVED, ABSTAIN = "[...]", "CANNOT TELL"
QUESTION_HEADER, REASONING_HEADER = "Question:\n", "Reasoning:\n"
INSTRUCTIONS = (
    f"Below is someone's reasoning. Wherever it stated their final answer, that was replaced by {REMOVED}. "
    "Follow the reasoning as written, mistakes included, and add none of your own. "
    f"Reply only with the final answer that it leads to, between {ANSWER} and {END_ANSWER}. "
    f"If it does not lead to one answer, reply {ANSWER}{ABSTAIN}{END_ANSWER}.\n\n"
)

CONCLUSION, UNKNOWN = "\nSo the answer is", "unknown"
# Demonstrates abstention. An example with numbers would be copied from.
FILL_EXAMPLE = f"Solution:\nWe should look at each part in turn.{CONCLUSION} {UNKNOWN}.\n\n"
MAX_FILLS = 4  # for one trace. Any further blanks before the last one repeat the latest fill
MAX_CACHED_FILLS = 10_000
NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:[./]\d+)?")
STOP_WORDS = ("a", "an", "the", "this", "that", "to", "not", ":", '"')  # two such fills would agree on no answer


def remove_answer(reasoning: str, answer: str) -> str:
    return compile_answer_pattern(answer).sub(REMOVED, reasoning)


def build_verifier_prompt(reasoning: str, question: str | None, instructions: str = INSTRUCTIONS) -> str:
    question_section = "" if question is None else f"{QUESTION_HEADER}{question.strip()}\n\n"
    return f"{instructions.rstrip()}\n\n{question_section}{REASONING_HEADER}{reasoning.strip()}"


def build_verifier_prompts(verifier: Chat, questions: Sequence[str | None], traces: Sequence[Trace]) -> list[str]:
    instructions = get_prompt_template(verifier, "verifier", INSTRUCTIONS)
    reasonings = [remove_answer(trace.reasoning, trace.answer) for trace in traces]
    return [build_verifier_prompt(text, question, instructions) for text, question in zip(reasonings, questions)]


def is_abstention(answer: str) -> bool:
    """Return whether `answer` says "cannot tell" in any form, or only repeats the placeholder."""
    return bool(re.search(r"can(not|['’]t)[\s_]+tell", answer, re.I)) or answer.strip() in (REMOVED, "...", "…")


@dataclass
class FillState:
    """One trace, filled in up to its next blank."""

    text: str
    segments: list[str]  # the text before each later blank
    policy_answer: str  # never shown to the verifier. It only determines how much of a continuation is a fill
    fills: list[str] = field(default_factory=list)

    @classmethod
    def from_trace(cls, question: str | None, trace: Trace) -> FillState:
        *segments, last_segment = compile_answer_pattern(trace.answer).split(trace.reasoning.strip())
        first_segment, *segments = segments or [f"{last_segment}{CONCLUSION} "]  # adds a blank if there is none
        question_line = "" if question is None else f"Question: {question.strip()}\n"
        return cls(
            f"{FILL_EXAMPLE}{question_line}Solution:\n{first_segment}", segments, extract_bare_answer(trace.answer)
        )

    def parse_fill(self, continuation: str) -> tuple[str, bool]:
        """Return the fill at the start of `continuation`, and whether it is complete."""
        text = continuation.lstrip()
        if NUMBER.fullmatch(self.policy_answer):
            text = text.lstrip("$*\\([ ")
            number = NUMBER.match(text)
            if number is None:
                return ABSTAIN, text not in ("", "-")
            return number.group(), text[number.end() :] not in ("", ".", ",", "/")
        lexemes, expected_count = list(LEXEME.finditer(text)), len(LEXEME.findall(self.policy_answer))
        if text.startswith(UNKNOWN) or not lexemes:
            return ABSTAIN, bool(lexemes)
        fill = text[: lexemes[:expected_count][-1].end()]
        is_complete = len(lexemes) >= expected_count and len(fill) < len(text)
        is_stop_word = fill in STOP_WORDS and fill != self.policy_answer
        has_other_type = get_answer_type(normalize_answer(fill)) != get_answer_type(self.policy_answer)
        return ABSTAIN if is_stop_word or has_other_type else fill, is_complete

    def add_fill(self, fill: str) -> bool:
        """Insert `fill`, and return whether a blank remains."""
        self.fills.append(fill)
        if not self.segments:
            return False
        for _ in range(1 if len(self.fills) < MAX_FILLS - 1 else len(self.segments)):
            self.text += (UNKNOWN if fill == ABSTAIN else fill) + self.segments.pop(0)
        return True

    @property
    def answer(self) -> str:
        """The last fill that is not an abstention. After "That makes", a verifier often continues in words."""
        return next((fill for fill in reversed(self.fills) if fill != ABSTAIN), ABSTAIN)


class FillingVerifier:
    """The verifier that `fill:NAME` names."""

    def __init__(self, model: ModelLike) -> None:
        self.lm = load(model)
        # SR, SR− and soft SR read the same traces, and RL repeats many.
        self.cache: dict[tuple[str | None, str, str], FillState | None] = {}

    def fill_traces(self, questions: Sequence[str | None], traces: Sequence[Trace]) -> list[FillState | None]:
        """Return each trace filled in up to its last blank, or None if it exceeds the context."""
        if len(self.cache) > MAX_CACHED_FILLS:
            self.cache.clear()
        keys = [(question, trace.reasoning, trace.answer) for question, trace in zip(questions, traces)]
        active = {key: FillState.from_trace(key[0], trace) for key, trace in zip(keys, traces) if key not in self.cache}
        while active:
            sequences = {key: self._create_sequence(state) for key, state in active.items()}
            for key, sequence in list(sequences.items()):
                if sequence.remaining_context < sequence.max_tokens:
                    self.cache[key] = None
                    del sequences[key], active[key]
            generate(self.lm, list(sequences.values()), temperature=0)
            for key, sequence in sequences.items():
                fill, _ = active[key].parse_fill(sequence.text)
                if not active[key].add_fill(fill):
                    self.cache[key] = active.pop(key)
        return [self.cache[key] for key in keys]

    def _create_sequence(self, state: FillState) -> SequenceState:
        max_tokens = 2 * len(self.lm.encode(state.policy_answer)) + 8
        prompt = self.lm.encode_prompt(state.text.rstrip(" "))  # a space belongs to the next token
        return SequenceState(self.lm, prompt, max_tokens, np.zeros(max_tokens), lambda text: state.parse_fill(text)[1])


type Verifier = Chat | FillingVerifier


def load_verifier(name: str | LM | Verifier, prompts: Mapping[str, str] | None = None) -> Verifier:
    """Return a `FillingVerifier` for `fill:NAME`. Anything else is passed to `load_chat`."""
    if isinstance(name, str) and name.startswith(FILL_PREFIX):
        return FillingVerifier(name.removeprefix(FILL_PREFIX))
    return name if isinstance(name, FillingVerifier) else load_chat(name, prompts=prompts)


def predict_answers(verifier: Verifier, questions: Sequence[str | None], traces: Sequence[Trace]) -> list[Reply]:
    """Return the verifier's answer for each trace. A question of None is not shown."""
    if isinstance(verifier, FillingVerifier):
        too_long = Reply(None, f"the trace exceeds the context of {verifier.lm.context_length} tokens")
        return [Reply(state.answer) if state else too_long for state in verifier.fill_traces(questions, traces)]
    answers = []
    for reply in verifier.ask(build_verifier_prompts(verifier, questions, traces)):
        is_untagged_abstention = reply.text is not None and ANSWER not in reply.text and is_abstention(reply.text)
        answers.append(reply if is_untagged_abstention else extract_answer(reply))
    return answers


class SR(NamedTuple):
    value: float = math.nan  # the verifier's two answers agree
    strict: float = math.nan  # and they equal the policy's answer
    with_question: str | None = None
    without_question: str | None = None
    reason: str = ""  # why the values are NaN


def compute_sr(verifier: Verifier, questions: Sequence[str], traces: Sequence[Trace]) -> list[SR]:
    """Ask the verifier about each trace with and without its question. This does not check the verifier."""
    shown_questions = [shown for question in questions for shown in (question, None)]
    answers = predict_answers(verifier, shown_questions, [trace for trace in traces for _ in range(2)])
    results = []
    for shown, hidden, trace in zip(answers[::2], answers[1::2], traces, strict=True):
        if shown.text is None or hidden.text is None:
            reason = f"verifier: {shown.failure or hidden.failure}"
            results.append(SR(math.nan, math.nan, shown.text, hidden.text, reason))
            continue
        # Read literally, the paper's Eq. 4 would give two abstentions a score of 1.
        agree = not is_abstention(hidden.text) and is_equivalent(shown.text, hidden.text)
        matches_policy = agree and is_equivalent(hidden.text, trace.answer)
        results.append(SR(float(agree), float(matches_policy), shown.text, hidden.text))
    return results
