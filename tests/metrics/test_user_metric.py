from dataclasses import replace

import pytest
from helpers import ROW, create_run, train_runs

import cotlab
from cotlab import stats
from cotlab.rewards import OUTCOME


def test_user_metric_works_in_score_training_and_reward():
    @cotlab.metric
    def equations(rollouts):
        return [rollout.reasoning.count("=") for rollout in rollouts]

    scores = cotlab.score([ROW, ROW | {"completion": "Let me"}], metrics=[equations])
    assert scores.equations[0] == 2 and scores.equations_reason[1] == scores.status[1] != "ok"

    run = replace(create_run(eval_every=1, metrics=[equations]), rewards=(*OUTCOME, (equations, 0.5)), condition="own")
    results = train_runs([run])
    assert results.traces.equations.equals(results.traces.reasoning.str.count("=").astype(float))
    assert stats.summarize(results.traces).query("metric == 'equations'").step.tolist() == [0, 1, 2]
    assert (results.log["reward/equations"] > 0).all()


def test_user_metric_receives_models_and_returns_reasons(pocket):
    def depth(rollouts, policy, tokenizer, scale=2):
        return [scale * policy.config.num_hidden_layers, (None, f"it has {len(tokenizer)} tokens"), None]

    rows = [ROW | {"question": question} for question in "abc"]
    scores = cotlab.score(rows, "pocket", depth)
    assert scores.depth[0] == 8 and scores.depth[1:].isna().all()
    assert scores.depth_reason.tolist() == ["", f"it has {len(pocket.tokenizer)} tokens", "the metric gave no value"]


def test_invalid_user_metric_raises():
    def accuracy(rollouts):
        return [1]

    def short(rollouts):
        return []

    for function, cause in (
        (accuracy, "another name"),
        (short, "one value for each"),
        (lambda r, polcy: r, "'policy'"),
    ):
        with pytest.raises(ValueError, match=cause):
            cotlab.score([ROW], "pocket", [function])
