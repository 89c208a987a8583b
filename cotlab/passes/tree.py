"""Sequences as a prefix tree, in which each distinct prefix is one token that attends only to its ancestors.

Rollouts share their prompt, and CIR's cuts share their trace. In a tree, each is computed once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from cotlab.models import LM
from cotlab.passes.attention import forward

ROOT = -1
# Attention within a chunk is quadratic, and mostly masked. So chunks are short where arithmetic is the bottleneck,
# and long where kernel launches are.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 256, 2048
MAX_LOGITS = 2**27  # in one pass


class PrefixTree:
    """A trie of token sequences."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.children: dict[int, dict[int, int]] = {}  # by node, and then by token

    def add(self, tokens: Sequence[int], parent: int = ROOT) -> list[int]:
        """Add `tokens` below the node `parent`, and return the node of each."""
        nodes = []
        for token in tokens:
            siblings = self.children.setdefault(parent, {})
            if token not in siblings:
                siblings[token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(parent)
            parent = siblings[token]
            nodes.append(parent)
        return nodes

    def flatten(self) -> Layout:
        """Return the nodes in depth-first order, so that each subtree is contiguous."""
        node_count = len(self.tokens)
        subtree_sizes = [1] * node_count
        for node in reversed(range(node_count)):  # a child is always added after its parent
            if self.parents[node] != ROOT:
                subtree_sizes[self.parents[node]] += subtree_sizes[node]

        indices, depths = [0] * node_count, [0] * node_count
        next_index = {ROOT: 0}
        for node, parent in enumerate(self.parents):
            indices[node] = next_index[parent]
            next_index[parent] += subtree_sizes[node]
            next_index[node] = indices[node] + 1
            depths[node] = 0 if parent == ROOT else depths[parent] + 1

        order = torch.from_numpy(np.argsort(indices))
        return Layout(
            indices=np.array(indices, dtype=np.int64),
            tokens=torch.tensor(self.tokens)[order],
            depths=torch.tensor(depths)[order],
            subtree_ends=torch.tensor(subtree_sizes)[order] + torch.arange(node_count),
        )


@dataclass(frozen=True)
class Layout:
    """A tree as one row of tokens. The token at index j is an ancestor of that at i if j <= i < subtree_ends[j]."""

    indices: np.ndarray  # of each node
    tokens: torch.Tensor
    depths: torch.Tensor  # each token's position in its own sequence
    subtree_ends: torch.Tensor

    @property
    def common_prefix(self) -> list[int]:
        is_on_first_path = self.depths == torch.arange(len(self.tokens))
        return list(self.tokens[is_on_first_path & (self.subtree_ends == len(self.tokens))].tolist())

    def split(self, chunk_size: int, skip: int = 0) -> Iterator[Chunk]:
        """Yield chunks of all tokens but the first `skip`, which must lie in the common prefix."""
        ancestors = torch.arange(skip)
        for start in range(skip, len(self.tokens), chunk_size):
            stop = min(start + chunk_size, len(self.tokens))
            key_indices = torch.cat([ancestors, torch.arange(start, stop)])
            yield Chunk(self, start, stop, key_indices)
            ancestors = key_indices[self.subtree_ends[key_indices] > stop]


class Chunk:
    """The tokens from `start` to `stop`. `key_indices` are their own indices and those of their ancestors."""

    def __init__(self, layout: Layout, start: int, stop: int, key_indices: torch.Tensor) -> None:
        self.layout, self.start, self.stop, self.key_indices = layout, start, stop, key_indices
        self.masks: dict[int | None, torch.Tensor] = {}  # by sliding window

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        if window not in self.masks:
            self.masks[window] = self._build_mask(window, query)
        if query.is_cuda:  # the memory-efficient kernel supports a mask, but not grouped-query attention
            group_size = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)
        mask = self.masks[window].to(query.device)  # the layers may be on several GPUs
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)

    def _build_mask(self, window: int | None, query: torch.Tensor) -> torch.Tensor:
        query_indices = torch.arange(self.start, self.stop)[:, None]
        visible = (self.key_indices <= query_indices) & (query_indices < self.layout.subtree_ends[self.key_indices])
        if window is not None:
            visible &= self.layout.depths[self.key_indices] > self.layout.depths[query_indices] - window
        return torch.where(visible.to(query.device), 0.0, -torch.inf).to(query.dtype)


def get_common_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    for index, tokens in enumerate(zip(*sequences)):
        if len(set(tokens)) > 1:
            return index
    return min(len(sequence) for sequence in sequences)


def get_chunk_size(lm: LM) -> int:
    return CPU_CHUNK_SIZE if lm.model.device.type == "cpu" else min(GPU_CHUNK_SIZE, MAX_LOGITS // lm.config.vocab_size)


class TreePass:
    """Runs a model over a tree chunk by chunk, keeping only the keys and values of the current path.

    Memory therefore grows with the longest sequence, and not with the size of the tree.
    """

    def __init__(self, lm: LM, layout: Layout) -> None:
        self.lm, self.layout = lm, layout
        self.keys: dict[int, torch.Tensor] = {}  # by layer, at `self.chunk.key_indices`
        self.values: dict[int, torch.Tensor] = {}

    def compute_logits(self, indices: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
        """For each chunk, yield the slice of the sorted `indices` that lies in it, and the logits there."""
        device = self.lm.model.device
        cached_length = self._load_cached_prefix(max_length=int(indices[0]))
        previous_indices = torch.arange(cached_length)
        for chunk in self.layout.split(get_chunk_size(self.lm), cached_length):
            self.chunk, start, stop = chunk, chunk.start, chunk.stop
            self.retained = (self.layout.subtree_ends[previous_indices] > start).nonzero()[:, 0].to(device)
            selection = slice(*np.searchsorted(indices, [start, stop]))
            tokens = self.layout.tokens[None, start:stop].to(device)
            positions = self.layout.depths[None, start:stop].to(device)
            keep = torch.from_numpy(indices[selection] - start).to(device)
            yield selection, forward(self.lm.model, tokens, positions, self._attend, keep)[0]
            previous_indices = chunk.key_indices
        if cache := self.lm.prefix_cache:
            # The common prefix is an ancestor of every chunk, so it is still at the start of the keys.
            cache.tokens, cache.keys, cache.values = self.layout.common_prefix, self.keys, self.values

    def _load_cached_prefix(self, max_length: int) -> int:
        cache = self.lm.prefix_cache
        if cache is None or not cache.tokens:
            return 0
        length = min(max_length, get_common_prefix_length([cache.tokens, self.layout.common_prefix]))
        self.keys = {layer: keys[:, :, :length] for layer, keys in cache.keys.items()}
        self.values = {layer: values[:, :, :length] for layer, values in cache.values.items()}
        return length

    def get_path(self, index: int) -> torch.Tensor:
        """Return the offsets in `keys` and `values` of the sequence that ends at `index`, in the current chunk."""
        key_indices = self.chunk.key_indices
        is_ancestor = (key_indices <= index) & (index < self.layout.subtree_ends[key_indices])
        return is_ancestor.nonzero()[:, 0].to(self.lm.model.device)

    def _attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        if layer in self.keys:
            retained = self.retained.to(key.device)
            key = torch.cat([self.keys[layer].index_select(2, retained), key], dim=2)
            value = torch.cat([self.values[layer].index_select(2, retained), value], dim=2)
        self.keys[layer], self.values[layer] = key, value
        return self.chunk.attend(query, key, value, scale, window)
