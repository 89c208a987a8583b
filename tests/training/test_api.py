"""`cotlab.train`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMOL, create_run, train_runs
from peft import LoraConfig, get_peft_model

import cotlab
from cotlab.formats import Plain
from cotlab.models import load
from cotlab.presets import LARGE, POCKET, SMALL, get_default_preset
from cotlab.rewards import CIRReward, outcome
from cotlab.tasks import Task
from cotlab.training.runs import open_run

SIZES = {"steps": 2, "prompts_per_step": 2, "eval_questions": 6, "quiet": True}


def get_weights(lm):
    return torch.cat([weight.flatten() for weight in lm.model.parameters()])


def test_result_has_model_tables_figure_and_saved_weights(home):
    result = cotlab.train("pocket", "chain_sum", rewards=[outcome, (CIRReward(), 0.5)], **SIZES)
    assert result.log.step.tolist() == [1, 2] and (result.log["reward/cir"] > 0).all()
    assert result.traces.groupby("step")[["accuracy", "cir", "sr"]].count().min(axis=None) > 0
    assert len(result.rollouts) == 32 and result.rollouts.outcome.equals(result.rollouts.correct.astype(float))
    assert [ax.get_ylabel() for ax in result.plot().axes] == ["Accuracy", "CIR (nats)", "SR"]
    assert open_run(result.directory)[0].completion.equals(result.traces.completion)

    result.save_pretrained(home / "out")
    before, after, saved = (
        cotlab.evaluate(model, task="chain_sum", n=6) for model in ("pocket", result.model, home / "out")
    )
    assert before.question.equals(after.question) and not before.cir.equals(after.cir)
    pd.testing.assert_frame_equal(
        after[["question", "completion", "cir", "sr"]], saved[["question", "completion", "cir", "sr"]]
    )
    assert cotlab.compare(before, after).set_index("metric").questions["correct"] == 6


def test_train_matches_study_train():
    result, expected = cotlab.train("pocket", "chain_sum", **SIZES), train_runs([create_run(eval_questions=6)])
    columns = ["step", "completion", "cir", "sr"]
    pd.testing.assert_frame_equal(result.traces[columns], expected.traces[columns])
    assert result.log.grad_norm.equals(expected.log.grad_norm)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_curriculum_continues_from_loaded_model_without_mutating_it(lora_rank, home):
    options = SIZES | {"lora_rank": lora_rank, "learning_rate": 3e-3, "metrics": ["cir"]}
    first = cotlab.train("pocket", Task("chain_sum", {"two": {"max_terms": 2, "max_digits": 1}}), **options)
    weights = get_weights(first.model).clone()
    second = cotlab.train(first.model, "chain_sum", **options)
    assert torch.equal(get_weights(first.model), weights) and not torch.equal(get_weights(second.model), weights)
    columns = ["question", "completion"]
    assert (
        first.traces.query("step == 2")[columns].to_numpy().tolist()
        == second.traces.query("step == 0")[columns].to_numpy().tolist()
    )

    second.save_pretrained(home / "out")
    shutil.rmtree(home / "runs")
    assert (home / "out" / "adapter_config.json").exists() == bool(lora_rank)
    torch.testing.assert_close(get_weights(load(home / "out")), get_weights(second.model), atol=1e-5, rtol=0)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_model_that_exists_only_in_memory_is_trained_and_saved_standalone(has_adapter, home):
    lm = load("pocket")
    model = lm.model
    if has_adapter:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    else:
        model.model.norm.weight.data *= 1.1
    result = cotlab.train((model, lm.tokenizer), "gcd", lora_rank=2, **SIZES)
    start = result.traces.query("step == 0 and readable == 1")
    np.testing.assert_allclose(
        cotlab.score(start[["question", "completion"]], (model, lm.tokenizer)).cir, start.cir, atol=1e-4
    )
    result.save_pretrained(home / "out")
    shutil.rmtree(home / "runs")
    torch.testing.assert_close(get_weights(load(home / "out")), get_weights(result.model), atol=1e-5, rtol=0)


def test_checkpoint_keeps_task_settings_and_format_options_and_has_no_absolute_path(home):
    format, task = Plain(examples=(), answer_tokens=3), Task("gcd", {"small": {"min_value": 2, "max_value": 19}})
    cotlab.train("pocket", task, format=format, lora_rank=2, metrics=[], **SIZES).save_pretrained(home / "out")
    assert json.loads((home / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] == "pocket"
    assert load(home / "out", format="auto").format == format
    table = cotlab.evaluate(home / "out", task="gcd", n=3, metrics="length", max_tokens=4)
    assert list(table.question) == [problem.question for problem in task.eval(3)]


def test_reward_reads_step_and_runs_in_calling_process():
    steps = []

    def record_step(group):
        steps.append(group.step)
        return [0.0] * 8

    cotlab.train("pocket", "gcd", [outcome, record_step], metrics=[], **SIZES)
    assert steps == [1, 1, 2, 2]


def test_output_directory_resumes_same_run_and_rejects_others(home):
    options = SIZES | {"output_directory": home / "run", "metrics": [], "eval_every": 2}
    first = cotlab.train("pocket", "gcd", **options)
    longer = cotlab.train("pocket", "gcd", **options | {"steps": 4})
    assert longer.log.grad_norm[:2].equals(first.log.grad_norm) and len(longer.log) == 4
    with pytest.raises(ValueError, match="cannot be resumed"):
        cotlab.train("pocket", "gcd", **options, learning_rate=1.0)
    with pytest.raises(ValueError, match="not empty"):
        cotlab.train("pocket", "gcd", **options | {"output_directory": home})


def test_sft_accepts_pairs():
    result = cotlab.train("pocket", "gcd", sft=[("1 + 1", "so 1 + 1 = 2")], metrics=[], **SIZES)
    assert not torch.equal(get_weights(load(result.directory / "sft")), get_weights(load("pocket")))


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("gdc", {}, "Did you mean 'gcd'"),
        ("countdown", {}, "pocket model does not know countdown"),
        ("gcd", {"stepz": 1}, "Did you mean 'steps'"),
        ("gcd", {"steps": 0}, "'steps' cannot be 0"),
        ("gcd", {"rewards": [CIRReward]}, "must be a function of a group"),
    ],
)
def test_invalid_request_fails_before_writing(task, options, cause, home):
    with pytest.raises(ValueError, match=cause):
        cotlab.train("pocket", task, **options)
    assert not list(home.iterdir())


def test_defaults_depend_on_model_size(pocket):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        large = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2"))
    assert [get_default_preset(model) for model in ("pocket", pocket, SMOL, large)] == [POCKET, POCKET, SMALL, LARGE]
