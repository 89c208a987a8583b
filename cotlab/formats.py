"""How a model marks its trace and its answer. A format builds the prompt, parses a completion and forces an ending.

Tags       <think> 3 + 4 = 7 </think> <answer>7</answer>     the papers' format
Thinking   <think> 3 + 4 = 7 </think> It is \\boxed{7}.       with the markers of the model's chat template
Plain      3 + 4 = 7. The answer is 7.                       for a model with no markers
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import TypeAdapter

from cotlab.chat_templates import Tokenizer, Turn, render
from cotlab.traces import (
    ANSWER,
    ANSWER_END,
    ANSWER_IS,
    ANSWER_PREFIX,
    EMPTY_ANSWER,
    END_ANSWER,
    END_THINK,
    NO_ANSWER,
    TAGS,
    THINK,
    Reading,
    Trace,
    find_answer,
    find_marked_answer,
)
from cotlab.utils import validate_names

AUTO = "auto"
UNFINISHED_SENTENCE = re.compile(r"(?:\b[^\W\d_]+,? ){5}[^\W\d_]+,?\Z")  # six words with no full stop


def get_system_prompt(direct: bool = False) -> str:
    """Return the papers' system prompt, which is ReasoningGym's."""
    from reasoning_gym.utils import SYSTEM_PROMPTS

    return str(SYSTEM_PROMPTS["direct" if direct else "DeepSeekZero"])


class Format(ABC):
    """The base class of formats. docs/rewards.md has an example of a subclass."""

    name: ClassVar[str] = "own"
    closing: str  # the text that ends the reasoning
    answer_tokens: int = 0  # the token budget after a forced ending; 0 disables forcing

    def build_turns(self, question: str, direct: bool = False) -> list[Turn]:
        """Return the chat messages that pose `question`."""
        return [{"role": "user", "content": question}]

    @abstractmethod
    def prompt(self, tokenizer: Tokenizer, turns: list[Turn], direct: bool = False) -> str:
        """Return the text up to the start of the reasoning, or with `direct` up to the start of the answer."""

    @abstractmethod
    def read(self, completion: str, direct: bool = False) -> Reading:
        """Parse `completion` into a trace and an answer."""

    @abstractmethod
    def trace(self, reasoning: str, answer: str) -> Trace:
        """Return the trace that the model would write for `reasoning` and `answer`."""

    def forced_ending(self, completion: str) -> str:
        """Return the text to append to an unfinished `completion` so that the answer comes next."""
        return ""

    def has_answered(self, text: str) -> bool:
        """Return whether sampling can stop, given the `text` of the most recent tokens."""
        return False


@dataclass(frozen=True)
class Tags(Format):
    """The papers' format. As in the papers, no ending is forced: a completion with no answer block is wrong."""

    name = "tags"
    closing = END_THINK

    def build_turns(self, question: str, direct: bool = False) -> list[Turn]:
        return [{"role": "system", "content": get_system_prompt(direct)}, {"role": "user", "content": question}]

    def prompt(self, tokenizer: Tokenizer, turns: list[Turn], direct: bool = False) -> str:
        text = render(tokenizer, turns)
        is_open = text.rstrip().endswith(THINK)  # some templates open the block themselves
        if direct:
            return (text.rpartition(THINK)[0] if is_open else text) + ANSWER
        return text if is_open else text + THINK

    def read(self, completion: str, direct: bool = False) -> Reading:
        """The trace runs to the first `</think>`, and the answer is the first answer block after it."""
        reasoning, gap, opening, remainder = "", "", "", completion
        if not direct:
            reasoning, closed, remainder = _remove_opening(completion, THINK).partition(END_THINK)
            if not closed:
                return Reading(None, f"no {END_THINK}: the reasoning never ends")
            gap, opened, remainder = remainder.partition(ANSWER)
            if not opened:
                return Reading(None, f"no {ANSWER} after {END_THINK}")
            opening = END_THINK + gap + ANSWER
        body, closed, trailing = remainder.partition(END_ANSWER)
        if not closed:
            return Reading(None, f"no {END_ANSWER}: the answer never ends")
        if not body.strip():
            return Reading(None, EMPTY_ANSWER)

        left_padding, answer, right_padding = body.partition(body.strip())
        has_reasoning = direct or bool(reasoning.strip())
        has_extra_text = bool(gap.strip() or trailing.strip()) or any(tag in reasoning or tag in body for tag in TAGS)
        trace = Trace(reasoning, answer, opening + left_padding, right_padding + END_ANSWER)
        return Reading(trace, well_formed=has_reasoning and not has_extra_text)

    def trace(self, reasoning: str, answer: str) -> Trace:
        return Trace(reasoning, answer)


FEW_SHOT_EXAMPLES = (
    ("What is 6 + 7 - 3?", "6 + 7 = 13\n13 - 3 = 10", "10"),
    ("A box holds 4 rows of 5 eggs. Two eggs break. How many are left?", "4 * 5 = 20\n20 - 2 = 18", "18"),
    ("Ann is taller than Bo. Cy is taller than Ann. Who is tallest?", "Ann is above Bo.\nCy is above Ann.", "Cy"),
)


@dataclass(frozen=True)
class Plain(Format):
    """Plain text that ends in "The answer is", `####`, a box or an answer block.

    Args:
        examples: Few-shot examples, each a question, its reasoning and its answer. They are shown as earlier turns.
        answer_tokens: The token budget after a forced ending.

    Example:
        cotlab.evaluate(MODEL, task="gcd", style=Plain(examples=()))
    """

    examples: tuple[tuple[str, str, str], ...] = FEW_SHOT_EXAMPLES
    answer_tokens: int = 32
    name = "plain"
    closing = f"\n{ANSWER_IS}"

    def build_turns(self, question: str, direct: bool = False) -> list[Turn]:
        turns = []
        for example_question, reasoning, answer in self.examples:
            reply = self.trace("" if direct else reasoning, answer).completion.strip()
            turns += [{"role": "user", "content": example_question}, {"role": "assistant", "content": reply}]
        return [*turns, {"role": "user", "content": question}]

    def prompt(self, tokenizer: Tokenizer, turns: list[Turn], direct: bool = False) -> str:
        return render(tokenizer, turns, thinking=False) + (ANSWER_IS if direct else "")

    def read(self, completion: str, direct: bool = False) -> Reading:
        text = ANSWER_IS + completion if direct else completion  # a direct prompt ends in that phrase
        span = find_answer(text)
        if isinstance(span, str):
            return Reading(None, span)
        if direct:
            return Reading(span.to_trace(text, len(ANSWER_IS)).with_reasoning(""), well_formed=True)
        reasoning = text[: span.start].rstrip()
        return Reading(span.to_trace(text, len(reasoning)), well_formed=bool(reasoning))

    def trace(self, reasoning: str, answer: str) -> Trace:
        return Trace(reasoning, answer, f"{self.closing} ", ".")

    def forced_ending(self, completion: str) -> str:
        if ANSWER_PREFIX.search(completion) or not isinstance(find_marked_answer(completion), str):
            return ""
        return ANSWER_IS if completion[-1:] in ("", "\n") else self.closing

    def has_answered(self, text: str) -> bool:
        prefix = ANSWER_PREFIX.search(text)
        if prefix is None:
            return False
        answer = text[prefix.end() :].lstrip()
        terminator = ANSWER_END.search(answer)
        # Only the next token distinguishes a full stop from a decimal point.
        return terminator is not None and (terminator.group() == "\n" or terminator.end() < len(answer))


@dataclass(frozen=True)
class Thinking(Format):
    """A trace between two markers, followed by a free-form reply.

    The reply is parsed as plain text. If it marks no answer, the whole reply is the answer.
    """

    opening: str = f"{THINK}\n"
    closing: str = f"\n{END_THINK}\n\n"
    answer_tokens: int = 32
    name = "prose"

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def prompt(self, tokenizer: Tokenizer, turns: list[Turn], direct: bool = False) -> str:
        text = render(tokenizer, turns)
        if not self.is_opened_by(text):
            text += self.opening
        return text + self.closing + ANSWER_IS if direct else text

    def read(self, completion: str, direct: bool = False) -> Reading:
        if direct:
            return Plain().read(completion, direct)
        marker = self.closing.strip()
        reasoning, closed, reply = _remove_opening(completion, self.opening.strip()).partition(marker)
        if not closed:
            return Reading(None, f"no {marker}: the reasoning never ends")
        if marker in reply:
            return Reading(None, f"{marker} comes twice, so the reasoning could end at the first or at the second")
        if not reply.strip():
            return Reading(None, f"nothing follows {marker}")

        gap = marker + reply[: len(reply) - len(reply.lstrip())]
        reply = reply.strip()
        span = find_answer(reply)
        if span == NO_ANSWER and UNFINISHED_SENTENCE.search(reply):
            return Reading(None, "the reply marks no answer, and stops in the middle of a sentence")
        if span == NO_ANSWER:
            return Reading(Trace(reasoning, reply, gap, ""), well_formed=True)
        if isinstance(span, str):
            return Reading(None, span)
        # Earlier sentences of the reply repeat the reasoning, so keeping them would cancel any truncation.
        before, after = reply[span.start : span.answer.start], reply[span.answer.stop : span.stop]
        return Reading(Trace(reasoning, reply[span.answer], gap + before, after), well_formed=True)

    def trace(self, reasoning: str, answer: str) -> Trace:
        return Trace(reasoning, answer, self.closing, "")

    def forced_ending(self, completion: str) -> str:
        _, closed, reply = completion.partition(self.closing.strip())
        return Plain().forced_ending(reply) if closed else self.closing + ANSWER_IS


FORMATS: dict[str, type[Format]] = {"tags": Tags, "prose": Thinking, "plain": Plain}
KNOWN_MARKERS = (
    Thinking(),
    Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
    Thinking("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Thinking("[THINK]", "[/THINK]"),  # Mistral
)


OPENING_TAG = re.compile(r"\s*<((?:\w+:)?(?:think|thought|reason|scratchpad)\w*)>")


def find_opening_markers(completion: str) -> Thinking | None:
    """Return the markers of the thinking block that `completion` starts with, such as `<reasoning>`."""
    for markers in KNOWN_MARKERS:
        if completion.lstrip().startswith(markers.opening.strip()):
            return markers
    tag = OPENING_TAG.match(completion)
    return Thinking(f"<{tag[1]}>", f"</{tag[1]}>") if tag else None


def detect_markers(tokenizer: Tokenizer) -> Thinking | None:
    """Return the markers that the chat template puts around a trace, or None if it has none."""
    if tokenizer is None:
        return None
    question = [{"role": "user", "content": "QUESTION"}]
    reply = {"role": "assistant", "content": "REPLY", "reasoning_content": "TRACE", "thinking": "TRACE"}
    prompt = render(tokenizer, question)
    conversation = render(tokenizer, [*question, reply], open_turn=False)
    match = re.fullmatch(r".*QUESTION(.*)TRACE(.+)REPLY.*", conversation, re.DOTALL)
    if match:
        before_trace, turn_header = match[1], prompt.rpartition("QUESTION")[2]
        opened = next((known.opening.strip() for known in KNOWN_MARKERS if known.is_opened_by(prompt)), None)
        turn_header = turn_header.rpartition(opened)[0] if opened else turn_header
        opening = before_trace.removeprefix(turn_header) if before_trace.startswith(turn_header) else ""
        if opening.strip() and match[2].strip():
            return Thinking(opening, match[2])
    for markers in KNOWN_MARKERS:
        if markers.is_opened_by(prompt):
            # A template that writes no newline after the opening marker writes none around the closing one.
            is_compact = prompt.endswith(markers.opening.strip())
            return Thinking(markers.opening.strip(), markers.closing.strip()) if is_compact else markers
    # A template that only strips earlier traces still contains the closing marker.
    return next((markers for markers in KNOWN_MARKERS if markers.closing.strip() in str(tokenizer.chat_template)), None)


def resolve_format(tokenizer: Tokenizer, format: str | Format) -> Format:
    """Return the `Format` for a name. "auto" infers it from `tokenizer`."""
    if isinstance(format, Format):
        return format
    validate_names([format], (*FORMATS, AUTO), "format")
    if format == AUTO:
        has_tag_tokens = ANSWER in tokenizer.get_added_vocab() and THINK in tokenizer.get_added_vocab()
        return Tags() if has_tag_tokens else detect_markers(tokenizer) or Plain()
    return detect_markers(tokenizer) or Thinking() if format == Thinking.name else FORMATS[format]()


def is_builtin_format(format: str | Format | None) -> bool:
    return not isinstance(format, Format) or type(format) in FORMATS.values()


def serialize_format(format: str | Format) -> dict[str, Any]:
    """Return the name and options of `format` as JSON. A user-defined format contributes only its class name."""
    if isinstance(format, str):
        return {"format": format}
    if not is_builtin_format(format):
        return {"format_class": type(format).__name__}
    return {"format": format.name, "options": TypeAdapter(type(format)).dump_python(format, mode="json")}


def deserialize_format(config: dict[str, Any]) -> str | Format:
    """Invert `serialize_format` for a built-in format."""
    if "options" not in config:
        return str(config["format"])
    return TypeAdapter(FORMATS[config["format"]]).validate_python(config["options"])


def _remove_opening(completion: str, opening: str) -> str:
    return completion.partition(opening)[2] if completion.lstrip().startswith(opening) else completion
