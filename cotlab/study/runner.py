"""Training and evaluating a grid. Whatever the store has is read in this process, and the rest becomes jobs."""

import logging
import math
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from tqdm import tqdm

from cotlab.evaluation import Evaluation, create_failed_table
from cotlab.metrics.context import ModelContext
from cotlab.metrics.registry import deduplicate_metrics, get_metrics
from cotlab.model_files import is_pocket_model
from cotlab.presets import Workers
from cotlab.storage.files import check_writable, write_text
from cotlab.storage.records import CODE_HASH, Store, check_code_unchanged
from cotlab.study.jobs import Failure, Job, run_locally
from cotlab.study.plan import Plan
from cotlab.study.policies import Policy
from cotlab.training.checkpoints import (
    create_checkpoint_context,
    evaluate_run,
    list_evaluations,
    run_evaluation,
    train_run,
)
from cotlab.training.preflight import check_requirements, check_runs, get_auxiliary_models
from cotlab.training.reuse import acquire_record, get_published_key, get_rejection_reason, list_candidates
from cotlab.training.runs import RunRecord, diagnose_training, summarize_run
from cotlab.training.spec import Run, Settings
from cotlab.utils import compute_hash

logger = logging.getLogger(__name__)

LOG_INTERVAL = 30  # seconds between updates of the progress bar


@dataclass(frozen=True)
class Results:
    """What `study.train` returns.

    Attributes:
        traces: A row for each run, checkpoint and question.
        runs: A row for each run, with its `seconds` and any `failure`. Its trained model is in runs/NAME/model.
        log: A row for each run and training step, with these keys. NAME is a reward's name.

            - `step`: Counted from 1.
            - `accuracy`: The fraction of the rollouts that are correct.
            - `readable`: The fraction that have an answer.
            - `cut_off`: The fraction that reached `max_tokens`.
            - `completion_tokens`: Their mean length.
            - `no_signal`: The fraction of the groups whose total rewards all tie, and so give no gradient.
            - `reward/NAME`: The reward's mean, before its weight.
            - `measured/NAME`: The fraction of the rollouts that it gave a number, not counting 0 for no answer.
            - `scored/NAME`: For a metric, the fraction that it could score of the rollouts that it applies to.
            - `score/NAME`: That metric's mean, before any ranking.
            - `varied/NAME`: Of the groups with two or more scored rollouts, the fraction in which the metric varies.
            - `grad_norm`, `learning_rate`: As TRL logs them.
            - `kl`: With `kl_weight`, the divergence from the model before RL.
            - `vllm_ratio`, `vllm_truncated`: With `vllm`, the mean importance ratio, and the fraction truncated.
    """

    traces: pd.DataFrame
    log: pd.DataFrame
    runs: pd.DataFrame


class Runner:
    def __init__(self, store: Store, workers: Workers) -> None:
        self.store, self.workers = store, workers
        self.failures: dict[str, str] = {}  # the cause, by the job's name
        self.published_count = 0
        self.records: list[tuple[Run, RunRecord]] = []  # of the runs that were requested, with the latest first
        self.local_records: dict[int, tuple[Run, RunRecord]] = {}  # by `id`, runs that were trained only for weights

    def train(self, runs: Sequence[Run]) -> Results:
        runs = _deduplicate_runs(runs)
        try:
            records = [self._find_record(run) for run in runs]
        except OSError:  # a model is unavailable, so report that with everything else that is
            check_runs(runs, self.workers == "slurm")
            raise
        outcomes: list[Any] = [None] * len(runs)
        for index, (run, record) in enumerate(zip(runs, records)):
            if record and not any(map(Evaluation.get_pending_roles, self._list_evaluations(run, record))):
                outcomes[index] = record, evaluate_run(run, record, self.store)
        self._log_published(sum(record.directory is None for record in filter(None, records)), len(runs), "runs")

        if pending := [index for index, outcome in enumerate(outcomes) if outcome is None]:
            untrained_count = records.count(None)
            counts = f"{untrained_count} to train, {len(pending) - untrained_count} to evaluate"
            logger.info(f"{len(runs)} run(s): {len(runs) - len(pending)} finished earlier, {counts}")
            results = self._execute_runs([(runs[index], records[index]) for index in pending], evaluates=True)
            for index, result in zip(pending, results):
                outcomes[index] = result
        if all(isinstance(outcome, Failure) for outcome in outcomes):
            raise RuntimeError(f"Every run failed. The first one's cause: {outcomes[0].cause}")
        tables = [self._tabulate_run(run, outcome) for run, outcome in zip(runs, outcomes)]
        return Results(*(pd.concat(parts, ignore_index=True) for parts in zip(*tables)))

    def _list_evaluations(self, run: Run, record: RunRecord) -> list[Evaluation]:
        return [item for _, evaluations in list_evaluations(run, record, self.store) for item in evaluations]

    def _find_record(self, run: Run) -> RunRecord | None:
        """Return a finished record. A published one has no weights, so it must have every table that needs them."""
        for record in list_candidates(run, self.store):
            if get_rejection_reason(run, record) or record.metadata["steps"] < run.settings.steps:
                continue
            if record.directory or all(map(_has_required_models, self._list_evaluations(run, record))):
                return record
        return None

    def _tabulate_run(self, run: Run, outcome: Failure | tuple[RunRecord, pd.DataFrame]) -> list[pd.DataFrame]:
        if isinstance(outcome, Failure):
            reason, problems = f"the run failed: {outcome.cause}", run.task.eval(run.settings.eval_questions)
            metrics = deduplicate_metrics(get_metrics(run.settings.metrics))
            traces = create_failed_table(problems, reason).join(
                [item.create_nan_table(len(problems), reason) for item in metrics]
            )
            traces = traces.merge(pd.Series(run.settings.eval_steps, name="step"), how="cross")
            log, summary = pd.DataFrame(), summarize_run(get_published_key(run), math.nan, failure=outcome.cause)
        else:
            record, traces = outcome
            self.records.insert(0, (run, record))
            log = record.read_log(run.settings.steps)
            summary = summarize_run(record.name, record.metadata["seconds"], diagnose_training(log))
            if record.directory and summary.not_learning[0]:
                logger.info(f"{run} is not learning: {summary.not_learning[0]}")
        return [table.assign(**run.labels, run=summary.run[0]) for table in (traces, log, summary)]

    def _execute_runs(self, requests: Sequence[tuple[Run, RunRecord | None]], evaluates: bool) -> list[Any]:
        """Train each run that has no record. With `evaluates`, evaluate the checkpoints of all of them."""
        check_runs([run for run, _ in requests], self.workers == "slurm")
        check_writable(self.store.runs_directory)
        plan, request_id = Plan(), uuid.uuid4().hex
        plan.add_runs([run for run, record in requests if record is None])
        if plan.runs:
            logger.info(f"Plan: {'. '.join([plan.format_runs(), *plan.format_calls()])}.")
            for line in plan.format_cpu_time():
                logger.info(line)
            if not all(is_pocket_model(run.settings.model) for run in plan.runs.values()):
                logger.info('For a quick trial, interrupt this and set preset = "pocket".')

        with TemporaryDirectory(dir=self.store.runs_directory, prefix=".progress-", ignore_cleanup_errors=True) as name:
            jobs = []
            for index, (run, record) in enumerate(requests):
                is_builtin = run.is_builtin and all(metric.is_builtin for metric in get_metrics(run.settings.metrics))
                key = compute_hash(
                    get_published_key(run), run.settings.model_dump(mode="json"), is_builtin or request_id
                )
                report_progress = partial(_write_progress, Path(name, str(index)))
                function = partial(_train_and_evaluate, run, record, self.store, request_id, report_progress, evaluates)
                jobs.append(_create_job(str(run), compute_hash(key, evaluates), function, run.settings))
            return self._execute_jobs(jobs, [run.settings.steps for run, _ in requests], "step", Path(name))

    def _execute_jobs(
        self, jobs: Sequence[Job], sizes: list[int], unit: str, progress_directory: Path | None = None
    ) -> list[Any]:
        check_code_unchanged()
        if self.workers == "slurm":
            from cotlab.study.slurm import run_on_slurm

            updates = run_on_slurm(jobs)
        else:
            updates = run_locally(jobs, self.workers)
        results: dict[int, Any] = {}
        with tqdm(total=sum(sizes), unit=unit, file=sys.stdout, mininterval=LOG_INTERVAL, delay=5, miniters=0) as bar:
            for update in updates:
                results |= update
                paths = progress_directory.glob("[0-9]*") if progress_directory else []
                counts = {int(path.name): path.stat().st_size for path in paths} | {
                    index: sizes[index] for index in results
                }
                bar.update(sum(counts.values()) - bar.n)

        for index, job in enumerate(jobs):
            self.failures.pop(job.name, None)
            if isinstance(failure := results[index], Failure):
                path = self.store.runs_directory / "errors" / f"{job.key}.txt"
                with suppress(OSError):  # the cause may be a full disk
                    write_text(path, f"{failure.cause}\n\n{failure.details}")
                logger.warning(f"{job.name} failed: {failure.cause} (see {path})")
                self.failures[job.name] = failure.cause
        return [results[index] for index in range(len(jobs))]

    def evaluate(self, requests: Sequence[tuple[Policy, Any]]) -> list[pd.DataFrame | Failure]:
        """Return the table of each request, which is a policy and the `inputs` of an `Evaluation`."""
        evaluations = [self._create_evaluation(*request) for request in requests]
        incomplete = [index for index, item in enumerate(evaluations) if not (item and _has_required_models(item))]
        self._train_weights([requests[index][0] for index in incomplete if requests[index][0].run])
        for index in incomplete:
            evaluations[index] = self._create_evaluation(*requests[index], needs_weights=True)

        results: list[Any] = [Failure("its run failed")] * len(requests)
        jobs, requirements, published_count = {}, [], 0
        for index, ((policy, _), evaluation) in enumerate(zip(requests, evaluations)):
            if evaluation and not evaluation.get_pending_roles():
                published_count += bool(evaluation.record.published.tables)
                results[index] = run_evaluation(evaluation)
            elif evaluation:
                name, key = f"evaluation of {policy.condition} (seed {policy.seed})", uuid.uuid4().hex[:16]
                jobs[index] = _create_job(
                    name, key, partial(run_evaluation, replace(evaluation)), policy.settings.but(processes=1)
                )
                names = [
                    name for item in evaluation.metrics for name in get_auxiliary_models(item, policy.settings).values()
                ]
                requirements += [(policy.settings, name) for name in (policy.model or policy.settings.model, *names)]
        self._log_published(published_count, len(requests), "evaluations")
        if jobs:
            check_requirements(requirements, self.workers == "slurm")
            for index, result in zip(jobs, self._execute_jobs(list(jobs.values()), [1] * len(jobs), "evaluation")):
                results[index] = result
        return results

    def _create_evaluation(self, policy: Policy, inputs: Any, needs_weights: bool = False) -> Evaluation | None:
        context = self.get_context(policy, needs_weights)
        return Evaluation(context, get_metrics(policy.settings.metrics), inputs, self.store) if context else None

    def get_context(self, policy: Policy, needs_weights: bool = False) -> ModelContext | None:
        """Return the policy with its auxiliary models, or None if its run has no record."""
        if policy.run is None:
            return policy.settings.create_context(policy=policy.model, frozen=policy.settings.model)
        entries = [*(self.local_records.values() if needs_weights else []), *self.records]
        record = next((record for run, record in entries if run is policy.run), None) or self._find_record(policy.run)
        return create_checkpoint_context(policy.run, record, policy.step, policy.settings) if record else None

    def _train_weights(self, policies: Sequence[Policy]) -> None:
        """Train the runs of these policies locally, as far as their steps, and evaluate nothing."""
        by_run = {id(policy.run): policy for policy in sorted(policies, key=lambda policy: policy.step)}
        if not by_run:
            return
        logger.info("This needs the policies' weights, which published runs do not have.")
        runs = [policy.run for policy in by_run.values() if policy.run]
        requests = []
        for run, policy in zip(runs, by_run.values()):
            if run.settings.keep_checkpoints == "none" and policy.step:
                raise ValueError(f"{run} keeps no weights. Train it with keep_checkpoints='last'.")
            requests.append((replace(run, settings=run.settings.but(steps=max(1, policy.step), metrics=[])), None))

        earlier_contexts = [self.get_context(policy) for policy in by_run.values()]
        outcomes = self._execute_runs(requests, evaluates=False)
        for run, policy, earlier_context, outcome in zip(runs, by_run.values(), earlier_contexts, outcomes):
            if isinstance(outcome, Failure):
                continue
            self.local_records[id(run)] = run, outcome[0]
            if (
                earlier_context
                and earlier_context.versions["policy"] != outcome[0].metadata["checkpoints"][str(policy.step)]
            ):
                difference = f"{run} has other weights here than its published tables came from."
                if self.store.publishes:
                    raise ValueError(f"{difference} Its new tables cannot be published beside those.")
                logger.info(f"{difference} Set `stored` to 'ignore' to compute all of its tables from yours.")

    def _log_published(self, count: int, total: int, kind: str) -> None:
        self.published_count += count
        if count:
            logger.info(f"Using stored {kind} from results/stored for {count} of {total}.")


def _deduplicate_runs(runs: Sequence[Run]) -> list[Run]:
    def get_signature(run: Run) -> list[Any]:
        user_code = [] if run.is_builtin else [run.rewards, run.task]
        return [
            run.get_config(),
            run.settings.steps,
            run.settings.eval_questions,
            run.settings.reward_verifier,
            *user_code,
        ]

    by_labels: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        first = by_labels.setdefault(tuple(run.labels.values()), run)
        if first is not run and (get_signature(first), get_published_key(first)) != (
            get_signature(run),
            get_published_key(run),
        ):
            raise ValueError(f"Two different runs are both called {run}. Give each its own `condition`.")
    if not by_labels:
        raise ValueError("`runs` is empty.")
    return list(by_labels.values())


def _has_required_models(evaluation: Evaluation) -> bool:
    return all(map(evaluation.context.is_available, evaluation.get_pending_roles()))


def _create_job(name: str, key: str, function: Callable[[], Any], settings: Settings) -> Job:
    gpu_count = settings.processes if settings.needs_gpu else 0
    prefers_cpu = not settings.needs_gpu and is_pocket_model(settings.model)
    return Job(name, compute_hash(key, CODE_HASH), function, gpu_count, prefers_cpu, settings.vllm)


def _write_progress(path: Path, step: int) -> None:
    with suppress(OSError):  # a Slurm job outlives its notebook's directory
        path.write_text("." * step)


def _train_and_evaluate(
    run: Run, record: RunRecord | None, store: Store, request_id: str, report_progress: Any, evaluates: bool
) -> tuple[RunRecord, pd.DataFrame | None]:
    if record and record.directory is None:
        return record, evaluate_run(run, record, store)
    with acquire_record(run, store, request_id) as local_record:
        train_run(run, local_record, report_progress)
        return local_record, evaluate_run(run, local_record, store) if evaluates else None
