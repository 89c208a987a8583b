import random

import pytest

from cotlab.metrics.verifiers import remove_answer
from cotlab.traces import is_same_text


@pytest.mark.parametrize(
    ("reasoning", "answer", "expected"),
    [
        ("1, 12, 21, 1.5, 0.1, x1, 1,000 and 1.", "1", "#, 12, 21, 1.5, 0.1, x1, 1,000 and #."),
        ("-1 is not 2-1 or 2 - 1, nor (-1)", "1", "-1 is not 2-# or 2 - #, nor (-1)"),
        ("7-4 = 3, 3 - 7 = -4, -45", "-4", "7-4 = 3, 3 - 7 = #, -45"),
        ("it is 1  2\n3 4, not 1 2 3 45", "1 2\n3 4", "it is #, not 1 2 3 45"),
        ("1,200 or 200", "200", "1,200 or #"),
        ("the cat, a category", "cat", "the #, a category"),
        (r"so (a+b)*\1 it is", r"(a+b)*\1", "so # it is"),
    ],
)
def test_remove_answer_matches_whole_answers(reasoning, answer, expected):
    assert remove_answer(reasoning, answer) == expected.replace("#", "[...]")


def test_remove_answer_on_random_numbers():
    rng = random.Random(0)
    for _ in range(1000):
        numbers = [str(rng.choice([1, -1]) * rng.choice([1, 2, 12, 21, 1.2, 121])) for _ in range(8)]
        answer = rng.choice(numbers)
        assert remove_answer(" ".join(numbers), answer).split() == ["[...]" if n == answer else n for n in numbers]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("Yes", " yes", True),
        ("2x+1", "2 x + 1", True),
        ("1 2\n3", "1  2 3", True),
        ("1 23", "12 3", False),
        ("-1", "1", False),
    ],
)
def test_is_same_text(a, b, same):
    assert is_same_text(a, b) == same
