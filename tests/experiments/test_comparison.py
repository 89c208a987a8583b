"""Comparing a grid's conditions, without counting a collapse as learning."""

import pandas as pd
import pytest

from experiments import comparison, learning
from experiments.claims import Uninformative


def create_final(correct_counts):
    """Each task has 20 questions, of which the first 4 share a gold answer."""
    tables = []
    for (task, condition), correct_count in correct_counts.items():
        table = pd.DataFrame({"question": range(20), "gold": [str(max(index, 3)) for index in range(20)]})
        table = table.assign(answer="3", accuracy=(table.question < correct_count) * 1.0)
        tables.append(table.assign(task=task, condition=condition, seed=0, step=5, cir=table.accuracy / 2))
    return pd.concat(tables, ignore_index=True)


def test_conditions_are_grouped_in_numeric_order():
    groups = comparison.group_conditions(["sft_512", "brevity", "sft_8", "cir_0.8", "cir_correct"])
    assert groups == {
        "sft": ["sft_8", "sft_512"],
        "brevity": ["brevity"],
        "cir": ["cir_0.8"],
        "cir_correct": ["cir_correct"],
    }


def test_accuracy_effect_excludes_task_that_collapses():
    final = create_final({("a", "outcome"): 0, ("a", "sft_8"): 4, ("b", "outcome"): 2, ("b", "sft_8"): 14})
    assert comparison.estimate_largest(final, "sft", "accuracy").value == pytest.approx(0.6)
    assert comparison.estimate_largest(final, "sft", "cir").value == pytest.approx(0.2)
    assert isinstance(comparison.estimate_largest(final[final.task == "a"], "sft", "accuracy"), Uninformative)
    assert "no cir_" in comparison.estimate_largest(final, "cir", "cir")
    assert "fewer than two" in comparison.estimate_trend(final, "sft", "cir")
    assert learning.format_learning(final).b.tolist() == ["0.10†", "0.70", "0.20"]


def test_gain_counts_only_above_constant_accuracy():
    changes = pd.DataFrame({"task": list("abc"), "metric": "accuracy", "before": [0.0, 0.1, 0.5], "change": 0.3})
    changes = changes.assign(low=0.2, high=0.4)
    discounted = learning.discount_constant(changes, pd.Series(0.3, list("abc")))
    assert discounted.change.tolist() == pytest.approx([0, 0.1, 0.3])
    assert discounted.high.tolist() == pytest.approx([0.1, 0.2, 0.4])
