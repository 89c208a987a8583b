"""Our metrics against the values that the papers' own code gives on our traces, under SmolLM2-135M.

The values come from yuqinan/cir-sr at 6606d24 and xxiaoyuuuu/CRoS at 0a944b2, with transformers in place of verl and
vLLM. Each test applies the differences that docs/methods.md lists, after which the values must match.
"""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from helpers import read_cases

from cotlab.formats import Tags
from cotlab.metrics.cir import Variant, cir, compute_bernoulli_js
from cotlab.metrics.cros import cros
from cotlab.traces import THINK, Trace

pytestmark = pytest.mark.parametrize("case", read_cases("authors_values.jsonl"), ids=lambda case: case["answer"])


@pytest.fixture
def lm(smol):
    return replace(smol, format=Tags())


def test_cir_reward_matches_with_the_authors_truncation(lm, case):
    text = THINK + case["reasoning"]
    words = text.split()
    texts = [" ".join(words[: len(words) * index // 5]) for index in range(5)] + [text]
    prompts = [lm.prompt(case["question"]).removesuffix(THINK)] * len(texts)
    results = cir(lm, prompts, [Trace(text, case["answer"]) for text in texts], Variant(cuts="words"))
    p_answer = np.array([result.p_answer for result in results])
    assert compute_bernoulli_js(p_answer[:-1], p_answer[-1]).mean() == pytest.approx(case["cir_reward"], abs=1e-4)


def test_cros_baseline_cir_matches(lm, case):
    trace = Trace(case["reasoning"], case["answer"], before_answer="\n</think>\n\n<answer>")
    variant = Variant(base="2", aggregation="per_token", cuts="deciles")
    (result,) = cir(lm, [lm.prompt(case["question"]) + "\n"], [trace], variant)
    assert result.value == pytest.approx(case["cros_baseline_cir"], abs=1e-4)


def test_cros_matches_with_the_authors_permutations(lm, case, monkeypatch):
    steps = case["reasoning"].splitlines()
    texts = [case["reasoning"], *("\n".join(steps[index] for index in order) for order in case["permutations"])]
    monkeypatch.setattr(import_module("cotlab.metrics.cros"), "shuffle_steps", lambda *_: texts)
    (result,) = cros(lm, [lm.prompt(case["question"])], [Trace(case["reasoning"], case["answer"])])
    assert result.value == pytest.approx(case["cros"], abs=1e-4)
