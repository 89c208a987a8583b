import pandas as pd
import pytest

from cotlab.tasks import POCKET_TASKS, ListedTask, Mixture, grade
from cotlab.tasks.questions import parse_gold_answers

ITEMS = [(f"{a} + 1?", a + 1) for a in range(50)]


def test_split_is_disjoint_and_order_independent():
    items = [(f"{a} + 1?", a + 1) for a in range(50)]
    task = ListedTask.of("mine", items)
    assert (
        task.get_config()
        == ListedTask.of("mine", items[::-1] * 2).get_config()
        != ListedTask.of("mine", items[1:]).get_config()
    )
    assert not {p.question for p in task.eval(50)} & {p.question for p in task.train(200, 0)}
    (problem,) = task.eval(1)
    assert grade([problem] * 2, [f" {problem.gold}", f"{problem.gold}0"]) == [True, False]
    with pytest.raises(ValueError, match="two different answers"):
        ListedTask.of("mine", [*items, (items[0][0], 9)])


def test_listed_task_from_file_or_table(tmp_path):
    table = pd.DataFrame(ITEMS, columns=["Question", "Answer"])
    table.to_csv(tmp_path / "mine.csv", sep=";", index=False)
    renamed = ListedTask.of("mine", table.set_axis(["q", "a"], axis=1), columns={"question": "q", "gold": "a"})
    assert ListedTask.of("mine", tmp_path / "mine.csv") == renamed == ListedTask.of("mine", ITEMS)
    with pytest.raises(ValueError, match=r"no column `question`.*columns are q, a"):
        ListedTask.of("mine", table.set_axis(["q", "a"], axis=1))
    with pytest.raises(ValueError, match="Question 2 of mine has no answer"):
        ListedTask.of("mine", [("a", 1), ("b", None)])


def test_user_grader_decides_and_its_bugs_propagate():
    (problem,) = ListedTask.of("mine", ITEMS, is_right=lambda answer, gold: float(answer) == float(gold)).eval(1)
    assert grade([problem] * 3, [f"{problem.gold}.0", "many", "-1"]) == [True, False, False]
    (problem,) = ListedTask.of("mine", ITEMS, is_right=lambda answer, gold: answer.lowr() == gold).eval(1)
    with pytest.raises(AttributeError):
        grade([problem], ["1"])


def test_mixture_interleaves_tasks():
    parts = [POCKET_TASKS["gcd"], POCKET_TASKS["mini_sudoku"]]
    both = Mixture.of(parts)
    assert both.eval(5)[::2] == parts[0].eval(3) and both.train(4, 1)[1::2] == parts[1].train(2, 1)
    assert both.get_config() != Mixture.of(parts[::-1]).get_config()


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (-5.0, "-5", "5"),
        ("1,000", "1000.", "1"),
        ("1e-12", "0.000000000001", "0"),
        (["Paris", "Lutetia"], "**paris**", "Lyon"),
        ([1, 2], "[1, 2]", "1"),
        ({"style": "rule", "ground_truth": "42"}, "42", "4"),
        ('{"ground_truth": ["42"]}', "42", "4"),
        ("She has 9 * 2 = 18.\n#### 18", "18", "9"),
        (r"\frac{1}{3}", r"\dfrac{1}{3}", r"\frac{1}{4}"),
        ("dog", "Dog", "god"),
    ],
)
def test_gold_answer_formats(gold, right, wrong):
    assert grade([ListedTask().create_problem("q", parse_gold_answers(gold))] * 2, [right, wrong]) == [True, False]
