import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import pytest
import reasoning_gym
from helpers import read_cases

from cotlab.tasks import CROS_TASKS, PAPER_TASKS, POCKET_TASKS, SMALL_TASKS, Problem, Task, grade, scorers
from cotlab.tasks.worker import run_calls


def create_problem(generator, seed=7, index=0):
    return Problem(
        Task(generator), "default", reasoning_gym.create_dataset(generator, seed=seed, size=index + 1)[index]
    )


@pytest.mark.parametrize("case", read_cases("awkward_answers.jsonl"), ids=lambda case: f"{case['task']}: {case['why']}")
def test_edge_case_answers(case):
    problems = create_problem(case["task"], case["seed"], case["index"])
    assert problems.gold == case["gold"]
    assert grade([problems, problems], [case["answer"], case["gold"]]) == [case["correct"], True]


@pytest.mark.parametrize("generator", scorers.SCORERS)
def test_answer_is_never_executed(generator, tmp_path):
    mark = tmp_path / "executed"
    answers = [f"open({str(mark)!r}, 'w')", f"[__import__('os').mkdir({str(mark)!r})]", "9**9**9**9", "nan"]
    assert grade([create_problem(generator)] * len(answers), answers) == [False] * len(answers)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("generator", "right", "wrong"),
    [
        ("puzzle24", "(7*4 - 4)/1", "7*4 - 4"),
        ("puzzle24", "4*7 - 4*1", "7*4 - 4**1"),
        ("countdown", "83 - 74 + (94 - 90)*40", "169"),
        ("complex_arithmetic", "4-7i", "4+7i"),
        ("simple_integration", "7*x**7 - x**9 + 4.5*x**4", "7*x**7 - x**9"),
    ],
)
def test_equivalent_answer_is_correct(generator, right, wrong):
    assert grade([create_problem(generator)] * 2, [right, wrong]) == [True, False]


def test_near_miss_is_wrong():
    sorting, word_problem = POCKET_TASKS["number_sorting"].eval(1)[0], create_problem("gsm_symbolic")
    shifted = str([float(number) + 1 for number in sorting.entry["metadata"]["sorted_numbers"]])
    life, coin = create_problem("game_of_life"), create_problem("coin_flip")
    problems = [sorting, word_problem, life, coin, create_problem("game_of_life_halting")]
    answers = [shifted, f"-{word_problem.gold}", life.gold[:-1] + ",[1]]", "0", "perhaps"]
    assert grade(problems, answers) == [False] * 5


def test_paper_tasks_accept_gold_and_reject_invalid_answers():
    assert len(PAPER_TASKS) == 40
    problems = [
        Problem(task, level, entry)
        for task in (*PAPER_TASKS.values(), *CROS_TASKS.values())
        for level, settings in task.levels.items()
        for entry in reasoning_gym.create_dataset(task.generator, size=2, seed=1, **settings)
    ]
    assert all(grade(problems, [p.gold for p in problems]))
    for junk in (None, "", "banana", "[[", "1" * 100_000):
        assert not any(grade(problems, [junk] * len(problems)))


def test_worker_recovers_from_timeout_crash_and_exception():
    slept, hung, after = run_calls([(time.sleep, (seconds,)) for seconds in (0, 600, 0)], timeout=1)
    assert (slept, type(hung), after) == (None, TimeoutError, None)
    assert isinstance(run_calls([(os._exit, (1,))], timeout=30)[0], EOFError)
    error, value = run_calls([(int, ("x",)), (int, ("3",))], timeout=30)
    assert ("ValueError" in str(error), value) == (True, 3)


@pytest.mark.parametrize("task", [Task("string_splitting"), POCKET_TASKS["count_bits"]], ids=lambda task: task.name)
def test_held_out_questions_are_distinct_and_disjoint_from_training(task):
    held_out = [p.question for p in task.eval(1000)]
    assert 10 < len(held_out) == len(set(held_out)) < 1000  # these tasks are small, and their seeds overlap
    assert not set(held_out) & {p.question for seed in (0, 1) for p in task.train(1000, seed)}


def test_adjacent_seeds_give_different_questions():
    first, second = ({p.question for p in Task("bitwise_arithmetic").train(50, seed)} for seed in (42, 43))
    assert not first & second


def test_questions_are_independent_of_hash_seed():
    code = "from cotlab.tasks import Task; print([p.question for p in Task('polynomial_multiplication').eval(10)])"
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    }
    assert len(outputs) == 1


def test_invalid_generator_settings_raise():
    with pytest.raises(ValueError, match="max_termz"):
        Task("chain_sum", {"easy": {"max_termz": 3}}).eval(1)


def test_max_gold_fraction_balances_answers_and_keeps_prefixes():
    def get_mode_frequency(problems):
        return Counter(problem.gold for problem in problems).most_common(1)[0][1] / len(problems)

    skewed = SMALL_TASKS["gcd"]
    balanced = replace(skewed, max_gold_fraction=0.2)
    assert get_mode_frequency(skewed.train(200, 0)) > 0.25 and balanced.get_config() != skewed.get_config()
    for problems in (balanced.eval(64), *(balanced.train(n, seed) for n, seed in ((20, 0), (200, 1)))):
        assert get_mode_frequency(problems) <= 0.25
    assert balanced.train(200, 0)[:20] == balanced.train(20, 0)
    with pytest.raises(ValueError, match="too few answers"):
        replace(SMALL_TASKS["syllogism"], max_gold_fraction=0.2).train(20, 0)
