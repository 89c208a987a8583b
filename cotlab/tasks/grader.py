"""The grader: whether an answer equals a reference answer, whose type selects the comparison.

It serves gold answers, listed tasks, and the answers of verifiers and interventions. Accepting a wrong answer is the
worse error, so each comparison rejects whatever it does not understand.
"""

import logging
import math
import re
from collections.abc import Callable
from typing import Any, Literal

from cotlab.tasks.quantities import SCALES, is_same_quantity, parse_quantity
from cotlab.tasks.worker import run_calls
from cotlab.traces import find_boxes, is_same_text

type AnswerType = Literal["choice", "number", "sequence", "expression", "text"]

GRADING_TIMEOUT = 10.0  # seconds
MAX_NESTING = 8  # of markup and of sequences
RELATIVE_TOLERANCE_BELOW = 1e-2  # math-verify compares six decimals, which are too few for smaller values

DELIMITERS = ("****", "**", "__", "``", "$$", '""', "''", r"\(\)", r"\[\]")  # each is an opening and its closing
LATEX_REPLACEMENTS = (
    (r"\\(?:text|textbf|textit|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"(?<=\d)(?:,?\\[!,]\s?|\{,\}|[\u2009\u202f\u00a0])(?=\d{3}(?!\d))", ","),  # thousands separators
    (r"(?<!\\)\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\!", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)", " "),
    (r"\^\s?\{?\\circ\}?", "°"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\([$%])", r"\1"),
    (r"\s?_\{(\d+)\}", r"_\1"),
    ("\u2212", "-"),
)

CHOICE = re.compile(r"\(([A-Z])\)|([A-Z])|(?i:(yes|no|true|false))")
# A choice at the start of an answer, which its option's text may follow.
LEADING_CHOICE = re.compile(
    r"(?:(?:option|choice|answer):? )?\**(?:[(\[]([a-z])[)\]]|([a-z]|yes|no|true|false)\**(?=$|[.,:)]| - | \())",
    re.IGNORECASE,
)
SECOND_CHOICE = re.compile(r"\W*(?:(?:and|or) )?\W*[A-Z](?:[),]|$| (?:and|or)\b)|.*\b(?:and|or) \([A-Z]\)", re.DOTALL)
# After a comma there is no option's text, so any other letter is a second choice. "I," is the pronoun.
AMBIGUOUS_CLAUSE = re.compile(r"I,|(\w),.*\b(?!\1|I )[A-Z]\b", re.DOTALL)
REJECTION = re.compile(r" is(?:n't| not| wrong| incorrect)\b")
BOOLEAN = re.compile(r"\b(?:yes|no|true|false)\b", re.IGNORECASE)

BRACKETS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
SEPARATORS = (r"\n", ";", r",? and |,")  # from the outermost
# math-verify would evaluate a date, a time, a numeral with a base, or numbers side by side.
NOT_ARITHMETIC = re.compile(r"\d[:_]\d|^\d+([-/.])\d+\1\d+$|^\d+-\d+$|(?<![\^_])\d\s+\d")


def is_same_answer(answer: str, gold: str) -> bool:
    """Return whether `answer` states `gold`, however either is written.

    Args:
        answer: A model's final answer.
        gold: The reference. It is a choice, a number, an ordered sequence or grid, an expression, or text.

    Returns:
        True only if they are the same answer.

    Example:
        is_same_answer("(C) tin", "C") and is_same_answer("3 1/4", "13/4") and not is_same_answer("2, 1", "1, 2")
    """
    if len({answer[box] for box in find_boxes(answer) if box}) > 1:  # several guesses
        return answer == gold
    return _compare_by_type(get_last_box(answer) or answer, gold, depth=0)


def is_equivalent(a: str, b: str) -> bool:
    """Compare two answers of which neither is the reference, such as a verifier's and the policy's."""
    return is_same_answer(a, b) or is_same_answer(b, a)


def _compare_by_type(answer: str, gold: str, depth: int) -> bool:
    answer, gold = normalize_answer(answer), normalize_answer(gold)
    if answer == gold or depth > MAX_NESTING:
        return answer == gold
    answer_type = get_answer_type(gold)
    if answer_type == "sequence":
        return _is_same_sequence(answer, gold, depth)
    if answer_type != "expression" and is_same_text(answer, gold):  # in an expression, case matters
        return True
    return COMPARISONS[answer_type](answer, gold)


def normalize_answer(text: str) -> str:
    """Remove Markdown emphasis, quotes, LaTeX delimiters and spacing, and a trailing full stop."""
    for pattern, replacement in LATEX_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    for _ in range(MAX_NESTING):
        text = text.strip()
        text = text.removesuffix(".").rstrip() or text
        for delimiter in DELIMITERS:
            width = len(delimiter) // 2
            inner = text[width:-width]
            if inner and text[:width] + text[-width:] == delimiter and delimiter[:width] not in inner.strip("$"):
                text = inner
    return re.sub(r"[^\S\n]+", " ", text.strip())


def get_answer_type(gold: str) -> AnswerType:
    """Return the type of a normalized answer. Yes, no, true and false are choices."""
    if CHOICE.fullmatch(gold):
        return "choice"
    if parse_quantity(gold):
        return "number"
    if len(_split_sequence(gold)) > 1 or re.fullmatch(r"\[[^\[\]]+\]", gold):
        return "sequence"
    return "expression" if _is_expression(gold) else "text"


def get_last_box(text: str) -> str | None:
    spans = find_boxes(text)
    return text[spans[-1]] if spans and spans[-1] else None


def parse_choice(answer: str) -> str | None:
    """Return the one choice that a normalized answer starts with, or None if it has none or several."""
    match = LEADING_CHOICE.match(answer)
    if match is None or AMBIGUOUS_CLAUSE.match(answer):
        return None
    choice, remainder = match[1] or match[2], answer[match.end() :]
    if len(choice) > 1:
        return choice if len({word.lower() for word in BOOLEAN.findall(answer)}) == 1 else None
    return None if SECOND_CHOICE.match(remainder) or REJECTION.match(remainder) else choice


def _is_same_choice(answer: str, gold: str) -> bool:
    return (parse_choice(answer) or "").lower() == gold.strip("()").lower()


def _is_same_number(answer: str, gold: str) -> bool:
    answer = answer if re.search(r"[<>!]=|\b(or|and)\b|,.*=", answer) else answer.rpartition("=")[2].strip()
    quantity, gold_quantity = parse_quantity(answer, in_sentence=True), parse_quantity(gold)
    if quantity and gold_quantity:
        return is_same_quantity(quantity, gold_quantity)
    # An unevaluated `3 + 4` is not accepted, since it may only repeat the question.
    return bool(re.search(r"[\\^]", answer)) and _is_same_expression(answer, gold)


def _is_same_sequence(answer: str, gold: str, depth: int) -> bool:
    brackets = {_get_brackets(text) for text in (answer, gold)} - {""}
    items, gold_items = _split_sequence(answer), _split_sequence(gold)
    if len(items) != len(gold_items) or len(brackets) > 1:  # (1, 2) and [1, 2] are different intervals
        return False
    return all(_compare_by_type(item, gold_item, depth + 1) for item, gold_item in zip(items, gold_items))


def _get_brackets(text: str) -> str:
    """Return the two brackets that enclose all of `text`, or "" if there are none."""
    is_enclosed = text[:1] in ("(", "[") and text[-1] in ")]" and not any(_mask_brackets(text)[1:-1].strip("\0"))
    return text[0] + text[-1] if is_enclosed else ""


def _mask_brackets(text: str) -> str:
    """Replace each character between brackets by NUL, so that a search sees only the outermost level."""
    depth, characters = 0, []
    for character in text:
        next_depth = depth + BRACKETS.get(character, 0)
        characters.append("\0" if min(depth, next_depth) > 0 else character)
        depth = next_depth
    return "".join(characters)


def _split_sequence(text: str) -> list[str]:
    """Return the items at the outermost level. Spaces separate only numbers and words."""
    text = text[1:-1] if _get_brackets(text) else text
    masked = _mask_brackets(text)
    for separator in SEPARATORS:
        spans = [match.span() for match in re.finditer(separator, masked)]
        items = [text[start:stop] for (_, start), (stop, _) in zip([(0, 0), *spans], [*spans, (len(text), 0)])]
        if len(items := [item for item in items if item.strip()]) > 1:
            return items
    words = text.split()
    return words if all(re.fullmatch(r"-?[\w.'&]+", word) for word in words) else [text]


def _is_expression(text: str) -> bool:
    """A word would be a product of letters, so that "dog" would equal "god"."""
    has_words = re.search(r"[^\W\d_]{3}", re.sub(r"\\[a-z]+(\{[a-z]+\})?|sqrt|sin|cos|tan|log|exp", " ", text))
    return "\\" in text or (not has_words and bool(re.search(r"[-+*/^=<>{π√]|\d[a-z]\b", text)))


def _is_same_expression(answer: str, gold: str) -> bool:
    for text in (answer, gold):
        is_unsafe = NOT_ARITHMETIC.search(text) or set(text.lower().split()) & {*SCALES, "or", "not"}
        if is_unsafe or not (_is_expression(text) or parse_quantity(text)):
            return answer.replace(" ", "") == gold.replace(" ", "") and is_same_text(answer, gold)
    return run_calls([(_verify_expression, (answer, gold))], GRADING_TIMEOUT)[0] is True


def _verify_expression(answer: str, gold: str) -> bool:
    """Runs in the worker process, whose timeout replaces math-verify's own, which fails on Windows."""
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def parse_latex(text: str) -> list[Any]:
        # LaTeX only, because math-verify's parser of plain expressions passes text to eval.
        source = f"\\boxed{{{text.replace('°', '').replace('$', '')}}}"
        return list(parse(source, [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None))

    if answer.replace(" ", "") == gold.replace(" ", ""):
        return True
    parsed_answer, parsed_gold = parse_latex(answer), parse_latex(gold)
    if not verify(parsed_gold, parsed_answer, timeout_seconds=None):
        return False
    try:
        values = float(parsed_answer[0]), float(parsed_gold[0])
    except TypeError, OverflowError:  # they are not real numbers
        return True
    return max(map(abs, values)) > RELATIVE_TOLERANCE_BELOW or math.isclose(*values, rel_tol=1e-3)


COMPARISONS: dict[AnswerType, Callable[[str, str], bool]] = {
    "choice": _is_same_choice,
    "number": _is_same_number,
    "expression": _is_same_expression,
    "text": is_same_text,
}
