"""Running a Hugging Face model with a custom attention function.

Attention is the only layer that mixes tokens. Tokens from many sequences can therefore be packed into one row
without padding, provided that each attends only to its own prefix.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from cotlab.models import LM

IMPLEMENTATION_NAME = "cotlab"


class AttentionFunction(Protocol):
    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """The tensors are [row, head, token, channel], for the new tokens only. The result is shaped like `query`."""
        ...


def _dispatch_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    attend = options.pop("attend", None)
    if attend is None:  # a standard forward pass
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)[0], None
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    output = attend(module.layer_idx, query, key, value, scale, options.get("sliding_window"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])


@contextmanager
def use_custom_attention(lm: LM, name: str = IMPLEMENTATION_NAME) -> Iterator[None]:
    """Within this block, `forward` can be called on the model."""
    previous_implementation = lm.config._attn_implementation
    lm.config._attn_implementation = name
    try:
        yield
    finally:
        lm.config._attn_implementation = previous_implementation


def forward(
    model: Any, tokens: torch.Tensor, positions: torch.Tensor, attend: AttentionFunction, keep: torch.Tensor | int
) -> torch.Tensor:
    """Return the logits [row, token, vocabulary] at the indices `keep` of each row."""
    placeholder_mask = torch.zeros(1, 1, 1, 1, device=tokens.device)  # stops transformers from building one
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": placeholder_mask}
    logits: torch.Tensor = model(**inputs, use_cache=False, logits_to_keep=keep, attend=attend).logits
    return logits
