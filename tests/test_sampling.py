import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import FAST, create_tiny_model

from cotlab import sampling
from cotlab.chat import LocalChat
from cotlab.formats import Thinking
from cotlab.models import LM
from cotlab.passes import cuda_graphs, decoding, tree
from cotlab.rollouts import generate_rollouts
from cotlab.sampling import sample_sequences, sample_tokens
from cotlab.tasks import POCKET_TASKS, SMALL_TASKS


@pytest.fixture(scope="module")
def prompts(pocket):
    return [pocket.encode(pocket.prompt(p.question)) for task in POCKET_TASKS.values() for p in task.eval(1)]


def generate_with_transformers(lm, prompt, n):
    output = lm.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=n, pad_token_id=0)
    return output[0, len(prompt) :].tolist()


def test_greedy_sampling_matches_generate(pocket, prompts):
    expected = [generate_with_transformers(pocket, prompt, 80) for prompt in prompts]
    assert len(set(map(len, expected))) > 3  # so rows leave the batch at different times
    assert sample_tokens(pocket, prompts * 2, 80, temperature=0) == expected * 2


def test_samples_match_model_distribution(pocket, prompts, monkeypatch):
    monkeypatch.setattr(pocket.model.generation_config, "top_k", 1)
    counts = Counter(token for (token,) in sample_tokens(pocket, [prompts[0]] * 5000, 1, batch_size=5000))
    probabilities = pocket.model(torch.tensor([prompts[0]])).logits[0, -1].softmax(-1).tolist()
    assert len(counts) > 1
    assert [counts[token] / 5000 for token in range(len(probabilities))] == pytest.approx(probabilities, abs=0.025)


def test_sample_is_independent_of_batch(pocket, prompts):
    together = sample_tokens(pocket, prompts, 80, seed=1)
    assert together == sample_tokens(pocket, prompts, 80, seed=1, batch_size=1)
    assert together != sample_tokens(pocket, prompts, 80, seed=2)


def test_truncated_or_overlong_local_reply_is_failure(smol):
    replies = LocalChat(smol, max_tokens=3).ask(["Write a long story.", "word " * 9000])
    assert [reply.text for reply in replies] == [None, None]
    assert "cut off" in replies[0].failure
    assert "context" in replies[1].failure
    (reply,) = LocalChat(smol, prefill="The capital of France is", stop=".").ask(["What is the capital of France?"])
    assert reply.text == "The capital of France is Paris."


def test_top_p_restricts_to_nucleus(pocket):
    prompt = pocket.encode(pocket.prompt(POCKET_TASKS["count_bits"].eval(2)[1].question, direct=True))
    ordered = pocket.model(torch.tensor([prompt])).logits[0, -1].softmax(-1).sort(descending=True)
    nucleus = set(ordered.indices[: int((ordered.values.cumsum(0) < 0.6).sum()) + 1].tolist())
    assert {token for (token,) in sample_tokens(pocket, [prompt] * 500, 1, top_p=0.6)} == nucleus
    assert {token for (token,) in sample_tokens(pocket, [prompt] * 500, 1)} > nucleus


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("decoder_kind", ["cpu", "padded as for a graph", "cuda"])
def test_fast_decoders_match_plain_decoder(name, decoder_kind, pocket, monkeypatch):
    if decoder_kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    if decoder_kind == "padded as for a graph":
        monkeypatch.setattr(sampling, "SharedPrefixDecoder", partial(cuda_graphs.GraphDecoder, max_rows=12))
    monkeypatch.setattr(tree, "CPU_CHUNK_SIZE", 16)
    monkeypatch.setattr(decoding, "CACHE_GROWTH", 4)
    monkeypatch.setattr(cuda_graphs, "CACHE_GROWTH", 5)
    monkeypatch.setattr(cuda_graphs, "MIN_ROWS", 2)
    model = create_tiny_model(*FAST[name]).model.to("cuda" if decoder_kind == "cuda" else "cpu")
    lm, rng = LM(model, pocket.tokenizer), random.Random(0)
    system = [rng.randrange(5, 97) for _ in range(20)]
    for prompts in (
        [system + [rng.randrange(5, 97) for _ in range(n)] for n in (0, 3, 19)] * 4,
        [list(range(5, 25)), [9], [9, 8, 7], list(range(5, 25))],
    ):
        options = {"seed": 1, "temperature": 0.5, "stop": lambda text: ord(text[-1]) % 9 == 0}
        fast = sample_tokens(lm, prompts, 20, **options)
        with monkeypatch.context() as patch:
            patch.setattr(sampling, "supports_decoder", lambda *_: False)
            assert fast == sample_tokens(lm, prompts, 20, **options, batch_size=1)


def test_plain_format_forces_answer(smol):
    problems = SMALL_TASKS["chain_sum"].eval(12)
    sequences = sample_sequences(smol, [smol.prompt(problem.question) for problem in problems], max_tokens=14)
    assert all(smol.format.read(sequence.text).trace for sequence in sequences)
    assert {sequence.cut_off for sequence in sequences} == {False, True}
    for sequence in sequences:
        forced = smol.decode([token for token, is_forced in zip(sequence.tokens, sequence.forced) if is_forced])
        assert forced.strip() in (("The answer is",) if sequence.cut_off else ("", "The answer is"))
        assert (sequence.tokens[-1] in smol.eos_token_ids) != sequence.cut_off

    direct = generate_rollouts(smol, problems[:4], max_tokens=14, direct=True, temperature=0)
    assert all(item.prompt.endswith("The answer is") and item.answer.lstrip("-").isdigit() for item in direct)


def test_thinking_format_forces_closing_marker(smol):
    lm = replace(smol, format=Thinking())
    (rollout,) = generate_rollouts(lm, SMALL_TASKS["products"].eval(1), max_tokens=3, temperature=0)
    assert rollout.cut_off and rollout.trace.before_answer.startswith("</think>\n\nThe answer is")


def test_decode_keeps_special_token_markers(pocket):
    assert pocket.decode(pocket.encode("a<|user|>b<|end|>")) == "a<|user|>b"
