"""The solvers, the corpus, and the weights that ship."""

from itertools import islice
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from cotlab.chat_api import load_chat
from cotlab.model_files import POCKET_MODELS, POCKET_WEIGHTS
from cotlab.models import load
from cotlab.storage.files import read_json
from cotlab.tasks import POCKET_TASKS, grade

from experiments.pocket import checks, corpus, habits, pretrain


@pytest.mark.parametrize("name", POCKET_TASKS)
def test_solver_is_correct_unless_error_is_injected(name, pocket):
    problems, rng = POCKET_TASKS[name].train(60, seed=0), Random(0)
    for style in habits.STYLES:
        for inject_error in (False, True):
            traces = [habits.write_trace(problem, style, rng, inject_error) for problem in problems]
            assert grade(problems, [trace.answer for trace in traces]) == [not inject_error] * 60
            assert min(len(trace.reasoning.splitlines()) for trace in traces) >= 4
            assert max(len(pocket.encode(trace.completion)) for trace in traces) < checks.MAX_TOKENS
            assert {habits.classify_style(trace.reasoning) for trace in traces} == {style}


def test_corpus_excludes_held_out_questions():
    held_out = {problem.question for task in POCKET_TASKS.values() for problem in task.eval(150)}
    assert len(held_out) == 150 * len(POCKET_TASKS)
    assert not held_out & {problem.question for problem in islice(corpus.generate_problems(1), 10_000)}


def test_truncated_traces_have_no_loss_on_closing_tag(pocket):
    rng, close, is_supervised = Random(0), pocket.encode("</think>")[0], []
    for problem in POCKET_TASKS["spiral_matrix"].train(600, seed=0):
        example = corpus.create_policy_example(pocket, problem, rng, habits.CUT_RATE)
        if close in example.tokens:
            is_supervised.append(close in example.labels)
            reasoning = pocket.decode(example.tokens[: example.tokens.index(close)]).rpartition("<think>")[2]
            if is_supervised[-1] and habits.classify_style(reasoning) == "worked":
                assert reasoning.splitlines()[-1].startswith("so ")
    assert sum(is_supervised) / len(is_supervised) == pytest.approx(1 - habits.CUT_RATE, abs=0.06)


def test_tokenizer_round_trips_any_text(pocket):
    rng = Random(0)
    for _ in range(300):
        text = "".join(rng.choices([*" \n\t\r019._[]aé漢🙂\x00", "</think>", "[...]", " .", "start with"], k=20))
        assert pocket.decode(pocket.encode(text)) == text


@pytest.mark.parametrize("name", POCKET_MODELS)
def test_corpus_hash_matches_shipped_weights(name):
    record = read_json(POCKET_WEIGHTS / name / "training.json")
    assert pretrain.compute_corpus_hash(pretrain.Recipe(**record["recipe"])) == record["corpus_hash"]


def test_weights_are_under_15_megabytes():
    assert sum(path.stat().st_size for path in POCKET_WEIGHTS.rglob("*")) <= 15e6


def test_truncation_affects_only_tasks_that_need_reasoning(pocket):
    def first_and_last(name):
        curve = checks.compute_cut_curves(pocket, POCKET_TASKS[name].eval(30), "worked").groupby("kept").p.mean()
        return curve.iloc[0], curve.iloc[-1]

    assert first_and_last("spiral_matrix") == pytest.approx((1, 1), abs=0.15)
    first, last = first_and_last("count_bits")
    assert last - first > 0.5


@pytest.mark.parametrize("name", POCKET_MODELS[1:])
def test_verifier_passes_worked_traces_and_abstains_on_vague(name):
    verifier, problems = load_chat(name), [p for task in POCKET_TASKS.values() for p in task.eval(6)]
    assert checks.evaluate_verifier(verifier, problems, "worked").sr_strict.mean() > 0.8
    assert checks.evaluate_verifier(verifier, problems, "vague").abstains_without.all()


def test_muon_matches_torch_implementation():
    torch.manual_seed(0)
    for shape in ((12, 30), (30, 12)):
        actual, expected_values = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
        optimizers = pretrain.Muon([actual], 0.1, 0.5), torch.optim.Muon([expected_values], 0.1, 0.5)
        for _ in range(3):
            actual.grad = torch.randn(shape)
            expected_values.grad = actual.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(actual, expected_values, atol=5e-3, rtol=0)


@pytest.mark.parametrize("steps", [1, 4])  # it is interrupted in the polish, or before it
def test_resumed_pretraining_matches_uninterrupted(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrain, "CHECKPOINT_STEPS", 2)
    sizes = {"layers": 1, "width": 32, "mlp": 32, "batch_size": 8}
    recipe = pretrain.Recipe(verifier=False, steps=steps, seed=0, drill_from=3, polish_steps=5 - steps, **sizes)
    step_counts, accumulate_gradient = [0], pretrain._accumulate_gradient

    def fail_at_third_step(*arguments):
        step_counts[-1] += 1
        if step_counts == [3]:
            raise KeyboardInterrupt
        return accumulate_gradient(*arguments)

    monkeypatch.setattr(pretrain, "_accumulate_gradient", fail_at_third_step)
    monkeypatch.setattr(pretrain, "compute_corpus_hash", lambda recipe: "")
    with pytest.raises(KeyboardInterrupt):
        pretrain.pretrain(recipe, tmp_path / "broken")
    for name in ("broken", "whole"):
        step_counts.append(0)
        pretrain.pretrain(recipe, tmp_path / name)
    assert step_counts == [3, 3, 5]
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model/model.safetensors") for name in ("broken", "whole"))
    )
    assert load(tmp_path / "whole" / "model").config.hidden_size == 32
