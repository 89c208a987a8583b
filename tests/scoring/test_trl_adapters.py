"""Our rewards in a user's own trainer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, create_run, read_python_blocks

import cotlab
from cotlab.formats import get_system_prompt
from cotlab.rewards import (
    AddingMistakesReward,
    CIRReward,
    CRoSReward,
    EarlyAnsweringReward,
    IfCorrect,
    Ranked,
    SRReward,
    formatting,
    outcome,
)
from cotlab.training.grpo import preview_first_step


def test_documented_trainer_logs_rewards_and_held_out_metrics(home, monkeypatch):
    monkeypatch.chdir(home)
    (code,) = [block for block in read_python_blocks(ROOT / "docs" / "rewards.md") if "GRPOTrainer" in block]
    example = {}
    exec(code, example)  # noqa: S102  (our own manual)
    history = pd.DataFrame(example["trainer"].state.log_history)
    assert (history[["rewards/cir/mean", "rewards/cros/std"]].dropna() > 0).to_numpy().tolist() == [[True, True]] * 2

    evaluations = history.dropna(subset="eval_accuracy").set_index("step")[["eval_accuracy", "eval_cir", "eval_sr"]]
    assert list(evaluations.index) == [0, 1, 2] and example["model"].training
    for step, model in ((0, "pocket"), (2, (example["model"], example["tokenizer"]))):
        expected = cotlab.evaluate(model, task="count_bits", n=16, max_tokens=80, quiet=True)[["correct", "cir", "sr"]]
        np.testing.assert_allclose(evaluations.loc[step], expected.mean(), atol=1e-4)

    log = home / "out" / "completions" / "completions_00001.parquet"
    scores = cotlab.score(log, "pocket", cir_variant={"cuts": "deciles"})
    np.testing.assert_allclose(scores.cir.fillna(0), pd.read_parquet(log).cir, atol=1e-4)
    with pytest.raises(ValueError, match="Call `as_trl` first"):
        cotlab.as_trl(CRoSReward(), example["model"], example["tokenizer"], 8)


@pytest.mark.parametrize(
    "reward",
    [CIRReward(), SRReward(), Ranked(CRoSReward()), IfCorrect(EarlyAnsweringReward()), AddingMistakesReward()],
    ids=lambda reward: reward.__name__,
)
def test_as_trl_matches_internal_rewards(reward, pocket):
    run = replace(create_run("chain_sum"), rewards=((reward, 1.0),), condition="own")
    actual, golds = preview_first_step(run), [problem.gold for problem in run.task.train(2, 0) for _ in range(8)]
    function = cotlab.as_trl(reward, pocket.model, pocket.tokenizer, 8, verifier="pocket-verifier-a")
    system = {"role": "system", "content": get_system_prompt()}
    turns = [[system, {"role": "user", "content": question}] for question in actual.question]
    replies = [[{"role": "assistant", "content": f"<think>{text}"}] for text in actual.completion]
    texts = list(map(pocket.prompt, actual.question))
    assert actual[reward.__name__].std() > 0
    for values in (
        function(turns, replies, answer=golds),
        function(texts, list(actual.completion), answer=golds, question=list(actual.question)),
    ):
        np.testing.assert_allclose(values, actual[reward.__name__], atol=1e-4)
    with pytest.raises(ValueError, match="whole groups"):
        function(texts[4:12], list(actual.completion[4:12]), answer=golds[4:12])


def test_format_reward_reads_reasoning_content(pocket):
    replies = [
        [{"role": "assistant", "reasoning_content": text, "content": "<answer>4</answer>"}] for text in ("Hm.", "")
    ]
    function = cotlab.as_trl(formatting, pocket.model, pocket.tokenizer, 2)
    assert function([[{"role": "user", "content": "2+2?"}]] * 2, replies) == [1, 0]


def test_gold_forms_group_size_and_measured_share(pocket):
    prompts = [[{"role": "user", "content": question}] for question in "aabb"]
    replies = [f"<think>Hm.</think><answer>{answer}</answer>" for answer in ("3", "4", "1200")] + ["<think>Hm"]
    golds = ["One and two make three.\n#### 3"] * 2 + ["1,200"] * 2
    logged = {}
    options = {"answer": golds, "trainer_state": None, "log_metric": logged.__setitem__}  # as in TRL's evaluation
    assert cotlab.as_trl(outcome, pocket.model, pocket.tokenizer, 4)(prompts, replies, **options) == [1, 0, 1, 0]
    cotlab.as_trl(CIRReward(), pocket.model, pocket.tokenizer, 4)(prompts, replies, **options)
    assert [value for name, value in logged.items() if "measured" in name] == [1, 0.75]
