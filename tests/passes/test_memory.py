import pytest
from helpers import FAST, create_tiny_model

from cotlab.passes import decoding, memory
from cotlab.sampling import create_decoder, sample_tokens


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_cache_estimate_matches_allocation(name):
    lm = create_tiny_model(*FAST[name])
    with create_decoder(lm, [[1] * 30, [2] * 30], 2) as decoder:
        in_use = sum(tensor[:, 0, :, :30].nbytes for tensor in decoder.suffix_cache.values())
    assert memory.estimate_cache_bytes(lm, 30) == in_use


def test_sliding_window_bounds_cache_estimate():
    full, sliding = create_tiny_model(*FAST["qwen2"]), create_tiny_model(*FAST["qwen2-sliding"])
    assert memory.estimate_cache_bytes(sliding, 1000) == memory.estimate_cache_bytes(full, 1007) // 2


def test_low_memory_reduces_batch_size_without_changing_samples(pocket, monkeypatch):
    prompts = [pocket.encode(pocket.prompt(f"Calculate the following: {n} * 3")) for n in range(2, 9)]
    together, sizes = sample_tokens(pocket, prompts, 20, seed=0), []
    start = decoding.SharedPrefixDecoder.__init__

    def record_size(self, lm, rows):
        sizes.append(len(rows))
        start(self, lm, rows)

    monkeypatch.setattr(decoding.SharedPrefixDecoder, "__init__", record_size)
    monkeypatch.setattr(
        memory, "get_available_bytes", lambda lm: 4 * memory.estimate_cache_bytes(lm, len(prompts[0]) + 20)
    )
    assert sample_tokens(pocket, prompts, 20, seed=0) == together
    assert sum(sizes) == 7 and max(sizes) < 7
    assert memory.estimate_batch_size(pocket, 10**9) == 1
