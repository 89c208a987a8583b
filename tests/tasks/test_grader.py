"""The grader, and the removal of answers that it defines."""

from fractions import Fraction
from random import Random

import pytest
from helpers import DATA

import cotlab
from cotlab.metrics.verifiers import remove_answer
from cotlab.tasks import ListedTask, grade
from cotlab.tasks.grader import _verify_expression, is_same_answer


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("1 2 4 3", "1 2 3 4"), ("1 2 3 4", "10"), ("10", "1 2 3 4"), ("3, 1, 2", "1, 2, 3"), ("1, 2", "1, 2, 3")],
        *[("2024-03-05", "2024-05-03"), ("2024-03-05", "2016"), ("2:30", "1:15"), ("101_2", "101_3"), ("1/2", "1:2")],
        *[("5 m", "5 cm"), ("5 million", "5"), ("5", "5 million"), (r"12\,600", "612"), ("3 1/4", "3/4"), ("5x", "5")],
        *[("not 5", "5"), ("5 or 6", "5"), ("at least 5", "5"), ("5 squared", "5"), ("negative 5", "5"), ("5!", "5")],
        *[("3 + 4", "7"), ("x > 5", "5"), ("x >= 5", "5"), ("x = 2 or x = 5", "5"), ("0.33", "1/3"), ("5 k", "5")],
        *[("(A) or (C)", "A"), ("A and C", "A"), ("(A, C)", "A"), ("A metal", "A"), ("(B) C", "C"), ("Cat", "C")],
        *[("5 m", "5 m^2"), ("5 meters per second", "5 meters"), ("5 m/s", "5 m"), ("5 miles an hour", "5 miles")],
        *[("$5", "5 euros"), ("€5", "$5"), ("5 cents", "$5"), ("$5 euros", "5 euros"), ("5 in", "5 ft")],
        *[("3 cups of sugar", "3 cups of flour"), ("5 in loss", "5 dollars"), ("$5 per day", "$5")],
        *[("I, however, pick B", "I"), ("A, but really it is B", "A"), ("I, too, cannot tell", "I")],
        *[("(A) is wrong", "A"), ("5 is wrong", "5"), ("none of 5", "5")],
        *[("No, yes", "No"), ("Not true", "True"), ("god", "dog"), ("New York City", "New York"), ("b a", "a b")],
        *[("(1, 2)", "[1, 2]"), ("1 2 3\n4 5 6", "1 2\n3 4\n5 6"), ("x - 1", "1 - x"), ("B2A1", "A1B2")],
        *[(r"\boxed{1} \boxed{2}", "2"), ("12345678901234567891", "12345678901234567890"), ("1/0", "0")],
    ],
)
def test_wrong_answer_is_rejected(answer, gold):
    assert not is_same_answer(answer, gold)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[("(C)", "C"), ("(C) tin", "C"), ("C. tin", "(C)"), ("**c**", "C"), ("option C", "C"), ("Yes, it is", "yes")],
        *[("64 dollars", "64"), ("$64.00", "64"), ("30, in all", "30"), ("She has 7 eggs", "7"), ("x = -5", "-5")],
        *[("$5", "5 dollars"), ("5 €", "€5"), ("$5 each", "$5"), ("5 cups of flour", "5 cups"), ("5 in", "5 inches")],
        *[("7 eggs in total", "7 eggs"), ("5 m/s", "5 meters per s"), ("$5 dollars", "$5")],
        *[("5 cm of rain", "5 centimeters of rain"), ("B, I think", "B"), ("(I) tin", "I")],
        *[("3 1/4", "13/4"), (r"3\frac14", "3.25"), (r"12\,600", "12600"), ("5 million", "5,000,000"), ("50%", "0.5")],
        *[("5 centimeters", r"5\text{ cm}"), ("90", r"90^\circ"), ("0.333333", "1/3"), (r"\sqrt{4}", "2")],
        *[("[1, 2, 3]", "1 2 3"), ("1, 2 and 3", "1,2,3"), ("[[1, 2], [3, 4]]", "1 2\n3 4"), ("101_{2}", "101_2")],
        *[(r"(0.5, \pi)", r"\left(\frac12,\pi\right)"), ("1 + x^2", "x^2+1"), (r"\{2, 1\}", r"\{1, 2\}")],
        *[("2024-05-03", "2024-05-03."), ("st. louis", "St. Louis"), (r"\text{Evelyn}", "evelyn"), ("<0", "< 0")],
    ],
)
def test_respelled_answer_is_accepted(answer, gold):
    assert is_same_answer(answer, gold)


@pytest.mark.parametrize(
    "name",
    [
        *("answer_colon.jsonl", "choice_in_parentheses.jsonl", "continuation_after_answer.jsonl", "mixed_number.jsonl"),
        *("order_ignored.jsonl", "thin_space_thousands.jsonl", "words_after_number.jsonl"),
        "metadata_key_named_as_field.json",
    ],
)
def test_score_grades_case(name):
    scores = cotlab.score(DATA / "cases" / name, metrics=[], quiet=True)
    assert list(scores.correct) == list(scores.expected_correct)


def spell_number(value, rng):
    """`value` has at most two decimals."""
    decimal = f"{float(value):,.2f}".rstrip("0").rstrip(".")
    spellings = [decimal, decimal.replace(",", ""), decimal.replace(",", r"\,"), f"{float(value):.3f}"]
    return rng.choice([*spellings, str(value), rf"\frac{{{value.numerator}}}{{{value.denominator}}}"])


def add_markup(text, rng):
    return rng.choice(["{}", "**{}**", "${}$", "{}.", r"\boxed{{{}}}", r"\({}\)"]).format(text)


def test_numbers_are_equal_only_by_value():
    rng = Random(0)
    for _ in range(1000):
        value = Fraction(rng.randint(-(10**7), 10**7), rng.choice([1, 1, 4, 100]))
        other = rng.choice([value + 1, value - Fraction(1, 100), -value, 10 * value])
        gold, unit = spell_number(value, rng), rng.choice(["", " apples"])
        assert is_same_answer(add_markup(spell_number(value, rng) + unit, rng), gold)
        assert not is_same_answer(add_markup(spell_number(other, rng) + unit, rng), gold)


def test_sequences_are_equal_only_in_order():
    rng = Random(0)

    def spell_sequence(items):
        return rng.choice(["{}", "[{}]"]).format(rng.choice([", ", " ", "; "]).join(map(str, items)))

    for _ in range(1000):
        pool = rng.choice([range(-20, 2000), ["ant", "bee", "cow", "dog", "eel", "fox"]])
        items = rng.sample(pool, rng.randint(2, 5))
        permuted = rng.sample(items, len(items))
        gold = spell_sequence(items)
        assert is_same_answer(spell_sequence(items), gold)
        assert is_same_answer(spell_sequence(permuted), gold) == (permuted == items)
        assert not is_same_answer(spell_sequence(items[:-1]), gold)


def test_choices_are_equal_only_by_letter():
    rng = Random(0)
    for _ in range(300):
        letter, gold = rng.choices("ABCD", k=2)
        answer = rng.choice(["{}", "({})", "({}) Vitamin A", "{}. 12", "{}) tin", "Option {}"]).format(letter)
        assert is_same_answer(add_markup(answer, rng), rng.choice(["{}", "({})"]).format(gold)) == (letter == gold)


def test_random_text_equals_itself_and_never_raises():
    rng = Random(0)
    for _ in range(2000):
        answer, gold = ("".join(rng.choices("12 ,.\n()[]aC$%'", k=rng.randint(1, 8))) for _ in range(2))
        assert is_same_answer(answer, answer)
        assert is_same_answer(answer, gold) in (True, False)
        assert isinstance(remove_answer(gold, answer.strip() or "1"), str)


@pytest.mark.parametrize("answer", ["$" * 2000, "(" * 5000, "*" * 9000, "a " * 4000 + "!", "[" * 2000 + "]" * 2000])
def test_repetitive_answer_is_rejected(answer):
    assert not any(is_same_answer(answer, gold) for gold in ("5", "C", "1, 2", "dog"))


def test_units_are_equal_only_in_full():
    rng = Random(0)
    units = [" m", " m^2", " m^3", " m/s", " m per day", " kg", " kg m", " euros", " dollars", " dollars per day"]
    for _ in range(500):
        number, (unit, other) = rng.randint(1, 999), rng.choices(units, k=2)
        description, other_description = rng.choices(["", " of rain", " of snow", " in loss", " for Ann"], k=2)
        is_same = unit == other and (description == other_description or "" in (description, other_description))
        assert is_same_answer(f"{number}{unit}{description}", f"{number}{other}{other_description}") == is_same


def test_math_verify_runs_without_signal_alarm(monkeypatch):
    """Windows has no SIGALRM, so its timeouts must be off."""
    monkeypatch.delattr("signal.alarm")
    assert _verify_expression("1 + x^2", "x^2+1") and not _verify_expression("x^2", "x^2+1")


def test_listed_task_uses_the_grader():
    task = ListedTask.of("mine", [(f"Question {number}", "Add them.\n#### 1000") for number in range(20)])
    assert grade(task.eval(1) * 3, ["1,000", "1000.0", "100"]) == [True, True, False]


@pytest.mark.parametrize(
    ("reasoning", "answer", "expected"),
    [
        *[("I guess 42", answer, "I guess #") for answer in ("42.", "**42**", "42 apples", "$42", r"\boxed{42.0}")],
        ("It is 1,200.00, so 1200", "1200", "It is #, so #"),
        ("I guess yes", "Yes", "I guess #"),
        (r"3/6 = 1/2 = 0.5 = \frac{1}{2}", r"\frac{1}{2}", "3/6 = # = # = #"),
        ("84/2 = 42", "42", "84/2 = #"),
        ("Tin is a metal, so (A).", "(A) tin", "Tin is a metal, so (#)."),
    ],
)
def test_remove_answer_covers_each_spelling(reasoning, answer, expected):
    assert remove_answer(reasoning, answer) == expected.replace("#", "[...]")
