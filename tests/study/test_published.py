"""The records in results/stored: when they replace training, and when they must not."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
from helpers import ROOT

from cotlab.rewards import OUTCOME
from cotlab.storage import files, records
from cotlab.storage.files import CorruptFileError
from cotlab.storage.records import PublishedRecord, read_published, write_published
from cotlab.study import Policy, Study
from cotlab.study.stored import read_record
from cotlab.training.spec import Run

from experiments import grids

COMMITTED = ROOT / "results" / "stored"
NOT_COLOURED = "Some tokens are not coloured"


def create_study(mode):
    return Study.of("mine", preset="smoke", stored=mode, workers=1)


def create_gcd_run(**changes):
    study = create_study("ignore")
    return Run(study.task("gcd"), 0, study.settings.but(**changes))


@pytest.fixture
def published(home):
    """The results of one run, which is then published and has no local record, as in a fresh clone."""
    results = create_study("add").train([create_gcd_run()])
    shutil.rmtree(home / "runs")
    return results


@pytest.fixture
def would_train(monkeypatch):
    def raise_on_training(*_):
        raise KeyboardInterrupt

    def check_training(run):
        with monkeypatch.context() as patch:
            patch.setattr("cotlab.study.runner.acquire_record", raise_on_training)
            try:
                create_study("use").train([run])
            except KeyboardInterrupt:
                return True
        return False

    return check_training


def test_published_run_opens_and_only_changes_that_need_weights_train(published, would_train, home, capsys):
    opened = create_study("use").train([create_gcd_run()])
    assert "Using stored runs from results/stored for 1 of 1." in capsys.readouterr().out
    for name in ("traces", "log"):
        actual, expected = (getattr(results, name).drop(columns="run") for results in (opened, published))
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)
    assert "sr" not in create_study("use").train([create_gcd_run(metrics=["cir"])]).traces
    assert not (home / "runs").exists()
    assert read_record(next(home.glob("results/stored/gcd-*"))).tables["traces"].cir.equals(opened.traces.cir)

    changes = {"learning_rate": 1e-4, "steps": 3, "temperature": 0.7, "eval_questions": 5, "eval_every": 1}
    for name, value in (changes | {"cir_variant": {"base": "2"}}).items():
        assert would_train(create_gcd_run(**{name: value})), name
    assert would_train(replace(create_gcd_run(), seed=1))
    for name, value in {"report_to": "tensorboard", "verifier": "pocket-verifier-b", "metrics": ["cros"]}.items():
        assert not would_train(create_gcd_run(**{name: value})), name


def test_published_run_with_user_reward_is_replayed(would_train, home):
    def create_bonus_run(bonus):
        def per_character(group):
            return [bonus * len(text) for text in group.completions]

        return replace(create_gcd_run(), rewards=(*OUTCOME, (per_character, 1.0)), condition="user")

    create_study("add").train([create_bonus_run(1 / 3)])
    shutil.rmtree(home / "runs")
    assert not would_train(create_bonus_run(1 / 3))
    assert would_train(create_bonus_run(0.33333))


def test_stale_stamp_disables_published_runs(published, would_train, home, capsys):
    files.write_json(home / "results" / "stored" / records.STAMP_FILE, {"code_hash": "older"})
    assert would_train(create_gcd_run())
    assert "are not used" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot extend them"):
        create_study("add")


def test_published_curve_colours_trace_without_weights(home):
    def render_view(mode, position):
        study = create_study(mode)
        rows = study.train([create_gcd_run()]).traces.query("status == 'ok'").iloc[[position]]
        return study.view(rows, ["A trace"])._repr_html_()

    coloured = render_view("add", -1)
    shutil.rmtree(home / "runs")
    assert NOT_COLOURED not in coloured and render_view("use", -1) == coloured
    assert NOT_COLOURED in render_view("use", -2)


def test_new_evaluation_of_published_run_trains_weights_once(published, home, capsys):
    request = [Policy.after(create_gcd_run())], create_study("use").task("lcm").eval(3), ["cir"]
    table = create_study("add").evaluate(*request)
    assert "needs the policies' weights" in capsys.readouterr().out and table.cir.notna().any()
    shutil.rmtree(home / "runs")
    pd.testing.assert_frame_equal(create_study("use").evaluate(*request), table, rtol=1e-4)
    assert not list(home.glob("runs/gcd-*"))


def test_policies_before_and_after_sft_run_share_one_training(home):
    study = create_study("use")
    examples = grids.get_expert_examples(study, study.task("gcd"), 2, 0)
    run = replace(create_gcd_run(), sft=grids.create_sft(study, examples, seed=0))
    table = study.evaluate([Policy.before(run), Policy.after(run)], study.task("lcm").eval(3))
    assert table.groupby("condition").accuracy.count().to_dict() == {"base": 3, "outcome": 3}
    assert len(list(home.glob("runs/gcd-*"))) == 1


def test_evaluation_of_different_weights_is_not_published(published, monkeypatch, capsys):
    monkeypatch.setattr("cotlab.training.grpo.derive_seed", lambda *_: 1)  # other samples, as on another processor
    request = [Policy.after(create_gcd_run(metrics=[]))], create_study("use").task("lcm").eval(3)
    with pytest.raises(ValueError, match="cannot be published beside"):
        create_study("add").evaluate(*request)
    create_study("use").evaluate(*request)
    assert "has other weights here" in capsys.readouterr().out


def test_corrupt_or_newer_record_is_reported(home, monkeypatch):
    path, table = home / "a.json.xz", pd.DataFrame({"text": ["007", None], "value": [1 / 3, None]})
    write_published(path, PublishedRecord({}, {"table": table}))
    pd.testing.assert_frame_equal(read_published(path).tables["table"], table, atol=1e-5)
    monkeypatch.setattr(files, "FORMAT_VERSION", 1)
    with pytest.raises(ValueError, match="newer cotlab"):
        read_published(path)
    path.write_bytes(b"cut")
    with pytest.raises(CorruptFileError, match="Restore it from git"):
        read_published(path)


def test_committed_records_are_small_and_stamp_is_current():
    assert sum(path.stat().st_size for path in COMMITTED.iterdir()) <= 20e6
    assert records.is_stamp_current(COMMITTED), "The core was edited. Run `make check-stored`."
