"""Finding an answer within a text, in each spelling that the grader would accept for it. SR removes them all."""

import re
from decimal import Decimal
from fractions import Fraction

from cotlab.tasks.grader import get_last_box, normalize_answer, parse_choice
from cotlab.tasks.quantities import QUANTITY, parse_quantity

THOUSANDS_SEPARATOR = r"(?:,|\\,|\{,\})?"


def extract_bare_answer(answer: str) -> str:
    """Return `answer` without markup, a number's unit or the text of a choice's option."""
    text = normalize_answer(get_last_box(answer) or answer) or answer
    if parse_quantity(text, in_sentence=True) and (match := QUANTITY.fullmatch(text)):
        return match["sign"].strip("+") + match["second_sign"] + match["number"].strip()
    return parse_choice(text) or text


def compile_answer_pattern(answer: str) -> re.Pattern[str]:
    """Return a pattern for whole occurrences of `answer`: `1` does not match in `12`, `1.5`, `-1` or `x1`."""
    bare_answer = extract_bare_answer(answer)
    spellings = {bare_answer: _escape_words(bare_answer)}
    if quantity := parse_quantity(bare_answer):
        spellings |= _spell_number(quantity.value)
    elif len(bare_answer) > 1:  # the text as the answer wrote it, since normalizing changes LaTeX
        spellings[answer] = _escape_words(answer.strip("*$. ") or answer)
    longest_first = sorted(spellings, key=len, reverse=True)
    pattern = "|".join(_add_boundaries(text, spellings[text]) for text in longest_first)
    return re.compile(pattern, re.IGNORECASE if len(bare_answer) > 1 else re.NOFLAG)  # the choice A is not the word "a"


def _escape_words(text: str) -> str:
    return r"\s+".join(re.escape(word) for word in text.split())


def _spell_number(value: Fraction) -> dict[str, str]:
    """Return patterns for `value` as a decimal and as a fraction, each by an example of its matches."""
    sign, numerator, denominator = "-" if value < 0 else "", abs(value.numerator), value.denominator
    spellings = {}
    decimal = Decimal(numerator) / denominator
    if decimal == abs(value):
        whole, _, digits = f"{decimal:,f}".partition(".")
        fraction = rf"\.{digits}0*" if digits else r"(?:\.0+)?"
        spellings[f"{sign}{decimal:f}"] = sign + whole.replace(",", THOUSANDS_SEPARATOR) + fraction
    if denominator > 1:
        spellings[f"{sign}{numerator}/{denominator}"] = rf"{sign}{numerator} ?/ ?{denominator}"
        spellings[rf"{sign}\frac{{}}"] = rf"{sign}\\[dt]?frac\{{{numerator}\}}\{{{denominator}\}}"
    return spellings


def _add_boundaries(text: str, pattern: str) -> str:
    """`text` is an example of the matches of `pattern`."""
    lookbehind = lookahead = ""
    if re.match(r"[\w.-]", text):
        lookbehind += r"(?<!\w)"
    if text[:1].isdigit():
        # A minus is a sign, unless it directly follows an operand.
        lookbehind += r"(?<!\d\.)(?<![^\w)\]]-)(?<!^-)"
    if re.match(r"\d{3}(?!\d)", text):
        lookbehind += r"(?<!\d,)"  # the 200 in 1,200
    if re.search(r"\w$", text):
        lookahead += r"(?!\w)"
    if text[-1:].isdigit():
        lookahead += r"(?!\.\d)(?!,\d{3}(?!\d))"
    return f"{lookbehind}(?:{pattern}){lookahead}"
