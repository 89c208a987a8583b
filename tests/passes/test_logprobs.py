"""The shared-prefix fast path against one ordinary forward pass per cut."""

import random

import numpy as np
import pytest
import torch
from helpers import FAST, SIZE, create_tiny_model
from torch.nn.functional import pad

from cotlab.passes import tree
from cotlab.passes.attention import use_custom_attention
from cotlab.passes.logprobs import (
    ScoringRequest,
    compute_ending_logprobs,
    compute_token_logprobs,
    score_with_separate_passes,
)
from cotlab.passes.probe import get_probe


def create_request(rng, length):
    tail = [rng.randrange(3, 97) for _ in range(rng.randint(8, 11))]
    cuts = sorted(rng.sample(range(1, length + 1), rng.randint(1, min(length, 20))))
    return ScoringRequest(rng.choices([3, 4, 5], k=length), cuts, tail, rng.randint(0, 4))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", FAST)
def test_fast_path_matches_separate_passes(name, attention, monkeypatch):
    monkeypatch.setattr(tree, "CPU_CHUNK_SIZE", 37)
    lm, rng = create_tiny_model(*FAST[name], attention), random.Random(0)
    requests = [create_request(rng, rng.randint(1, 45)) for _ in range(10)]
    assert get_probe(lm).supports_tree
    for request, fast in zip(requests, compute_ending_logprobs(lm, requests), strict=True):
        np.testing.assert_allclose(fast, score_with_separate_passes(lm, request), atol=1e-4, rtol=0)


def test_scoring_disables_dropout_and_restores_train_mode():
    lm = create_tiny_model("llama", SIZE | {"attention_dropout": 0.5})
    request = create_request(random.Random(3), 20)
    expected = compute_ending_logprobs(lm, [request])[0]
    lm.model.train()
    np.testing.assert_array_equal(compute_ending_logprobs(lm, [request])[0], expected)
    assert lm.model.training


def test_long_trace_is_scored_in_bounded_chunks(monkeypatch):
    lm, rng, shapes = create_tiny_model(*FAST["llama"]), random.Random(2), []
    attend = tree.Chunk.attend
    monkeypatch.setattr(
        tree.Chunk, "attend", lambda chunk, q, k, *rest: shapes.append(k.shape[2]) or attend(chunk, q, k, *rest)
    )
    request = ScoringRequest([rng.randrange(97) for _ in range(4196)], list(range(100, 4197)), [5, 6, 7, 8], 2)
    (fast,) = compute_ending_logprobs(lm, [request])
    assert max(shapes) <= 4196 + 3 + tree.CPU_CHUNK_SIZE  # the whole tree has 16,000 tokens
    probes = ScoringRequest(request.prefix, [100, 2000, 4196], request.ending, 2)
    np.testing.assert_allclose(fast[[0, 1900, -1]], score_with_separate_passes(lm, probes), atol=1e-4)


@pytest.mark.parametrize("name", FAST)
def test_prefix_tree_matches_padded_logprobs_and_gradient(name, monkeypatch):
    monkeypatch.setattr(tree, "CPU_CHUNK_SIZE", 37)
    lm, rng = create_tiny_model(*FAST[name]), random.Random(0)
    prompts = [[rng.randrange(1, 97) for _ in range(n)] for n in (30, 24)]
    rows = [(prompt, rng.choices([5, 6], k=rng.randint(1, 6))) for prompt in prompts for _ in range(8)]
    ids = torch.tensor([[0] * (30 - len(p)) + p + new + [0] * (6 - len(new)) for p, new in rng.sample(rows, 16)])
    scored, weights = ids[:, 30:] > 0, torch.randn(16, 6)
    logprobs = (lm.model(input_ids=ids, attention_mask=ids > 0).logits[:, 29:-1] / 0.7).log_softmax(-1)
    with use_custom_attention(lm):
        chosen, entropy = (
            values[:, 30:] for values in compute_token_logprobs(lm, lm.model, ids, ids > 0, pad(scored, (30, 0)), 0.7)
        )
    sides = chosen, logprobs.gather(-1, ids[:, 30:, None])[..., 0]
    torch.testing.assert_close(*(side[scored] for side in sides), atol=2e-4, rtol=0)
    torch.testing.assert_close(
        entropy[scored], -(logprobs.exp() * logprobs).sum(-1)[scored].detach(), atol=1e-4, rtol=0
    )
    parameters = [weight for name, weight in lm.model.named_parameters() if ".mlp.up" in name or "q_norm" in name]
    gradients = (torch.autograd.grad((side * weights)[scored].sum(), parameters) for side in sides)
    torch.testing.assert_close(*gradients, atol=3e-3, rtol=1e-3)
