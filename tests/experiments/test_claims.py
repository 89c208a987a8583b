"""The claims' data file, and the committed scorecards that were judged by it."""

import math

import pandas as pd
import pytest
from helpers import ROOT

from cotlab.stats import Estimate

from experiments.claims import get_verdict, read_claims

CLAIMS = read_claims()


def read_scorecard(preset):
    return pd.read_csv(ROOT / "results" / preset / "12_scorecard" / "claims.csv", index_col="id")


def test_every_claim_is_falsifiable():
    for claim in CLAIMS.itertuples():
        sharp = [Estimate(value, value - 0.001, value + 0.001) for value in (-0.9, -0.01, 0.01, 0.9)]
        assert {get_verdict(actual, claim.above, claim.below) for actual in sharp} >= {"reproduced", "contradicted"}


def test_equivalence_requires_narrow_interval():
    region = CLAIMS.loc["dr_grpo_same_cir", ["above", "below"]]
    assert get_verdict(Estimate(0.03, 0.01, 0.05), *region) == "reproduced"
    assert get_verdict(Estimate(0, -0.3, 0.3), *region) == "inconclusive"


def test_each_claim_is_estimated_by_its_notebook():
    results = {}
    for path in ROOT.glob("results/small/*/estimates.csv"):
        results |= dict.fromkeys(pd.read_csv(path).id, path.parent.name[:2])
    assert results == CLAIMS.notebook.to_dict()


@pytest.mark.parametrize("preset", ["pocket", "small"])
def test_by_construction_flag_applies_only_to_pocket(preset):
    card = read_scorecard(preset)
    assert list(card.by_construction) == list(CLAIMS.by_construction & (preset == "pocket"))
    for row in card[card.verdict != "uninformative"].itertuples():
        region = CLAIMS.loc[row.Index, ["above", "below"]]
        assert row.verdict == get_verdict(Estimate(row.ours, row.low, row.high), *region)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.1, 0.2, "reproduced"),
        (-0.1, 0.2, "inconclusive"),
        (0, 0, "inconclusive"),
        (-2, -1, "contradicted"),
        (math.nan, math.nan, "not run"),
    ],
)
def test_get_verdict(low, high, expected):
    estimate = Estimate((low + high) / 2, low, high)
    assert get_verdict(estimate, 0, math.inf) == expected
    failed_its_check = get_verdict(estimate, 0, math.inf, uninformative=True)
    assert failed_its_check == ("not run" if expected == "not run" else "uninformative")
    assert Estimate(5, 2, 8).minus(Estimate(1, -3, 5)) == (4, -1, 9, "")
