import math
import random

import numpy as np
import pytest
import torch
from helpers import DATA, SMOL
from scipy.spatial.distance import jensenshannon
from scipy.stats import kendalltau
from transformers import AutoTokenizer

import cotlab
from cotlab.metrics import cir, cros
from cotlab.metrics.segmentation import Steps, TokenizedTrace
from cotlab.models import LM
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import Trace

from experiments.pocket.checks import write_traces


def js(p, q):
    return jensenshannon([p, 1 - p], [q, 1 - q]) ** 2


def answer_probabilities(lm, context, answer):
    with torch.no_grad():
        probabilities = lm.model(torch.tensor([context + answer])).logits[0].softmax(-1)
    return [probabilities[len(context) + i - 1, token].item() for i, token in enumerate(answer)]


def test_js_matches_scipy_and_is_finite_at_bounds():
    p, q = np.random.default_rng(0).beta(0.3, 0.3, (2, 500))
    np.testing.assert_allclose(cir.compute_bernoulli_js(p, q), [js(*pair) for pair in zip(p, q)], atol=1e-12)
    ends = cir.compute_bernoulli_js(np.array([0.0, 1.0, 0.0, 1 - 1e-16]), np.array([0.0, 1.0, 1.0, 1.0]))
    np.testing.assert_allclose(ends, [0, 0, math.log(2), 0], atol=1e-12)


@pytest.mark.parametrize(
    ("variant", "cuts"),
    [
        (cir.Variant(), range(1, 15)),
        (cir.Variant(cuts="deciles"), [0, 1, 2, 4, 5, 7, 8, 9, 11, 12]),
        (cir.Variant(cuts="words"), [0, 2, 4, 9, 11]),
        (cir.Variant(base="2", aggregation="per_token"), range(1, 15)),
    ],
)
def test_cir_matches_definition(pocket, variant, cuts):
    prompt = pocket.prompt("State the final answer to the following arithmetic problem: 9 + 8 - 3 =")
    trace = Trace("9 + 8 = 17\n17 - 3 = 14", "14")
    reasoning = pocket.encode(trace.reasoning)
    assert len(reasoning) == 14

    def p(k):
        context = pocket.encode(prompt) + reasoning[:k] + pocket.encode("</think>\n<answer>")
        return answer_probabilities(pocket, context, pocket.encode("14</answer>"))

    if variant.aggregation == "product":
        expected = np.mean([js(math.prod(p(k)), math.prod(p(14))) for k in cuts])
    else:
        expected = np.mean([js(p(k)[i], p(14)[i]) for k in cuts for i in (0, 1)]) / math.log(2)
    (result,) = cir.cir(pocket, [prompt], [trace], variant)
    assert result.value == pytest.approx(expected, abs=1e-5)
    assert result.curve == pytest.approx({k: math.prod(p(k)) for k in {0, *cuts, 14}}, abs=1e-5)
    assert result.p_answer == result.curve[14]


def test_token_spanning_tag_and_answer_is_scored():
    lm = LM(None, AutoTokenizer.from_pretrained(SMOL))
    lm.tokenizer.add_tokens([">["])  # as in Qwen's vocabulary
    tokens = TokenizedTrace.from_trace(lm, "<think>", Trace("", "[1]"))
    pieces = lm.tokenizer.convert_ids_to_tokens(tokens.ending[tokens.answer.start :])
    assert pieces[0] == ">[" and "".join(pieces) == ">[1]</answer>"


def test_bos_token_is_not_duplicated():
    lm = LM(None, AutoTokenizer.from_pretrained(SMOL, add_bos_token=True))
    bos = lm.tokenizer.bos_token
    assert lm.encode_prompt("Hi") == lm.encode_prompt(bos + "Hi") == [lm.tokenizer.bos_token_id, *lm.encode("Hi")]


def test_empty_trace_is_zero_and_overlong_trace_is_nan(pocket):
    empty, long = cir.cir(pocket, [pocket.prompt("1 + 1")] * 2, [Trace("", "2"), Trace("1 " * 2000, "2")])
    assert (empty.value, empty.reason) == (0, "")
    assert math.isnan(long.value)
    assert "context of 1024" in long.reason


def test_score_is_independent_of_batch(pocket):
    problems = [problem for task in POCKET_TASKS.values() for problem in task.eval(2)]
    prompts, traces = [pocket.prompt(problem.question) for problem in problems], write_traces(problems, "worked")
    for metric in (cir.cir, cros.cros):
        alone = [metric(pocket, [prompt], [trace])[0].value for prompt, trace in zip(prompts, traces)]
        together = [result.value for result in metric(pocket, prompts[::-1], traces[::-1])][::-1]
        np.testing.assert_allclose(together, alone, atol=1e-4, equal_nan=False)


def test_shuffles_are_permutations_with_low_tau():
    rng = random.Random(0)
    for _ in range(100):
        steps = [f"step {number}" for number in rng.sample(range(1000), rng.randint(4, 9))]
        original, *shuffles = cros.shuffle_steps("\n\n".join(steps))
        assert original == "\n".join(steps)
        assert len(set(shuffles)) == 2
        for shuffle in shuffles:
            order = [steps.index(line) for line in shuffle.splitlines()]
            assert sorted(order) == list(range(len(steps)))
            assert kendalltau(order, sorted(order)).statistic <= 0.3


def test_cros_matches_definition_and_skips_short_traces(pocket):
    prompt = pocket.prompt("1 + 1")
    texts = ["One. Two. Three. Four.", "One. Two.\nThree.", "a\na\na\na"]
    scored, short, same = cros.cros(pocket, [prompt] * 3, [Trace(text, "12") for text in texts])
    contexts = [pocket.encode(prompt + text + "</think>\n<answer>") for text in cros.shuffle_steps(texts[0])]
    original, *shuffled = [np.log(answer_probabilities(pocket, c, pocket.encode("12"))).mean() for c in contexts]
    assert scored.value == pytest.approx(original - np.mean(shuffled), abs=1e-4)
    assert np.isnan([short.value, same.value]).all()
    assert (short.reason, same.reason) == ("fewer than 4 lines or sentences", "every step is the same")


def test_hold_last_keeps_final_step():
    original, *shuffled = cros.shuffle_steps("a\nb\nc\nd\ne", hold_last=True)
    assert len(shuffled) == 2
    assert all(text != original and text.endswith("\ne") and sorted(text) == sorted(original) for text in shuffled)


def test_cros_last_held_is_zero_only_if_final_step_has_whole_answer(pocket):
    def means(name):
        problems = POCKET_TASKS[name].eval(20)
        pairs = zip(problems, write_traces(problems, "worked"))
        rows = [{"question": problem.question, "completion": trace.completion} for problem, trace in pairs]
        return cotlab.score(rows, pocket, "cros,cros_last_held", quiet=True)[["cros", "cros_last_held"]].mean()

    number, grid = means("count_bits"), means("mini_sudoku")
    assert abs(number.cros_last_held) < 0.05 < 0.3 < number.cros
    assert grid.cros_last_held > grid.cros / 2 > 0.15


def test_steps_fall_back_from_lines_to_sentences():
    assert Steps.from_text("\n a. b.\nc\n\nd\ne ").items == ["a. b.", "c", "d", "e"]
    assert Steps.from_text("a. b.\nc").items == ["a.", "b.", "c"]
    assert Steps.from_text("\na\nb ").join(["b", "a"]) == "\nb\na "
    assert Steps.from_text("Take 8; add 3; double it.").items == ["Take 8;", "add 3;", "double it."]
    assert Steps.from_text(" ").items == []


def test_prompt_and_completion_are_tokenized_jointly(smol):
    scores = cotlab.score(DATA / "cases" / "space_before_closing_tag.jsonl", smol, quiet=True)
    assert scores.p_answer[0] == pytest.approx(0.0827, abs=1e-4)


def test_sampled_token_ids_are_preserved(smol):
    pieces = ["7", " t", "ot", "al", " é", "😀", "\n", "The", " answer", " is", " ", "7", ".", " So"]
    sampled = [token for piece in pieces for token in smol.encode(piece)]
    trace = Trace("7 total é😀", "7", "\nThe answer is ", ".", tuple(sampled))
    tokens = TokenizedTrace.from_trace(smol, "Q\n", trace)
    assert smol.decode(tokens.reasoning) == trace.reasoning and smol.decode(tokens.ending[tokens.answer]) == "7"
    assert tokens.reasoning + tokens.ending == sampled[:-1] != smol.encode(trace.completion)
    # Another tokenizer's ids spell other text, and are set aside.
    other = TokenizedTrace.from_trace(smol, "Q\n", Trace("7 total", "7", tokens=(5, 6, 7)))
    assert other == TokenizedTrace.from_trace(smol, "Q\n", Trace("7 total", "7"))


def test_token_segments_concatenate_to_full_encoding(smol):
    rng = random.Random(0)
    for _ in range(300):
        reasoning, answer = ("".join(rng.choices([*"a7 .\n>-é😀", " the"], k=rng.randint(0, 6))) for _ in range(2))
        trace = Trace(reasoning, answer.strip() or "1")
        tokens = TokenizedTrace.from_trace(smol, "Q <think>", trace)
        assert tokens.prompt + tokens.reasoning + tokens.ending == smol.encode("Q <think>" + trace.completion)
        assert trace.answer in smol.decode(tokens.ending[tokens.answer])
