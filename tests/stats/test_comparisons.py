import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy_stats

from cotlab import stats

from experiments import association, rates


def traces(before, after):
    """From two arrays [seed, question]."""
    rows = [
        {"step": step, "seed": seed, "question": f"q{question}", "cir": value}
        for step, side in ((0, before), (9, after))
        for (seed, question), value in np.ndenumerate(side)
    ]
    return pd.DataFrame(rows).assign(task="t", model="m", algorithm="grpo", condition="outcome")


def compute_change(before, after):
    return stats.compare_paired(traces(before, after).sample(frac=1, random_state=0), "step", 0, 9, ["cir"]).iloc[0]


def test_pairing_removes_question_variance():
    before = np.random.default_rng(0).uniform(0, 0.6, size=(3, 50))
    assert compute_change(before, before + 0.01)[["change", "low", "high"]].tolist() == pytest.approx([0.01] * 3)


def test_missing_values_stay_nan():
    before, after = np.ones((2, 5)), np.full((2, 5), np.nan)
    assert compute_change(before, after)[["after", "change", "low", "high"]].isna().all()
    summary = stats.summarize(traces(before, after), ["cir"])
    assert summary.n.tolist() == [5, 0, 5, 0]
    assert summary.value.isna().tolist() == [False, True, False, True]


def test_duplicate_runs_raise():
    table = traces(np.ones((1, 3)), np.ones((1, 3)))
    with pytest.raises(ValueError, match="several traces"):
        stats.compare_paired(pd.concat([table, table.assign(algorithm="dr_grpo")]), "step", 0, 9, ["cir"])


def test_count_directions():
    rows = [(0.2, 0.1, 0.3), (0.1, -0.1, 0.3), (0, 0, 0), (-0.1, -0.2, 0.1), (np.nan, np.nan, np.nan)]
    counts = stats.count_directions(pd.DataFrame(rows, columns=["change", "low", "high"]).assign(metric="cir"))
    assert counts.iloc[0].tolist() == ["cir", 4, 2, 1, 1, 0]


def test_spearman_matches_scipy():
    x, y = (pd.Series(values) for values in np.random.default_rng(2).normal(size=(2, 12)).round(1))
    result, plain = association.compute_spearman(x, x + y), scipy_stats.spearmanr(x, x + y)
    assert result["rho"] == pytest.approx(plain.statistic)
    assert result["p"] == pytest.approx(plain.pvalue, abs=0.02)
    assert -1 <= result["low"] < result["rho"] < result["high"] <= 1
    for a, b in ((x[:3], y[:3]), (x, y * 0)):
        assert np.isnan(association.compute_spearman(a, b)["rho"])
        assert association.compute_spearman(a, b)["reason"]


def create_conditions(rng, tasks, questions=40, effect=0.0):
    index = pd.MultiIndex.from_product(
        [tasks, ["outcome", "other"], range(3), range(questions)], names=["task", "condition", "seed", "question"]
    )
    table = index.to_frame(index=False)
    return table.assign(score=rng.normal(size=len(table)) + effect * (table.condition == "other"))


def test_mean_over_tasks_has_narrower_interval():
    table = create_conditions(np.random.default_rng(0), tasks=list("abcd"), effect=0.5)
    effects = stats.against(table, "outcome", ["score"]).set_index("task")
    by_task, mean = effects.drop(stats.MEAN), effects.loc[stats.MEAN]
    assert mean.change == pytest.approx(by_task.change.mean())
    assert mean.high - mean.low < (by_task.high - by_task.low).mean()
    assert stats.estimate_levels(table, ["score"]).value.tolist() == pytest.approx([mean.baseline, mean.value])


@pytest.mark.parametrize("effect", [0.0, 1.0])
def test_length_stratification_removes_only_length_effect(effect):
    rng = np.random.default_rng(0)
    table = create_conditions(rng, tasks=list("ab"), questions=100, effect=effect)
    table["length"] = np.where(rng.random(len(table)) < np.where(table.condition == "other", 0.8, 0.3), 40, 10)
    table["score"] = table.score + table.length / 5
    result = stats.compare_at_equal_length(table, "outcome", "other", "score")

    cells = table.groupby(["task", "length", "condition"]).score.agg(["mean", "size"]).unstack()
    weights = cells["size"].prod(axis=1) / cells["size"].sum(axis=1)
    assert result["change"] == pytest.approx(np.average(cells["mean"].other - cells["mean"].outcome, weights=weights))
    assert result["low"] < effect < result["high"] < effect + 0.6
    assert result["matched"] == 1

    apart = stats.compare_at_equal_length(
        table.assign(length=table.condition.str.len() ** 2), "outcome", "other", "score"
    )
    assert np.isnan(apart["change"]) and apart["matched"] == 0


@pytest.mark.parametrize(
    ("metric", "variant", "maximum"), [("cir", "base e", np.log(2)), ("cir", "base 2", 1), ("sr", "", 1)]
)
def test_intervals_stay_within_metric_range(metric, variant, maximum):
    rng = np.random.default_rng(0)
    for _ in range(30):
        table = (
            traces(*maximum * rng.integers(0, 2, size=(2, 2, 3)))
            .rename(columns={"cir": metric})
            .assign(cir_variant=variant)
        )
        mean, level = stats.estimate_mean(table, metric), stats.estimate_levels(table, [metric]).iloc[0]
        difference = stats.compare_paired(table, "step", 0, 9, [metric]).iloc[0]
        assert 0 <= mean.low <= mean.value <= mean.high <= maximum and 0 <= level.low <= level.high <= maximum
        assert -maximum <= difference.low <= difference.change <= difference.high <= maximum


def test_kappa_matches_definition():
    a = pd.Series([1] * 25 + [0] * 25 + [np.nan])
    b = pd.Series([1] * 20 + [0] * 5 + [1] * 10 + [0] * 15 + [1])
    traces = pd.DataFrame({"question": range(51)})
    result = association.compute_kappa(traces, a, b)  # they agree on 0.7, and would on 0.5 by chance
    assert (result["kappa"], result["agreement"], result["traces"]) == pytest.approx((0.4, 0.7, 50))
    assert result["low"] < 0.4 < result["high"]
    for same in (a * 0, a * np.nan):
        undefined = association.compute_kappa(traces, same, same)
        assert np.isnan(undefined["kappa"]) and undefined["reason"]


def test_pearson_matches_scipy():
    x, y = map(pd.Series, np.random.default_rng(0).normal(size=(2, 12)))
    assert association.compute_pearson(x, x + y)["rho"] == pytest.approx(scipy_stats.pearsonr(x, x + y).statistic)


@pytest.mark.parametrize("sign", [1, -1])
def test_typical_question_is_median_of_large_changes(sign):
    after = sign * np.array([[0, 0, 0, -0.3, 0.9, 0.4, 0.5, 0.01]])
    table = traces(after * 0, after).assign(accuracy=1.0, completion=lambda rows: rows.step)
    assert stats.typical_question(table, "step").question.tolist() == ["q6", "q6"]
    assert len(stats.typical_question(table.assign(cir=np.nan), "step")) == 2
    table.loc[table.question.isin(["q4", "q6"]) & (table.step > 0), "accuracy"] = 0.0  # a slip is no example
    assert stats.typical_question(table, "step").question.tolist() == ["q5", "q5"]
    table.loc[table.question == "q5", "completion"] = 0  # nor is a trace that has not changed
    assert "q5" not in stats.typical_question(table, "step").question.tolist()


def test_rates_report_counts_and_insufficient_cases():
    table = pd.DataFrame({"question": range(60), "should": [True] * 30 + [False] * 30})
    table["some"] = pd.Series([1.0] * 5 + [0] * 15)
    table["said"] = pd.Series([1.0] * 20 + [0] * 10 + [1] * 5 + [0] * 24)
    assert rates.format_rate(rates.estimate_rate(table, "some")) == "0.25 [0.04, 0.47] (questions only) (5 of 20)"
    assert rates.format_rate(rates.estimate_rate(table[:19], "said")) == "too few cases (19 of 19)"
    results = rates.estimate_f1(table, "said", "should")
    assert results["low"] < results["value"] == pytest.approx(40 / 55) and results["value"] < results["high"]
    assert (
        rates.format_rate(rates.estimate_f1(table.assign(said=0.0), "said", "should")) == "0.00 (no interval) (0 of 30)"
    )


def test_baselines_match_plain_counts():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"task": rng.choice(["a", "b"], 400), "step": rng.choice([0, 5], 400)}, index=[7] * 400)
    table["gold"] = rng.choice(["1", "2", "3"], 400, p=[0.6, 0.3, 0.1])
    table["answer"] = rng.choice(["1", "2", None], 400)
    for _, rows in stats.add_baselines(table).groupby(["task", "step"]):
        assert rows.constant_accuracy.mean() == pytest.approx(rows.gold.value_counts(normalize=True).max())
        assert rows.mode_frequency.mean() == pytest.approx(rows.answer.value_counts(normalize=True).max())
    assert stats.add_baselines(table.assign(gold=None)).constant_accuracy.isna().all()
    assert stats.add_baselines(table.head(0)).mode_frequency.empty


def test_collapse_to_frequent_answer_is_not_learning():
    golds = ["1"] * 7 + ["2", "3", "4"]
    answers = {("collapsed", 0): ["9"] * 10, ("collapsed", 5): ["1"] * 10, ("solved", 5): golds}
    parts = [
        pd.DataFrame({"task": task, "step": step, "gold": golds, "answer": row})
        for (task, step), row in answers.items()
    ]
    table = stats.tabulate_learning(pd.concat(parts).eval("accuracy = gold == answer"))
    assert table.loc["collapsed"].tolist() == [0.7, 0.7, 1.0, False] and table.is_learned["solved"]
    assert stats.tabulate_learning(parts[-1].assign(gold=None, accuracy=1.0)).is_learned.isna().all()


def test_baselines_ignore_markup():
    table = pd.DataFrame({"gold": ["1", "2", "3", "4"], "answer": ["7", "**7**", r"\boxed{7}", "8"]})
    assert stats.add_baselines(table).mode_frequency.mean() == 0.75
