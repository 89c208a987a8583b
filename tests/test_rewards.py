"""Our rewards and a user's, by themselves and on real TRL steps."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    ScriptedChat,
    create_group,
    create_rollout,
    create_run,
    get_run_directory,
    train_grpo,
    train_runs,
    verify_last_step,
)

import cotlab
from cotlab.chat import Reply
from cotlab.metrics import cir
from cotlab.metrics.context import ModelContext
from cotlab.metrics.registry import METRICS
from cotlab.models import load
from cotlab.rewards import (
    OUTCOME,
    CIRReward,
    CRoSReward,
    Group,
    IfCorrect,
    MetricReward,
    Ranked,
    SRReward,
    compute_rewards,
    impute_mean,
)
from cotlab.tasks import POCKET_TASKS
from cotlab.training.spec import SFT

from experiments.experts import get_expert_traces

NAN = float("nan")


@cotlab.metric
def parsed_score(rollouts):
    """Its score is written in the trace."""
    return [float(item.reasoning) for item in rollouts]


def create_scored_group(scores, correct):
    return Group(
        None, [create_rollout(str(score), "1", correct=bool(ok)) for score, ok in zip(scores, correct)], ModelContext()
    )


def test_ranked_sums_to_zero_and_is_scale_invariant():
    rng = np.random.default_rng(0)
    for _ in range(200):
        scores, correct = rng.choice([0, 1, 2, 5, NAN], 8), rng.random(8) < 0.6
        bonus = Ranked(parsed_score)(create_scored_group(scores, correct))
        assert sum(bonus) == pytest.approx(0) and max(map(abs, bonus)) <= 1
        assert Ranked(parsed_score)(create_scored_group(7 * scores - 3, correct)) == bonus


@pytest.mark.parametrize(
    ("scores", "correct", "bonus"),
    [
        ([3, 1, 2, 9], [1, 1, 1, 0], [1, -1, 0, 0]),
        ([5, 1, 1, 7], [1, 1, 1, 1], [1 / 3, -2 / 3, -2 / 3, 1]),
        ([2, 2 + 1e-6, 2], [1, 1, 1], [0, 0, 0]),
        ([4, 1, 2], [1, 0, 0], [0, 0, 0]),
        ([4, NAN, 2, 3], [1, 1, 1, 0], [1, 0, -1, 0]),
        ([4, NAN, NAN], [1, 1, 1], [0, 0, 0]),
        ([1, 2], [0, 0], [0, 0]),
    ],
    ids=["plain", "tie", "rounding", "one right", "unscored", "one scored", "none right"],
)
def test_ranked_values(scores, correct, bonus):
    assert Ranked(parsed_score)(create_scored_group(scores, correct)) == pytest.approx(bonus)


def test_wrappers_compose_with_functions_and_each_other():
    group = create_scored_group([3, 1, 2, 9], [1, 1, 1, 0])
    assert IfCorrect(lambda group: [5, 6, 7, 8])(group) == [5, 6, 7, 0]
    assert Ranked(lambda group: [5, 7, 6, 8])(group) == [-1, 1, 0, 0]
    assert IfCorrect(Ranked(parsed_score))(group) == Ranked(IfCorrect(parsed_score))(group) == [1, -1, 0, 0]


def test_missing_reward_is_imputed_with_group_mean():
    assert impute_mean(np.array([1.0, np.nan, 2.0])).tolist() == [1, 1.5, 2]
    assert np.ptp(impute_mean(np.array([np.nan, np.nan]))) == 0


def test_if_correct_masks_wrong_rollouts_and_logs_scored_fraction():
    logged = {}
    values = compute_rewards(
        IfCorrect(parsed_score), [create_scored_group([0.2, 0.6, NAN, 0.9], [1, 1, 1, 0])], logged.__setitem__
    )
    assert values[0] == pytest.approx([0.2, 0.6, 0.4, 0])
    assert (logged["scored"], logged["score"]) == pytest.approx((2 / 3, 0.4))


def test_varied_counts_groups_with_two_scored_rollouts():
    scores = ([1, 2, 9], [3, 3 + 1e-6, 9], [5, NAN, 9], [1, 1, 9])
    logged = {}
    compute_rewards(
        IfCorrect(parsed_score), [create_scored_group(row, [1, 1, 0]) for row in scores], logged.__setitem__
    )
    assert logged["varied"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("name", METRICS)
def test_metric_reward_matches_score(name, pocket):
    styles, verifier = ("worked", "vague", "worked", "Let me"), "pocket-verifier-a"
    groups = [create_group(pocket, styles, task, verifier=verifier) for task in ("count_bits", "chain_sum")]
    for group, values in zip(groups, MetricReward(name).score(groups, np.ones((2, 4), bool), lambda *_: None)):
        rows = [{"question": group.problem.question, "completion": text} for text in group.completions[:2]]
        worked, vague = (cotlab.score([row], "pocket", name, quiet=True)[name][0] for row in rows)
        assert values == pytest.approx([worked, vague, worked, 0], abs=1e-4, nan_ok=True)


def test_cir_reward_uses_deciles_and_live_policy(pocket, tmp_path):
    fixed, observed = create_group(pocket), []

    def probe(group):
        observed.append(CIRReward()(replace(fixed, context=group.context))[0])
        return [0.0] * 8

    run = replace(create_run(learning_rate=1e-3), rewards=(*OUTCOME, (CIRReward(), 1), (probe, 1)), condition="cir")
    log = train_grpo(run, tmp_path).get_log()
    (expected,) = cir.cir(pocket, [fixed.prompt], fixed.traces[:1], cir.Variant(cuts="deciles"))
    assert observed[0] == pytest.approx(expected.value, abs=1e-5)
    assert abs(observed[-1] - observed[0]) > 1e-3
    assert (log["reward/cir"] > 0).all()


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("with_sft", [False, True])
def test_cros_reward_uses_initial_model(lora_rank, with_sft, pocket):
    rollouts = create_group(pocket).rollouts

    def compute_cros(lm):
        return CRoSReward()(Group(None, rollouts, ModelContext(policy=lm)))[0]

    def frozen(group):
        return [compute_cros(group.frozen)] * 8

    def live(group):
        return [compute_cros(group.policy)] * 8

    sft = SFT(examples=get_expert_traces("solver", POCKET_TASKS["count_bits"], 8, 0), learning_rate=3e-3, epochs=2)
    run = replace(
        create_run("count_bits", steps=3, learning_rate=3e-3, lora_rank=lora_rank, metrics=[]),
        rewards=(*OUTCOME, (Ranked(CRoSReward()), 0.3), (frozen, 1), (live, 1)),
        condition="cros",
        sft=sft if with_sft else None,
    )
    results = train_runs([run])
    log, start = results.log, compute_cros(load(get_run_directory(results) / "sft" if with_sft else "pocket"))
    assert log["reward/frozen"].tolist() == pytest.approx([start] * 3, abs=1e-4)
    assert log["reward/live"].iloc[-1] != pytest.approx(start, abs=1e-3)
    assert (start != pytest.approx(compute_cros(pocket), abs=1e-3)) == with_sft


def test_verifier_failure_has_no_advantage(pocket):
    verifier = ScriptedChat(
        lambda prompt: Reply(None, "timed out") if "read it" in prompt else verify_last_step(prompt)
    )
    group = create_group(pocket, ("worked", "worked", "restating", "Let me"), "chain_sum", verifier=verifier)
    logged = {}
    assert compute_rewards(SRReward(), [group], logged.__setitem__)[0] == pytest.approx([1, 1, 2 / 3, 0])
    assert logged["measured"] == 0.5  # one call failed, and one rollout has no answer


def test_verifier_that_fails_check_raises(pocket):
    with pytest.raises(ValueError, match="sr cannot be rewarded: the verifier failed its check"):
        SRReward(strict=False)(create_group(pocket, verifier=ScriptedChat(lambda _: "<answer>42</answer>")))
