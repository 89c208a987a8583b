"""Log-probabilities of given tokens: of endings for the metrics, and of completions for the losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from cotlab.models import LM
from cotlab.passes.attention import forward, use_custom_attention
from cotlab.passes.probe import supports_tree
from cotlab.passes.tree import PrefixTree, TreePass, get_chunk_size


@dataclass(frozen=True)
class ScoringRequest:
    """One `ending` to score after several truncations of one `prefix`."""

    prefix: list[int]
    cuts: list[int]  # the truncated lengths, each at least 1
    ending: list[int]
    first_scored: int  # the tokens of `ending` before this index are context only


def compute_ending_logprobs(lm: LM, requests: Sequence[ScoringRequest]) -> list[np.ndarray]:
    """For each request, return the log-probabilities of the scored tokens as an array [cut, token]."""
    if not requests:
        return []
    with lm.full_precision(), lm.inference_mode():
        is_fast = [supports_tree(lm, max(request.cuts) + len(request.ending)) for request in requests]
        with use_custom_attention(lm):
            fast_results = iter(_score_with_tree(lm, list(compress(requests, is_fast))) if any(is_fast) else [])
        return [
            next(fast_results) if uses_tree else score_with_separate_passes(lm, request)
            for request, uses_tree in zip(requests, is_fast)
        ]


def score_with_separate_passes(lm: LM, request: ScoringRequest) -> np.ndarray:
    """The reference implementation, for any causal model: one standard forward pass for each cut."""
    targets = torch.tensor(request.ending[request.first_scored :], device=lm.model.device)
    rows = []
    with lm.inference_mode():
        for cut in request.cuts:
            tokens = torch.tensor([request.prefix[:cut] + request.ending[:-1]], device=lm.model.device)
            logits = lm.model(input_ids=tokens, use_cache=False, logits_to_keep=len(targets)).logits[0, -len(targets) :]
            rows.append(logits.float().log_softmax(-1)[range(len(targets)), targets].cpu().numpy())
    return np.array(rows, dtype=float)


def _score_with_tree(lm: LM, requests: Sequence[ScoringRequest]) -> list[np.ndarray]:
    tree = PrefixTree()
    nodes, targets = [], []  # each scored token, and the node that predicts it
    for request in requests:
        prefix_nodes = tree.add(request.prefix[: max(request.cuts)])
        for cut in request.cuts:
            predictors = [prefix_nodes[cut - 1], *tree.add(request.ending[:-1], parent=prefix_nodes[cut - 1])]
            nodes += predictors[request.first_scored :]
            targets += request.ending[request.first_scored :]

    layout = tree.flatten()
    indices, rows = np.unique(layout.indices[nodes], return_inverse=True)
    order = np.argsort(rows)
    sorted_rows, sorted_targets = rows[order], np.array(targets)[order]
    logprobs = np.empty(len(nodes))
    for selection, logits in TreePass(lm, layout).compute_logits(indices):
        scored = slice(*np.searchsorted(sorted_rows, [selection.start, selection.stop]))
        values = logits.float().log_softmax(-1)[sorted_rows[scored] - selection.start, sorted_targets[scored]]
        logprobs[order[scored]] = values.cpu().numpy()

    sizes = [len(request.cuts) * (len(request.ending) - request.first_scored) for request in requests]
    parts = np.split(logprobs, np.cumsum(sizes)[:-1])
    return [part.reshape(len(request.cuts), -1) for part, request in zip(parts, requests)]


def compute_token_logprobs(
    lm: LM, model: Any, tokens: torch.Tensor, attention_mask: torch.Tensor, scored: torch.Tensor, temperature: float = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-probability and the entropy at each token of a padded batch, with 0 where `scored` is False.

    The log-probabilities have the same gradient as in a standard pass. Call this within `use_custom_attention`.
    """
    tree, nodes = PrefixTree(), []
    for row, is_real, is_scored in zip(tokens.cpu(), attention_mask.cpu(), scored.cpu()):
        if is_scored.any():
            predictors = np.array(tree.add(row[is_real][:-1].tolist()))  # the last token is never an input
            nodes += predictors[is_scored[is_real][1:].numpy()].tolist()
    layout, chunk_size = tree.flatten(), get_chunk_size(lm)
    chunks = list(layout.split(chunk_size))

    def attend(layer: int, query: Any, key: Any, value: Any, scale: float, window: int | None) -> torch.Tensor:
        outputs = []
        for chunk, chunk_query in zip(chunks, query.split(chunk_size, dim=2)):
            key_indices = chunk.key_indices.to(key.device)
            chunk_key, chunk_value = key.index_select(2, key_indices), value.index_select(2, key_indices)
            outputs.append(chunk.attend(chunk_query, chunk_key, chunk_value, scale, window))
        return torch.cat(outputs, dim=2)

    device = tokens.device
    indices, rows = torch.from_numpy(layout.indices[nodes]).to(device).unique(return_inverse=True)
    logits = forward(model, layout.tokens[None].to(device), layout.depths[None].to(device), attend, indices)[0]
    logprobs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    with torch.no_grad():  # in small blocks, which stay in the CPU cache
        entropy = torch.cat([-(block.exp() * block).sum(-1) for block in logprobs.split(32)])

    zeros = torch.zeros(scored.shape, device=device)
    return zeros.masked_scatter(scored, logprobs[rows, tokens[scored]]), zeros.masked_scatter(scored, entropy[rows])
