"""Whole runs: checkpoints, resuming and the cache of evaluations."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from helpers import ROOT, create_run, get_run_directory, list_records, train_runs, wait_until
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cotlab
from cotlab.cli import main
from cotlab.rewards import OUTCOME, CRoSReward, SRReward
from cotlab.tasks import POCKET_TASKS
from cotlab.training.reuse import get_run_key
from cotlab.training.runs import open_run
from cotlab.training.spec import SFT

from experiments.experts import get_expert_traces


def load_weights(results):
    return load_file(next((get_run_directory(results) / "model").glob("*.safetensors")))


def get_modification_times(home, pattern):
    return {path: path.stat().st_mtime_ns for path in home.glob(pattern)}


def assert_matches_uninterrupted_run(run, results, home, monkeypatch):
    first = load_weights(results)
    monkeypatch.setenv("COTLAB_HOME", str(home / "unbroken"))
    uninterrupted = train_runs([run])
    pd.testing.assert_frame_equal(results.traces, uninterrupted.traces)
    pd.testing.assert_frame_equal(results.log, uninterrupted.log)
    torch.testing.assert_close(first, load_weights(uninterrupted), atol=0, rtol=0)


def test_shared_sft_matches_separate_sft(home, monkeypatch):
    sft = SFT(examples=[("1 + 1", "so 1 + 1 = 2")], learning_rate=1e-4, epochs=1, seed=7)
    first, second = [replace(create_run(seed=seed, lora_rank=4), sft=sft) for seed in (0, 1)]
    other = replace(second, sft=sft.model_copy(update={"seed": 8}), seed=2)
    earlier = train_runs([first, other])
    results = train_runs([second])

    directories = get_run_directory(earlier), get_run_directory(results), get_run_directory(earlier, 1)
    # A copy keeps the time at which its original was written.
    saved_at = [(path / "sft" / "examples.parquet").stat().st_mtime_ns for path in directories]
    assert saved_at[0] == saved_at[1] != saved_at[2]
    assert_matches_uninterrupted_run(second, results, home, monkeypatch)


def test_evaluation_settings_do_not_retrain(home, capsys):
    first = train_runs([create_run()]).traces
    model, completions = (
        get_modification_times(home, "runs/*/model/*"),
        get_modification_times(home, "runs/evaluations/*/completions.parquet"),
    )
    for changes in ({"verifier": "pocket-verifier-b"}, {"metrics": ["cros"]}, {"cir_variant": {"base": "2"}}):
        again = train_runs([create_run(**changes)]).traces
        assert again.completion.equals(first.completion)
        assert get_modification_times(home, "runs/evaluations/*/completions.parquet") == completions
    np.testing.assert_allclose(again.cir, first.cir / np.log(2), rtol=1e-6)
    assert len(train_runs([create_run(eval_questions=5, sample_batch=3, train_batch=4)]).traces) == 10
    assert get_modification_times(home, "runs/*/model/*") == model
    assert capsys.readouterr().out.count("0 to train, 1 to evaluate") == 4


def test_reward_verifier_is_part_of_run_key():
    for verifier in ("pocket-verifier-a", "pocket-verifier-b"):
        train_runs([replace(create_run(verifier=verifier), rewards=((SRReward(), 1),), condition="sr")])
    assert len(list_records()) == 2


def test_runs_from_one_model_share_step_0(home):
    traces = train_runs([create_run(), replace(create_run(learning_rate=1e-2), condition="fast")]).traces
    assert len(get_modification_times(home, "runs/evaluations/*/completions.parquet")) == 3
    assert traces.groupby("step").completion.apply(lambda texts: list(texts[:12]) == list(texts[12:])).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "options", [{}, {"lora_rank": 2, "kl_weight": 0.1, "num_iterations": 2, "warmup_steps": 5}, {"top_k": 5}], ids=str
)
def test_more_steps_resume_finished_run(options, home, monkeypatch, capsys):
    short = train_runs([create_run(steps=3, eval_every=4, **options)])
    early = get_modification_times(home, "runs/*/rollouts/*")
    run = create_run(steps=6, eval_every=4, **options)
    results = train_runs([run])
    assert early.items() < get_modification_times(home, "runs/*/rollouts/*").items() and len(list_records()) == 1
    capsys.readouterr()
    pd.testing.assert_frame_equal(train_runs([create_run(steps=3, eval_every=4, **options)]).traces, short.traces)
    assert "to train" not in capsys.readouterr().out
    assert_matches_uninterrupted_run(run, results, home, monkeypatch)


def test_rejection_reason_is_logged(capsys):
    train_runs([create_run()])
    train_runs([create_run(eval_every=1)])
    assert re.search(r"not reusing runs/chain_sum-\S+: it saved no checkpoint at step 1", capsys.readouterr().out)


def test_run_key_covers_exactly_what_changes_weights():
    base = create_run()
    others = [
        create_run("gcd"),
        create_run(seed=1),
        replace(base, algorithm="dr_grpo"),
        replace(base, rewards=OUTCOME[:1], condition="bare"),
        replace(base, direct=True, condition="direct"),
        *(
            replace(base, sft=SFT(examples=[("q", t)], learning_rate=1, epochs=e), condition="sft")
            for t, e in ("a1", "a2", "b1")
        ),
        *(
            create_run(**{name: value})
            for name, value in {"model": "pocket-verifier-a", "format": "plain", "epsilon": 0.1}.items()
        ),
        *(create_run(lr_scheduler_type="cosine", steps=steps) for steps in (2, 3)),
        *(create_run(loss_type="bnpo", train_batch=size) for size in (4, 8)),
    ]
    assert len({get_run_key(run) for run in [base, *others]}) == len(others) + 1
    same = create_run(steps=9, report_to="tensorboard", run_name="x", train_batch=2, processes=2, eval_every=1)
    assert get_run_key(replace(same, condition="other")) == get_run_key(base)


def test_report_to_tensorboard():
    run = create_run(report_to="tensorboard")
    results = train_runs([run])
    (events,) = get_run_directory(results).rglob("events.out.tfevents*")
    scalars = EventAccumulator(str(events)).Reload().Scalars("train/cotlab/accuracy")
    assert [scalar.value for scalar in scalars] == pytest.approx(results.log.accuracy.tolist())


def test_deleted_checkpoint_gives_nan_only_where_weights_are_needed(home):
    first = train_runs([create_run(eval_every=1, keep_checkpoints="last")]).traces
    assert first.groupby("step").cir.count().min() > 0 and not any(home.glob("runs/*/checkpoints/*"))
    again = train_runs([create_run(eval_every=1, cir_variant={"base": "2"}, verifier="pocket-verifier-b")]).traces
    assert (again.groupby("step")[["cir", "sr"]].count() > 0).to_numpy().tolist() == [[1, 1], [0, 1], [1, 1]]
    assert again.query("step == 1").cir_reason.str.contains("keep_checkpoints").all()
    more = train_runs([create_run(eval_every=1, eval_questions=3)]).traces
    assert more.groupby("step").accuracy.count().tolist() == [3, 0, 3]


def test_direct_and_sft_runs_use_expected_checkpoints():
    def create_sft(n, rate):
        return SFT(examples=get_expert_traces("solver", POCKET_TASKS["chain_sum"], n, 0), learning_rate=rate, epochs=3)

    runs = [
        replace(create_run(), condition="direct", direct=True),
        replace(create_run(), condition="sft", sft=create_sft(64, 1e-4)),
        replace(create_run(lora_rank=4, kl_weight=0.01), condition="sft_lora", sft=create_sft(16, 5e-3)),
    ]
    results = train_runs(runs)
    traces = dict(list(results.traces.groupby("condition")))
    direct = traces["direct"]
    assert direct.completion.str.fullmatch(r"-?\d+</answer>").all()
    assert direct.cir.isna().all() and (direct.sr_reason == "a direct answer has no trace").all()
    for index, run in enumerate(runs[1:], 1):
        for step, model in ((0, "sft"), (2, "model")):
            rows = traces[run.condition].query(f"step == {step} and readable == 1")[["question", "completion", "cir"]]
            np.testing.assert_allclose(
                cotlab.score(rows, get_run_directory(results, index) / model).cir, rows.cir, atol=1e-3
            )
            assert not np.allclose(cotlab.score(rows, "pocket").cir, rows.cir, atol=1e-3)


def test_failed_run_is_isolated_and_duplicate_labels_raise(capsys):
    run = create_run()
    failures = train_runs([replace(run, rewards=((lambda group: [1.0], 1.0),), condition="broken"), run]).runs.failure
    assert "must return one number" in failures[0] and failures[1] == ""
    assert "(broken, grpo, seed 0) failed" in capsys.readouterr().err
    assert train_runs([run, run]).traces.groupby("step").size().to_dict() == {0: 12, 2: 12}
    assert "to train" not in capsys.readouterr().out
    with pytest.raises(ValueError, match="both called"):
        train_runs([run, create_run(learning_rate=1.0)])


def test_run_without_parsed_trace_has_nan_with_reason(capsys):
    results = train_runs([create_run(max_tokens=2)])
    assert "is not learning: 100% of rollouts are cut off" in capsys.readouterr().out
    assert (results.traces.accuracy == 0).all()
    assert results.traces[["cir", "sr"]].isna().all(axis=None)
    assert results.traces.cir_reason.str.contains("never ends").all()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_killed_run_resumes_without_loss_or_duplication(home, monkeypatch):
    code = "from helpers import *; train_runs([create_run(steps=12, eval_every=3)])"
    process = psutil.Popen([sys.executable, "-c", code], cwd=ROOT / "tests", stderr=subprocess.DEVNULL)
    while not any(record.metadata["steps"] >= 6 for record in list_records()):
        assert process.poll() is None
        time.sleep(0.01)
    children = process.children(recursive=True)
    for member in (process, *children):
        member.suspend()
    process.kill()
    process.wait()
    for child in children:
        child.resume()
    wait_until(lambda: not any(map(is_alive, children)), timeout=60)
    (record,) = list_records()
    (record.directory / "trainer" / "checkpoint-99").mkdir()  # as if the kill had come in the middle of a save
    early = get_modification_times(home, "runs/*/rollouts/from_000001.parquet")

    run = create_run(steps=12, eval_every=3)
    resumed = train_runs([run])
    assert get_modification_times(home, "runs/*/rollouts/from_000001.parquet") == early
    assert record.read_rollouts(12).groupby("step").size().tolist() == [16] * 12
    assert_matches_uninterrupted_run(run, resumed, home, monkeypatch)


def test_corrupt_file_is_recomputed_or_reported(home, capsys):
    run = create_run()
    first = train_runs([run])
    directory = get_run_directory(first)
    for path in [*home.glob("runs/evaluations/*/*.parquet"), directory / "traces.parquet"]:
        path.write_bytes(path.read_bytes()[:9])
    pd.testing.assert_frame_equal(train_runs([run]).traces, first.traces)
    assert len(open_run(directory)[0]) == len(first.traces)

    (directory / "traces.parquet").unlink()
    with pytest.raises(ValueError, match=r"traces\.parquet is missing"):
        open_run(directory)
    for name in ("record.json", "log.parquet"):
        (directory / name).write_text("")
        results = train_runs([run])
        pd.testing.assert_frame_equal(results.log.drop(columns="run"), first.log.drop(columns="run"))
        assert f"{name} is corrupt" in capsys.readouterr().out
        directory = get_run_directory(results)


def test_full_disk_is_reported_in_one_line(home, monkeypatch):
    def raise_disk_full(*_, **__):
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("cotlab.models.LM.save_pretrained", raise_disk_full)
    with pytest.raises(OSError, match=r"^Cannot write to \S+: the disk is full\.$"):
        cotlab.train("pocket", "gcd", steps=1, prompts_per_step=1, quiet=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 2**20))
    with pytest.raises(OSError, match=r"the disk has 2 MB free, and \d+ MB are required"):
        cotlab.train("pocket", "gcd", steps=1, prompts_per_step=1, quiet=True)


def test_two_processes_match_one(home, monkeypatch):
    def position(group):
        with open(f"{os.environ['COTLAB_HOME']}/seen by {os.environ.get('RANK')}", "a") as file:  # noqa: PTH123
            print(len(group.completions), group.problem.question, file=file)
        return [float(i) for i in range(8)]

    logs, models, rollouts = [], [], []
    for count in (1, 2):
        run = create_run(steps=3, eval_every=2, prompts_per_step=4, processes=count, metrics=[])
        run = replace(run, rewards=(*OUTCOME, (position, 0.1), (CRoSReward(), 1)), condition="own")
        results = train_runs([run])
        logs.append(results.log.filter(regex="^(accuracy|reward/outcome|grad_norm)"))
        models.append(load_weights(results))
        rollouts.append(list_records()[0].read_rollouts(3)[["step", "problem", "correct"]])
        shutil.rmtree(home / "runs")
    single, first, second = ((home / f"seen by {rank}").read_text().splitlines() for rank in (None, 0, 1))
    assert sorted(first + second) == sorted(single) and len(first) == len(second) == 6
    assert all(line.startswith("8 ") for line in single)
    pd.testing.assert_frame_equal(*logs, rtol=1e-2)
    pd.testing.assert_frame_equal(*rollouts)
    assert max((models[0][name] - models[1][name]).abs().mean() for name in models[0]) < 1e-5
    with pytest.raises(ValueError, match="whole groups"):
        create_run(processes=3)


def test_runs_command_lists_shows_and_deletes(capsys):
    def brevity(group):
        return [-len(text) / 1000 for text in group.completions]

    run = replace(create_run("gcd"), rewards=(*OUTCOME, (brevity, 0.5), (SRReward(), 1)), condition="short")
    name = train_runs([run]).runs.run[0]
    capsys.readouterr()
    main(["runs"])
    assert re.search(rf"{name} +gcd +short +0 +2 +20\d\d-.* MB +1 outcome .* 0.5 brevity", capsys.readouterr().out)
    main(["runs", "show", name])
    shown = capsys.readouterr().out
    assert "return [-len(text) / 1000 for" in shown and "sr_strict" in shown and "learning_rate: 0.0003" in shown
    with pytest.raises(SystemExit, match="Unknown run"):
        main(["runs", "delete", name, ".."])
    main(["runs", "delete", f"runs/{name}"])
    assert not list_records()
