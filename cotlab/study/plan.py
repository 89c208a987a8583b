"""What a study would train, call and cost, as a sum over its configurations. It needs no GPU, key or download."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

from cotlab.chat_api import is_api_model, is_paid_model
from cotlab.metrics.base import Metric
from cotlab.metrics.context import FROZEN
from cotlab.metrics.registry import MetricLike, deduplicate_metrics, get_metrics
from cotlab.metrics.verifier_check import CHECK_SUMS, CONTROLS
from cotlab.metrics.verifiers import FILL_PREFIX
from cotlab.model_files import KNOWN_MODELS, POCKET_MODELS
from cotlab.spending import Budget, get_total_spent
from cotlab.storage.files import PROJECT_DIRECTORY
from cotlab.storage.records import read_published
from cotlab.training.checkpoints import MAX_KEPT_CHECKPOINT_BYTES, RESUME_COPIES
from cotlab.training.preflight import get_auxiliary_models, list_metrics
from cotlab.training.spec import Run, Settings
from cotlab.utils import compute_hash

ACTIVE_PLAN: ContextVar[Plan | None] = ContextVar("active_plan", default=None)  # set by `cotlab reproduce`
STEP_TIMES = json.loads(Path(__file__).with_name("step_times.json").read_text("utf-8"))  # by benchmarks/gpu_step.py
MAX_CALLS_PER_TRACE = {"verifier": 2, "editor": 1, "corrupter": 5, "judge": 4}
MAX_CHECK_TRACES = 2 * len(CHECK_SUMS) * len(CONTROLS)  # worked and vague ones, for each type of answer
# Typical lengths. A reply has no hidden thinking, and a corrupter sees one step and no question.
INSTRUCTION_TOKENS, QUESTION_TOKENS, STEP_TOKENS, REPLY_TOKENS = 120, 200, 50, 30
TIMED_RUN_COUNT = 20
BYTES_PER_WEIGHT, BYTES_PER_TOKEN = 4, 3  # in a checkpoint, and in the table of rollouts


@dataclass
class Plan:
    """Add a study's work to it, and print it. A run that several notebooks share counts once.

    Example:
        study.plan.add_runs(runs)
        print(study.plan)
    """

    typical_tokens: int | None = None  # a trace's mean length; the default is `max_tokens`
    runs: dict[str, Run] = field(default_factory=dict)
    models: dict[str, Settings] = field(default_factory=dict)  # each with settings that require it
    gpu_seconds: Counter[str] = field(default_factory=Counter)  # by purpose
    assumed_lengths: dict[str, set[int]] = field(default_factory=dict)  # by model
    untimed_kinds: set[str] = field(default_factory=set)
    api_usage: dict[str, Counter[str]] = field(default_factory=dict)  # by model: calls, input and output tokens
    call_counts: Counter[str] = field(default_factory=Counter)  # by key
    kept_bytes: float = 0.0
    peak_run_bytes: float = 0.0

    def add_runs(self, runs: Iterable[Run]) -> None:
        for run in runs:
            settings = run.settings
            key = compute_hash(run.get_config(), run.condition, settings.steps, settings.eval_questions)
            if key in self.runs:
                continue
            self.runs[key] = run
            reward_metrics, eval_metrics = list_metrics(run)
            rollout_count, eval_count = _count_rollouts(run), len(settings.eval_steps) * settings.eval_questions
            sft_count = run.sft.epochs * len(run.sft.examples) if run.sft else 0
            self._add_time(settings, "sampling", "sampling", rollout_count, run.direct)
            self._add_time(settings, "updates", "update", rollout_count + sft_count, run.direct)
            self._add_metrics(settings, "rewards", reward_metrics, rollout_count)
            self._add_time(settings, "evaluation", "sampling", eval_count * settings.eval_samples, run.direct)
            self._add_metrics(settings, "evaluation", eval_metrics, eval_count)
            self._add_disk(run)

    def add_evaluation(
        self, settings: Settings, row_count: int, metrics: Iterable[MetricLike] = (), samples: bool = True
    ) -> None:
        """Add `row_count` rows of `study.evaluate`, or with `samples=False` of `study.score`."""
        self._add_time(settings, "evaluation", "sampling", row_count if samples else 0)
        self._add_metrics(settings, "evaluation", deduplicate_metrics(get_metrics(metrics)), row_count)

    def add_calls(
        self, settings: Settings, model: str, call_count: int, tokens: tuple[int, int] | None = None, key: str = ""
    ) -> None:
        """Add calls to an auxiliary model, each with `tokens` in and out. Each `key` counts only its largest total."""
        if model == FROZEN:
            return
        if key:
            call_count = max(0, call_count - self.call_counts[key])
            self.call_counts[key] += call_count
        self.models.setdefault(model.removeprefix(FILL_PREFIX), settings)
        if is_api_model(model):
            input_tokens, output_tokens = tokens or (QUESTION_TOKENS, REPLY_TOKENS)
            usage = {"calls": 1, "input": INSTRUCTION_TOKENS + input_tokens, "output": output_tokens}
            self.api_usage.setdefault(model, Counter()).update(
                {name: call_count * size for name, size in usage.items()}
            )

    def _get_length(self, settings: Settings) -> int:
        return min(settings.max_tokens, self.typical_tokens or settings.max_tokens)

    def _add_metrics(self, settings: Settings, purpose: str, metrics: Iterable[Metric], trace_count: int) -> None:
        for metric in metrics:
            if {"policy", "frozen"} & set(metric.required_models):
                is_full_cir = (metric.name, purpose) == ("cir", "evaluation")
                kind = "cir_at_every_token" if is_full_cir else metric.name.removesuffix("_last_held")
                self._add_time(settings, purpose, kind, trace_count)
            for role, model in get_auxiliary_models(metric, settings, for_rewards=purpose == "rewards").items():
                check_count = MAX_CHECK_TRACES if role == "verifier" else 0
                call_count = MAX_CALLS_PER_TRACE[role] * (trace_count + check_count)
                input_tokens = STEP_TOKENS if role == "corrupter" else QUESTION_TOKENS + self._get_length(settings)
                self.add_calls(settings, model, call_count, (input_tokens, REPLY_TOKENS))
                if role != "corrupter" and not is_api_model(model):  # Adding Mistakes was timed with its corrupter
                    self._add_time(settings, purpose, "helper_call", call_count)

    def _add_time(self, settings: Settings, purpose: str, kind: str, trace_count: int, direct: bool = False) -> None:
        self.models.setdefault(settings.model, settings)
        if not settings.needs_gpu:
            return
        timings = [item for item in STEP_TIMES["timings"].values() if item["model"] == settings.model]
        timings = [item for item in timings if kind in item["seconds_per_trace"]]
        if not timings:
            self.untimed_kinds.add(f"{kind} with {settings.model}")
            return
        length = QUESTION_TOKENS if direct else self._get_length(settings)  # a direct answer costs about its prompt
        self.assumed_lengths.setdefault(settings.model, set()).add(self._get_length(settings))
        nearest = min(timings, key=lambda item: abs(item["tokens"] - length))
        self.gpu_seconds[purpose] += trace_count * nearest["seconds_per_trace"][kind] * length / nearest["tokens"]

    def _add_disk(self, run: Run) -> None:
        settings, sizes = run.settings, KNOWN_MODELS.get(run.settings.model, {})
        weight_count = (
            settings.lora_rank * sizes.get("lora_weights", 0) if settings.lora_rank else sizes.get("weights", 0)
        )
        checkpoint_bytes = BYTES_PER_WEIGHT * weight_count
        keep = settings.keep_checkpoints or ("all" if checkpoint_bytes <= MAX_KEPT_CHECKPOINT_BYTES else "last")
        max_copies = len(settings.eval_steps) - 1 + RESUME_COPIES
        copies = {"all": max_copies, "last": 1 + RESUME_COPIES, "none": 0}[keep] + bool(run.sft)
        token_count = 0 if run.direct else _count_rollouts(run) * self._get_length(settings)
        self.kept_bytes += copies * checkpoint_bytes + BYTES_PER_TOKEN * token_count
        self.peak_run_bytes = max(self.peak_run_bytes, (max_copies + RESUME_COPIES) * checkpoint_bytes)

    def __str__(self) -> str:
        disk = (
            f"about {self.kept_bytes / 1e9:,.1f} GB kept, and {self.peak_run_bytes / 1e9:,.2f} GB for each active run"
        )
        sections = {
            "Runs": [self.format_runs()],
            "Time": self._format_gpu_time() + self.format_cpu_time(),
            "API": self.format_calls(),
            "Disk": [disk],
            "Model": [f"{name}: {_describe_terms(name)}" for name in self.models],
        }
        return "\n".join(f"{label:<7}" + f"\n{'':<7}".join(lines) for label, lines in sections.items() if lines)

    def format_runs(self) -> str:
        step_count = sum(run.settings.steps for run in self.runs.values())
        rollout_count = sum(map(_count_rollouts, self.runs.values()))
        return f"{len(self.runs):,} run(s), with {step_count:,} steps and {rollout_count:,} rollouts in all"

    def _format_gpu_time(self) -> list[str]:
        lines = []
        if hours := self.gpu_seconds.total() / 3600:
            terms = " + ".join(f"{seconds / 3600:,.0f} for {name}" for name, seconds in self.gpu_seconds.items())
            lines.append(f"{hours:,.0f} GPU-hours, or {hours / 24:,.1f} GPU-days: {terms}")
            lines.append(f"That is from steps timed on one {STEP_TIMES['gpu']}, without vLLM. See docs/scaling.md.")
        for model, lengths in self.assumed_lengths.items():
            tokens = " or ".join(f"{length:,}" for length in sorted(lengths))
            lines.append(f"It assumes that {model}'s traces average {tokens} tokens. Set that with `typical_tokens`.")
        return lines + [
            f"The time is unknown for {kind}, which was never timed." for kind in sorted(self.untimed_kinds)
        ]

    def format_cpu_time(self) -> list[str]:
        """Extrapolate from each model's published runs."""
        rollout_counts, lines = Counter[str](), []
        for run in self.runs.values():
            rollout_counts[run.settings.model] += 0 if run.settings.needs_gpu else _count_rollouts(run)
        for model, rollout_count in (+rollout_counts).items():
            if (seconds := _get_seconds_per_rollout(model)) is None:
                lines.append(f"The time is unknown for {model}, which has no published run.")
                continue
            minutes = math.ceil(seconds * rollout_count / 60)
            duration = f"{minutes / 60:,.1f} core-hours" if minutes > 90 else f"{minutes} core-minute(s)"
            lines.append(
                f"Training {model} takes about {duration} at its published runs' rate, and evaluation is extra."
            )
        return lines

    def format_calls(self) -> list[str]:
        """The counts are upper bounds, since repeated prompts and cached replies cost nothing."""
        budget, lines, dollars = Budget.from_environment() or Budget(), [], 0.0
        for model, usage in self.api_usage.items():
            tokens = f"about {usage['input'] / 1e6:,.1f}M tokens in and {usage['output'] / 1e6:,.1f}M out"
            lines.append(f"{model}: at most {usage['calls']:,} calls, with {tokens}")
            dollars += budget.compute_cost(usage["input"], usage["output"]) if is_paid_model(model) else 0
        if dollars:
            prices = f"${budget.input_price:g} and ${budget.output_price:g} for a million tokens in and out"
            lines.append(f"${dollars:,.0f} at {prices}, which `input_price` and `output_price` set")
            lines.append(
                f"The cap, `max_dollars`, is ${budget.max_dollars:,.2f}, of which ${get_total_spent():,.2f} is spent"
            )
        return lines or ["No API calls"]


def _count_rollouts(run: Run) -> int:
    return run.settings.steps * run.settings.prompts_per_step * run.settings.rollouts


@cache
def _get_seconds_per_rollout(model: str) -> float | None:
    """Return the mean over some of the published runs of `model`, which are taken in the order of their hashes."""
    if model not in KNOWN_MODELS:
        return None
    paths = sorted(PROJECT_DIRECTORY.glob("results/stored/*.json.xz"), key=lambda path: path.name.rpartition("-")[2])
    records = (read_published(path).about for path in paths if not path.name.startswith(("samples-", "scores-")))
    rates = []
    for about in islice((about for about in records if about["identity"]["model"] == model), TIMED_RUN_COUNT):
        rollouts_per_step = about["identity"]["prompts_per_step"] * about["identity"]["rollouts"]
        rates.append(about["seconds"] / about["steps"] / rollouts_per_step)
    return mean(rates) if rates else None


def _describe_terms(model: str) -> str:
    if is_api_model(model):
        return "paid, with the key in OPENAI_API_KEY" if is_paid_model(model) else "served on this machine"
    if model in POCKET_MODELS:
        return "ships with cotlab"
    known: dict[str, Any] = KNOWN_MODELS.get(model, {})
    gate = ". Accept it on the hub, and run `hf auth login`" if known.get("gated") else ""
    return known.get("licence", "see its own page for its licence") + gate
