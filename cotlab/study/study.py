"""`Study`: one execution of a notebook, from its parameters to its tables, figures and manifest."""

import importlib.util
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import pandas as pd

from cotlab import figures
from cotlab.evaluation import NO_WEIGHTS, Evaluation, Sampling, count_repeats, create_failed_table
from cotlab.formats import AUTO, Format, Thinking, resolve_format
from cotlab.metrics import cir
from cotlab.metrics.registry import MetricLike, deduplicate_metrics, get_metrics
from cotlab.models import load_tokenizer
from cotlab.presets import CATALOGS, NOTEBOOK_DEFAULTS, PRESETS, Preset, get_preset, get_skip_reason
from cotlab.rollouts import Rollout
from cotlab.scoring.viewer import Card, View
from cotlab.spending import VARIABLES, Budget, get_user_budget
from cotlab.storage.records import Store
from cotlab.study.jobs import Failure
from cotlab.study.output import Output, get_output_name, to_json
from cotlab.study.parameters import is_setting, read_parameters
from cotlab.study.plan import ACTIVE_PLAN, Plan
from cotlab.study.policies import Policy
from cotlab.study.runner import Results, Runner
from cotlab.tasks import CROS_TASKS, Problem, Task, get_task
from cotlab.training.checkpoints import create_checkpoint_context
from cotlab.training.options import get_effective_options
from cotlab.training.preflight import check_runs
from cotlab.training.spec import Run
from cotlab.utils import derive_seed, validate_names

logger = logging.getLogger(__name__)

EXECUTION_FIELDS = {"workers", "stored", "keep_checkpoints", "typical_tokens", *VARIABLES}  # they change no result
ROWS_PER_SCORING_JOB = 200
CONDITION_FIELDS = ("algorithm", "rewards", "direct", "sft")  # of a `Run`

type Conditions = Mapping[str, Mapping[str, Any]]


class Study(Output):
    """Validates a notebook's parameters, and takes all other values from the preset. `values` has them all.

    Any field of the presets, and any option of TRL's GRPOConfig, is a parameter whether or not the notebook lists it.

    Args:
        notebook: The name of the directory for its results.
        namespace: The notebook's `globals()`, which must have `preset`.

    Example:
        preset: str = "pocket"
        temperature: float = 0.7
        study = Study("my_experiment", globals())
    """

    def __init__(self, notebook: str, namespace: dict[str, Any]) -> None:
        parameters, cell_defaults = read_parameters(namespace)
        self.notebook, self.preset = notebook, parameters["preset"]
        validate_names([self.preset], PRESETS, "preset")
        if reason := get_skip_reason(self.preset, notebook):
            raise ValueError(f"{notebook} has no {self.preset} form: {reason}.")

        notebook_defaults = NOTEBOOK_DEFAULTS.get(notebook, {})
        setting_names = [name for name in parameters if name not in notebook_defaults and is_setting(name)]
        overrides = {name: parameters[name] for name in setting_names if parameters[name] is not None}
        self.values = self._resolve_values(get_user_budget() | overrides)
        self.settings = self.values.settings
        self.parameters = parameters | {name: getattr(self.values, name, parameters[name]) for name in setting_names}
        namespace.update(self.parameters)
        Budget(self.values.max_dollars, self.values.input_price, self.values.output_price).export()

        self.is_planning = ACTIVE_PLAN.get() is not None  # then only the cells that are tagged `plan` are executed
        self.plan = ACTIVE_PLAN.get() or Plan()
        self.plan.typical_tokens = self.values.typical_tokens
        self.runner = Runner(Store.open("ignore" if self.is_planning else self.values.stored), self.values.workers)

        self.changes = self._get_changed_settings(overrides)
        for name, value in parameters.items():
            if name not in (*setting_names, "preset", "name") and value != (cell_defaults | notebook_defaults).get(
                name
            ):
                self.changes[name] = to_json(value)
        output_name = get_output_name(self.preset, self.changes)
        if output_name != self.preset:
            logger.info(f"The tables and figures go to {output_name} in results/ and paper_figures/.")
        if self.values.grpo:
            logger.info(f"Passing to TRL's GRPOConfig: {self.values.grpo}")
        super().__init__(output_name)
        figures.apply_style()
        pd.set_option("display.max_colwidth", 200, "display.max_rows", 100, "display.html.use_mathjax", False)

    @classmethod
    def of(cls, notebook: str, **parameters: Any) -> Study:
        """Create a study outside a notebook, as in `Study.of("my_experiment", preset="pocket", steps=80)`."""
        return cls(notebook, parameters | {"__annotations__": dict.fromkeys(parameters, Any)})

    def __getstate__(self) -> dict[str, Any]:
        """A reward that refers to the study takes only its parameters to a worker."""
        return {name: vars(self)[name] for name in ("preset", "values", "settings", "parameters")}

    def _resolve_values(self, overrides: Mapping[str, Any]) -> Preset:
        values = get_preset(self.preset, self.notebook).but(**overrides)
        if values.vllm_if_installed and "vllm" not in overrides and values.format == "tags" and not values.lora_rank:
            values = values.but(vllm=importlib.util.find_spec("vllm") is not None)
        needs_gpu = values.needs_gpu and values.model != "pocket"
        return values.but(sr_rollouts=values.sr_rollouts or values.rollouts, needs_gpu=needs_gpu)

    def _get_changed_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        ignored = EXECUTION_FIELDS | ({"sr_rollouts"} - set(overrides))  # by default that only follows `rollouts`
        defaults, actual = [
            values.model_dump(mode="json", exclude={"grpo", *ignored}) | get_effective_options(values.grpo)
            for values in (self._resolve_values({}), self.values)
        ]
        return {name: value for name, value in sorted(actual.items()) if value != defaults.get(name)}

    def in_force(self, *names: str) -> pd.DataFrame:
        """Return a table of the values of these parameters, and of any that differ from their defaults."""
        texts = {}
        for name in dict.fromkeys(["preset", *names, *self.changes]):
            value = to_json(getattr(self.values, name, self.parameters.get(name, self.changes.get(name))))
            texts[name] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        return pd.Series(texts).to_frame("value")

    @cached_property
    def format(self) -> Format:
        name = self.settings.format
        return resolve_format(load_tokenizer(self.settings.model) if name in (AUTO, Thinking.name) else None, name)

    def task(self, name: str, by_difficulty: bool = False) -> Task:
        """Return a task with this preset's settings. Any other ReasoningGym generator has its default settings.

        Args:
            name: Such as "gcd".
            by_difficulty: Give the CRoS paper's tasks its four levels. The pocket tasks always have three.
        """
        task = get_task(name, CATALOGS[self.preset] | (CROS_TASKS if by_difficulty else {}))
        return replace(task, max_gold_fraction=self.values.max_gold_fraction)

    def create_runs(
        self, tasks: Iterable[str | Task], conditions: Conditions, seeds: Iterable[int] | None = None
    ) -> list[Run]:
        """Return a run for each task, seed and condition, and add them to the plan.

        Args:
            tasks: Names as for `task`, or `Task` objects.
            conditions: By name, what each condition changes: `rewards`, `algorithm`, `direct` and `sft` as for `Run`,
                any setting, or any option of TRL. `sft` may also be a function of the task and the seed.
            seeds: The default is the study's.

        Example:
            conditions = {"outcome": {}, "cir": {"rewards": (*OUTCOME, (CIRReward(), 1.0)), "temperature": 0.7}}
            results = study.train(study.create_runs(["gcd", "lcm"], conditions))
        """
        resolved_tasks = [task if isinstance(task, Task) else self.task(task) for task in tasks]
        runs = []
        for task, seed, name in product(resolved_tasks, self.values.seeds if seeds is None else seeds, conditions):
            changes = dict(conditions[name])
            arguments = {field: changes.pop(field) for field in CONDITION_FIELDS if field in changes}
            if callable(arguments.get("sft")):
                arguments["sft"] = arguments["sft"](task, seed)
            runs.append(Run(task, seed, self.settings.but(**changes), condition=name, **arguments))
        self.plan.add_runs(runs)
        return runs

    def preview(self, run: Run) -> pd.DataFrame:
        """Return the rollouts of the first step of `run`, with each weighted reward and the advantage.

        Example:
            study.preview(run).sort_values(["group", "advantage"])
        """
        from cotlab.training.grpo import preview_first_step  # TRL is slow to import

        check_runs([replace(run, settings=run.settings.but(metrics=[], processes=1, vllm=False))])
        return preview_first_step(run)

    def train(self, runs: Run | Sequence[Run]) -> Results:
        """Train the runs and evaluate their checkpoints: a cached, parallel map of what `cotlab.train` does.

        Args:
            runs: The grid, or one run. A run that fails stays in the tables as NaN, and `save_manifest` then raises.

        Returns:
            The held-out `traces`, the training `log` and the list of `runs`.

        Example:
            results = study.train([Run(study.task("gcd"), seed, study.settings) for seed in (0, 1, 2)])
        """
        return self.runner.train([runs] if isinstance(runs, Run) else runs)

    def evaluate(
        self,
        policies: Sequence[Policy],
        problems: Sequence[Problem] | Callable[[Policy], Sequence[Problem]],
        metrics: Iterable[MetricLike] = (),
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_tokens: int | None = None,
    ) -> pd.DataFrame:
        """Sample one completion from each policy for each problem, grade it and score it.

        Args:
            policies: Such as `[Policy.after(run) for run in runs]`.
            problems: List one several times to get several samples. It may be a function of the policy.
            metrics: Names, or user-defined functions.
            temperature: For sampling.
            top_p: For sampling.
            max_tokens: The default is that of the policy's settings.

        Returns:
            A row for each completion. A policy that fails has rows of NaN, and `save_manifest` then raises.

        Example:
            study.evaluate([Policy.before(run), Policy.after(run)], study.task("lcm").eval(50), ["cir"])
        """
        requests = []
        for policy in policies:
            if items := list(problems(policy) if callable(problems) else problems):
                seeds = [(derive_seed(policy.seed, question, repeat), 0) for question, repeat in count_repeats(items)]
                sampling = Sampling(items, seeds, max_tokens or policy.settings.max_tokens, temperature, top_p)
                requests.append((policy.with_settings(metrics=metrics), sampling))

        if not requests:
            return create_failed_table([], "").assign(task="", **Policy("", 0, self.settings).labels)
        tables = []
        for (policy, sampling), table in zip(requests, self.runner.evaluate(requests)):
            if isinstance(table, Failure):
                table = create_failed_table(sampling.problems, f"the evaluation failed: {table.cause}")
            tables.append(table.assign(task=[problem.task.name for problem in sampling.problems], **policy.labels))
        return pd.concat(tables, ignore_index=True)

    def score(
        self, traces: pd.DataFrame, metrics: Iterable[MetricLike], policy: Policy | None = None, **changes: Any
    ) -> pd.DataFrame:
        """Add metrics to existing traces.

        Args:
            traces: A table with `question` and `completion`.
            metrics: Names, or user-defined functions. Their columns replace any that the table has.
            policy: The model to compute them under, if they need one. The default is the study's, before RL.
            changes: Other settings to compute them with, such as `verifier`.

        Returns:
            The table with the metrics' columns.

        Example:
            study.score(results.traces, ["sr"], verifier="pocket-verifier-b")
        """
        policy = (policy or Policy("base", 0, self.settings, self.settings.model)).with_settings(
            metrics=metrics, **changes
        )
        traces, resolved = traces.reset_index(drop=True), deduplicate_metrics(get_metrics(policy.settings.metrics))
        # Each run's rows are one evaluation, so that adding a seed leaves the others cached.
        keys = traces.run if "run" in traces else traces.index // ROWS_PER_SCORING_JOB
        parts = [rows[["question", "completion"]] for _, rows in traces.groupby(keys, sort=False, dropna=False)]

        def create_nan_table(row_count: int, reason: str) -> pd.DataFrame:
            return pd.concat([metric.create_nan_table(row_count, reason) for metric in resolved], axis=1)

        tables = []
        for rows, table in zip(parts, self.runner.evaluate([(policy, rows) for rows in parts])):
            if isinstance(table, Failure):
                table = create_nan_table(len(rows), f"scoring failed: {table.cause}")
            tables.append(table.set_axis(rows.index))
        scores = pd.concat(tables) if tables else create_nan_table(0, "")
        return traces.drop(columns=scores.columns, errors="ignore").join(scores)

    def view(self, rows: pd.DataFrame, titles: Iterable[str]) -> View:
        """Show traces of one question from this study's runs side by side, each under the checkpoint that wrote it.

        Example:
            rows = stats.typical_question(results.traces, "step")
            study.view(rows, [f"Step {step}" for step in rows.step])
        """
        cards, note = [], ""
        for index, (row, title) in enumerate(zip(rows.to_dict("records"), titles, strict=True)):
            entries = [entry for entry in self.runner.records if entry[0].labels.items() <= row.items()]
            trace = self.format.read(row["completion"]).trace if row["status"] == "ok" else None
            if entries and trace:
                run, record = entries[0]
                context = create_checkpoint_context(run, record, row["step"], run.settings)
                row |= Evaluation(context, [cir.CURVE], rows.iloc[[index]], self.runner.store).run().iloc[0].to_dict()
            if row.get("curve_cir_reason") == NO_WEIGHTS:
                note = "Some tokens are not coloured, since the weights that wrote them are not on this machine."
                del row["curve_cir_reason"]
            rollout = Rollout(row["question"], "", row["completion"], trace, row["status"], row["accuracy"] == 1)
            cards.append(Card(figures.format_condition(title), rollout, row))
        return View([(rows.question.iloc[0], cards)], note)
