"""vLLM needs a GPU, so these tests put a stand-in in place of its engine. TRL's trainer around it is the real one."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import create_grpo, create_run
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from cotlab.models import LM, load
from cotlab.sampling import sample_sequences

GAP, FIRST_GAP = 0.5, 2.0  # how much less likely the engine finds each token, and the first, in nats
CAP = 3.0  # TRL's, on the ratio of the two probabilities


class Engine:
    """It samples from the trainer's own model, and reports log-probabilities that are off by a known amount."""

    return_sampling_mask = False

    def __init__(self, model, processing_class, max_completion_length, **_):
        self.config = AutoConfig.from_pretrained(model.name_or_path)  # as vLLM does
        self.lm, self.max_tokens, self.lengths = LM(model, processing_class), max_completion_length, []

    def sync_weights(self):
        pass

    def sleep(self):
        pass

    def generate(self, prompts, **_):
        texts = [self.lm.tokenizer.decode(prompt) for prompt in prompts]
        completions = [sequence.tokens for sequence in sample_sequences(self.lm, texts, self.max_tokens, seed=0)]
        self.lengths += map(len, completions)
        logprobs = [self.logprobs(prompt, completion) for prompt, completion in zip(prompts, completions)]
        return prompts, completions, logprobs, None, None

    def logprobs(self, prompt, completion):
        with self.lm.inference_mode():
            logits = self.lm.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        first, *rest = logits.log_softmax(-1)[range(len(completion)), completion].tolist()
        return [[first - FIRST_GAP], *([value - GAP] for value in rest)]


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Engine)


def train_first_step(directory, **options):
    def position(group):
        return list(range(len(group.rollouts)))

    run = create_run(steps=1, vllm=True, grpo=options)
    grpo = create_grpo(replace(run, rewards=((position, 1),), condition="position"), directory)
    grpo.trainer.train()
    return grpo.get_log().iloc[0], grpo.trainer.vllm_generation.lengths


def test_importance_ratio_is_truncated_per_token(tmp_path):
    log, lengths = train_first_step(tmp_path / "ours", per_device_train_batch_size=16)
    share_of_first_tokens = len(lengths) / sum(lengths)
    assert log.vllm_truncated == pytest.approx(share_of_first_tokens, abs=1e-3)
    expected = share_of_first_tokens * CAP + (1 - share_of_first_tokens) * math.exp(GAP)
    assert log.vllm_ratio == pytest.approx(expected, abs=1e-3)
    assert log.grad_norm > 0

    log, _ = train_first_step(tmp_path / "trls", vllm_importance_sampling_mode="sequence_mask")
    assert log.grad_norm == 0


def test_vllm_receives_root_model_config_for_adapter(tmp_path):
    directory = tmp_path / "adapter"
    get_peft_model(load("pocket").model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(directory)
    lm = load(directory)
    grpo = create_grpo(create_run(vllm=True, model=str(directory)), tmp_path / "run", lm)
    assert grpo.trainer.vllm_generation.config.hidden_size == lm.config.hidden_size
    assert lm.model.name_or_path == str(directory)
