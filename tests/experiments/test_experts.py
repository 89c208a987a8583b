import re
from dataclasses import replace

import pytest
import sympy
from helpers import ScriptedChat

from cotlab.chat import Reply
from cotlab.tasks import PAPER_TASKS, POCKET_TASKS, SMALL_TASKS, grade
from cotlab.tasks.task import is_held_out

from experiments import solutions
from experiments.experts import add_answers, create_vague_traces, get_expert_traces
from experiments.pocket import habits


def test_expert_traces_are_correct_and_unmodified():
    task = POCKET_TASKS["count_bits"]

    def script(prompt):
        number = int(prompt.split()[-1].rstrip("?"))
        ones = number.bit_count() + (number % 3 == 0)
        return Reply(None, "cut off") if number % 5 == 0 else f"hm</think>{number} has {ones}.\n<answer>{ones}</answer>"

    examples = get_expert_traces(ScriptedChat(script), task, 20, seed=0)
    numbers = [int(reasoning.split()[0]) for _, reasoning in examples]
    assert [reasoning for _, reasoning in examples] == [f"{n} has {n.bit_count()}." for n in numbers]
    assert len(examples) == 20 and all(n % 3 and n % 5 for n in numbers)
    assert not any(is_held_out(question) for question, _ in examples)
    assert get_expert_traces(ScriptedChat(script), task, 4, seed=0) == examples[:4]
    with pytest.raises(ValueError, match=r"solved 0 of 32 .* the model refused"):
        get_expert_traces(ScriptedChat(lambda _: Reply(None, "the model refused")), task, 2, seed=0)


def test_solver_and_control_use_same_questions():
    task = POCKET_TASKS["lcm"]
    worked = get_expert_traces("solver", task, 8, seed=1)
    vague = create_vague_traces(task, worked)
    assert [question for question, _ in vague] == [question for question, _ in worked]
    assert [habits.classify_style(reasoning) for _, reasoning in worked + vague] == ["worked"] * 8 + ["vague"] * 8
    with pytest.raises(ValueError, match="no solver for count_bits at these settings"):
        get_expert_traces("solver", PAPER_TASKS["count_bits"], 2, seed=0)


@pytest.mark.parametrize("name", [name for name, task in SMALL_TASKS.items() if task.generator in solutions.STEPS])
def test_terse_solver_equations_are_true_and_end_in_gold(name):
    for problem in SMALL_TASKS[name].train(30, seed=0):
        trace = solutions.solve_problem(problem, is_terse=True)
        assert grade([problem], [trace.answer]) == [True]
        equations = re.findall(r"(?:^|[=:] )(-?[\d.]+(?: [-+*/] -?[\d.]+)+) = (-?[\d.]+)$", trace.reasoning, re.M)
        for left, right in equations:
            assert sympy.sympify(left, rational=True) == sympy.Rational(right)
        if equations:
            assert float(equations[-1][1]) == float(problem.gold)


def test_answers_are_added_to_expert_and_vague_examples():
    task = replace(SMALL_TASKS["products"], max_gold_fraction=0.2)
    examples = add_answers(task, get_expert_traces("terse_solver", task, 40, seed=0), seed=0)
    assert all(reasoning.endswith(f"= {answer}") for _, reasoning, answer in examples)
    assert [example[::2] for example in create_vague_traces(task, examples)] == [example[::2] for example in examples]
