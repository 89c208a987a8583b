"""The evaluator. `cotlab.evaluate`, `cotlab.score`, a run's checkpoints and a study's evaluations all go through it.

An evaluation has one record, with a table of completions and a table for each built-in metric. Each table is computed
in chunks, so an interrupted evaluation resumes. A user-defined metric is always recomputed.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
import torch
from tqdm import tqdm

from cotlab.chat_api import RESULTS_ARE_STORED, is_api_model
from cotlab.formats import is_builtin_format, serialize_format
from cotlab.metrics.base import Metric
from cotlab.metrics.context import AUXILIARY_ROLES, ModelContext
from cotlab.metrics.registry import deduplicate_metrics
from cotlab.models import LM
from cotlab.rollouts import (
    Completion,
    Rollout,
    build_prompts,
    build_rollouts,
    generate_rollouts,
    parse_completions,
    tabulate_rollouts,
)
from cotlab.sampling import RowSeed
from cotlab.storage.records import PublishedRecord, Record, Store, check_code_unchanged, write_published
from cotlab.tasks import Problem
from cotlab.utils import compute_hash

# Chunks do not depend on timing, because the shape of a batch changes the last digits of its scores.
CPU_CHUNK_ROWS, GPU_CHUNK_ROWS, CHUNK_CHARACTERS_PER_ROW = 128, 2048, 400
PROGRESS_SECONDS = 30.0
NO_WEIGHTS = "this checkpoint's weights are not stored: set keep_checkpoints='all' to evaluate it again"


@dataclass(frozen=True)
class Sampling:
    """One completion to sample for each problem, with the random numbers of its seed."""

    problems: Sequence[Problem]
    seeds: Sequence[RowSeed]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    direct: bool = False
    batch_size: int | None = None  # not part of the key

    @cached_property
    def has_builtin_tasks(self) -> bool:
        return all(problem.task.is_builtin for problem in self.problems)

    def get_config(self) -> list[object]:
        problems: list[list[object]] = [
            [item.task.generator, item.difficulty, item.question, item.gold] for item in self.problems
        ]
        for config, problem in zip(problems, self.problems):
            if problem.system or problem.alternatives:
                config.append([problem.system, problem.alternatives])
        options = [self.max_tokens, float(self.temperature), float(self.top_p), self.direct]
        return [problems, self.has_builtin_tasks, list(self.seeds), options]


def count_repeats(problems: Sequence[Problem]) -> Iterator[tuple[str, int]]:
    """Yield each question with the number of its earlier occurrences, from which its seed can be derived."""
    counts = Counter[str]()
    for problem in problems:
        yield problem.question, counts[problem.question]
        counts[problem.question] += 1


@dataclass
class Evaluation:
    """Metrics on completions, which are either sampled or given.

    Args:
        context: The policy and the auxiliary models.
        metrics: The metrics to compute.
        inputs: What to sample; or a table with `question` and `completion` in the policy's format; or rollouts.
        store: Where tables are cached. With None, or with a policy that is a loaded object, nothing is cached.
        cache_delay: Seconds before the first write, so that a short evaluation leaves no files.
        show_progress: Show a progress bar once a table has taken PROGRESS_SECONDS.
    """

    context: ModelContext
    metrics: Sequence[Metric]
    inputs: Sampling | pd.DataFrame | list[Rollout]
    store: Store | None = None
    cache_delay: float = 0.0
    show_progress: bool = False

    def run(self) -> pd.DataFrame:
        """Return a row for each input: its completion if that was sampled, each metric, and the metrics' settings."""
        tables = [self._get_metric_table(metric) for metric in deduplicate_metrics(self.metrics)]
        table = pd.concat([self.completions.drop(columns=["tokens", "signature"], errors="ignore"), *tables], axis=1)
        for metric in self.metrics:
            context = self.context.with_options(metric.options)
            roles = [role for role in metric.required_models if role in ("cir_variant", *AUXILIARY_ROLES)]
            table = table.assign(**{role: context.get_name(role) for role in roles})
        if self.store and self.store.publishes:
            self._publish()
        return table

    def get_pending_roles(self) -> set[str]:
        """Return the roles whose models `run` would use. The set is empty if every table that needs one is cached."""
        if isinstance(self.inputs, Sampling) and self._cached_completions is None:
            return {"policy", *(role for metric in self.metrics for role in metric.required_models)}
        pending = [metric for metric in self.metrics if self._read_cached_metric(metric) is None]
        return {role for metric in pending for role in metric.required_models} - {"tokenizer", "cir_variant"}

    @cached_property
    def key(self) -> str | None:
        version = self.context.get_version("policy") if self.context.policy is not None else "no model"
        if isinstance(self.inputs, Sampling):
            kind, config = "samples", self.inputs.get_config()
        elif isinstance(self.inputs, pd.DataFrame):
            kind, config = "scores", [list(self.inputs.question), list(self.inputs.completion)]
        else:
            kind, config = (
                "scores",
                [[item.question, item.status, item.trace and item.trace.tokens, item.gold] for item in self.inputs],
            )
        format = serialize_format(self.context.format or "")
        return version and f"{kind}-{compute_hash(version, format, self.context.bf16, config)}"

    @cached_property
    def record(self) -> Record:
        if self.store is None or self.key is None:
            return Record()
        return replace(self.store.get_evaluation_record(self.key), write_after=time.monotonic() + self.cache_delay)

    @cached_property
    def completions(self) -> pd.DataFrame:
        """The sampled completions, parsed and graded. For given completions it has no columns."""
        sampling = self.inputs
        if not isinstance(sampling, Sampling):
            return pd.DataFrame(index=range(len(sampling)))
        table = self._cached_completions
        if table is None and not self.context.is_available("policy"):
            return create_failed_table(sampling.problems, NO_WEIGHTS)
        if table is None:
            # Partial tables of a user-defined format could predate an edit to it.
            chunks = self._split_rows([0] * len(sampling.problems), is_builtin_format(self.context.format))
            table = self._compute_table("completions", "sampling", chunks, lambda rows: self._sample(sampling, rows))
        if not sampling.has_builtin_tasks:  # a user-defined grader is always applied again
            verdicts = [rollout.correct for rollout in self._rebuild_rollouts(sampling, table)]
            table = table.assign(accuracy=pd.Series(verdicts, dtype=float))
        return table

    @cached_property
    def rollouts(self) -> list[Rollout]:
        if isinstance(self.inputs, Sampling):
            return self._rebuild_rollouts(self.inputs, self.completions)
        if isinstance(self.inputs, list):
            return self.inputs
        completions = [Completion(text) for text in self.inputs.completion]
        tokenizer, format = self.context.get("tokenizer"), self.context.get_format()
        return parse_completions(tokenizer, format, list(self.inputs.question), completions, direct=False)

    @cached_property
    def _cached_completions(self) -> pd.DataFrame | None:
        """A user-defined format is replayed on the stored completions, and must give the same signatures."""
        table = self.record.read_table("completions")
        if table is None or is_builtin_format(self.context.format):
            return table
        assert isinstance(self.inputs, Sampling)
        signatures = [rollout.compute_signature() for rollout in self._rebuild_rollouts(self.inputs, table)]
        return table if signatures == list(table.signature) else None

    def _sample(self, sampling: Sampling, rows: slice) -> pd.DataFrame:
        lm: LM = self.context.get("policy")
        problems, seeds = sampling.problems[rows], sampling.seeds[rows]
        rejections = [_get_rejection_reason(lm, problem, sampling.direct) for problem in problems]
        indices = [index for index, reason in enumerate(rejections) if not reason]
        options = {name: getattr(sampling, name) for name in ("temperature", "top_p", "direct", "batch_size")}
        fitting, fitting_seeds = [problems[index] for index in indices], [seeds[index] for index in indices]
        sampled = dict(zip(indices, generate_rollouts(lm, fitting, sampling.max_tokens, seed=fitting_seeds, **options)))

        rollouts = []
        for index, problem in enumerate(problems):
            if index not in sampled:
                (empty,) = build_rollouts(lm.tokenizer, lm.format, [problem], [Completion("")], sampling.direct)
                sampled[index] = replace(empty, status=rejections[index])
            rollouts.append(sampled[index])
        table = _add_problem_columns(tabulate_rollouts(rollouts), problems)
        table["tokens"] = [list(rollout.trace.tokens) if rollout.trace else [] for rollout in rollouts]
        if not is_builtin_format(lm.format):
            table["signature"] = [rollout.compute_signature() for rollout in rollouts]
        return table

    def _rebuild_rollouts(self, sampling: Sampling, table: pd.DataFrame) -> list[Rollout]:
        tokens = table.get("tokens", [()] * len(table))  # a published record has none
        completions = list(map(Completion, table.completion, tokens, table.cut_off == 1))
        tokenizer, format = self.context.get("tokenizer"), self.context.get_format()
        rollouts = build_rollouts(tokenizer, format, sampling.problems, completions, sampling.direct)
        return [item if item.completion else replace(item, status=text) for item, text in zip(rollouts, table.status)]

    def get_table_name(self, metric: Metric) -> str | None:
        """Return the name of the metric's table in the record, or None if it must not be cached."""
        config = metric.get_config(self.context) if metric.is_builtin and self.record.directory else None
        return (config and f"{metric.columns[0]}-{compute_hash(config, self._content_hash)}") or None

    @cached_property
    def _content_hash(self) -> str:
        if isinstance(self.inputs, list) or not is_builtin_format(self.context.format):
            return compute_hash([rollout.compute_signature() for rollout in self.rollouts])
        return compute_hash(list(self.completions.get("completion", [])))

    def _read_cached_metric(self, metric: Metric) -> pd.DataFrame | None:
        name = self.get_table_name(metric)
        return self.record.read_table(name) if name else None

    def _get_metric_table(self, metric: Metric) -> pd.DataFrame:
        if (table := self._read_cached_metric(metric)) is not None:
            return table
        context, row_count = self.context.with_options(metric.options), len(self.completions)
        has_completions = "status" not in self.completions or (self.completions.status != NO_WEIGHTS).all()
        if not has_completions or not all(map(context.is_available, metric.required_models)):
            return metric.create_nan_table(row_count, NO_WEIGHTS)

        # A user-defined metric may compare rows, and API calls are announced in total before the first one.
        uses_api = any(is_api_model(context.get_source(role)) for role in metric.required_models)
        sizes = [len(rollout.completion) for rollout in self.rollouts]
        chunks = self._split_rows(sizes, metric.is_builtin and not uses_api)
        # Elsewhere a transient API failure gives NaN, which must not be cached.
        name = self.get_table_name(metric) if RESULTS_ARE_STORED.get() or not uses_api else None
        return self._compute_table(name, metric.name, chunks, lambda rows: metric.compute(self.rollouts[rows], context))

    def _split_rows(self, sizes: list[int], is_divisible: bool) -> list[slice]:
        max_rows = GPU_CHUNK_ROWS if torch.cuda.is_available() else CPU_CHUNK_ROWS
        chunks, start, character_count = [], 0, 0
        for stop, size in enumerate(sizes[:-1] if is_divisible else [], 1):
            character_count += size
            if stop - start == max_rows or character_count >= max_rows * CHUNK_CHARACTERS_PER_ROW:
                chunks.append(slice(start, stop))
                start, character_count = stop, 0
        return [*chunks, slice(start, len(sizes))]

    def _compute_table(
        self, name: str | None, label: str, chunks: list[slice], compute: Callable[[slice], pd.DataFrame]
    ) -> pd.DataFrame:
        record = self.record if name else Record()
        part_names = [f"{name}.{rows.start}-{rows.stop}" for rows in chunks]
        parts = []
        options = {"delay": PROGRESS_SECONDS, "mininterval": PROGRESS_SECONDS, "disable": not self.show_progress}
        with tqdm(desc=label, total=chunks[-1].stop, unit="trace", **options) as progress:
            for rows, part_name in zip(chunks, part_names):
                part = record.read_table(part_name)
                parts.append(compute(rows) if part is None else part)
                if part is None and rows is not chunks[-1]:
                    self._write_table(record, part_name, parts[-1])
                progress.update(rows.stop - rows.start)
        table = pd.concat(parts, ignore_index=True)
        self._write_table(record, str(name), table, obsolete=part_names)
        return table

    def _write_table(self, record: Record, name: str, table: pd.DataFrame, obsolete: Sequence[str] = ()) -> None:
        # Outside a run the cache only allows resuming, so failing to write it must not lose the result.
        with suppress(*(() if RESULTS_ARE_STORED.get() else (OSError, RuntimeError))):
            if record.directory:
                check_code_unchanged()
            record.write_table(name, table)
            for obsolete_name in obsolete:
                record.delete_table(obsolete_name)

    def _publish(self) -> None:
        tables = dict(self.record.published.tables)
        for name in ["completions", *filter(None, map(self.get_table_name, self.metrics))]:
            if (table := self.record.read_table(name)) is not None:
                tables[name] = table.drop(columns="tokens", errors="ignore")
        if self.record.published_path and tables.keys() != self.record.published.tables.keys():
            write_published(self.record.published_path, PublishedRecord({}, tables))


def create_failed_table(problems: Sequence[Problem], reason: str) -> pd.DataFrame:
    """Return the table of completions that could not be sampled. Their accuracy is NaN, and not 0."""
    table = tabulate_rollouts([Rollout(problem.question, "", "", None, reason) for problem in problems])
    return _add_problem_columns(table, problems).assign(readable=math.nan, cut_off=math.nan, accuracy_reason=reason)


def _add_problem_columns(table: pd.DataFrame, problems: Sequence[Problem]) -> pd.DataFrame:
    table.insert(1, "difficulty", pd.Series([problem.difficulty for problem in problems], dtype="str"))
    table.insert(2, "gold", pd.Series([problem.gold for problem in problems], dtype="str"))
    return table


def _get_rejection_reason(lm: LM, problem: Problem, direct: bool) -> str:
    """Return why `problem` cannot be sampled, or "" if it can."""
    if not problem.question:
        return "the row has no question"
    (prompt,) = build_prompts(lm.tokenizer, lm.format, [problem.question], direct, [problem.system])
    is_huge = len(prompt) > 50 * lm.context_length  # too long to be worth tokenizing
    if is_huge or len(lm.encode_prompt(prompt)) >= lm.context_length:
        return f"the prompt exceeds the model's context of {lm.context_length}"
    return ""
