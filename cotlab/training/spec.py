"""The specification of a training run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from cotlab.chat import PROMPT_NAMES
from cotlab.formats import Format, is_builtin_format, serialize_format
from cotlab.metrics.context import DEFAULT_VERIFIER, OVERLAP, POCKET_VERIFIER, RULE, RULES, ModelContext, Variant
from cotlab.metrics.registry import get_metrics
from cotlab.model_files import POCKET_MODELS, is_pocket_model
from cotlab.rewards import OUTCOME, WeightedRewards, get_reward_name, is_builtin_reward, resolve_weighted_rewards
from cotlab.tasks import Task
from cotlab.training import options
from cotlab.utils import compute_hash, validate_names

type SFTExample = tuple[str, str] | tuple[str, str, str]  # a question, its reasoning and optionally its answer
Algorithm = Literal["grpo", "dr_grpo"]
VERIFIER_FIELDS = ("verifier", "reward_verifier", "second_verifier")
# The settings, besides `format` and `grpo`, that change the weights.
KEYED_SETTINGS = (
    "model",
    "prompts_per_step",
    "rollouts",
    "max_tokens",
    "learning_rate",
    "lora_rank",
    "kl_weight",
    "bf16",
    "vllm",
)


class Settings(BaseModel, frozen=True, extra="forbid"):
    """The settings of training and evaluation. Each is a keyword of `cotlab.train`, and a parameter of any notebook.

    Attributes:
        model: A hub name, a directory or "pocket".
        format: "tags", "prose", "plain", "auto" or a `Format`.
        prompts_per_step: The number of groups in each step.
        rollouts: The number of completions in each group.
        max_tokens: The limit for each completion, in evaluation too.
        learning_rate: Constant, unless `grpo` names a scheduler.
        lora_rank: 0 trains all weights.
        kl_weight: The weight of the KL term against the model before RL.
        bf16: Sample and train in bf16. CIR and CRoS are always computed in fp32.
        vllm: Sample the training rollouts with vLLM.
        grpo: Any other options of TRL's GRPOConfig, such as {"temperature": 0.7}.
        metrics: What to measure at each checkpoint: names, or user-defined functions.
        eval_questions: The number of held-out questions.
        eval_temperature: For sampling them.
        eval_samples: Above 1, `mean_accuracy` averages that many samples of each question.
        cir_variant: The `Variant` of CIR in evaluation.
        verifier: For SR, in evaluation and by default in rewards.
        editor: For SR−: "overlap", a local model, "frozen" or openai:NAME.
        corrupter: For Adding Mistakes: "rule", or a model.
        judge: For traits and step statistics: "rules", or a model.
        prompts: Replacements for those models' prompt templates, by name.
        steps: Each samples one batch of rollouts. Requesting more resumes a finished run.
        eval_every: The number of steps between checkpoints.
        keep_checkpoints: The weights to keep after evaluation. The default is "all" up to 200 MiB each, or else "last".
        sample_batch: The maximum batch size in sampling. The default fits the free memory.
        train_batch: The maximum number of rollouts in one backward pass.
        processes: The number of data-parallel processes for each run, with one GPU each if there are GPUs.
        needs_gpu: Refuse to start without a GPU.
        reward_verifier: For the SR reward, if that differs from `verifier`.

    Example:
        study.settings.but(steps=80, loss_type="dapo", epsilon_high=0.28)
    """

    # These change the weights, so changing one makes a new run.
    model: str = "pocket"
    format: str | InstanceOf[Format] = "tags"
    prompts_per_step: PositiveInt = 8
    rollouts: int = Field(default=8, ge=2)
    max_tokens: PositiveInt = 80
    learning_rate: PositiveFloat = 3e-4
    lora_rank: NonNegativeInt = 0
    kl_weight: NonNegativeFloat = 0.0
    bf16: bool = False
    vllm: bool = False
    grpo: dict[str, Any] = {}

    # These change the evaluation of checkpoints.
    metrics: tuple[Any, ...] = ("cir", "sr", "length")
    eval_questions: PositiveInt = 150
    eval_temperature: NonNegativeFloat = 1.0
    eval_samples: PositiveInt = 1
    cir_variant: Variant = Variant()
    verifier: str = POCKET_VERIFIER
    editor: str = OVERLAP
    corrupter: str = RULE
    judge: str = RULES
    prompts: dict[str, str] = {}

    # These control the length and the execution of a run.
    steps: PositiveInt = 40
    eval_every: PositiveInt = 20
    keep_checkpoints: Literal["all", "last", "none"] | None = None
    sample_batch: PositiveInt | None = None
    train_batch: PositiveInt = 32
    processes: PositiveInt = 1
    needs_gpu: bool = False
    reward_verifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _route_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        return options.route_options(values, tuple(cls.model_fields))

    @model_validator(mode="after")
    def _validate_processes(self) -> Self:
        if self.prompts_per_step % self.processes:
            sizes = f"processes={self.processes} must divide prompts_per_step={self.prompts_per_step}"
            raise ValueError(f"{sizes}, so that each process gets whole groups.")
        return self

    @field_validator("metrics", mode="before")
    @classmethod
    def _validate_metrics(cls, requested: Any) -> tuple[Any, ...]:
        metrics = get_metrics(requested)
        return tuple(metric.name for metric in metrics) if isinstance(requested, str) else tuple(requested)

    @field_validator("prompts")
    @classmethod
    def _validate_prompts(cls, prompts: dict[str, str]) -> dict[str, str]:
        validate_names(prompts, PROMPT_NAMES, "prompt")
        return prompts

    @field_serializer("metrics")
    def _serialize_metrics(self, metrics: tuple[Any, ...]) -> list[str]:
        return [metric.name for metric in get_metrics(metrics)]

    @field_serializer("format")
    def _serialize_format(self, format: str | Format) -> Any:
        return format if isinstance(format, str) else serialize_format(format)

    def but(self, **changes: Any) -> Self:
        """Return a copy with `changes`.

        Args:
            changes: Any setting, or any option of TRL's GRPOConfig, such as `temperature`. If `model` changes to one
                that the pocket verifiers cannot read, a pocket verifier that is not named here changes too.

        Example:
            settings.but(steps=80, temperature=0.7)
        """
        if "model" in changes and not is_pocket_model(changes["model"]):
            inherited = [name for name in VERIFIER_FIELDS if getattr(self, name, None) in POCKET_MODELS]
            changes = dict.fromkeys(inherited, DEFAULT_VERIFIER) | changes
        try:
            return type(self)(**dict(self) | changes)
        except ValidationError as error:
            detail = error.errors()[0]
            subject = f"Parameter {detail['loc'][0]!r} cannot be {detail['input']!r}. " if detail["loc"] else ""
            raise ValueError(subject + detail["msg"].removeprefix("Value error, ")) from None

    @property
    def eval_steps(self) -> list[int]:
        return [*range(0, self.steps, self.eval_every), self.steps]

    def create_context(self, for_rewards: bool = False, **arguments: Any) -> ModelContext:
        """Return the auxiliary models of these settings. `arguments` are further fields, such as `policy`."""
        names = ("verifier", "editor", "corrupter", "judge", "cir_variant", "format", "bf16", "prompts")
        fields = {name: getattr(self, name) for name in names}
        if for_rewards and self.reward_verifier:
            fields["verifier"] = self.reward_verifier
        return ModelContext(**fields | arguments)


class SFT(BaseModel, frozen=True, extra="forbid"):
    """Supervised fine-tuning before RL. The loss covers the reasoning and its closing marker, and never the answer.

    If an example includes its answer, the loss also covers what follows the answer, through EOS. Without that, a
    small model in the plain format can unlearn how to stop.

    Attributes:
        examples: Tuples of a question, its reasoning and optionally its answer.
        learning_rate: It is constant.
        epochs: The number of passes over `examples`.
        batch_size: The number of examples in each update.
        seed: The default is the run's. Set it so that runs with different seeds start from one model.

    Example:
        SFT(examples=[("What is 3 + 4?", "3 + 4 = 7", "7")], learning_rate=3e-4, epochs=3)
    """

    examples: tuple[SFTExample, ...] = Field(min_length=1, repr=False)
    learning_rate: PositiveFloat
    epochs: PositiveInt
    batch_size: PositiveInt = 8
    seed: int | None = None

    def get_config(self) -> dict[str, Any]:
        return self.model_dump() | {"examples": compute_hash(self.examples)}


@dataclass(frozen=True)
class Run:
    """The configuration of one training run.

    Args:
        task: The source of its questions.
        seed: For its questions, its samples and the initial weights of any adapter.
        settings: Such as `study.settings`.
        algorithm: "grpo" or "dr_grpo".
        rewards: Each reward, or each pair of a reward and its weight.
        condition: Its label in tables.
        direct: Train the model to answer without reasoning.
        sft: Fine-tuning to do first.

    Example:
        Run(study.task("gcd"), 0, study.settings, rewards=(*OUTCOME, (CIRReward(), 1.0)), condition="cir")
    """

    task: Task
    seed: int
    settings: Settings
    algorithm: Algorithm = "grpo"
    rewards: WeightedRewards = OUTCOME
    condition: str = "outcome"
    direct: bool = False
    sft: SFT | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.task, Task):
            raise ValueError(f"`task` must be a Task, such as study.task({self.task!r}).")
        validate_names([self.algorithm], options.ALGORITHMS, "algorithm")
        rewards: Iterable[Any] = self.rewards
        object.__setattr__(self, "rewards", resolve_weighted_rewards(rewards))
        has_own_sft = self.sft is not None and self.sft.seed is None  # with a seed, it only supplies the initial model
        if self.condition == "outcome" and (self.rewards != OUTCOME or self.direct or has_own_sft):
            raise ValueError(
                "A run that is not plain RL on outcomes needs its own `condition`, or tables would pool them."
            )

    def __str__(self) -> str:
        return f"{self.task.name} ({self.condition}, {self.algorithm}, seed {self.seed})"

    @property
    def labels(self) -> dict[str, str | int]:
        """Its columns in tables."""
        names = {"model": self.settings.model, "algorithm": self.algorithm, "task": self.task.name}
        return {**names, "condition": self.condition, "seed": self.seed}

    @property
    def is_builtin(self) -> bool:
        """Whether its task, format and rewards run no user-defined code."""
        has_builtin_rewards = all(is_builtin_reward(reward) for reward, _ in self.rewards)
        return self.task.is_builtin and is_builtin_format(self.settings.format) and has_builtin_rewards

    def get_config(self) -> dict[str, Any]:
        """Return the values that determine the weights at each step, as JSON. It names code and models only."""
        settings = self.settings
        grpo = options.get_effective_options(settings.grpo, self.algorithm)
        config = {
            "task": self.task.get_config(),
            "seed": self.seed,
            "algorithm": self.algorithm,
            "rewards": [[get_reward_name(reward), weight] for reward, weight in self.rewards],
            "direct": self.direct,
            "sft": self.sft and self.sft.get_config(),
            **settings.model_dump(mode="json", include={"format", *KEYED_SETTINGS}),
            **{f"grpo.{name}": value for name, value in grpo.items()},
        }
        if options.depends_on_total_steps(grpo):
            config["steps"] = settings.steps
        if options.depends_on_batching(grpo):
            config |= {"train_batch": settings.train_batch, "processes": settings.processes}
        return config
