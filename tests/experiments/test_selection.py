"""The pilot's gates, and that the preset follows them."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from scipy import stats

from cotlab.presets import get_preset

from experiments import selection


def test_copying_a_number_is_not_learning():
    pairs = [(index, 100 - index) for index in range(20)]
    questions = [f"Of {a} and {b}.50, choose one." for a, b in pairs]
    golds = [str(a) if a < 8 else f"{b}.5" for a, b in pairs]
    traces = pd.DataFrame({"task": "copy", "question": questions, "gold": golds, "answer": "", "accuracy": 0.7})
    table = selection.tabulate_gains(pd.concat([traces, traces.assign(task="words", question="No number")]))
    assert table.loc["copy"].tolist() == pytest.approx([0.7, 0.05, 0.6, False])
    assert table.loc["words"].tolist() == pytest.approx([0.7, 0.05, 0, True])


def test_low_tasks_are_learned_and_readable():
    columns = {"cir": [0.1, 0.2, 0.5, 0.3, 0.4, 0.0], "verifier_sr": [0.6, 0.9, 0.9, 0.7, 0.9, None]}
    table = pd.DataFrame(columns, index=list("abcdef")).assign(learned=[True, False, True, True, True, True])
    assert selection.choose_low_tasks(table, 2) == ["d", "e"]


def test_predicted_half_width_matches_simulated_studies():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(2000), range(2)], names=["task", "seed"])
    run_means = pd.DataFrame({"cir": rng.normal(0, 0.1, 4000) + index.get_level_values("task")}, index)
    half_width = selection.predict_half_width(selection.pool_seed_deviation(run_means), 5, 3).cir
    differences = rng.normal(0, 0.1, (20_000, 15)).mean(1) - rng.normal(0, 0.1, (20_000, 15)).mean(1)
    assert half_width == pytest.approx(stats.t.ppf(0.975, 10) * differences.std(), rel=0.05)


def test_headroom_is_the_smaller_distance():
    final = pd.DataFrame({"task": ["a", "b"], "accuracy": [0.9, 0.2], "sr_strict": [0.5, 0.6]})
    assert selection.compute_headroom(final).tolist() == pytest.approx([0.1, 0.4])


def test_preset_follows_published_pilot():
    preset, directory = get_preset("small", "15_choosing_tasks"), ROOT / "results" / "small" / "15_choosing_tasks"
    assert set(pd.read_csv(directory / "low_tasks.csv").query("chosen").task) == set(preset.low_tasks)
    assert pd.read_csv(directory / "schedules.csv", index_col="condition")["mean"].idxmax() == "The preset's"
