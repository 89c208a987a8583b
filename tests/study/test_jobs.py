"""Jobs, in real workers."""

import importlib
import os
import signal
import sys
import threading
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
from helpers import create_run, train_runs

from cotlab.study import Study, jobs
from cotlab.study.jobs import Job, get_environments, run_locally
from cotlab.study.slurm import parse_time_limit
from cotlab.training.spec import Run


def run_all(job_list, workers=2):
    results = {index: result for update in run_locally(job_list, workers) for index, result in update.items()}
    return [results[index] for index in range(len(job_list))]


def test_workers_match_calling_process_and_use_code_in_memory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "plain_module.py").write_text("def get_value():\n    return 1\n")
    (tmp_path / "dispatch_module.py").write_text(
        "import functools\n@functools.singledispatch\ndef get_value(x=3):\n    return x\n"
    )
    plain, dispatch = map(importlib.import_module, ("plain_module", "dispatch_module"))
    (tmp_path / "plain_module.py").write_text("def get_value():\n    return 20\n")
    lock = threading.Lock()
    functions = [lambda: plain.get_value(), lambda: dispatch.get_value(3), os.getpid, lambda: lock and os.getpid()]
    first, second, worker_pid, unpicklable_pid = run_all([Job("job", "", item, prefers_cpu=True) for item in functions])
    assert (first, second) == (1, 3) and worker_pid != os.getpid() == unpicklable_pid
    del sys.modules["plain_module"], sys.modules["dispatch_module"]

    runs = [create_run(), replace(create_run(), rewards=((lambda group: range(8), 1),), condition="index")]
    parallel = train_runs(runs, workers=2)
    monkeypatch.setenv("COTLAB_HOME", str(tmp_path / "serial"))
    pd.testing.assert_frame_equal(parallel.traces, train_runs(runs).traces)

    # One worker is killed, and the other is retired after its job.
    kill = Job("killed", "", lambda: os.kill(os.getpid(), signal.SIGKILL))
    failure, retired_pid, later_pid = run_all(
        [kill, Job("vllm", "", os.getpid, needs_new_process=True), Job("later", "", os.getpid)]
    )
    assert "worker died" in failure.cause and isinstance(later_pid, int) and retired_pid != later_pid


def test_failure_of_one_job_does_not_affect_others():
    failure, value = run_all([Job("a", "", partial(int, "x")), Job("b", "", partial(int, "3"))], workers=1)
    assert failure.cause.startswith("ValueError: invalid literal") and "Traceback" in failure.details and value == 3


def get_variable(name, *arguments, **options):
    return [environment[name] for environment in get_environments(*arguments, **options)]


def test_pocket_model_uses_cpu_workers_beside_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(jobs, "cpu_count", lambda: 2)
    assert get_variable("CUDA_VISIBLE_DEVICES", 0, prefers_cpu=True) == ["", ""]
    assert get_variable("CUDA_VISIBLE_DEVICES", 0) == ["0"]


def test_workers_get_disjoint_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    assert get_variable("CUDA_VISIBLE_DEVICES", "gpus") == ["4", "5", "6", "7", "9"]
    assert get_variable("CUDA_VISIBLE_DEVICES", "gpus", 2) == ["4,5", "6,7"]
    assert get_variable("CUDA_VISIBLE_DEVICES", 2) == ["4", "4"]
    with pytest.raises(ValueError, match="8 GPU"):
        get_environments("gpus", 8)


def test_omp_num_threads_is_respected(monkeypatch):
    monkeypatch.setattr(jobs, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_variable("OMP_NUM_THREADS", 1) == ["1"]
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert get_variable("OMP_NUM_THREADS", 2) == ["4", "4"]


def test_all_missing_requirements_are_reported_before_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    study = Study.of("mine", preset="paper", model="nobody/gated", verifier="openai:m", vllm=True, max_dollars=1)
    with pytest.raises(OSError) as raised:
        study.train([Run(study.task("gcd"), 0, study.settings)])
    for cause in ("needs 1 GPU", "nobody/gated is not available", "hf auth login", "vLLM is not", "set OPENAI_API_KEY"):
        assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("10:30", 11), ("02:00:00", 120), ("1-2", 1560), ("1-0:30", 1470)]
)
def test_parse_time_limit(text, minutes):
    assert parse_time_limit(text) == minutes
