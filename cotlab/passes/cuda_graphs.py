"""Decoding on a GPU, where launching a pass's kernels from Python takes longer than running them.

A CUDA graph captures the launches once and replays them. It requires tensors with fixed shapes and addresses.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from cotlab.models import LM
from cotlab.passes.decoding import CACHE_GROWTH, SharedPrefixDecoder

WARMUP_PASSES = 2  # before capturing, since a shape is short-lived while rows fork or if replies are short
MIN_ROWS = 16  # smaller batches are no faster


class GraphDecoder(SharedPrefixDecoder):
    """Pads the rows and the KV cache, so that consecutive passes have one shape and share a graph."""

    alignment = 8  # tokens. At other lengths, attention's matrix products fall back to slow kernels

    def __init__(self, lm: LM, prompts: Sequence[Sequence[int]], max_rows: int) -> None:
        super().__init__(lm, prompts)
        self.max_rows = max_rows
        self.padded_row_count = self.capacity = self.pass_count = 0  # the last two count tokens at the current shape
        self.graph: torch.cuda.CUDAGraph | None = None

    def _forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        row_count = len(tokens)
        if self.pass_count == self.capacity or self._round_up_rows(row_count) != self.padded_row_count:
            self._reset_shape(self._round_up_rows(row_count))
        self.inputs[:, :row_count] = torch.stack([tokens, lengths])
        self.right_padding -= 1

        if self.pass_count == WARMUP_PASSES and tokens.is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's, use the GPU during the capture.
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.outputs = super()._forward(*self.inputs)
        if self.graph is None:
            self.outputs = super()._forward(*self.inputs)
        else:
            self.graph.replay()

        self.pass_count += 1
        for layer in self.widths:
            self.widths[layer] += 1
        return self.outputs[:row_count]

    def _round_up_rows(self, row_count: int) -> int:
        """Return `max_rows`, halved for as long as `row_count` rows fit."""
        padded_count = self.max_rows
        while math.ceil(padded_count / 2) >= max(row_count, MIN_ROWS):
            padded_count = math.ceil(padded_count / 2)
        return padded_count

    def _reset_shape(self, row_count: int) -> None:
        self.graph, self.pass_count, self.padded_row_count = None, 0, row_count
        self.capacity = self._align(max(CACHE_GROWTH, min(self.widths.values()) // 4))
        self.right_padding = torch.tensor([self.capacity], device=self.model.device)
        # The tokens and the lengths. A padding row is computed like any other, and its logits are dropped.
        self.inputs = torch.tensor([[0] * row_count, [self.prefix_length + 1] * row_count], device=self.model.device)

    def _append(self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None) -> torch.Tensor:
        """Return the whole suffix cache. The write index is a tensor, so that each replay writes at the next one."""
        if self.pass_count == 0:
            self._resize_cache(layer, window)
        cache = self.suffix_cache[layer]
        index = torch.as_tensor(cache.shape[3] - 1 - self.right_padding)
        return cache.index_copy_(3, index, torch.stack([key.to(cache.dtype), value.to(cache.dtype)]))

    def _resize_cache(self, layer: int, window: int | None) -> None:
        """Pad to the current shape. Negative padding crops the tokens outside the sliding window."""
        width = self.widths[layer]
        cache = self.suffix_cache[layer][:, :, :, :width]
        self.widths[layer] = self._align(min(width, window or width))
        left_padding, extra_rows = self.widths[layer] - width, self.padded_row_count - cache.shape[1]
        self.suffix_cache[layer] = pad(cache, (0, 0, left_padding, self.capacity, 0, 0, 0, extra_rows))

    def _align(self, token_count: int) -> int:
        return math.ceil(token_count / self.alignment) * self.alignment
