"""The reuse rule: whether a stored run is the one that is requested.

- cotlab's code: the key must match. It covers the configuration, the models' versions and the core modules.
- The user's code: the task, the format and the rewards are replayed on every stored rollout, and must give the same
  values. A reward that needs the live policy cannot be replayed, so its run is trained again.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from cotlab.model_files import get_model_version
from cotlab.rewards import (
    Reward,
    compute_rewards,
    create_groups,
    get_reward_metric,
    get_reward_name,
    is_builtin_reward,
    unwrap_reward,
)
from cotlab.rollouts import Completion, build_rollouts
from cotlab.storage.files import CorruptFileError
from cotlab.storage.records import CODE_HASH, PublishedRecord, Store, write_published
from cotlab.training.runs import RunRecord
from cotlab.training.spec import Run
from cotlab.utils import compute_hash

logger = logging.getLogger(__name__)


def get_run_key(run: Run) -> str:
    """Hash everything that determines the weights at each step, except cotlab's code and the user's."""
    context = run.settings.create_context(for_rewards=True, versions={"policy": "live", "frozen": "initial"})
    rewards: list[Any] = []
    for reward, _ in run.rewards:
        metric = get_reward_metric(reward)
        rewards.append(is_builtin_reward(reward) and _get_wrapper_names(reward))
        if metric and is_builtin_reward(reward):
            rewards += [metric.name, metric.get_config(context)]
    config = [run.get_config(), run.task.is_builtin, get_model_version(run.settings.model), rewards]
    return f"{run.task.generator}-{compute_hash(config)}"


def _get_wrapper_names(reward: Reward) -> list[str]:
    return [type(wrapper).__name__ for wrapper in unwrap_reward(reward)[:-1]]


def get_published_key(run: Run) -> str:
    """Runs with user-defined code can share a key, so their published files are told apart by `condition`."""
    return get_run_key(run) if run.is_builtin else f"{get_run_key(run)}-{compute_hash(run.condition)[:6]}"


def get_directory_name(run: Run) -> str:
    return f"{run.task.generator}-{compute_hash(get_run_key(run), CODE_HASH)}"


def list_candidates(run: Run, store: Store) -> list[RunRecord]:
    """Return the records with the run's key: the published one first, and then the local ones."""
    path = store.get_published_path(get_published_key(run))
    published = [RunRecord(published_path=path)] if path and path.exists() else []
    return published + [RunRecord(path) for path in sorted(store.runs_directory.glob(f"{get_directory_name(run)}*"))]


def get_rejection_reason(run: Run, record: RunRecord, request_id: str = "") -> str:
    """Return why a record with the run's key can be neither reused nor resumed, or "" if it can.

    A record that was created under the same `request_id` was trained by this very code, and is not replayed.
    """
    try:
        metadata, settings = record.metadata, run.settings
        trained_steps = min(metadata["steps"], settings.steps)
        for step in settings.eval_steps:
            if step <= trained_steps and str(step) not in metadata["checkpoints"]:
                return f"it saved no checkpoint at step {step}"
        if trained_steps == 0:
            return "" if run.is_builtin or metadata["request_id"] == request_id else "it has no rollouts to replay"
        record.read_log(trained_steps)
    except CorruptFileError as error:
        return str(error).rstrip(".")

    if record.directory is None and trained_steps < settings.steps:
        return f"it has only {trained_steps} steps"
    if record.directory and trained_steps < settings.steps and not any(record.directory.glob("trainer/*/optimizer.pt")):
        return "its optimizer state is missing"
    if record.directory and run.sft and record.find_weights(0) is None:
        return "its SFT model is missing"
    needs_weights = record.directory and settings.keep_checkpoints != "none" and trained_steps == settings.steps
    if needs_weights and record.find_weights(settings.steps) is None:
        return f"its weights at step {settings.steps} are missing"
    if run.is_builtin or metadata.get("request_id") == request_id:
        return ""
    try:
        return _replay(run, record, trained_steps)
    except Exception as error:  # training reports it in full, unless it is only that the live policy is missing
        return f"it cannot be replayed: {error}"


def _replay(run: Run, record: RunRecord, steps: int) -> str:
    """Return the first difference between the stored rollouts and what the user's code gives for them now, or ""."""
    settings, stored = run.settings, record.read_rollouts(steps)
    frozen = record.find_weights(0) if run.sft else settings.model
    missing_roles = frozenset({"policy"} if frozen else {"policy", "frozen"})
    models = {"policy": settings.model, "frozen": frozen or settings.model, "missing_roles": missing_roles}
    context = settings.create_context(for_rewards=True, **models)
    all_problems = run.task.train(steps * settings.prompts_per_step, run.seed)

    for step, rows in stored.groupby("step"):
        problems = [all_problems[index] for index in rows.problem]
        completions = list(map(Completion, rows.completion, rows.tokens, rows.cut_off))
        rollouts = build_rollouts(context.get("tokenizer"), context.get_format(), problems, completions, run.direct)
        if [rollout.compute_signature() for rollout in rollouts] != list(rows.signature):
            return f"its rollouts at step {step} are now prompted or parsed differently"
        if [rollout.correct for rollout in rollouts] != list(rows.correct):
            return f"its answers at step {step} are now graded differently"
        groups = create_groups(problems, rollouts, settings.rollouts, context, int(step))
        for index, (reward, _) in enumerate(run.rewards):
            if is_builtin_reward(reward):
                continue
            # No tolerance, since GRPO scales a tiny difference up. The trainer receives rewards in float32.
            values = compute_rewards(reward, groups).ravel().astype(np.float32)
            if changed_count := (values != rows[f"reward_{index}"].astype(np.float32)).sum():
                name = get_reward_name(reward)
                return f"the reward {name} now gives another value to {changed_count} rollouts of step {step}"
    return ""


@contextmanager
def acquire_record(run: Run, store: Store, request_id: str) -> Iterator[RunRecord]:
    """Yield a locked local record of `run`: one that can be reused or resumed, or else a new one."""
    # A second process that requests the same run waits here, and then finds it finished.
    with FileLock(store.runs_directory / "locks" / get_published_key(run)):
        reason = ""
        for record in list_candidates(run, Store(store.runs_directory)):
            try:
                lock = FileLock(f"{record.directory}/lock").acquire(timeout=0)
            except Timeout:  # another condition with the same key holds it
                continue
            with lock:
                if not (reason := get_rejection_reason(run, record, request_id)):
                    yield record
                    return
                reason = f"{run}: not reusing runs/{record.name}: {reason}."
        if reason:
            logger.info(reason)
        for number in count(1):
            directory = store.runs_directory / (get_directory_name(run) + (f"-{number}" if number > 1 else ""))
            with suppress(FileExistsError):
                directory.mkdir()
                break
        with FileLock(directory / "lock"):
            record = RunRecord(directory)
            record.write_metadata(create_metadata(run, request_id))
            yield record


def create_metadata(run: Run, request_id: str) -> dict[str, Any]:
    key = get_run_key(run)
    return {
        "key": key,
        "code_hash": CODE_HASH,
        "identity": run.get_config() | {"model_version": get_model_version(run.settings.model)},
        "condition": run.condition,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "request_id": request_id,
        "reward_sources": [_get_source(reward) for reward, _ in run.rewards],
        "steps": 0,
        "seconds": 0.0,
        "history_hash": key,  # of the rollouts so far
        "checkpoints": {"0": None},  # the version of the weights at each saved step
        "final_steps": [],  # the values of `steps` that were requested
    }


def _get_source(reward: Reward) -> str:
    """Return a description for `cotlab runs show`. It never includes a `repr`, which could hold a key."""
    metric, innermost = get_reward_metric(reward), unwrap_reward(reward)[-1]
    header = " of ".join([*_get_wrapper_names(reward), metric.name if metric else get_reward_name(reward)])
    function: Any = metric.function if metric else innermost
    while isinstance(function, partial):
        function = function.func
    if not is_builtin_reward(reward):
        with suppress(OSError, TypeError):
            function = inspect.unwrap(function)
            return (
                f"{header}\n{inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)}"
            )
    return header


def publish_run(run: Run, record: RunRecord, store: Store, evaluations: dict[str, Any]) -> None:
    """Copy a local record to results/stored, without weights. `evaluations` names the tables of its checkpoints."""
    path, metadata = store.get_published_path(get_published_key(run)), record.metadata
    if path is None or record.directory is None:
        return
    if path.exists() and RunRecord(published_path=path).metadata["steps"] > metadata["steps"]:
        return
    tables = {"log": record.read_log(metadata["steps"])}
    if not run.is_builtin:
        rollouts = record.read_rollouts(metadata["steps"]).drop(columns=["forced", "question"])
        # As strings, because published floats are rounded and a replay must be exact.
        tables["rollouts"] = rollouts.astype(dict.fromkeys(rollouts.filter(like="reward_"), "str"))
    about = {name: metadata[name] for name in ("identity", "condition", "created", "steps", "seconds", "checkpoints")}
    about |= {"libraries": metadata["libraries"], "settings": run.settings.model_dump(mode="json")}
    write_published(path, PublishedRecord(about | {"evaluations": evaluations}, tables))
