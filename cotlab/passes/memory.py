"""Batch sizes that fit in memory, for sampling and for training."""

import math

import psutil
import torch

from cotlab.models import LM
from cotlab.passes.probe import get_probe

MAX_CPU_ROWS, MAX_GPU_ROWS = 320, 2048  # larger batches are no faster
CPU_MEMORY_FRACTION, GPU_MEMORY_FRACTION = 0.4, 0.85  # on a CPU, other workers share the memory
CACHE_HEADROOM = 1.3  # the KV cache grows by a quarter at a time, and one layer is copied when it does
BYTES_PER_LOGIT = 40  # the logits, their probabilities and the cumulative sums
CPU_BACKWARD_BYTES = 4 * 2**30  # a constant, so that a run's rounding does not depend on the free memory


def get_max_rows(lm: LM) -> int:
    return MAX_GPU_ROWS if lm.model.device.type == "cuda" else MAX_CPU_ROWS


def estimate_batch_size(lm: LM, token_count: int) -> int:
    """Return how many rows of `token_count` unshared tokens can be sampled at once. It is at least 1."""
    row_bytes = CACHE_HEADROOM * estimate_cache_bytes(lm, token_count) + BYTES_PER_LOGIT * lm.config.vocab_size
    return max(1, min(get_max_rows(lm), int(get_available_bytes(lm) // row_bytes)))


def get_max_backward_tokens(lm: LM) -> float:
    """Return the token limit of one backward pass. A GPU recomputes activations, so `train_batch` suffices there."""
    if lm.model.device.type != "cpu":
        return math.inf
    config = lm.config
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = config.num_hidden_layers * (12 * config.hidden_size + 8 * intermediate_size) + 4 * config.vocab_size
    return float(CPU_BACKWARD_BYTES / (4 * activations))


def estimate_cache_bytes(lm: LM, token_count: int) -> int:
    """Return the size of one row's KV cache. A sliding-window layer stores at most its window."""
    probe = get_probe(lm)
    upper_bound = [(2 * lm.config.hidden_size, None)] * lm.config.num_hidden_layers
    layers = probe.cache_layers if probe.supports_tree else upper_bound
    return sum(size * min(token_count, window or token_count) for size, window in layers) * lm.cache_dtype.itemsize


def get_available_bytes(lm: LM) -> float:
    device = lm.model.device
    if device.type != "cuda":
        return float(CPU_MEMORY_FRACTION * psutil.virtual_memory().available)
    reserved_but_free = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    autocast_copy = 2 * lm.model.num_parameters() if lm.bf16 else 0
    return GPU_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + reserved_but_free - autocast_copy)
