"""Parsing a number with its unit from an answer, and comparing two of them exactly."""

import re
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}){1,30}|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100})"
QUANTITY = re.compile(
    rf"""(?P<words>(?:[^\W\d_]|[ ,':])*?[ :])??
    (?P<sign>[-+]?)\ ?(?P<currency>[$€£¥]?)\ ?(?P<second_sign>-?)
    (?P<number>
        (?:(?P<whole>\d{{1,100}})\ )?(?P<numerator>{DECIMAL})\ ?/\ ?(?P<denominator>{DECIMAL})
        | (?P<latex_whole>\d{{1,100}})?\ ?\\frac\ ?(?P<top>\{{-?{DECIMAL}\}}|\d)\ ?(?P<bottom>\{{{DECIMAL}\}}|\d)
        | (?P<decimal>{DECIMAL}(?:[eE][-+]?\d{{1,3}})?)
    )
    (?P<unit>(?:\ ?[%°$€£¥]|,?\ |(?=[kcm]?[gm]\b))(?:[^\W\d_]|[ ,/'.()]|\^\{{?[23]\}}?)*)?""",
    re.VERBOSE,
)
MAX_QUANTITY_LENGTH = 400  # characters, with its sentence
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Beside a number, each of these words changes its value or leaves it open. So does a variable.
MODIFIERS = re.compile(
    r"\b(?:not|no|never|or|than|least|most|between|over|under|above|below|negative|minus|plus|half|halves|twice|double"
    r"|triple|squared|cubed|root|sqrt|factorial|power|percent of|log|ln|sin|cos|tan|pi|base|one|two|three|four|five"
    r"|(?:third|quarter|fourth|fifth|tenth|hundred|thousand|million|billion|dozen)(?:s|ths?)?|[bcdefijknpqruvwxyz])\b"
    r"|\b(?:none|wrong|incorrect)\b|n't|π"
)
# From one of these words on, the text describes the quantity and is no part of its unit.
DESCRIPTION = re.compile(r"(?:^|(?<=\S) )(?:in (?=\w)|(?:total|altogether|each|left|remain\w*|of|for|is|are|were)\b).*")
ABBREVIATIONS = {
    **{"$": "dollar", "€": "euro", "£": "pound", "¥": "yen"},
    **{"%": "percent", "°": "degree", "/": "per", "m": "meter", "metre": "meter", "cm": "centimeter"},
    **{"mm": "millimeter", "km": "kilometer", "g": "gram", "kg": "kilogram", "in": "inche", "ft": "feet"},
}
DECIMAL_TOLERANCE = 2e-6  # relative, between a fraction and a decimal: 0.333333 is 1/3


class Quantity(NamedTuple):
    value: Fraction
    is_fraction: bool
    words: tuple[str, ...]  # all that follow the number, in the singular and without abbreviations
    unit: tuple[str, ...]  # those of `words` that precede any DESCRIPTION


def parse_quantity(text: str, in_sentence: bool = False) -> Quantity | None:
    """Parse `-1,200.5`, `3 1/4`, `\\frac{1}{2}`, `$5 million` or `64 apples`. With `in_sentence`, words may precede."""
    match = QUANTITY.fullmatch(text) if len(text) <= MAX_QUANTITY_LENGTH else None
    if match is None or (match["words"] and not in_sentence):
        return None
    unit = re.findall(r"[%°/$€£¥]|[^\W_]+", (match["unit"] or "").lower())
    scale = SCALES[unit.pop(0)] if unit and unit[0] in SCALES else 1
    if MODIFIERS.search(f"{match['words'] or ''} {' '.join(unit)}".lower()):
        return None

    def to_fraction(literal: str | None) -> Fraction:
        return Fraction((literal or "0").strip("{}").replace(",", ""))

    value = to_fraction(match["decimal"])
    if not match["decimal"]:
        denominator = to_fraction(match["denominator"] or match["bottom"])
        if denominator == 0:
            return None
        value = to_fraction(match["numerator"] or match["top"]) / denominator
        value += to_fraction(match["whole"] or match["latex_whole"])
    sign = (-1) ** (match["sign"] + match["second_sign"]).count("-")
    suffix = " ".join([match["currency"], *unit]).strip()
    words, unit_words = _normalize_words(suffix), _normalize_words(DESCRIPTION.sub("", suffix))
    return Quantity(sign * scale * value, not match["decimal"], words, unit_words)


def _normalize_words(text: str) -> tuple[str, ...]:
    singulars = [word.removesuffix("s") or word for word in text.split()]
    words = [ABBREVIATIONS.get(word, word) for word in singulars]
    return tuple(word for word, _ in groupby(words))  # `$5 dollars` has one unit


def is_same_quantity(a: Quantity, b: Quantity) -> bool:
    """One of the two may omit the other's description, or all its words. 50% is also 0.5."""
    if a.words not in ((), b.unit, b.words) and b.words not in ((), a.unit):
        return False
    if a.is_fraction != b.is_fraction and a.value.denominator > 1 and b.value.denominator > 1:
        return abs(a.value - b.value) <= DECIMAL_TOLERANCE * min(abs(a.value), Fraction(1))
    fractions = [item.value / 100 if item.unit[:1] == ("percent",) else item.value for item in (a, b)]
    return a.value == b.value or fractions[0] == fractions[1]
