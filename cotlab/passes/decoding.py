"""Next-token logits for a batch of growing sequences, whose rows can fork and finish."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cotlab.models import LM
from cotlab.passes.attention import forward
from cotlab.passes.tree import PrefixTree, TreePass, get_common_prefix_length

CACHE_GROWTH = 32  # tokens of KV cache that are allocated at a time


class SharedPrefixDecoder:
    """Stores the KV cache of the prompts' common prefix once, and writes each row's suffix in place.

    For each layer, `prefix_cache` is [key or value, head, token, channel], and `suffix_cache` is [key or value, slot,
    head, token, channel] with right-aligned tokens. The rows occupy the first slots, in any order.
    """

    alignment = 1  # `prefix_length` is a multiple of this

    def __init__(self, lm: LM, prompts: Sequence[Sequence[int]]) -> None:
        self.model = lm.model
        common_length = get_common_prefix_length([prompt[:-1] for prompt in prompts])
        self.prefix_length = common_length - common_length % self.alignment
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=self.model.device)  # by slot
        self.slots = list(range(len(prompts)))  # by row
        self.prefix_cache: dict[int, torch.Tensor] = {}
        self.suffix_cache: dict[int, torch.Tensor] = {}
        self.widths: dict[int, int] = {}  # the tokens of `suffix_cache` that are in use
        self.right_padding: int | torch.Tensor = 0  # of the tensor that `_append` returns
        self._prefill(lm, prompts)

    def _prefill(self, lm: LM, prompts: Sequence[Sequence[int]]) -> None:
        tree = PrefixTree()
        last_nodes = [tree.add(prompt)[-1] for prompt in prompts]
        layout = tree.flatten()
        order = np.argsort(layout.indices[last_nodes])
        indices = layout.indices[last_nodes][order]
        width = max(len(prompt) for prompt in prompts) - self.prefix_length

        tree_pass, all_logits = TreePass(lm, layout), []
        for selection, logits in tree_pass.compute_logits(indices):
            all_logits.append(logits)
            if len(logits) == 0:
                continue
            paths = [tree_pass.get_path(int(index))[self.prefix_length :] for index in indices[selection]]
            padded = pad_sequence(paths, batch_first=True, padding_side="left")  # the mask hides the padding
            rows = torch.from_numpy(order[selection]).to(self.model.device)
            for layer in tree_pass.keys:
                states = torch.cat([tree_pass.keys[layer], tree_pass.values[layer]]).to(lm.cache_dtype)
                if layer not in self.suffix_cache:
                    self.prefix_cache[layer], self.widths[layer] = states[:, :, : self.prefix_length].clone(), width
                    _, heads, _, channels = states.shape
                    self.suffix_cache[layer] = states.new_zeros(2, len(prompts), heads, width + CACHE_GROWTH, channels)
                suffixes = states[:, :, padded].transpose(1, 2)
                self.suffix_cache[layer][:, rows, :, width - padded.shape[1] : width] = suffixes
        self.logits = torch.cat(all_logits)[np.argsort(order).tolist()]  # [row, vocabulary], for the next token

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        """Replace the rows: the new row i is the old row `parents[i]`, followed by `tokens[i]`."""
        self._assign_slots([self.slots[parent] for parent in parents])
        tokens_by_slot = torch.tensor(tokens, device=self.model.device)[np.argsort(self.slots).tolist()]
        self.lengths = self.lengths + 1
        self.logits = self._forward(tokens_by_slot, self.lengths)[self.slots]

    def _forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Run one pass with a new token for each slot. `lengths` include that token."""
        self.masks: dict[int | None, torch.Tensor] = {}
        attend = partial(self._attend, lengths[:, None])
        return forward(self.model, tokens[:, None], lengths[:, None] - 1, attend, keep=1)[:, 0]

    def _assign_slots(self, parent_slots: list[int]) -> None:
        """A row keeps its parent's slot if possible. Otherwise its cache is copied to a free slot."""
        row_count = len(parent_slots)
        free_slots = sorted(set(range(row_count)) - set(parent_slots))
        used_slots: set[int] = set()
        self.slots = []
        for parent_slot in parent_slots:
            slot = free_slots.pop() if parent_slot >= row_count or parent_slot in used_slots else parent_slot
            used_slots.add(slot)
            self.slots.append(slot)
        self.lengths = self.lengths[parent_slots][np.argsort(self.slots).tolist()]

        moves = [(source, target) for source, target in zip(parent_slots, self.slots) if source != target]
        if not moves:
            return
        sources, targets = torch.tensor(moves, device=self.model.device).T
        for layer, cache in self.suffix_cache.items():
            if row_count > cache.shape[1]:
                cache = self.suffix_cache[layer] = pad(cache, (0, 0, 0, 0, 0, 0, 0, row_count - cache.shape[1]))
            cache[:, targets, :, : self.widths[layer]] = cache[:, sources, :, : self.widths[layer]]

    def _append(self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None) -> torch.Tensor:
        """Write each row's new key and value, and return the part of `suffix_cache` that is in use."""
        cache, width, row_count = self.suffix_cache[layer], self.widths[layer], len(key)
        if width == cache.shape[3]:
            width = min(width, window or width)  # drops the tokens outside the sliding window
            growth = max(CACHE_GROWTH, width // 4)
            cache = self.suffix_cache[layer] = pad(cache[:, :row_count, :, -width:], (0, 0, 0, growth))
        cache[0, :row_count, :, width : width + 1], cache[1, :row_count, :, width : width + 1] = key, value
        self.widths[layer] = width + 1
        return cache[:, :row_count, :, : width + 1]

    def _attend(
        self,
        lengths: torch.Tensor,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        row_count, heads, _, channels = key.shape
        suffix_keys, suffix_values = self._append(layer, key, value, window)
        prefix_keys, prefix_values = self.prefix_cache[layer]
        width = suffix_keys.shape[2]
        if window not in self.masks:
            self.masks[window] = self._build_mask(lengths, window, width)

        grouped_query = query.reshape(row_count, heads, -1, channels) * scale  # by the key head that they share
        prefix_scores = torch.einsum("rhgc,htc->rhgt", grouped_query, prefix_keys)
        scores = torch.cat([prefix_scores, grouped_query @ suffix_keys.mT], dim=-1)
        weights = (scores + self.masks[window]).softmax(-1).to(suffix_values.dtype)
        prefix_weights, suffix_weights = weights.split([self.prefix_length, width], dim=-1)
        output = torch.einsum("rhgt,htc->rhgc", prefix_weights, prefix_values) + suffix_weights @ suffix_values
        return output.reshape(query.shape)

    def _build_mask(self, lengths: torch.Tensor, window: int | None, width: int) -> torch.Tensor:
        """Mask the padding around each row's suffix, and the tokens outside a sliding window."""
        device = lengths.device
        prefix_positions = torch.arange(self.prefix_length, device=device).expand(len(lengths), -1)
        suffix_positions = lengths + self.right_padding - width + torch.arange(width, device=device)
        suffix_positions = suffix_positions.masked_fill(suffix_positions < self.prefix_length, -1)
        positions = torch.cat([prefix_positions, suffix_positions], dim=1)
        visible = (positions >= 0) & (positions < lengths)
        if window is not None:
            visible &= positions >= lengths - window
        return torch.where(visible, 0.0, -torch.inf)[:, None, None]
