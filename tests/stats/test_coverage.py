"""Seeded simulations of how often a 95% interval misses a true zero, and how often it finds a true effect."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy_stats

from cotlab import stats
from cotlab.stats.estimate import compute_half_width

from experiments.association import compare_spearman

TRIALS, QUESTIONS = 10_000, 20
# Tasks, and whether one policy is evaluated on all.
DESIGNS = {"one policy on five tasks": (5, True), "three tasks with their own runs": (3, False), "one task": (1, True)}
# The standard deviations that runs and questions add to a difference, beside 1 for each answer's own noise.
NOISES = {"seeds dominate": (2.0, 0.0), "questions dominate": (0.0, 2.0), "neither": (0.0, 0.0), "both": (0.4, 0.2)}


def create_layout(design, seeds):
    tasks, is_shared = DESIGNS[design]
    names = ["task", "seed", "question"]
    table = pd.MultiIndex.from_product([range(tasks), range(seeds), range(QUESTIONS)], names=names).to_frame(
        index=False
    )
    return table.assign(run=table.seed if is_shared else table.task * seeds + table.seed)


def draw_differences(rng, table, noise, trials=1):
    """An array [trial, row of the table]."""
    by_run, by_question = NOISES[noise]
    runs = rng.normal(size=(trials, table.run.max() + 1))[:, table.run]
    questions = rng.normal(size=(trials, table.task.max() + 1, QUESTIONS))[:, table.task, table.question]
    return by_run * runs + by_question * questions + rng.normal(size=(trials, len(table)))


def compute_estimates(design, drawn):
    """The means and half-widths of an array [trial, task, seed, question]."""
    influence = (drawn - drawn.mean(axis=(2, 3), keepdims=True)) / drawn[0].size
    cells = list(influence.swapaxes(0, 1))
    by_run = [influence.sum(axis=(1, 3))] if DESIGNS[design][1] else [cell.sum(axis=2) for cell in cells]
    return drawn.mean(axis=(1, 2, 3)), compute_half_width(cells, by_run)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("design", DESIGNS)
def test_interval_coverage_and_power(design, noise, seeds):
    rng, table = np.random.default_rng(0), create_layout(design, seeds)
    values, half_widths = compute_estimates(
        design, draw_differences(rng, table, noise, TRIALS).reshape(TRIALS, -1, seeds, QUESTIONS)
    )
    assert np.mean(np.abs(values) > half_widths) <= 0.07

    # The reference is the exact t-test for the source of noise that dominates, at the effect that it finds in 80%.
    tasks, is_shared = DESIGNS[design]
    degrees = tasks * (QUESTIONS - 1) if noise == "questions dominate" else (seeds - 1) * (1 if is_shared else tasks)
    effect = values.std() * compute_detectable_effect(degrees)
    assert np.mean(values + effect > half_widths) >= 0.72


def test_coverage_with_unequal_task_variances():
    design, rng = "three tasks with their own runs", np.random.default_rng(0)
    for ratio in (2, 5, 20):
        drawn = rng.normal(size=(TRIALS, 3, 3, QUESTIONS))
        drawn += rng.normal(size=(TRIALS, 3, 3, 1)) * np.array([ratio, 1, 1])[:, None, None]
        values, half_widths = compute_estimates(design, drawn)
        assert np.mean(np.abs(values) > half_widths) <= 0.08


def compute_detectable_effect(degrees):
    """The effect, in standard errors, that a t-test finds in 80% of trials."""
    grid = np.linspace(2, 8, 601)
    return grid[np.argmax(scipy_stats.nct.sf(scipy_stats.t.ppf(0.975, degrees), degrees, grid) >= 0.8)]


@pytest.mark.parametrize("design", DESIGNS)
def test_against_matches_estimator_on_differences(design):
    rng, table = np.random.default_rng(1), create_layout(design, 3)
    base, drawn = rng.normal(size=len(table)), draw_differences(rng, table, "both")[0]
    sides = [
        table.assign(condition="outcome", score=base),
        table.assign(condition="new", score=base + drawn, run=-1 - table.run),
    ]
    row = stats.against(pd.concat(sides).sample(frac=1, random_state=0), "outcome", ["score"]).iloc[-1]
    (value,), (half_width,) = compute_estimates(design, drawn.reshape(1, -1, 3, QUESTIONS))
    assert (row.change, row.low, row.high) == pytest.approx(
        (value, value - half_width, value + half_width)
    ) and row.covers == "seeds and questions"


def test_single_seed_matches_t_interval_over_questions():
    values = np.random.default_rng(2).normal(size=30)
    estimate = stats.estimate_mean(pd.DataFrame({"question": range(30), "score": values}), "score")
    assert estimate[1:3] == pytest.approx(scipy_stats.ttest_1samp(values, 0).confidence_interval())
    assert estimate.covers == "questions only" and estimate.text().endswith("(questions only)")


def test_seed_variance_only_matches_t_interval_over_seeds():
    table, means = create_layout("one policy on five tasks", 3), np.array([0.1, 0.5, 0.2])
    for traces in (table, table.drop(columns="run")):
        row = stats.estimate_levels(traces.assign(condition="a", score=means[table.seed]), ["score"]).iloc[0]
        assert (row.low, row.high) == pytest.approx(scipy_stats.ttest_1samp(means, 0).confidence_interval())


def test_single_seed_side_covers_questions_only():
    table = create_layout("one task", 3).assign(score=np.random.default_rng(3).normal(size=3 * QUESTIONS))
    traces = pd.concat([table.assign(step=0), table[table.seed == 0].assign(step=9, score=0.0)])
    assert stats.compare_paired(traces, "step", 0, 9, ["score"]).covers[0] == "questions only"


def test_proportion_at_bound_has_wilson_interval():
    table = create_layout("one task", 1).assign(sr=1.0)
    assert stats.estimate_mean(table, "sr")[:3] == pytest.approx((1, 0.839, 1), abs=1e-3)
    change = stats.compare_paired(pd.concat([table.assign(step=0), table.assign(step=9)]), "step", 0, 9, ["sr"]).iloc[0]
    assert (change.low, change.high) == pytest.approx((-0.161, 0.161), abs=1e-3)


def test_spearman_difference_error_rate_and_power(monkeypatch):
    monkeypatch.setattr(scipy_stats, "PermutationMethod", lambda rng: None)  # it is slow, and gives only the p-value
    rng = np.random.default_rng(0)

    def compute_detection_rate(second_weight):
        results = []
        for _ in range(200):
            shared, first, second = map(pd.Series, rng.normal(size=(3, 40)))
            difference = compare_spearman(shared + first, second_weight * shared + second, shared)
            results.append(not difference.low < 0 < difference.high)
        return np.mean(results)

    assert compute_detection_rate(1) <= 0.07
    assert compute_detection_rate(0) > 0.8
