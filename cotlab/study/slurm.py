"""Executing jobs as a Slurm array. They outlive the notebook, which finds them again by their keys.

The partition, account, time and memory come from Slurm's own variables, such as SBATCH_PARTITION.
"""

import logging
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from cotlab.storage.files import get_workspace, read_json, write_json
from cotlab.study.jobs import Failure, Job, Updates
from cotlab.utils import import_extra

submitit = import_extra("submitit", "slurm")
logger = logging.getLogger(__name__)

POLL_INTERVAL = 10  # seconds
DEFAULT_TIME_LIMIT = "24:00:00"  # for each attempt
MAX_TIMEOUTS = 20
CORES_PER_GPU = 8


@dataclass
class _RequeuedCall(submitit.helpers.Checkpointable):  # type: ignore[name-defined]
    """submitit requeues this when it is pre-empted or times out, and the run then resumes."""

    function: Callable[[], Any]

    def __call__(self) -> Any:
        return self.function()


def run_on_slurm(jobs: Sequence[Job]) -> Updates:
    if shutil.which("sbatch") is None:
        raise ValueError('workers="slurm" needs Slurm\'s `sbatch`, which is not on the PATH.')
    directory = get_workspace() / "runs" / "slurm"
    with FileLock(directory / "lock"):  # so that two notebooks do not both submit a job
        pending_ids = dict(enumerate(_submit_jobs(jobs, directory)))
    while pending_ids:
        time.sleep(POLL_INTERVAL)
        results = {}
        with suppress(OSError):  # the controller may be busy
            queued_ids = _list_queued_ids()
            for index in [index for index, job_id in pending_ids.items() if job_id not in queued_ids]:
                job = submitit.SlurmJob(directory, pending_ids.pop(index))
                failure = Failure(f"Slurm job {job.job_id} ended before its work did. Its log is in runs/slurm.")
                results[index] = job.result() if job.paths.result_pickle.exists() and not job.exception() else failure
        yield results


def _submit_jobs(jobs: Sequence[Job], directory: Path) -> list[str]:
    path, queued_ids = directory / "jobs.json", _list_queued_ids()
    job_ids = {key: value for key, value in (read_json(path) if path.exists() else {}).items() if value in queued_ids}
    new_jobs = list({job.key: job for job in jobs if job.key not in job_ids}.values())
    logger.info(f"Slurm: {len(jobs) - len(new_jobs)} submitted earlier, {len(new_jobs)} to submit")
    if new_jobs:
        gpu_count = max(job.gpu_count for job in new_jobs)
        executor = submitit.SlurmExecutor(directory, max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            job_name="cotlab",
            time=parse_time_limit(os.environ.get("SBATCH_TIMELIMIT") or DEFAULT_TIME_LIMIT),
            gpus_per_node=gpu_count or None,
            cpus_per_task=CORES_PER_GPU * gpu_count or 1,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True},
        )
        submitted = executor.submit_array([_RequeuedCall(job.serialize()) for job in new_jobs])
        job_ids |= {job.key: slurm_job.job_id for job, slurm_job in zip(new_jobs, submitted)}
        write_json(path, job_ids)
    return [job_ids[job.key] for job in jobs]


def parse_time_limit(text: str) -> int:
    """Convert one of sbatch's time formats to minutes. Without the true limit, submitit never counts a timeout."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if match is None:
        raise ValueError(f"SBATCH_TIMELIMIT={text} must be a duration such as 90, 12:00:00 or 2-00.")
    fields = [int(field) for field in match[2].split(":")]
    starts_with_hours = match[1] is not None or len(fields) == 3
    minutes = sum(field * scale for field, scale in zip(fields, (60, 1, 1 / 60) if starts_with_hours else (1, 1 / 60)))
    return math.ceil(24 * 60 * int(match[1] or 0) + minutes)


def _list_queued_ids() -> set[str]:
    """Return cotlab's pending and running jobs. `sacct` would not work on a cluster without accounting."""
    command = ["squeue", "--noheader", "--all", "--array", "--name=cotlab", "--format=%i"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())
