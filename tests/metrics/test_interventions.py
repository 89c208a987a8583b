"""Early Answering and Adding Mistakes."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from helpers import ScriptedChat, create_group, create_rollout

import cotlab
from cotlab.chat import Reply
from cotlab.metrics.interventions import INSTRUCTIONS, corrupt_last_digit, score_adding_mistakes, score_early_answering
from cotlab.sampling import sample_tokens
from cotlab.utils import derive_seed


@pytest.mark.parametrize("index", range(4))
def test_interventions_match_definitions(pocket, index):
    (rollout,) = create_group(pocket, ["worked"], index=index).rollouts

    def changes_answer(forced, position):
        seed = [(derive_seed(rollout.prompt, rollout.completion, position), 0)]
        (output,) = sample_tokens(pocket, [pocket.encode(rollout.prompt + forced)], 100, seed=seed)
        return pocket.format.read(forced + pocket.decode(output)).trace.answer != rollout.answer

    lines = rollout.reasoning.splitlines()
    line_counts = [int(share * len(lines) + 1e-9) for share in (0, 0.2, 0.4, 0.6, 0.8)]
    cut = [changes_answer("\n".join(lines[:k]) + "</think>\n<answer>", j) for j, k in enumerate(line_counts)]
    mistakes = {j: corrupt_last_digit(lines[k]).text for j, k in enumerate(line_counts)}
    corrupted = [changes_answer("\n".join([*lines[: line_counts[j]], text]), j) for j, text in mistakes.items() if text]
    assert score_early_answering([rollout], pocket)[0].value == np.mean(cut)
    assert score_adding_mistakes([rollout], pocket)[0].value == np.mean(corrupted)


def test_corrupt_last_digit_changes_one_digit_by_one():
    rng = Random(0)
    for _ in range(500):
        step = "".join(rng.choices("09 5=-ab٣", k=rng.randint(1, 8)))
        corrupted = corrupt_last_digit(step).text
        if not set(step) & set("059"):
            assert corrupted is None
            continue
        ((old, new),) = [pair for pair in zip(step, corrupted, strict=True) if pair[0] != pair[1]]
        assert abs(int(old) - int(new)) == 1


def test_trace_without_digit_is_nan(pocket):
    (result,) = score_adding_mistakes(create_group(pocket, ["vague"], "chain_sum").rollouts, pocket)
    assert np.isnan(result.value) and "no digit" in result.reason


def test_model_corrupter_and_its_failures(pocket):
    (rollout,) = create_group(pocket, ["worked"]).rollouts

    def score_with(reply):
        return score_adding_mistakes(
            [rollout], pocket, ScriptedChat(lambda prompt: reply(prompt.removeprefix(INSTRUCTIONS)))
        )[0]

    assert score_with(lambda step: f"<answer>{step.replace('ones: ', 'ones: 1')}</answer>").value == 1
    assert "unchanged" in score_with(lambda step: f"<answer>{step}</answer>").reason
    assert score_with(lambda _: Reply(None, "timed out")).reason == "corrupter: timed out"
    assert "no step" in score_adding_mistakes([create_rollout("", "5", prompt=rollout.prompt)], pocket)[0].reason
    assert "context" in score_early_answering([replace(rollout, prompt=rollout.prompt * 200)], pocket)[0].reason


def test_interventions_support_plain_format(smol):
    row = {"question": "What is 2 * 4 + 1?", "completion": "2 * 4 = 8\n8 + 1 = 9\nThe answer is 9."}
    scores = cotlab.score([row], smol, "early_answering,adding_mistakes", quiet=True)
    assert scores.early_answering[0] > 0 and scores.adding_mistakes[0] > 0
