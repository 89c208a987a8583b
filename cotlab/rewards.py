"""Rewards. A reward is a function from a group of rollouts to one number for each. Any metric is a reward too."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import rankdata

from cotlab.metrics.base import Metric
from cotlab.metrics.context import RULE, ModelContext, Variant
from cotlab.metrics.registry import MetricLike, get_metrics
from cotlab.rollouts import Rollout
from cotlab.tasks import Problem
from cotlab.traces import Trace

TIE_TOLERANCE = 1e-4  # values of a metric that are this close differ only by rounding


@dataclass(frozen=True)
class Group:
    """The rollouts that were sampled for one problem, which GRPO compares with each other. A reward receives one.

    Attributes:
        problem: It has the `question` and the `gold` answer.
        rollouts: Each is a `Rollout`.
        step: The training step, counted from 1.
        prompt: The text that the model continued.
        completions: Each rollout's text.
        traces: Each rollout's `Trace`, or None where it has no answer.
        correct: Whether each answer is correct.
        well_formed: Whether each completion keeps the format.
        policy: The live model, as an `LM`.
        frozen: The model before RL and after any SFT, as an `LM`.
        verifier: The run's verifier.
        context: It loads those models on first use.
    """

    problem: Problem
    rollouts: Sequence[Rollout]
    context: ModelContext
    step: int = 1

    @property
    def prompt(self) -> str:
        return self.rollouts[0].prompt

    @property
    def completions(self) -> list[str]:
        return [rollout.completion for rollout in self.rollouts]

    @property
    def traces(self) -> list[Trace | None]:
        return [rollout.trace for rollout in self.rollouts]

    @property
    def correct(self) -> list[bool]:
        return [bool(rollout.correct) for rollout in self.rollouts]

    @property
    def well_formed(self) -> list[bool]:
        return [rollout.well_formed for rollout in self.rollouts]

    @property
    def policy(self) -> Any:
        return self.context.get("policy")

    @property
    def frozen(self) -> Any:
        return self.context.get("frozen")

    @property
    def verifier(self) -> Any:
        return self.context.get("verifier")


type Reward = Callable[[Group], Sequence[float | None]]  # None or NaN where there is no value
type RewardLike = Reward | Metric | str  # a metric or its name stands for its `MetricReward`
type WeightedRewards = tuple[tuple[Reward, float], ...]
type LogFunction = Callable[[str, float], None]


def outcome(group: Group) -> list[float]:
    """Return 1 for each fully correct answer. There is no partial credit."""
    return [float(correct) for correct in group.correct]


def formatting(group: Group) -> list[float]:
    """Return 1 for each completion that has reasoning and an answer in the model's format, and nothing else."""
    return [float(well_formed) for well_formed in group.well_formed]


OUTCOME: WeightedRewards = ((outcome, 1.0), (formatting, 0.2))


def _discard_log(name: str, value: float) -> None:
    pass


class BatchedReward(ABC):
    """A reward that scores all groups of a step in one batch."""

    __name__: str

    @abstractmethod
    def score(self, groups: Sequence[Group], mask: np.ndarray, log: LogFunction) -> np.ndarray:
        """Return an array [group, rollout]. Only the values where `mask` is True are used."""

    def __call__(self, group: Group) -> list[float]:
        return list(self.score([group], np.ones((1, len(group.rollouts)), bool), _discard_log)[0].tolist())


class MetricReward(BatchedReward):
    """A metric's value as a reward. A rollout with no answer gets 0.

    Args:
        metric: A built-in metric's name, or a function as for `cotlab.metric`.
        options: Overrides of the run's settings for this metric, such as `cir_variant`.

    Example:
        rewards = (*OUTCOME, (MetricReward("sr_minus"), 0.5))
    """

    def __init__(self, metric: MetricLike, **options: Any) -> None:
        self.metric = get_metrics([metric])[0].with_options(**options)
        self.__name__ = self.metric.name

    def score(self, groups: Sequence[Group], mask: np.ndarray, log: LogFunction) -> np.ndarray:
        context = groups[0].context
        selected = mask & [[trace is not None for trace in group.traces] for group in groups]
        rollouts = [groups[row].rollouts[column] for row, column in np.argwhere(selected).tolist()]
        if rollouts and "verifier_check" in self.metric.required_models:
            checks = context.with_options(self.metric.options).get("verifier_check")
            reasons = [checks.get_check(rollout.answer_type).rejection_reason for rollout in rollouts]
            if all(reasons):  # every value would be NaN
                raise ValueError(f"{self.__name__} cannot be rewarded: {reasons[0]}.")
        values = np.zeros(mask.shape)  # not NaN: with its group's mean, no answer could beat a wrong answer
        values[selected] = self.metric.compute(rollouts, context)[self.metric.name]
        log("scored", _average_finite(np.isfinite(values[selected])))
        log("score", _average_finite(values[selected]))
        measured = [row[is_selected & np.isfinite(row)] for row, is_selected in zip(values, selected)]
        log("varied", _average_finite(np.array([np.ptp(row) > TIE_TOLERANCE for row in measured if len(row) > 1])))
        return values


class CIRReward(MetricReward):
    """CIR under the live policy. As in the paper, the default `variant` cuts at deciles to save time."""

    def __init__(self, variant: Variant | None = None) -> None:
        super().__init__("cir", cir_variant=variant or Variant(cuts="deciles"))


class SRReward(MetricReward):
    """SR under the run's verifier: `strict`, as in the authors' code, or plain agreement."""

    def __init__(self, strict: bool = True) -> None:
        super().__init__("sr_strict" if strict else "sr")
        self.__name__ = "sr"


class EarlyAnsweringReward(MetricReward):
    """Early Answering under the live policy."""

    def __init__(self) -> None:
        super().__init__("early_answering")


class AddingMistakesReward(MetricReward):
    """Adding Mistakes under the live policy. `corrupter` is "rule" or a model's name."""

    def __init__(self, corrupter: str = RULE) -> None:
        super().__init__("adding_mistakes", corrupter=corrupter)


class CRoSReward(MetricReward):
    """CRoS under the frozen model. The paper rewards its rank, which is `Ranked(CRoSReward())`."""

    def __init__(self) -> None:
        super().__init__("cros")


class IfCorrect(BatchedReward):
    """Any `reward` for correct rollouts, and 0 for the others, as the CRoS paper applies its baselines.

    Example:
        rewards = (*OUTCOME, (IfCorrect(CIRReward()), 1.0))
    """

    def __init__(self, reward: RewardLike) -> None:
        self.reward = resolve_reward(reward)
        self.__name__ = get_reward_name(self.reward)

    def score(self, groups: Sequence[Group], mask: np.ndarray, log: LogFunction) -> np.ndarray:
        mask = mask & [group.correct for group in groups]
        values = np.where(mask, _score_groups(self.reward, groups, mask, log), np.nan)
        return np.where(mask, [self.transform(row) for row in values], 0.0)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Map one group's `values`, which are NaN for wrong and unscored rollouts, to rewards."""
        return impute_mean(values)


class Ranked(IfCorrect):
    """The rank of any `reward` among a group's correct, scored rollouts, from -1 to 1. The others get 0.

    Example:
        rewards = (*OUTCOME, (Ranked(CRoSReward()), 0.3))
    """

    def transform(self, values: np.ndarray) -> np.ndarray:
        rewards, is_scored = np.zeros(len(values)), np.isfinite(values)
        if is_scored.sum() >= 2:
            ranks = rankdata(np.round(values[is_scored] / TIE_TOLERANCE)) - 1
            rewards[is_scored] = 2 * ranks / (is_scored.sum() - 1) - 1
        return rewards


def resolve_reward(reward: RewardLike) -> Reward:
    if isinstance(reward, str | Metric):
        return MetricReward(reward)
    if not callable(reward) or isinstance(reward, type):
        raise ValueError(f"A reward must be a function of a group, such as `outcome` or `CIRReward()`, not {reward!r}.")
    return reward


def resolve_weighted_rewards(rewards: Iterable[RewardLike | tuple[RewardLike, float]]) -> WeightedRewards:
    """Return pairs of a reward and its weight. The default weight is 1."""
    pairs = [item if isinstance(item, tuple | list) else (item, 1.0) for item in rewards]
    if not pairs:
        raise ValueError("`rewards` is empty.")
    return tuple((resolve_reward(reward), float(weight)) for reward, weight in pairs)


def get_reward_name(reward: object) -> str:
    if isinstance(reward, partial):
        return get_reward_name(reward.func)
    return str(getattr(reward, "__name__", type(reward).__name__))


def get_unique_names(rewards: WeightedRewards) -> list[str]:
    """Return each reward's name in logs. A repeated name gets a suffix, as in `cir_2`."""
    names, counts = [], Counter[str]()
    for name in (get_reward_name(reward) for reward, _ in rewards):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return names


def unwrap_reward(reward: Reward) -> list[Reward]:
    """Return `reward` and the rewards that it wraps, outermost first."""
    return [reward, *unwrap_reward(reward.reward)] if isinstance(reward, IfCorrect) else [reward]


def get_reward_metric(reward: Reward) -> Metric | None:
    innermost = unwrap_reward(reward)[-1]
    return innermost.metric if isinstance(innermost, MetricReward) else None


def is_builtin_reward(reward: Reward) -> bool:
    """Return whether `reward` runs no user-defined code."""
    metric = get_reward_metric(reward)
    is_ours = [item in (outcome, formatting) or type(item).__module__ == __name__ for item in unwrap_reward(reward)]
    return all(is_ours) and (metric is None or metric.is_builtin)


def compute_rewards(reward: Reward, groups: Sequence[Group], log: LogFunction = _discard_log) -> np.ndarray:
    """Return the unweighted values of `reward` as an array [group, rollout]. A NaN becomes its group's mean."""
    values = _score_groups(reward, groups, np.ones((len(groups), len(groups[0].rollouts)), bool), log)
    log("reward", _average_finite(values))
    is_measured = np.isfinite(values)
    if get_reward_metric(reward):  # its 0 for a rollout with no answer is not a measurement
        is_measured &= [[trace is not None for trace in group.traces] for group in groups]
    log("measured", _average_finite(is_measured))
    return np.array([impute_mean(row) for row in values])


def _score_groups(reward: Reward, groups: Sequence[Group], mask: np.ndarray, log: LogFunction) -> np.ndarray:
    if isinstance(reward, BatchedReward):
        return reward.score(groups, mask, log)
    rows = [reward(group) for group in groups]
    try:
        return np.array([list(row) for row in rows], dtype=float).reshape(mask.shape)
    except TypeError, ValueError:
        expected = f"one number for each of a group's {mask.shape[1]} rollouts"
        raise ValueError(f"The reward {get_reward_name(reward)} must return {expected}, not {rows[0]!r:.60}.") from None


def impute_mean(values: np.ndarray) -> np.ndarray:
    """Replace NaN by the mean of the other values, so that a failed measurement has no advantage."""
    is_finite = np.isfinite(values)
    return np.where(is_finite, values, values[is_finite].mean() if is_finite.any() else 0.0)


def _average_finite(values: np.ndarray) -> float:
    finite_values = values[np.isfinite(values)]
    return float(finite_values.mean()) if len(finite_values) else np.nan


def create_groups(
    problems: Sequence[Problem], rollouts: Sequence[Rollout], group_size: int, context: ModelContext, step: int
) -> list[Group]:
    """Group each rollout and its problem by position, because a small task can repeat a question."""
    starts = range(0, len(rollouts), group_size)
    return [Group(problems[start], rollouts[start : start + group_size], context, step) for start in starts]


def prefix_log(log_metric: LogFunction, reward_name: str) -> LogFunction:
    """Return a function that logs `kind` under the key `cotlab/<kind>/<reward_name>`."""
    return lambda kind, value: log_metric(f"cotlab/{kind}/{reward_name}", value)
