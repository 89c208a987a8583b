"""Executing jobs in this process, or in a worker for each core or GPU. A job that fails does not affect the others."""

import atexit
import gc
import json
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from cotlab.presets import Workers
from cotlab.processes import exit_with_ancestor, list_user_modules, serialize_function
from cotlab.storage.records import CODE_HASH, check_code_unchanged

POCKET_WORKER_BYTES, WORKER_BYTES = 2**30, 8 * 2**30  # with the pocket model, and with a small pretrained one
IDLE_TIMEOUT = 60  # seconds. A worker is slow to start, so it waits for the notebook's next call

type Slot = tuple[int, str]  # a worker's index, and its environment as JSON
type Updates = Iterator[dict[int, Any]]  # about once a second, the results of the jobs that have just ended
_executors: dict[Slot, ProcessPoolExecutor] = {}


@dataclass(frozen=True)
class Job:
    name: str
    key: str  # equal keys mean equal results, so a Slurm job with this key is not submitted again
    function: Callable[[], Any]  # must resume from whatever an interrupted attempt left
    gpu_count: int = 0
    prefers_cpu: bool = False  # the pocket model is faster on one core than on a shared GPU
    needs_new_process: bool = False  # vLLM allows one engine in the lifetime of a process

    def serialize(self) -> Callable[[], Any]:
        """Return a picklable call that holds the user's code as it is in memory now."""
        return partial(call_safely, partial(_call_serialized, serialize_function(self.function), CODE_HASH))


@dataclass(frozen=True)
class Failure:
    cause: str  # one line
    details: str = ""


def call_safely(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return Failure(" ".join(f"{type(error).__name__}: {error}".split()), traceback.format_exc())


def _call_serialized(payload: bytes, code_hash: str) -> Any:
    check_code_unchanged(code_hash)
    return pickle.loads(payload)()


def get_environments(workers: Workers, gpus_per_job: int = 1, prefers_cpu: bool = False) -> list[dict[str, str]]:
    """Return the environment variables of each local worker."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    uses_single_cores = prefers_cpu and workers == 0  # which also gives the same numbers on any number of cores
    gpus = [] if uses_single_cores else gpus
    # TRL rejects several GPUs in one process, so a worker sees only those that its run will use.
    starts = range(0, len(gpus) - gpus_per_job + 1, gpus_per_job)
    devices = [",".join(gpus[start : start + gpus_per_job]) for start in starts]
    if workers == "gpus" and not devices:
        raise ValueError(f'workers="gpus" needs {gpus_per_job} GPU(s) for each run, and {len(gpus)} are visible.')
    if workers != "gpus":
        max_by_memory = psutil.virtual_memory().available // (POCKET_WORKER_BYTES if prefers_cpu else WORKER_BYTES)
        default_count = 1 if gpus else max(1, min(cpu_count(), max_by_memory))
        devices = [devices[0] if devices else ""] * (int(workers) or default_count)

    thread_count = 1 if uses_single_cores else max(1, cpu_count() // len(devices))
    thread_count = min(thread_count, int(os.environ.get("OMP_NUM_THREADS") or thread_count))
    variables = {
        "OMP_NUM_THREADS": str(thread_count),
        "MKL_NUM_THREADS": str(thread_count),
        "TOKENIZERS_PARALLELISM": "false",
        # Otherwise glibc returns each activation's memory to the system, and every reuse is a page fault.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**29),
    }
    return [variables | {"CUDA_VISIBLE_DEVICES": device} for device in devices]


def run_locally(jobs: Sequence[Job], workers: Workers) -> Updates:
    """With one CPU worker, or for code that cannot be pickled, jobs run in this process."""
    gpus_per_job = max(1, *(job.gpu_count for job in jobs))
    environments = get_environments(workers, gpus_per_job, all(job.prefers_cpu for job in jobs))
    calls = {}
    if min(len(environments), len(jobs)) > 1 or torch.cuda.is_available():
        for index, job in enumerate(jobs):
            with suppress(TypeError, pickle.PicklingError):
                calls[index] = job.serialize()
    yield from _run_in_workers(jobs, calls, environments)

    thread_count = torch.get_num_threads()
    torch.set_num_threads(
        min(thread_count, int(environments[0]["OMP_NUM_THREADS"]) if jobs[0].prefers_cpu else thread_count)
    )
    try:
        yield from ({index: call_safely(job.function)} for index, job in enumerate(jobs) if index not in calls)
    finally:
        torch.set_num_threads(thread_count)


def _run_in_workers(jobs: Sequence[Job], calls: dict[int, Any], environments: list[dict[str, str]]) -> Updates:
    warnings.filterwarnings(
        "ignore", "A worker (was restarted|stopped)", module="loky"
    )  # it mistakes growth for a leak
    free_slots = [(index, json.dumps(environment)) for index, environment in enumerate(environments)]
    queue, running = list(calls), dict[Future[Any], tuple[Slot, int]]()
    try:
        while queue or running:
            while queue and free_slots:
                slot, index = free_slots.pop(0), queue.pop(0)
                state = dict(os.environ) | json.loads(slot[1]), Path.cwd(), sys.path
                running[_get_executor(slot).submit(_call_in_worker, calls[index], *state)] = slot, index
            results = {}
            for future in wait(running, timeout=1, return_when="FIRST_COMPLETED").done:
                slot, index = running.pop(future)
                free_slots.append(slot)
                try:
                    results[index] = future.result()
                except BrokenProcessPool as error:
                    results[index] = Failure("Its worker died, which usually means that memory ran out.", str(error))
                if future.exception() or jobs[index].needs_new_process:
                    _executors.pop(slot).shutdown(kill_workers=True)
            yield results
    finally:
        while _executors and (running or torch.cuda.is_available()):  # an idle worker would keep its GPU memory
            _executors.popitem()[1].shutdown(kill_workers=bool(running))


def _get_executor(slot: Slot) -> ProcessPoolExecutor:
    """Each worker has its own executor, because in a shared one a killed worker fails every job."""
    if slot in _executors:
        with suppress(BrokenProcessPool):  # it was killed while idle
            _executors[slot].submit(os.getpid).result()
            return _executors[slot]
    options = {"timeout": IDLE_TIMEOUT, "initializer": _initialize_worker, "initargs": (os.getpid(),)}
    _executors[slot] = ProcessPoolExecutor(1, **options, env=json.loads(slot[1]))
    return _executors[slot]


def _call_in_worker(call: Callable[[], Any], environment: dict[str, str], directory: Path, path: list[str]) -> Any:
    """A worker outlives the call that started it, so each job gets the caller's current state."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.path[:] = path
    initial_modules, result = set(sys.modules), call()
    for name in set(list_user_modules()) - initial_modules:
        del sys.modules[name]
    return result


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too. The parent stops them
    exit_with_ancestor(parent_pid)
    gc.disable()  # otherwise the collector scans the libraries' half a million objects, during import and in every run
    import_module("cotlab.training.grpo")
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaks
