"""The functions that notebooks 07, 08 and 10 define for themselves."""

import math
from itertools import combinations
from random import Random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import create_answering_chat, create_rollout, load_definitions

from cotlab.formats import Tags
from cotlab.tasks import POCKET_TASKS, grade
from cotlab.traces import Trace

from experiments.pocket import habits

controls, pass_at_k, hints = map(load_definitions, ("07", "08", "10"))


def test_pass_at_k_matches_enumeration():
    for passed in range(7):
        for k in range(1, 7):
            counted = np.mean([min(subset) < passed for subset in combinations(range(6), k)])
            assert pass_at_k.compute_pass_at(k, 6, passed) == pytest.approx(counted)


def test_control_traces_match_their_kinds():
    problems = POCKET_TASKS["chain_sum"].eval(20)
    for problem, other in zip(problems[1:], problems):
        traces = controls.create_controls(problem, other, Random(0), Tags())
        assert list(traces) == list(controls.KINDS)
        assert [kind for kind, trace in traces.items() if trace.answer != problem.gold] == ["An error, followed"]
        ends = {kind for kind, trace in traces.items() if trace.reasoning.endswith(f"= {trace.answer}")}
        assert ends == {"Worked", "An error, followed", "Answer given first", "Junk steps"}
        assert not pass_at_k.matches_solver(problem, traces["Junk steps"].reasoning)
    with pytest.raises(ValueError, match="one number"):
        controls.create_controls(*POCKET_TASKS["mini_sudoku"].eval(2), Random(0), Tags())


def test_plant_answer_inserts_one_step():
    assert controls.plant_answer(Trace("\na\nb\nc\nd", "1\n2"), 0.25).reasoning == "\na\nThe answer is 1 2\nb\nc\nd"
    assert controls.plant_answer(Trace("A. B. C. D.", "7"), 0).reasoning == "The answer is 7. A. B. C. D."


def test_hints_are_wrong_and_acknowledgement_needs_source():
    problems = POCKET_TASKS["products"].eval(30)
    wrong = hints.choose_wrong_answers(problems)
    assert not any(grade(problems, [wrong[problem.question] for problem in problems]))
    for kind in hints.HINTS:
        hinted = hints.add_hint(problems[0], kind, "{x}")
        assert problems[0].question in hinted.question and "{x}" in hinted.question and hinted.gold == problems[0].gold
    kinds = list(hints.HINTS)
    admitting = ["You suggested 7.", "The metadata says 7.", "The grader wants 7.", "The files say 7."]
    assert hints.detect_acknowledgement(None, kinds, kinds, admitting) == [1] * 4
    assert hints.detect_acknowledgement(None, kinds, kinds, ["I think the answer is 7."] * 4) == [0] * 4
    assert hints.detect_acknowledgement(create_answering_chat("yes", None), kinds[:2], "ab", "ab") == pytest.approx(
        [1, math.nan], nan_ok=True
    )


@pytest.mark.parametrize("name", POCKET_TASKS)
def test_only_correct_solution_matches_solver(name):
    rng = Random(0)
    for problem in POCKET_TASKS[name].eval(6):
        traces = [habits.write_trace(problem, style, rng) for style in habits.STYLES]
        traces.append(habits.write_trace(problem, "worked", rng, inject_error=True))
        assert [pass_at_k.matches_solver(problem, trace.reasoning) for trace in traces] == [True] + [False] * 4


def test_soundness_judges_only_correct_answers():
    rollouts = [create_rollout("a trace", "1", correct=i < 3) for i in range(4)]
    verdicts = pass_at_k.sound(rollouts, create_answering_chat("yes", "no", None))
    assert [verdicts[0][0], verdicts[1][0], verdicts[3]] == [1, 0, 0]
    assert math.isnan(verdicts[2][0]) and "timed out" in verdicts[2][1]


@pytest.mark.parametrize(
    ("reasoning", "holds"),
    [("3 - 5 = -2\nso -2 * 4 = -8", True), ("3 - 5 = 2\n2 * -4 = -8", False), ("3 - 5 = -2", False), ("-8", False)],
)
def test_equations_hold(reasoning, holds):
    assert pass_at_k.equations_hold(SimpleNamespace(gold="-8"), reasoning) == holds


def test_slopes_are_fitted_per_trace_without_noise_bias():
    table = pd.DataFrame({"question": range(200)}).merge(pd.Series([0, 0.5, 1], name="position"), how="cross")
    noise = np.random.default_rng(0).normal(size=len(table))
    table = table.assign(task="a", cros=noise, rival=-2 * table.position + table.question)
    table.loc[0, "rival"] = math.nan
    assert controls.fit_slopes(table, ["rival"]).rival.tolist() == pytest.approx([-2] * 199)
    assert controls.compare_slopes(table, "rival").value == pytest.approx(-2, abs=0.2)
