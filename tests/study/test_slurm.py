"""Against a real Slurm, so not part of `make test`: see docs/scaling.md."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, create_run, list_records, train_runs, wait_until

from cotlab.storage.files import read_json
from cotlab.study import slurm

pytestmark = pytest.mark.slurm


@pytest.fixture(autouse=True)
def shorten_polling(monkeypatch):
    monkeypatch.setattr(slurm, "POLL_INTERVAL", 1)


def create_long_runs():
    return [create_run(seed=seed, steps=30, eval_every=3) for seed in (0, 1)]


def test_array_survives_notebook_exit_and_preemption(home, capsys, monkeypatch):
    code = "from test_slurm import *; train_runs(create_long_runs(), 'slurm')"
    notebook = subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/notebooks"},
    )
    wait_until(lambda: any(record.metadata["steps"] >= 6 for record in list_records()))
    first = max(list_records(), key=lambda record: record.metadata["steps"])
    notebook.kill()
    notebook.wait()
    ids = sorted(read_json(home / "runs" / "slurm" / "jobs.json").values())
    assert [name.partition("_")[2] for name in ids] == ["0", "1"]
    early = (first.directory / "rollouts" / "from_000001.parquet").stat().st_mtime_ns

    # A job in a partition of a higher tier, which needs the whole node.
    subprocess.run(["srun", "--partition=urgent", "--exclusive", "true"], check=True)
    assert first.metadata["steps"] < 30
    subprocess.run(["scontrol", "update", f"JobId={ids[0].partition('_')[0]}", "StartTime=now"], check=True)

    resumed = train_runs(create_long_runs(), "slurm")
    assert "Slurm: 2 submitted earlier, 0 to submit" in capsys.readouterr().out
    assert (first.directory / "rollouts" / "from_000001.parquet").stat().st_mtime_ns == early
    monkeypatch.setenv("COTLAB_HOME", str(home / "unbroken"))
    pd.testing.assert_frame_equal(resumed.traces.query("seed == 0"), train_runs(create_long_runs()[:1]).traces)


def test_failed_and_cancelled_jobs_are_reported():
    def raises(group):
        raise ValueError("my reward")

    def cancelled(group):
        subprocess.run(["scancel", "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ)])
        time.sleep(60)

    runs = [replace(create_run(), rewards=((reward, 1),), condition=reward.__name__) for reward in (raises, cancelled)]
    failures = train_runs([*runs, create_run()], "slurm").runs.failure
    assert failures[0] == "ValueError: my reward" and "ended before its work did" in failures[1] and failures[2] == ""
