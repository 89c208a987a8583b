"""Real TRL steps, in this process."""

import math
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SIZE, SLIDING, VISION, create_grpo, create_run, create_tiny_model, train_grpo

from cotlab.metrics import cir
from cotlab.models import LM, load
from cotlab.rewards import OUTCOME, AddingMistakesReward, CIRReward, CRoSReward, EarlyAnsweringReward, SRReward
from cotlab.sampling import sample_sequences
from cotlab.tasks import POCKET_TASKS, Mixture
from cotlab.training import fast_loss, grpo
from cotlab.training.grpo import preview_first_step
from cotlab.training.runs import diagnose_training

from experiments.pocket import habits


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo"])
def test_gradient_matches_algorithm_definition(algorithm, tmp_path):
    groups = []

    def position(group):
        groups.append(group)
        return [0.0, 1.0, None, 5.0]

    run = create_run(steps=1, rollouts=4, train_batch=4)
    run = replace(run, algorithm=algorithm, rewards=((position, 0.5),), condition="position")
    trainer = create_grpo(run, tmp_path).trainer
    trainer.args.max_grad_norm = math.inf
    observed = []
    trainer.model.model.norm.weight.register_hook(observed.append)
    trainer.train()

    lm, advantages = load("pocket"), 0.5 * torch.tensor([-2.0, -1.0, 0.0, 3.0])
    if algorithm == "grpo":
        advantages /= advantages.std() + 1e-4
    for group in groups:
        for completion, advantage in zip(group.completions, advantages):
            prompt, new = lm.encode(group.prompt), lm.encode(completion + "<|end|>")
            logprobs = lm.model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            length = len(new) if algorithm == "grpo" else run.settings.max_tokens
            (-advantage * logprobs[range(len(new)), new].sum() / length / 8).backward()
    assert len(groups) == 2
    torch.testing.assert_close(sum(observed), lm.model.model.norm.weight.grad, atol=1e-5, rtol=1e-3)


def test_user_reward_changes_policy_and_is_logged(tmp_path):
    def vague(group):
        assert not group.policy.model.training and not torch.is_grad_enabled()
        return [float(text.startswith("Let me think")) for text in group.completions]

    run = create_run(steps=12, prompts_per_step=4, learning_rate=1e-3)
    log = train_grpo(replace(run, rewards=(*OUTCOME, (vague, 5.0)), condition="vague"), tmp_path).get_log()
    assert log.step.tolist() == list(range(1, 13))
    assert log["reward/vague"].tail(3).mean() > 0.85 > log["reward/vague"][0]
    assert log[["reward/outcome", "reward/formatting", "no_signal"]].stack().between(0, 1).all()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"cut_off": 1, "readable": 0, "accuracy": 0}, "max_tokens"),
        ({"readable": 0, "accuracy": 0}, "format"),
        ({"measured/sr": 0}, "sr fails on 100%"),
        ({"accuracy": 0}, "too hard"),
        ({"accuracy": 1, "no_signal": 1}, "too easy"),
        ({}, "learning_rate"),
    ],
)
def test_diagnose_training_reports_cause(state, cause):
    log = pd.DataFrame({"cut_off": 0, "readable": 1, "accuracy": 0.5, "no_signal": 0.1} | state, index=range(30))
    assert cause in diagnose_training(log)


def test_converged_run_has_no_diagnosis():
    rising = np.linspace(0.5, 1.5, 30).clip(max=1)
    assert diagnose_training(pd.DataFrame({"cut_off": 0, "readable": 1, "accuracy": rising, "no_signal": rising})) == ""


OPTIONS = {
    "defaults": {},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "temperature": {"temperature": 0.7, "top_p": 0.95},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True, "max_tokens": 22},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "bnpo": {"loss_type": "bnpo"},
    "clipping": {"num_iterations": 3, "epsilon": 0.02},
    "mini-batches": {"gradient_accumulation_steps": 1, "train_batch": 8},
    "warm-up": {"warmup_steps": 2},
    "entropy": {"entropy_coef": 0.05, "top_entropy_quantile": 0.5},
    "kl": {"beta": 0.5, "lora_rank": 2},
    "sequence level": {"importance_sampling_level": "sequence", "num_iterations": 2},
    "TRL's sampler": {"top_k": 3},
    "plain": {"format": "plain", "max_tokens": 6},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_update_matches_stock_trl(name, tmp_path, monkeypatch):
    def varied(group):
        return [len(text) % 3 for text in group.completions]

    def train_weights():
        # Plain SGD, since Adam would blow the rounding of a zero gradient up to a whole step.
        run = create_run(steps=2, prompts_per_step=3, optim="sgd", learning_rate=0.05, **OPTIONS[name])
        run = replace(run, rewards=(*OUTCOME, (varied, 0.1)), condition="varied")
        trainer_run = train_grpo(run, tmp_path, load("pocket", format=run.settings.format))
        assert trainer_run.get_log().step.tolist() == [1, 2] and len(trainer_run.rollouts) == 2
        return torch.cat([weight.flatten() for weight in trainer_run.policy.model.parameters() if weight.requires_grad])

    fast = train_weights()
    for method in (
        "compute_loss",
        "_get_per_token_logps_and_entropies",
    ):
        monkeypatch.delattr(fast_loss.FastGRPOTrainer, method)
    monkeypatch.delattr(fast_loss.PrefixTreeMixin, "training_step")
    torch.testing.assert_close(fast, train_weights(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo"])
def test_split_backward_pass_gives_same_update(loss_type, tmp_path, monkeypatch):
    def train_weights():
        trainer_run = train_grpo(create_run(steps=1, optim="sgd", learning_rate=0.05, loss_type=loss_type), tmp_path)
        return torch.cat([weight.flatten() for weight in trainer_run.policy.model.parameters()])

    whole = train_weights()
    monkeypatch.setattr(fast_loss, "get_max_backward_tokens", lambda lm: 50)
    torch.testing.assert_close(train_weights(), whole, atol=2e-5, rtol=0)


def test_merged_adapter_and_prefix_cache_preserve_rollouts(tmp_path, monkeypatch):
    run = create_run(steps=3, lora_rank=4, optim="sgd", learning_rate=1.0)
    run = replace(run, rewards=(*OUTCOME, (CIRReward(), 1.0), (CRoSReward(), 1.0)), condition="own")
    fast = train_grpo(run, tmp_path)
    monkeypatch.setattr(grpo, "should_merge", lambda *_: False)
    plain = train_grpo(run, tmp_path)
    assert fast.merged_policy.prefix_cache.tokens and plain.merged_policy is None
    fast, plain = pd.concat(fast.rollouts), pd.concat(plain.rollouts)
    assert list(fast.tokens) == list(plain.tokens)
    np.testing.assert_allclose(fast.filter(like="reward_"), plain.filter(like="reward_"), atol=1e-3)


def test_fast_loss_is_used_by_default_and_tie_has_no_gradient(tmp_path):
    for rewards, has_gradient in ((OUTCOME, True), (((lambda group: [1.0] * 8, 1.0),), False)):
        trainer_run, tokens = create_grpo(replace(create_run(steps=1), rewards=rewards, condition="own"), tmp_path), []
        norm = trainer_run.policy.model.model.norm
        norm.register_forward_hook(lambda m, _, out, observed=tokens: observed.append(out[..., 0].numel() * m.training))
        trainer_run.trainer.train()
        assert 0 < sum(tokens) < sum(map(len, trainer_run.rollouts[0].tokens))
        assert (trainer_run.get_log().grad_norm[0] > 0) == has_gradient


def test_options_take_effect(tmp_path):
    warmup_log = train_grpo(create_run(steps=3, warmup_steps=2), tmp_path).get_log()
    assert warmup_log.learning_rate.tolist() == pytest.approx([0, 1.5e-4, 3e-4])
    assert train_grpo(create_run(num_iterations=3), tmp_path).trainer.state.global_step == 6
    cold = preview_first_step(create_run(temperature=0.01))
    assert cold.completion.nunique() < preview_first_step(create_run()).completion.nunique() / 2
    assert create_run(grpo={"beta": 0.1, "num_generations": 4}) == create_run(kl_weight=0.1, rollouts=4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grpo": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"hub_token": "secret"}, "set HF_TOKEN"),
        ({"steps_per_generation": 3}, "whole passes"),
        ({"top_k": 5, "format": "plain"}, "cannot force an ending"),
    ],
)
def test_invalid_options_raise(options, cause):
    with pytest.raises(ValueError, match=cause):
        preview_first_step(create_run(**options))


def test_forced_tokens_are_excluded_from_loss(tmp_path, monkeypatch):
    observed, loss = [], fast_loss.FastGRPOTrainer.compute_loss
    monkeypatch.setattr(
        fast_loss.FastGRPOTrainer, "compute_loss", lambda s, m, x, **k: observed.append(x) or loss(s, m, x, **k)
    )
    trainer_run = train_grpo(create_run(steps=1, max_tokens=3), tmp_path, load("pocket", format="plain"))
    (inputs,) = observed
    is_forced = inputs["completion_mask"].bool() & ~inputs["tool_mask"].bool()
    forced = [
        trainer_run.policy.decode(row[mask].tolist()).strip() for row, mask in zip(inputs["completion_ids"], is_forced)
    ]
    assert "The answer is" in forced and set(forced) <= {"", "The answer is"}
    assert trainer_run.get_log().cut_off[0] > 0


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo"])
def test_preview_matches_first_training_step(algorithm, tmp_path):
    def brevity(group):
        return [None, *(-len(text) / 100 for text in group.completions[1:])]

    run = replace(create_run(steps=1), algorithm=algorithm, rewards=(*OUTCOME, (brevity, 0.5)), condition="brevity")
    preview = preview_first_step(run)
    np.testing.assert_allclose(train_grpo(run, tmp_path).trainer._logs["advantages"], preview.advantage, atol=1e-4)
    np.testing.assert_allclose(preview.brevity[1:8], -0.005 * preview.completion[1:8].str.len())


def test_trl_receives_rewards_separately():
    def scale(factor):
        return lambda group: [factor * index for index in range(8)]

    def get_advantages(factor, aggregation):
        run = create_run(multi_objective_aggregation=aggregation)
        return preview_first_step(replace(run, rewards=(*OUTCOME, (scale(factor), 1)), condition="scaled")).advantage

    np.testing.assert_allclose(
        get_advantages(1, "normalize_then_sum"), get_advantages(100, "normalize_then_sum"), atol=1e-3
    )
    assert not np.allclose(
        get_advantages(0.1, "sum_then_normalize"), get_advantages(100, "sum_then_normalize"), atol=1e-2
    )


def test_mixture_trains_on_every_task(tmp_path):
    observed, mixture = [], Mixture.of([POCKET_TASKS["gcd"], POCKET_TASKS["mini_sudoku"]])

    def record_task(group):
        observed.append((group.problem.task.name, any(group.correct)))
        return [0.0] * 8

    train_grpo(replace(create_run(steps=1), task=mixture, rewards=((record_task, 1),), condition="both"), tmp_path)
    assert observed == [("gcd", True), ("mini_sudoku", True)]


def test_bf16_training_computes_cir_in_fp32(pocket, tmp_path):
    problem, observed, kinds = POCKET_TASKS["count_bits"].eval(1)[0], [], set()
    pair = [pocket.prompt(problem.question)], [habits.write_trace(problem, "worked", random.Random(0))]

    def probe(group):
        observed.append(cir.cir(group.policy, *pair)[0].value)
        return [0.0] * 8

    run = replace(create_run(steps=1, bf16=True, lora_rank=4), rewards=(*OUTCOME, (probe, 1)), condition="probe")
    lm = load("pocket", bf16=True)
    lm.model.model.layers[0].mlp.register_forward_hook(lambda m, _, out: kinds.add((m.training, out.dtype)))
    trainer_run = train_grpo(run, tmp_path, lm)
    policy, log = trainer_run.policy, trainer_run.get_log()
    assert kinds == {(True, torch.bfloat16), (False, torch.bfloat16), (False, torch.float32)}
    assert observed[0] == pytest.approx(cir.cir(pocket, *pair)[0].value, abs=1e-6)
    assert log.grad_norm[0] > 0 and {weight.dtype for weight in policy.model.parameters()} == {torch.float32}
    assert all(weight.requires_grad == ("lora" in name) for name, weight in policy.model.named_parameters())


@pytest.mark.parametrize(
    "architecture",
    [
        ("qwen2", SIZE | {"vocab_size": 2000}),
        ("gemma3", {"text_config": SIZE | SLIDING | {"vocab_size": 2000}, "vision_config": VISION}),
    ],
    ids=["qwen2", "gemma3"],
)
def test_paper_architectures_train_with_every_reward(architecture, pocket, tmp_path, monkeypatch):
    def rollouts(lm, prompts, *_, **__):  # random weights would write nothing that a reward could read
        return sample_sequences(pocket, prompts, 80)

    monkeypatch.setattr(grpo, "sample_sequences", rollouts)
    model = create_tiny_model(architecture[0], architecture[1]).model
    model.resize_token_embeddings(len(pocket.tokenizer))
    bonuses = (CIRReward(), SRReward(), CRoSReward(), EarlyAnsweringReward())
    run = create_run("gcd", steps=1, prompts_per_step=1, lora_rank=4, kl_weight=0.001, bf16=True)
    run = replace(run, rewards=(*OUTCOME, *((r, 1) for r in (*bonuses, AddingMistakesReward()))), condition="all")
    log = train_grpo(run, tmp_path, LM(model, pocket.tokenizer, True)).get_log()
    assert [log[f"scored/{reward.__name__}"][0] for reward in bonuses] == [1] * 4
    assert log.grad_norm[0] > 0
