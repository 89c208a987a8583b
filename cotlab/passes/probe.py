"""Deciding whether a model can take the fast paths, by comparing them with standard passes on a few tokens.

A model fails if it mixes tokens outside attention, ignores position ids, or changes attention in a way that
`cotlab.passes.attention` does not reproduce. It then takes the standard path, which is slower.
"""

import logging
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from cotlab.models import LM
from cotlab.passes.attention import use_custom_attention
from cotlab.passes.decoding import SharedPrefixDecoder
from cotlab.passes.tree import PrefixTree, TreePass

logger = logging.getLogger(__name__)

INSPECTION_NAME = "cotlab_inspection"
SEQUENCES = ([11, 12, 13, 14, 15, 16, 17], [11, 12, 21, 22, 23, 24, 25])  # they branch after two tokens
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-4, 5e-2  # of the logits' relative error, in fp32 and in fewer bits


def _create_tagged_mask(local_size: int | None = None, **options: Any) -> Any:
    """Record the window that the model's mask applies, since a short probe would not reach its edge."""
    mask = AttentionMaskInterface()["sdpa"](local_size=local_size, **options | {"allow_is_causal_skip": False})
    mask.window = local_size
    return mask


def _inspect_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    window = options.get("sliding_window")
    if mask.window != window:
        raise NotImplementedError(f"the mask has window={mask.window}, and attention has sliding_window={window}")
    options.pop("cache_layers").append((key[0, :, 0].numel() + value[0, :, 0].numel(), window))
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)


AttentionInterface.register(INSPECTION_NAME, _inspect_attention)
AttentionMaskInterface.register(INSPECTION_NAME, _create_tagged_mask)


class Probe:
    """One model's results, each computed on first use."""

    def __init__(self, model: Any) -> None:
        self.lm = LM(proxy(model), None)  # a weak reference, since the model is this probe's key in `_PROBES`
        self.cache_layers: list[tuple[int, int | None]] = []  # each layer's KV values for a token, and its window

    @cached_property
    def supports_tree(self) -> bool:
        def compute_logits() -> torch.Tensor:
            with use_custom_attention(self.lm, INSPECTION_NAME):
                tokens = torch.tensor([SEQUENCES[0][:2]], device=self.lm.model.device)
                self.lm.model(input_ids=tokens, use_cache=False, logits_to_keep=1, cache_layers=self.cache_layers)
            tree = PrefixTree()
            last_nodes = [tree.add(sequence)[-1] for sequence in SEQUENCES]
            layout = tree.flatten()
            with use_custom_attention(self.lm):
                chunks = TreePass(self.lm, layout).compute_logits(np.sort(layout.indices[last_nodes]))
                return torch.cat([logits for _, logits in chunks])

        return self._matches_standard_pass(compute_logits)

    @cached_property
    def supports_decoder(self) -> bool:
        def compute_logits() -> torch.Tensor:
            with use_custom_attention(self.lm):
                decoder = SharedPrefixDecoder(self.lm, [sequence[:-1] for sequence in SEQUENCES])
                decoder.extend([0, 1], [sequence[-1] for sequence in SEQUENCES])
                return decoder.logits

        is_on_one_device = len({weight.device for weight in self.lm.model.parameters()}) == 1
        return is_on_one_device and self.supports_tree and self._matches_standard_pass(compute_logits)

    @cached_property
    def supports_graph(self) -> bool:
        """A CUDA graph cannot capture a pass that waits for a value, as expert routing or a dynamic RoPE may."""
        if self.lm.model.device.type != "cuda":
            return False
        inputs = torch.tensor([[SEQUENCES[0][-1]], [len(SEQUENCES[0])]], device=self.lm.model.device)
        with self.lm.inference_mode(), use_custom_attention(self.lm), warnings.catch_warnings(action="ignore"):
            decoder = SharedPrefixDecoder(self.lm, [SEQUENCES[0][:-1]])
            torch.cuda.set_sync_debug_mode("error")
            try:
                decoder._forward(*inputs)
            except RuntimeError:
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return True

    @cached_property
    def _expected_logits(self) -> torch.Tensor:
        tokens = torch.tensor(SEQUENCES, device=self.lm.model.device)
        logits: torch.Tensor = self.lm.model(input_ids=tokens, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1].float()

    def _matches_standard_pass(self, compute_logits: Callable[[], torch.Tensor]) -> bool:
        with self.lm.inference_mode(), torch.autocast(self.lm.model.device.type, enabled=False):
            expected = self._expected_logits
            try:
                error = (compute_logits().float() - expected).norm() / (expected - expected.mean()).norm()
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # an architecture can reject the fast path with any exception
                logger.debug(f"{self.lm.config.model_type} takes the standard path: {failure!r}")
                return False
        is_exact = self.lm.model.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
        return bool(error < (EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE))


_PROBES: WeakKeyDictionary[Any, Probe] = WeakKeyDictionary()


def get_probe(lm: LM) -> Probe:
    if lm.model not in _PROBES:
        _PROBES[lm.model] = Probe(lm.model)
    return _PROBES[lm.model]


def rescales_positions(lm: LM, token_count: int) -> bool:
    """Return whether LongRoPE changes its frequencies within `token_count` tokens, which invalidates earlier keys."""
    rope = getattr(lm.config, "rope_parameters", None) or {}
    return bool(rope.get("rope_type") == "longrope" and token_count > rope["original_max_position_embeddings"])


def supports_tree(lm: LM, token_count: int) -> bool:
    """Return whether sequences of up to `token_count` tokens can be scored as a prefix tree."""
    return not rescales_positions(lm, token_count) and get_probe(lm).supports_tree


def supports_decoder(lm: LM, token_count: int) -> bool:
    return not rescales_positions(lm, token_count) and get_probe(lm).supports_decoder
