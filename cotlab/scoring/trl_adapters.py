"""cotlab's rewards and metrics in a user's own GRPOTrainer."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import pandas as pd
import torch
from transformers import Trainer, TrainerCallback

from cotlab.chat_templates import Tokenizer
from cotlab.formats import Format
from cotlab.metrics.context import DEFAULT_VERIFIER, ModelContext
from cotlab.metrics.registry import MetricLike, get_metrics
from cotlab.metrics.verifiers import Verifier, load_verifier
from cotlab.models import LM
from cotlab.rewards import (
    IfCorrect,
    RewardLike,
    compute_rewards,
    create_groups,
    formatting,
    get_reward_metric,
    get_reward_name,
    outcome,
    prefix_log,
    resolve_reward,
)
from cotlab.rollouts import Rollout, grade_rollouts
from cotlab.scoring.api import evaluate
from cotlab.scoring.fields import Fields
from cotlab.scoring.request import NO_VERIFIER, get_default_verifier
from cotlab.scoring.rows import RowParser
from cotlab.stats import BASELINES, add_baselines
from cotlab.storage.readers import RowError
from cotlab.tasks import ListedTask
from cotlab.tasks.grader import is_same_answer
from cotlab.tasks.questions import parse_gold_answers


def as_trl(
    reward: RewardLike,
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    num_generations: int,
    *,
    verifier: str | Verifier | None = None,
    gold: str = "answer",
    is_right: Callable[[str, str], bool] = is_same_answer,
    style: str | Format | None = None,
) -> Callable[..., list[float]]:
    """Adapt a reward to TRL's `reward_funcs`. Call this before building the trainer.

    Args:
        reward: One of `cotlab.rewards`, a metric, or a function of a group.
        model: The same object that the trainer will receive.
        tokenizer: The model's.
        num_generations: The trainer's.
        verifier: For SR, which also needs either chat prompts or a `question` column.
        gold: The data set's column of gold answers. Only rewards that depend on correctness need it.
        is_right: Compares the model's answer with the gold one.
        style: The completions' format, as for `score`.

    Returns:
        A reward function with TRL's signature.

    Example:
        GRPOTrainer(model, [as_trl(CIRReward(), model, tokenizer, num_generations=8)], config, ...)
    """
    if "forward" in vars(model):
        raise ValueError("A trainer has wrapped this model already. Call `as_trl` first, on the model before RL.")
    resolved = resolve_reward(reward)
    metric = get_reward_metric(resolved)
    roles = metric.required_models if metric else []
    if "verifier" in roles and verifier is None:
        raise ValueError(NO_VERIFIER)
    lm, parser, task = LM(model, tokenizer), RowParser(tokenizer, style), ListedTask(is_right=is_right)
    context = ModelContext(policy=lm, verifier=verifier)
    # A copy doubles the memory, so only CRoS and user-defined functions get one.
    if "frozen" in roles or not (metric or resolved in (outcome, formatting)):
        context.frozen = lm.copy_frozen()

    def parse_row(row: dict[str, Any]) -> Rollout:
        if row["completion_ids"]:  # TRL's text lacks any marker that is a special token
            row = row | {"completion": lm.decode(row["completion_ids"])}
        try:
            rollout = parser.parse(Fields(row, {})).rollout
        except RowError as error:
            parser.parse(Fields(row | {"completion": "<think>"}, {}))  # raises if the prompt is the cause
            return Rollout(row["question"], "", str(row["completion"]), None, str(error))
        if "verifier" in roles and not rollout.question:
            raise ValueError("SR needs the bare question. Give the data set a `question` column.")
        return rollout

    def get_rewards(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        # Each run of equal prompts is a whole number of groups. Evaluation has its own `num_generations_eval`.
        common_size = math.gcd(*(len(list(run)) for _, run in groupby(prompts)))
        is_evaluation = "trainer_state" in columns and not model.training
        group_size = common_size if is_evaluation else num_generations
        if common_size % group_size:
            raise ValueError(
                f"These are not whole groups of {num_generations}. `num_generations` must be the trainer's, and must "
                "divide each process's per_device_train_batch_size × steps_per_generation."
            )
        if gold not in columns and (isinstance(resolved, IfCorrect) or resolved is outcome):
            raise ValueError(f"This reward needs gold answers, and the data set has no column `{gold}`. Set `gold`.")
        fields = {"prompt": prompts, "completion": completions}
        fields |= {name: columns.get(name, [None] * len(prompts)) for name in ("question", "completion_ids")}
        rollouts = [parse_row(dict(zip(fields, values))) for values in zip(*fields.values())]
        golds = columns.get(gold, [None] * len(prompts))
        problems = [
            task.create_problem(item.question or item.prompt, parse_gold_answers(value))
            for item, value in zip(rollouts, golds)
        ]
        rollouts = grade_rollouts(problems, rollouts) if gold in columns else rollouts

        step = getattr(columns.get("trainer_state"), "global_step", 0) + 1
        if isinstance(context.frozen, LM) and "frozen" in roles:
            context.frozen.model.to(lm.model.device)
        log = prefix_log(columns.get("log_metric", lambda name, value: None), get_reward_name(resolved))
        with lm.inference_mode():
            groups = create_groups(problems, rollouts, group_size, context, step)
            return list(compute_rewards(resolved, groups, log).ravel())

    get_rewards.__name__ = get_reward_name(resolved)
    return get_rewards


class EvaluationCallback(TrainerCallback):
    """Logs held-out accuracy, CIR and SR as `eval_accuracy`, `eval_cir` and `eval_sr` while a trainer runs.

    It evaluates before the first step, every `eval_every` steps and after the last, with the same random numbers.
    It also logs `eval_constant_accuracy` and `eval_mode_frequency`, as `stats.add_baselines` defines them.
    Its `traces` has a row for each step and question.

    Args:
        trainer: Such as a GRPOTrainer. The values go to its log, and so to whatever `report_to` names.
        eval_every: The number of optimizer steps between evaluations.
        metrics: As for `cotlab.score`.
        verifier: For SR. The default is the pocket verifier for the pocket model, and otherwise SmolLM2-360M.
        options: For `cotlab.evaluate`: `task` or `questions`, and any of `n`, `style`, `max_tokens` and the others.

    Example:
        trainer.add_callback(cotlab.EvaluationCallback(trainer, task="chain_sum", n=64, eval_every=10))
    """

    def __init__(
        self,
        trainer: Any,
        *,
        eval_every: int = 10,
        metrics: MetricLike | Iterable[MetricLike] = ("cir", "sr"),
        verifier: str | Verifier | None = None,
        **options: Any,
    ) -> None:
        self.trainer, self.eval_every, self.metrics = trainer, eval_every, get_metrics(metrics)
        self.policy = LM(trainer.model, trainer.processing_class)
        roles = {role for metric in self.metrics for role in metric.required_models}
        if "verifier" in roles:
            verifier = load_verifier(verifier or get_default_verifier(self.policy) or DEFAULT_VERIFIER)
        if "frozen" in roles and "frozen" not in options:
            raise ValueError("CRoS needs the model before RL. Pass its name as `frozen`.")
        max_tokens = getattr(trainer.args, "max_completion_length", None)
        self.options: dict[str, Any] = {"verifier": verifier, "max_tokens": max_tokens, "quiet": True} | options
        self.traces = pd.DataFrame()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluate(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.eval_every == 0 or state.global_step == state.max_steps:
            self._evaluate(state, control)

    def _evaluate(self, state: Any, control: Any) -> None:
        if not state.is_world_process_zero:
            return
        model = self.policy.model, self.policy.tokenizer
        table = evaluate(model, metrics=self.metrics, **self.options).rename(columns={"correct": "accuracy"})
        self.traces = pd.concat([self.traces, table.assign(step=state.global_step)], ignore_index=True)
        names = ["accuracy", *(metric.name for metric in self.metrics)]
        means = add_baselines(table).filter([*names, *BASELINES]).mean()
        # TRL's `log` would flush its training metrics, and any `log` cancels the step's own entry.
        should_log = control.should_log
        Trainer.log(self.trainer, {f"eval_{name}": float(value) for name, value in means.items()})
        control.should_log = should_log
