"""Which architectures take the fast paths, and that each path is right for them."""

import json

import numpy as np
import pytest
import torch
from helpers import DATA, SIZE, SLIDING, create_run, create_tiny_model, train_grpo

from cotlab.models import LM
from cotlab.passes.logprobs import ScoringRequest, compute_ending_logprobs, score_with_separate_passes
from cotlab.passes.probe import get_probe
from cotlab.sampling import sample_tokens

BASE = SIZE | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def read_case(name, vocabulary_size=97):
    case = json.loads((DATA / "cases" / f"{name}.json").read_text("utf-8"))
    return case["model_type"], case["config"] | {"vocab_size": vocabulary_size, "pad_token_id": 0}


ATTENTION_ONLY = {
    "smollm3": ("smollm3", BASE | {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", BASE | {"sliding_window": 20}),
    "phi": ("phi", BASE),
    "phi3": ("phi3", BASE),
    "longrope": read_case("longrope_cache"),
    "dynamic rope": ("llama", BASE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    "olmo2": ("olmo2", BASE),
    "olmo3": ("olmo3", BASE | SLIDING),
    "mixtral": ("mixtral", BASE | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", BASE | EXPERTS),
    "gemma4": read_case("gemma4_head_dim"),
    "gpt2": ("gpt2", {"vocab_size": 97, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
}
OTHERS = {
    "mamba": read_case("mamba_sampling"),
    "convolution": ("lfm2", BASE | {"layer_types": ["conv", "full_attention"]}),
    "alibi": ("bloom", {"vocab_size": 97, "hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
    "attention sinks": ("gpt_oss", BASE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "window only in the mask": ("phimoe", BASE | {"sliding_window": 20, "num_local_experts": 4}),
}
ALL = ATTENTION_ONLY | OTHERS


@pytest.mark.parametrize("name", ALL)
def test_scores_match_separate_passes(name):
    lm, tokens = create_tiny_model(*ALL[name]), np.random.default_rng(0).integers(3, 97, 50).tolist()
    requests = [ScoringRequest(tokens, cuts, [7, 8, 9], 1) for cuts in ([1, 9, 25], [5, 31, 50])]
    for request, scores in zip(requests, compute_ending_logprobs(lm, requests), strict=True):
        np.testing.assert_allclose(scores, score_with_separate_passes(lm, request), atol=2e-4, rtol=0)
    assert get_probe(lm).supports_tree == (name in ATTENTION_ONLY)


@pytest.mark.parametrize("name", ALL)
def test_greedy_samples_match_uncached_passes(name, pocket):
    lm = LM(create_tiny_model(*ALL[name]).model, pocket.tokenizer)
    lm.model.generation_config.repetition_penalty = 5.0
    lm.model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompts = [list(range(5, 31)), [9, 8, 7]]
    for prompt, sample in zip(prompts, sample_tokens(lm, prompts, 12, temperature=0), strict=True):
        expected = []
        with torch.no_grad():
            for _ in sample:
                tokens = torch.tensor([prompt + expected], device=lm.model.device)
                expected.append(int(lm.model(tokens, use_cache=False).logits[0, -1].argmax()))
        assert sample == expected and (len(sample) == 12 or sample[-1] in lm.eos_token_ids)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_grpo_trains_mixture_of_experts(pocket, tmp_path):
    model = create_tiny_model(*read_case("moe_lora", len(pocket.tokenizer))).model
    run = create_run(lora_rank=2, steps=1, max_tokens=4)
    run = type(run)(run.task, run.seed, run.settings, rewards=((count_characters, 1.0),), condition="own")
    grpo = train_grpo(run, tmp_path, LM(model, pocket.tokenizer))
    assert any(weight.any() for name, weight in grpo.policy.model.named_parameters() if "lora_B" in name)


def count_characters(group):
    return [len(rollout.completion) for rollout in group.rollouts]
