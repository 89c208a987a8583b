"""One run from start to end: any SFT, then GRPO with checkpoints, and then the evaluation of each checkpoint."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accelerate.utils import broadcast_object_list, gather_object, wait_for_everyone
from filelock import FileLock
from transformers import TrainerCallback

from cotlab.chat_api import RESULTS_ARE_STORED
from cotlab.evaluation import Evaluation, Sampling
from cotlab.metrics.context import ModelContext
from cotlab.metrics.registry import deduplicate_metrics, get_metrics
from cotlab.model_files import get_model_version
from cotlab.models import LM, load
from cotlab.processes import run_distributed
from cotlab.rewards import is_builtin_reward
from cotlab.sampling import expand_seeds
from cotlab.storage.files import check_writable, report_full_disk, write_atomically
from cotlab.storage.records import CODE_HASH, Store, check_code_unchanged
from cotlab.tasks import Task
from cotlab.training.reuse import publish_run
from cotlab.training.runs import DIAGNOSIS_WINDOW, RunRecord, diagnose_training, get_directory_bytes
from cotlab.training.spec import Run, Settings
from cotlab.utils import compute_hash, derive_seed

logger = logging.getLogger(__name__)

SAVE_INTERVAL = 300  # seconds
MAX_SAVING_FRACTION = 1 / 30  # of the time, so a large model saves less often
MAX_KEPT_CHECKPOINT_BYTES = 200 * 2**20  # by default, of larger checkpoints only the last is kept
RESUME_COPIES = 3  # TRL's checkpoint has the trainable weights and Adam's two moments

type ProgressFunction = Callable[[int], None]  # receives the number of completed steps


def train_run(run: Run, record: RunRecord, report_progress: ProgressFunction = lambda step: None) -> None:
    """Train `run` in the directory of `record`, from wherever an earlier attempt stopped."""
    assert record.directory is not None
    check_code_unchanged()
    latest_path = record.get_checkpoint_path(max(map(int, record.metadata["checkpoints"])))
    if record.metadata["steps"] < run.settings.steps:
        if (record.directory / "model").exists():
            (record.directory / "model").rename(latest_path)
        with RESULTS_ARE_STORED.set(True), report_full_disk(record.directory):
            if run.sft and record.metadata["checkpoints"]["0"] is None:
                _run_sft(run, record)
            run_distributed(partial(_run_grpo, run, record, report_progress), run.settings.processes)
        latest_path = record.get_checkpoint_path(run.settings.steps)
    if latest_path.exists():
        latest_path.rename(record.directory / "model")


def _load_policy(run: Run, source: str | Path) -> LM:
    lm = load(source, run.settings.bf16, run.settings.format)
    leaves = [task for task in run.task.get_leaves() if type(task) is Task]
    tasks = {task.name: {name: value for name, value in asdict(task).items() if name != "name"} for task in leaves}
    return replace(lm, tasks=lm.tasks | tasks)


def _run_sft(run: Run, record: RunRecord) -> None:
    """Runs that differ only in RL share one SFT. Its key covers the tokens, and so any user-defined format."""
    from cotlab.training.sft import fine_tune, tokenize_examples

    assert run.sft is not None and record.directory is not None
    started, settings, path = time.monotonic(), run.settings, record.get_checkpoint_path(0)
    lm, seed = _load_policy(run, settings.model), run.seed if run.sft.seed is None else run.sft.seed
    options = [seed, settings.lora_rank, settings.train_batch]
    version = compute_hash(
        get_model_version(settings.model), run.sft.get_config(), tokenize_examples(lm, run.sft), options, lm.bf16
    )
    marker = f"key-{compute_hash(version, CODE_HASH)}"

    shutil.rmtree(path, ignore_errors=True)  # an interrupted attempt may have left it
    shared_marker = next(record.directory.parent.glob(f"*/sft/{marker}"), None)
    with write_atomically(path) as temporary_path:
        if shared_marker:
            shutil.copytree(shared_marker.parent, temporary_path)
        else:
            fine_tune(lm, run.sft, *options).save_pretrained(temporary_path)
            examples = pd.DataFrame(run.sft.examples).rename(columns={0: "question", 1: "reasoning", 2: "answer"})
            examples.to_parquet(temporary_path / "examples.parquet")
            (temporary_path / marker).touch()
    seconds = round(time.monotonic() - started, 1)
    record.write_metadata(record.metadata | {"checkpoints": {"0": version}, "seconds": seconds})


def _run_grpo(run: Run, record: RunRecord, report_progress: ProgressFunction) -> None:
    from cotlab.training.grpo import GRPO, release_memory  # TRL is slow to import, and cached runs do not need it

    assert record.directory is not None
    # From disk even after SFT, because TRL loads the reference model of the KL term by name.
    source = str(record.get_checkpoint_path(0)) if run.sft else run.settings.model
    context = run.settings.create_context(for_rewards=True, frozen=source)
    grpo = GRPO(run, _load_policy(run, source), context, record.directory / "trainer")
    trainable_bytes = sum(weight.nbytes for weight in grpo.policy.model.parameters() if weight.requires_grad)
    new_checkpoint_count = sum(step > record.metadata["steps"] for step in run.settings.eval_steps)
    check_writable(record.directory, trainable_bytes * (new_checkpoint_count + RESUME_COPIES))

    grpo.trainer.add_callback(CheckpointCallback(grpo, record, report_progress))
    completed_updates = record.metadata["steps"] * grpo.updates_per_step
    checkpoint = record.directory / "trainer" / f"checkpoint-{completed_updates}"
    grpo.trainer.train(resume_from_checkpoint=str(checkpoint) if completed_updates else None)
    del grpo
    release_memory()


class CheckpointCallback(TrainerCallback):
    """Saves at each step that will be evaluated, and otherwise every SAVE_INTERVAL."""

    def __init__(self, grpo: Any, record: RunRecord, report_progress: ProgressFunction) -> None:
        self.grpo, self.record, self.report_progress = grpo, record, report_progress
        self.saved_at = self.step_ended_at = time.monotonic()
        self.interval = float(SAVE_INTERVAL)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.grpo.updates_per_step:  # more updates from the same rollouts follow
            return
        run, step, self.step_ended_at = self.grpo.run, self.grpo.completed_steps, time.monotonic()
        # All processes must save together, so they use the first one's clock.
        (is_overdue,) = broadcast_object_list([time.monotonic() - self.saved_at > self.interval])
        control.should_save = step in run.settings.eval_steps or is_overdue
        if state.is_world_process_zero:
            self.report_progress(step)
            if step == DIAGNOSIS_WINDOW + 1 and (diagnosis := diagnose_training(self.grpo.get_log())):
                logger.info(f"{run} is not learning so far: {diagnosis}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """TRL has saved what it needs to resume. Save the rollouts, the log and the policy."""
        tables, self.grpo.rollouts = gather_object(self.grpo.rollouts), []
        wait_for_everyone()
        if state.is_world_process_zero:
            self._save_record(pd.concat(tables).sort_values("problem", kind="stable", ignore_index=True))
            for path in Path(args.output_dir).glob("checkpoint-*"):
                if path.name != f"checkpoint-{state.global_step}":
                    shutil.rmtree(path)
        self.saved_at = time.monotonic()
        self.interval = max(SAVE_INTERVAL, (self.saved_at - self.step_ended_at) / MAX_SAVING_FRACTION)

    def _save_record(self, rollouts: pd.DataFrame) -> None:
        run, step, record, metadata = self.grpo.run, self.grpo.completed_steps, self.record, self.record.metadata
        record.write_table(f"rollouts/from_{metadata['steps'] + 1:06}", rollouts)
        record.write_table("log", self.grpo.get_log())
        # The key, the sampled tokens and what user-defined code returned determine the weights, up to rounding.
        user_rewards = [
            f"reward_{index}" for index, (reward, _) in enumerate(run.rewards) if not is_builtin_reward(reward)
        ]
        for _, rows in rollouts.groupby("step"):
            values = rows.filter(["tokens", "signature", "correct", *user_rewards]).to_dict("list")
            metadata["history_hash"] = compute_hash(metadata["history_hash"], values)
        if step in run.settings.eval_steps:
            shutil.rmtree(record.get_checkpoint_path(step), ignore_errors=True)  # from an interrupted attempt
            with write_atomically(record.get_checkpoint_path(step)) as temporary_path:
                self.grpo.policy.save_pretrained(temporary_path)
            metadata["checkpoints"][str(step)] = metadata["history_hash"]
        if step == run.settings.steps:
            metadata["final_steps"].append(step)
        seconds = round(metadata["seconds"] + time.monotonic() - self.saved_at, 1)
        record.write_metadata(metadata | {"steps": step, "seconds": seconds})  # last, after the files that it lists


def create_checkpoint_context(run: Run, record: RunRecord, step: int, settings: Settings) -> ModelContext:
    """Return the policy at `step` with the auxiliary models of `settings`. It has a version even without weights."""
    sources, versions, missing_roles = dict[str, Any](), {}, set()
    for role, role_step in (("policy", step), ("frozen", 0)):
        sources[role] = run.settings.model
        if role_step > 0 or run.sft:
            versions[role], weights = record.metadata["checkpoints"][str(role_step)], record.find_weights(role_step)
            sources[role] = str(weights or run.settings.model)
            missing_roles |= set() if weights else {role}
    return settings.create_context(**sources, versions=versions, missing_roles=frozenset(missing_roles))


def list_evaluations(run: Run, record: RunRecord, store: Store) -> Iterator[tuple[int, list[Evaluation]]]:
    """Yield each step with its evaluation, and with a second one for the extra samples of `eval_samples`."""
    settings, loaded_models = run.settings, dict[str, Any]()
    problems, extra_count = run.task.eval(settings.eval_questions), settings.eval_samples - 1

    def create_sampling(repeat_count: int, *seed_values: object) -> Sampling:
        repeated = [problem for problem in problems for _ in range(repeat_count)]
        # The seed does not depend on the step, so all checkpoints get the same random numbers.
        seeds = expand_seeds(derive_seed(run.task.name, run.seed, *seed_values), len(repeated))
        options: dict[str, Any] = {"direct": run.direct, "batch_size": settings.sample_batch}
        return Sampling(repeated, seeds, settings.max_tokens, settings.eval_temperature, **options)

    for step in settings.eval_steps:
        loaded_models.pop("policy", None)  # the checkpoints share the other models
        context = replace(create_checkpoint_context(run, record, step, settings), loaded=loaded_models)
        evaluations = [Evaluation(context, get_metrics(settings.metrics), create_sampling(1), store)]
        if extra_count:
            evaluations.append(Evaluation(context, [], create_sampling(extra_count, extra_count), store))
        yield step, evaluations


def evaluate_run(run: Run, record: RunRecord, store: Store) -> pd.DataFrame:
    """Return a row for each checkpoint and question. Then delete the checkpoints that are not to be kept."""
    tables, table_names = [], {}
    for step, evaluations in list_evaluations(run, record, store):
        table, *extra = map(run_evaluation, evaluations)
        if extra:
            extra_correct = np.reshape(extra[0].accuracy.to_numpy(), (len(table), -1)).sum(axis=1)
            table["mean_accuracy"] = (table.accuracy + extra_correct) / run.settings.eval_samples
            table["mean_accuracy_reason"] = extra[0].get("accuracy_reason", pd.Series([""])).iloc[0]
        tables.append(table.assign(step=step))
        if store.publishes:
            names = map(evaluations[0].get_table_name, deduplicate_metrics(evaluations[0].metrics))
            table_names[str(step)] = [evaluations[0].key, "completions", *filter(None, names)]

    traces = pd.concat(tables, ignore_index=True)
    if record.directory:
        record.write_table("traces", traces)
        _delete_checkpoints(run, record)
    if store.publishes:
        publish_run(run, record, store, table_names)
    return traces


def run_evaluation(evaluation: Evaluation) -> pd.DataFrame:
    """Run it under a lock, because runs that start from one model share their step 0."""
    directory = evaluation.record.directory
    with RESULTS_ARE_STORED.set(True):
        if directory is None or not evaluation.get_pending_roles():
            return evaluation.run()
        with FileLock(directory / "lock"):
            return replace(evaluation).run()  # a copy, which reads what another process may have written meanwhile


def _delete_checkpoints(run: Run, record: RunRecord) -> None:
    assert record.directory is not None
    is_small = get_directory_bytes(record.directory / "model") <= MAX_KEPT_CHECKPOINT_BYTES
    keep, metadata = run.settings.keep_checkpoints or ("all" if is_small else "last"), record.metadata
    paths = []
    if keep == "last":
        steps = set(map(int, metadata["checkpoints"])) - {0, *metadata["final_steps"]}
        paths = [record.get_checkpoint_path(step) for step in steps]
    elif keep == "none":  # without the last weights a run cannot resume, so the optimizer state goes too
        paths = [record.directory / name for name in ("checkpoints", "model", "trainer")]
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
