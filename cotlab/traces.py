"""A trace with its answer, and how answers are located and compared in text."""

import re
from dataclasses import dataclass

THINK, END_THINK, ANSWER, END_ANSWER = TAGS = ("<think>", "</think>", "<answer>", "</answer>")
ANSWER_IS = "The answer is"
NO_ANSWER = f'no answer is marked by "{ANSWER_IS}", "Answer:", ####, a box or {ANSWER}'
EMPTY_ANSWER = "the answer is empty"

BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
LEXEME = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+|\S")  # a number, a word or a symbol
ANSWER_PREFIX = re.compile(
    r"(?:\b(?:so|thus|therefore|hence),? )?\bthe (?:final |correct )?answer is\b(?:\*\*)?:?|^####(?= *[^A-Za-z\s#])",
    re.IGNORECASE | re.MULTILINE,
)
ANSWER_LABEL = re.compile(r"(?:^|(?<=[.!] ))[#* ]{0,8}(?:final |correct )?answer(?:\*\*)? ?:(?:\*\*)?", re.I | re.M)
CHOICE_STATEMENT = re.compile(r"\bis:?(?=\s+(?:\*\*)?(?:\(([A-Z])\)|([A-J])\. ))")  # "the diagnosis is (D) ..."
# After an answer, "the answer is correct" only comments on it, and a new question starts an unrelated continuation.
COMMENT = re.compile(r" (?:indeed |therefore |also )?(?:correct|right|reasonable|consistent|verified|confirmed)\b")
NEXT_QUESTION = re.compile(r"\n(?:Q|Question|Problem)(?: \d+)?:")
ABBREVIATIONS = r"(?<!\b(?:St|Mt|Dr|Mr|Ms|vs))(?<!\bMrs)(?<!\b[A-Z]\.[A-Z])"
# An answer ends with its sentence or line, but continues into a line with no letters, such as a grid's next row.
ANSWER_END = re.compile(
    rf"{ABBREVIATIONS}[.!](?=\s|\*\*|\Z)|[.!](?=\n|\Z)|\n(?![^\n]*\S)(?=[^\n]*\n)|\n(?=[^\n]*[^\W\d_])"
)


@dataclass(frozen=True)
class Trace:
    """A parsed completion. It keeps all whitespace, so that the completion can be reconstructed exactly.

    Example:
        Trace("3 + 4 = 7", "7").completion == "3 + 4 = 7</think>\\n<answer>7</answer>"
    """

    reasoning: str
    answer: str  # stripped
    before_answer: str = f"{END_THINK}\n{ANSWER}"
    after_answer: str = END_ANSWER
    tokens: tuple[int, ...] = ()  # the sampled token ids, if known

    @property
    def ending(self) -> str:
        """The text that closes the reasoning and states the answer."""
        return self.before_answer + self.answer + self.after_answer

    @property
    def completion(self) -> str:
        return self.reasoning + self.ending

    def with_reasoning(self, reasoning: str) -> Trace:
        """Return a trace with the same ending and the given `reasoning`."""
        return Trace(reasoning, self.answer, self.before_answer, self.after_answer)


@dataclass(frozen=True)
class Reading:
    """The result of parsing a completion."""

    trace: Trace | None
    status: str = "ok"  # or the reason why `trace` is None
    well_formed: bool = False  # it has reasoning, an answer and nothing else


@dataclass(frozen=True)
class AnswerSpan:
    """The character offsets of a final answer."""

    start: int  # of the phrase that introduces it
    answer: slice
    stop: int  # after the closing brace, tag or full stop

    def to_trace(self, text: str, reasoning_length: int) -> Trace:
        before, after = text[reasoning_length : self.answer.start], text[self.answer.stop : self.stop]
        return Trace(text[:reasoning_length], text[self.answer], before, after)


def find_answer(text: str) -> AnswerSpan | str:
    """Return the span of the final answer in `text`, or the reason why there is no unambiguous one.

    An `Answer:` label counts only if there is no other marker, since it often introduces the whole reply. Without
    one either, a statement that something "is (D)" counts, unless another choice is stated too.
    """
    span = find_marked_answer(text)
    if span != NO_ANSWER:
        return span
    if labels := list(ANSWER_LABEL.finditer(_remove_continuation(text, ANSWER_LABEL))):
        return _read_after_prefix(text, labels[-1])
    statements = list(CHOICE_STATEMENT.finditer(text))
    is_unambiguous = len({statement[1] or statement[2] for statement in statements}) == 1
    return _read_after_prefix(text, statements[-1]) if is_unambiguous else NO_ANSWER


def find_marked_answer(text: str) -> AnswerSpan | str:
    """Like `find_answer`, for an answer block, a box, "the answer is" and `####`."""
    block_start = text.rfind(ANSWER)
    block_end = text.find(END_ANSWER, block_start)
    if block_start >= 0 and block_end >= 0 and not text[block_end + len(END_ANSWER) :].strip(". \r\n"):
        answer = _strip_span(text, block_start + len(ANSWER), block_end)
        return AnswerSpan(block_start, answer, block_end + len(END_ANSWER)) if answer else EMPTY_ANSWER

    text = _remove_continuation(_remove_continuation(text, ANSWER_PREFIX), BOX)
    prefixes = list(ANSWER_PREFIX.finditer(text))
    while prefixes and COMMENT.match(text, prefixes[-1].end()) and (prefixes[:-1] or BOX.search(text)):
        prefixes.pop()
    # A box takes precedence, unless another answer is stated after it.
    if BOX.search(text, prefixes[-1].start() if prefixes else 0):
        boxes = find_boxes(text)
        if boxes[-1] is None:
            return r"the last \boxed{} is empty or never closes"
        return _select_boxed_answer(text, [box for box in boxes if box is not None])
    return _read_after_prefix(text, prefixes[-1]) if prefixes else NO_ANSWER


def _remove_continuation(text: str, marker: re.Pattern[str]) -> str:
    """Return `text` up to the first new question after the first match of `marker`."""
    first_answer = marker.search(text)
    question = NEXT_QUESTION.search(text, first_answer.end()) if first_answer else None
    return text[: question.start()] if question else text


def _read_after_prefix(text: str, prefix: re.Match[str]) -> AnswerSpan | str:
    remainder = _strip_span(text, prefix.end(), len(text))
    if remainder is None:
        return EMPTY_ANSWER
    terminator = ANSWER_END.search(text, remainder.start, remainder.stop)
    answer = _strip_span(text, remainder.start, terminator.start() if terminator else remainder.stop)
    if answer is None:
        return EMPTY_ANSWER
    stop = terminator.end() if terminator and terminator.group() != "\n" else answer.stop
    markup = re.fullmatch(r"(\*\*|\$)(\S(?:.*\S)?)\1", text[answer])  # Markdown bold, or LaTeX delimiters
    if markup:
        answer = slice(answer.start + markup.start(2), answer.start + markup.end(2))
    return AnswerSpan(prefix.start(), answer, stop)


def _select_boxed_answer(text: str, boxes: list[slice]) -> AnswerSpan | str:
    last_box, sentence_start = boxes[-1], 0
    for boundary in re.finditer(r"[.!?]\s+|\n\s*", text[: last_box.start]):
        # In display math the box has its own line, below the sentence that it belongs to.
        if not re.fullmatch(r"[\s$\\\[(]*(boxed|fbox)\s*\{?\s*", text[boundary.end() : last_box.start]):
            sentence_start = boundary.end()
    conflicts = [text[box] for box in boxes if box.start >= sentence_start and text[box] != text[last_box]]
    if conflicts:
        candidates = f"{conflicts[-1]}, {text[last_box]} or all of them"
        return f"the last sentence has several boxes, so the answer could be {candidates}"
    brace = re.compile(r"\s*\}").match(text, last_box.stop)
    return AnswerSpan(sentence_start, last_box, brace.end() if brace else last_box.stop)


def find_boxes(text: str) -> list[slice | None]:
    r"""Return the span of the content of each outermost `\boxed{...}`, or None where it is empty or unclosed.

    The forms `\fbox{2}` and `\boxed 2`, which occur in MATH, count too.
    """
    spans: list[slice | None] = []
    offset = 0
    while box := BOX.search(text, offset):
        start = box.end()
        if text.startswith("{", start):
            start, stop = start + 1, _find_closing_brace(text, start)
            if stop is None:
                return [*spans, None]
        else:
            stop = start + len(text[start:].partition("$")[0])
        spans.append(_strip_span(text, start, stop))
        offset = stop
    return spans


def _find_closing_brace(text: str, opening_index: int) -> int | None:
    depth = 0
    for token in re.compile(r"\\.|[{}]", re.S).finditer(text, opening_index):
        depth += {"{": 1, "}": -1}.get(token.group(), 0)
        if depth == 0:
            return token.start()
    return None


def _strip_span(text: str, start: int, stop: int) -> slice | None:
    """Return the span without leading and trailing whitespace, or None if it is blank."""
    content = text[start:stop]
    if not content.strip():
        return None
    start += len(content) - len(content.lstrip())
    return slice(start, start + len(content.strip()))


def is_same_text(a: str, b: str) -> bool:
    """Compare ignoring case and whitespace, except whitespace that separates two numbers or two words."""
    return LEXEME.findall(a.casefold()) == LEXEME.findall(b.casefold())
