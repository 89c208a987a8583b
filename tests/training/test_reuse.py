"""The reuse rule: an edit that changes a number never gets an old run, and one that changes none costs no training."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial

import pytest
from helpers import KEY, ROOT, create_run, train_runs

from cotlab.formats import Tags
from cotlab.rewards import OUTCOME, IfCorrect
from cotlab.storage import records
from cotlab.tasks import ListedTask
from cotlab.training.reuse import get_run_key
from cotlab.training.runs import list_run_directories


def create_reward_run(reward, **changes):
    return replace(
        create_run(metrics=[], eval_questions=2, **changes), rewards=(*OUTCOME, (reward, 1.0)), condition="user"
    )


def get_mean_reward(reward):
    return train_runs([create_reward_run(reward)]).log.filter(regex="^reward/(?!outcome|formatting)").mean(axis=None)


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "user_module.py"
    sys.modules.pop("user_module", None)


@pytest.mark.parametrize("source", ["environment", "file", "module"])
def test_change_in_reward_input_retrains(source, module_path, home, monkeypatch, capsys):
    def read_value(paths, group):
        if source == "environment":
            return [float(os.environ["BONUS"])] * 8
        return [float(paths[0].read_text()) if source == "file" else importlib.import_module("user_module").BONUS] * 8

    for value in (1.0, 1.0, 1.00001):  # GRPO would scale even this difference up
        monkeypatch.setenv("BONUS", str(value))
        (home / "bonus.txt").write_text(str(value))
        module_path.write_text(f"BONUS = {value}")
        sys.modules.pop("user_module", None)
        assert get_mean_reward(partial(read_value, [home / "bonus.txt"])) == pytest.approx(value, rel=1e-6)
    assert len(list_run_directories()) == 2
    assert "now gives another value to 16 rollouts of step 1" in capsys.readouterr().out


def test_refactored_reward_is_reused_and_late_difference_is_detected(capsys):
    def reward(group):
        return [len(text) / 128 for text in group.completions]

    first = get_mean_reward(reward)

    def reward(group):
        return [length * 2**-7 for length in map(len, group.completions)]

    assert get_mean_reward(reward) == first and len(list_run_directories()) == 1

    def reward(group):
        return [len(text) / 128 + (group.step == 2) for text in group.completions]

    assert get_mean_reward(reward) == pytest.approx(first + 0.5)
    assert "16 rollouts of step 2" in capsys.readouterr().out


def test_reward_that_uses_live_policy_is_retrained(capsys):
    for _ in range(2):
        get_mean_reward(lambda group: [len(group.policy.encode(text)) for text in group.completions])
    assert len(list_run_directories()) == 2 and "cannot be replayed" in capsys.readouterr().out


def test_edited_grader_retrains(capsys):
    items = [(problem.question, problem.gold) for problem in create_run().task.eval(3) + create_run().task.train(9, 0)]

    def get_accuracies(verdict):
        task = ListedTask.of("mine", items, is_right=lambda answer, gold: verdict)
        results = train_runs([replace(create_run(metrics=[]), task=task)])
        return results.log.accuracy.mean(), results.traces.accuracy.mean()

    assert (get_accuracies(True), get_accuracies(False)) == ((1, 1), (0, 0))
    assert "graded differently" in capsys.readouterr().out


def test_edited_format_retrains_and_reevaluates(capsys):
    def get_completions(suffix):
        class Suffixed(Tags):
            def build_turns(self, question, direct=False):
                return super().build_turns(question + suffix, direct)

        return train_runs([create_run(format=Suffixed(), metrics=[])]).traces.query("step == 0").completion

    first = get_completions("")
    assert get_completions("").equals(first) and len(list_run_directories()) == 1
    assert not get_completions(" 1 + 1").equals(first)
    assert "prompted or parsed differently" in capsys.readouterr().out


def test_user_metric_is_always_recomputed():
    for value in (1.0, 2.0):

        def constant(rollouts, value=value):
            return [value] * len(rollouts)

        assert train_runs([create_run(metrics=[constant])]).traces.constant.mean() == value
    assert len(list_run_directories()) == 1


def test_repr_of_user_object_is_never_stored(home):
    @dataclass
    class Judge:
        api_key: str

        def __call__(self, group):
            return [0.0] * 8

    for reward in (Judge(KEY), IfCorrect(partial(Judge(KEY)))):
        train_runs([create_reward_run(reward)])
    assert not any(KEY.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_explicit_default_has_same_key():
    defaults = create_run(temperature=1.0, top_p=1, loss_type="grpo", num_iterations=1)
    assert get_run_key(defaults) == get_run_key(create_run()) != get_run_key(create_run(temperature=0.9))


@pytest.mark.parametrize(
    ("filename", "old", "new", "changes_hash"),
    [
        ("rewards.py", "`rewards` is empty.", "No rewards.", False),
        ("rewards.py", "There is no partial credit.", "", False),
        ("figures.py", "WIDTH = 7.0", "WIDTH = 6.0", False),
        ("rewards.py", "2 * ranks /", "3 * ranks /", True),
        ("metrics/verifiers.py", "float(matches_policy)", "float(agree)", True),
        ("metrics/descriptive.py", "[len(tokens) for", "[1 + len(tokens) for", True),
        ("training/options.py", '"scale_rewards": "group"', '"scale_rewards": "none"', True),
    ],
)
def test_code_hash_covers_numbers_and_ignores_messages(filename, old, new, changes_hash, home, monkeypatch):
    shutil.copytree(ROOT / "cotlab", home / "cotlab", ignore=shutil.ignore_patterns("pocket", "__pycache__"))
    path = home / "cotlab" / filename
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    monkeypatch.setattr(records, "PACKAGE_DIRECTORY", home / "cotlab")
    assert (records.compute_code_hash() != records.CODE_HASH) == changes_hash
    if changes_hash:
        with pytest.raises(RuntimeError, match="Restart the kernel"):
            train_runs([create_run()])


def test_edit_to_core_retrains_and_keeps_old_run(home):
    first = train_runs([create_run()]).traces
    shutil.copytree(ROOT / "cotlab", home / "copy" / "cotlab")
    path = home / "copy" / "cotlab" / "metrics" / "cir.py"
    path.write_text(path.read_text("utf-8").replace("kl_from_q) / 2", "kl_from_q)"), "utf-8")
    code = "from helpers import *; print(train_runs([create_run()]).traces.cir.mean())"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [home / "copy", ROOT / "tests", ROOT / "notebooks"]))
    }
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=home, text=True)
    assert json.loads(output.splitlines()[-1]) == pytest.approx(2 * first.cir.mean())
    assert len(list_run_directories()) == 2
