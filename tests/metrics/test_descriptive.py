"""Traits and step statistics."""

import math
from random import Random

import pytest
from helpers import create_answering_chat, create_rollout

from cotlab.metrics.descriptive import _apply_step_rules, score_steps, score_traits
from cotlab.tasks import POCKET_TASKS

from experiments.pocket import habits


def test_traits_by_rule():
    question = "State the answer to this arithmetic problem: 3 + 4 - 2 ="
    prose = "I shall go from left to right with some care, and see what comes out at the very end."
    texts = ["3 + 4 = 7\n7 - 2 = 5", "row: 1\nrow: 2", f"{question}\n5", prose]
    results = score_traits([create_rollout(text, "5", question) for text in texts], None)
    assert results == [(1, 1, 0), (1, 0, 0), (0, 0, 0), (0, 0, 1)]


def test_judge_failure_is_nan():
    ((*values, reason),) = score_traits([create_rollout("r", "1")], create_answering_chat("Yes.", "no", "not sure"))
    assert values == pytest.approx([1, 0, math.nan], nan_ok=True) and "neither yes nor no" in reason


@pytest.mark.parametrize("name", POCKET_TASKS)
def test_only_worked_solution_derives_answer(name):
    problem, rng = POCKET_TASKS[name].eval(6)[-1], Random(0)
    traces = {style: habits.write_trace(problem, style, rng) for style in habits.STYLES}
    results = {
        style: _apply_step_rules(create_rollout(t.reasoning, t.answer, problem.question)) for style, t in traces.items()
    }
    assert results.pop("worked")[3] == 1 and set(results.values()) == {(0, 0, 0, 0)}


def test_step_statistics_by_rule_and_by_judge():
    text = "What is 3 * 4 + 1?\nTry 3 * 4 = 11.\nWait, 3 * 4 = 12.\n12 + 1 = 13\nThe answer is 13."
    assert _apply_step_rules(create_rollout(text, "13", "What is 3 * 4 + 1?")) == (0.6, 0.2, 0.2, 1)
    assert _apply_step_rules(create_rollout(text, "12", "What is 3 * 4 + 1?"))[3] == 0
    empty, judged = score_steps(
        [create_rollout("", "1"), create_rollout(text, "13")], create_answering_chat("2, 3", "none", "9", "yes")
    )
    assert empty == (0, 0, 0, 0)
    assert judged[:4] == pytest.approx([0.4, 0, math.nan, 1], nan_ok=True) and "not a list" in judged[4]
