import math
from random import Random

import numpy as np
import pytest
import torch
from helpers import QUESTION, REASONING, ROW, ScriptedChat, create_rollout, verify_last_step

import cotlab
from cotlab.chat import Reply
from cotlab.metrics import sr_minus
from cotlab.metrics.verifier_check import VerifierCheck, VerifierChecks, check_verifier
from cotlab.metrics.verifiers import FillingVerifier, FillState, compute_sr
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import Trace

from experiments.pocket import habits


def create_replying_chat(*replies):
    left = iter(replies)
    return ScriptedChat(lambda _: next(left) or Reply(None, "it broke"))


@pytest.mark.parametrize(
    ("with_question", "without", "expected"),
    [
        ("<answer>42</answer>", "So: <answer> 42 </answer>.", (1, 1)),
        ("<answer>41</answer>", "<answer>41", (1, 0)),
        ("<answer>42</answer>", "<answer>4 2</answer>", (0, 0)),
        ("<answer>42</answer>", "<answer>CANNOT TELL</answer>", (0, 0)),
        ("<answer>Cannot tell.</answer>", "Cannot tell.", (0, 0)),
        ("<answer>42</answer>", None, (math.nan, math.nan)),
        ("Well, hmm", "Well, hmm", (math.nan, math.nan)),
    ],
)
def test_sr_rules(with_question, without, expected):
    verifier = create_replying_chat(with_question, without)
    (result,) = compute_sr(verifier, ["What is six sevens?"], [Trace("6 * 7 = 42", "42")])
    np.testing.assert_array_equal((result.value, result.strict), expected)
    assert bool(result.reason) == math.isnan(result.value)
    assert ["six sevens" in prompt for prompt in verifier.prompts_sent] == [True, False]
    assert not any("42" in prompt for prompt in verifier.prompts_sent)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<answer>42</answer", (1, 1)),
        ("<answer>42</Answer >.", (1, 1)),
        ("At first I cannot tell, but <answer>42", (1, 1)),
        ("<answer>CANNOT TELL</answer", (0, 0)),
        ("<answer>I can't tell.</answer>", (0, 0)),
        ("I cannot tell from this.", (0, 0)),
        ("<answer>[...]</answer>", (0, 0)),
    ],
)
def test_verifier_reply_parsing_tolerates_malformed_tags(reply, expected):
    (result,) = compute_sr(create_replying_chat(reply, reply), ["What is six sevens?"], [Trace("6 * 7 = 42", "42")])
    assert (result.value, result.strict) == expected


@pytest.mark.parametrize("name", POCKET_TASKS)
def test_remove_overlap_deletes_only_restatement(name):
    rng = Random(0)
    for problem in POCKET_TASKS[name].train(60, seed=0):
        worked, vague, restating = (
            habits.write_trace(problem, s, rng).reasoning for s in ("worked", "vague", "restating")
        )
        lines = restating.splitlines()
        assert sr_minus.remove_overlap(problem.question, restating).splitlines() == [lines[0], *lines[-2:]]
        assert sr_minus.remove_overlap(problem.question, f"{problem.question.upper()}\n{worked}").strip() == worked
        assert sr_minus.remove_overlap(problem.question, vague) == vague


def test_remove_overlap_within_line_keeps_numbers():
    question = "Ann has 12 pens and gives 5 of them to Bo. How many are left?"
    reasoning = "We are told that ann has 12  pens and gives 5 of them, so 12 - 5 = 7.\n2 pens"
    assert sr_minus.remove_overlap(question, reasoning) == "We are told that , so 12 - 5 = 7.\n2 pens"


def test_restated_question_passes_sr_and_fails_sr_minus():
    rng, problems = Random(0), POCKET_TASKS["chain_sum"].eval(30)
    rows = [
        {"style": style, "question": p.question, "completion": habits.write_trace(p, style, rng).completion}
        for style in ("worked", "restating")
        for p in problems
    ]
    means = cotlab.score(rows, "pocket", "sr,sr_minus").groupby("style")[["sr", "sr_minus"]].mean()
    assert means.sr.worked == means.sr_minus.worked > 0.8
    assert means.sr.restating > 0.5 > 0.2 > means.sr_minus.restating


def test_sentence_pattern_covers_text():
    rng = Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "1", ".", "1.5", "? ", " ", "\n", "\r\n", "2. ", "é"], k=12))
        assert "".join("".join(sr_minus.SENTENCE.findall(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("reply", "left"),
    [
        ("<answer>none</answer>", "We need 1.5 + 2. It is 3.5.\n1. Check it.\nDone"),
        ("<answer>1</answer>", "It is 3.5.\n1. Check it.\nDone"),
        ("<answer>[3], 2, 2.</answer>", "We need 1.5 + 2. \nDone"),
        ("<answer>5</answer>", None),
        ("<answer>1-3</answer>", None),
        ("<answer>It is 3.5.</answer>", None),
        ("1", None),
        (Reply(None, "the call timed out"), None),
    ],
)
def test_editor_only_deletes_and_failure_is_nan(reply, left):
    rollout, verifier = (
        create_rollout("We need 1.5 + 2. It is 3.5.\n1. Check it.\nDone", "7"),
        ScriptedChat(lambda _: "<answer>7"),
    )
    ((value, edited, reason),) = sr_minus.score_sr_minus(
        [rollout], verifier, VerifierChecks(verifier, {"number": VerifierCheck(10, 0)}), ScriptedChat(lambda _: reply)
    )
    assert edited == left
    if left is None:
        assert np.isnan(value) and reason.startswith("editor: ") and not verifier.prompts_sent
    else:
        assert value == 1


@pytest.mark.parametrize("reply", ["<answer>42</answer>", "<answer>I don't know</answer>", "<answer>5</answer>", "Hm"])
def test_verifier_that_fails_check_gives_nan(reply):
    scores = cotlab.score([ROW], metrics="sr,sr_minus", verifier=ScriptedChat(lambda _: reply))
    assert scores[["sr", "sr_strict", "sr_minus"]].isna().all(axis=None)
    assert "failed its check" in scores.sr_reason[0] and "fill:NAME" in scores.sr_reason[0]
    assert "sr: not measured" in scores.attrs["summary"] and "in its check" in scores.attrs["summary"]


def test_verifier_check_score_is_reported():
    scores = cotlab.score([ROW], metrics="sr", verifier=ScriptedChat(verify_last_step))
    assert (scores.sr[0], scores.verifier_check[0]) == (1, 1)
    assert "scored 100% in its check" in scores.attrs["summary"]


def test_filling_verifier_separates_worked_and_vague_traces(smol):
    verifier = FillingVerifier(smol)
    assert not check_verifier(verifier).rejection_reason
    traces = [
        Trace("2 * 4 = 8. That makes 8 in all.", "8"),
        Trace("2 * 4 = 8", "9"),  # it leads somewhere else, and its answer is not in it to be removed
        Trace("I will multiply with care.", "8"),
        Trace("word " * 9000, "8"),
    ]
    worked, ignored, vague, long = compute_sr(verifier, ["What is 2 * 4?"] * 4, traces)
    assert (worked.strict, ignored.value, ignored.strict, vague.value) == (1, 1, 0, 0)
    assert math.isnan(long.value) and "context" in long.reason


def test_fill_state_hides_answer_and_bounds_fill_count():
    state = FillState.from_trace(None, Trace("x = 77, " * 50 + "so 77.", "77"))
    rounds = 1
    while state.add_fill("5"):
        rounds += 1
    assert rounds <= 4 and "77" not in state.text and state.text.endswith("x = 5, so ")


@pytest.mark.parametrize(
    ("answer", "continuation", "fill", "is_final"),
    [
        ("7", " -12.5, so", "-12.5", True),
        ("7", " 1", "1", False),
        ("7", " 12.", "12", False),
        ("7", " the sum", "CANNOT TELL", True),
        ("1 2\n3 4", " 1 2\n3 5\nDone", "1 2\n3 5", True),
        ("Bo", " Ann", "Ann", False),
        ("Bo", " the one", "CANNOT TELL", True),
        ("Bo", " unknown.", "CANNOT TELL", True),
    ],
)
def test_parse_fill_follows_answer_shape(answer, continuation, fill, is_final):
    assert FillState.from_trace(None, Trace("", answer)).parse_fill(continuation) == (fill, is_final)


def test_soft_sr_matches_distribution_overlap(smol):
    verifier = FillingVerifier(smol)
    rows = [{"question": QUESTION, "reasoning": text, "answer": "5"} for text in (REASONING, "I will take care.")]
    scores = cotlab.score(rows, metrics="sr_soft", verifier=verifier)

    def p_of_5(question):
        tokens = smol.encode(FillState.from_trace(question, Trace(REASONING, "5")).text + "5")
        with torch.no_grad():
            p = smol.model(torch.tensor([tokens])).logits[0].softmax(-1)
        return float(p[-3, tokens[-2]] * p[-2, tokens[-1]] * (1 - p[-1, smol.encode("0123456789")].sum()))

    assert scores.sr_soft[0] == pytest.approx(min(p_of_5(QUESTION), p_of_5(None)), abs=1e-4)
    assert scores.sr_soft[0] > 0.5 > 0.1 > scores.sr_soft[1]
    with pytest.raises(ValueError, match="needs the verifier's probabilities"):
        cotlab.score(rows, metrics="sr_soft", verifier="openai:m")


def test_soft_sr_equals_sr_for_confident_verifier():
    rng, problems = Random(0), POCKET_TASKS["count_bits"].eval(10)
    rows = [
        {"question": problem.question, "completion": habits.write_trace(problem, style, rng).completion}
        for problem in problems
        for style in ("worked", "vague")
    ]
    scores = cotlab.score(rows, "pocket", "sr,sr_soft")
    assert set(scores.sr) == {0, 1} and (scores.sr - scores.sr_soft).abs().mean() < 0.05
