"""The options of TRL's trainers: cotlab's defaults, and how a user's options are validated and keyed."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from cotlab.utils import validate_names

ALGORITHMS = {
    "grpo": {"loss_type": "grpo", "scale_rewards": "group"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
}
TRAINER_DEFAULTS = {
    "lr_scheduler_type": "constant_with_warmup",  # "constant" would ignore a user's `warmup_steps`
    "bf16": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
}
GRPO_DEFAULTS = {
    "disable_dropout": True,
    "shuffle_dataset": False,
    "ddp_timeout": 24 * 3600,  # the other processes wait while the first one saves
    "ddp_find_unused_parameters": True,  # such as those of Gemma's vision tower
}
VLLM_DEFAULTS = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_enable_sleep_mode": True,
    # TRL's default drops whole rollouts whose ratio is out of range. Those are the long ones, and we study length.
    "vllm_importance_sampling_mode": "token_truncate",
}
# TRL's names for fields of `Settings`.
ALIASES = {
    "learning_rate": "learning_rate",
    "beta": "kl_weight",
    "num_generations": "rollouts",
    "max_completion_length": "max_tokens",
    "max_steps": "steps",
    "use_vllm": "vllm",
    "bf16": "bf16",
}
# The options that cannot be set, with the reason.
RESERVED = {
    "seed": "pass the seed to `train` or `Run`",
    "reward_weights": "pass each reward with its weight",
    "shuffle_dataset": "the questions are shuffled already",
    "num_train_epochs": "set `steps`",
    "hub_token": "a key must not be stored with a run, so set HF_TOKEN",
    **dict.fromkeys(["logging_steps", "logging_strategy"], "every step is logged"),
    **dict.fromkeys(["output_dir", "resume_from_checkpoint"], "a run has its own directory, and resumes by itself"),
    **dict.fromkeys(["save_strategy", "save_steps", "save_total_limit", "save_only_model"], "set `eval_every`"),
    **dict.fromkeys(["model_init_kwargs", "chat_template_kwargs"], "set `model` and `format`"),
}
# Options with these prefixes affect only logging.
LOGGING_PREFIXES = (
    "report_to",
    "run_name",
    "project",
    "trackio_",
    "log_",
    "num_completions_to_print",
    "disable_tqdm",
    "hub_",
)
BATCH_SIZES = (
    "gradient_accumulation_steps",
    "per_device_train_batch_size",
    "steps_per_generation",
    "generation_batch_size",
)
# With these, the loss is normalized within each backward pass.
PER_BATCH_LOSSES = ("top_entropy_quantile", "entropy_coef", "use_adaptive_entropy")


@cache
def get_grpo_fields() -> dict[str, dataclasses.Field[Any]]:
    from trl import GRPOConfig

    return {field.name: field for field in dataclasses.fields(GRPOConfig)}


def route_options(values: Mapping[str, Any], setting_names: tuple[str, ...]) -> dict[str, Any]:
    """Return `values` with TRL's options moved into `grpo`, or renamed if they are aliases of a setting."""
    options = dict(values.get("grpo") or {})
    validate_names(options, get_grpo_fields() if options else [], "option of GRPOConfig")
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if name in setting_names:
            settings[name] = value
        else:
            validate_names([name], [*setting_names, *get_grpo_fields()], "setting")
            options[name] = value

    settings["grpo"] = {}
    for name, value in options.items():
        if name in RESERVED:
            raise ValueError(f"GRPOConfig's `{name}` cannot be set: {RESERVED[name]}.")
        if name in ALIASES:
            settings[ALIASES[name]] = value
        else:
            settings["grpo"][name] = value
    return settings


def get_effective_options(options: Mapping[str, Any], algorithm: str = "grpo") -> dict[str, Any]:
    """Return the `options` that change the weights, as JSON. Logging options and explicit defaults are dropped."""
    defaults = {name: get_grpo_fields()[name].default for name in options}
    defaults |= TRAINER_DEFAULTS | GRPO_DEFAULTS | VLLM_DEFAULTS | ALGORITHMS[algorithm]
    effective = {}
    for name, value in options.items():
        if name in BATCH_SIZES or (value != defaults[name] and not name.startswith(LOGGING_PREFIXES)):
            is_integral_float = isinstance(value, float) and value.is_integer()
            effective[name] = int(value) if is_integral_float else value
    try:
        return dict(json.loads(json.dumps(effective)))
    except TypeError as error:
        raise ValueError(f"The options of GRPOConfig must be JSON values: {error}.") from None


def depends_on_total_steps(options: Mapping[str, Any]) -> bool:
    """Return whether the learning rate at a step depends on the total, so that a longer run is a different run."""
    is_constant = options.get("lr_scheduler_type", "constant") in ("constant", "constant_with_warmup")
    return not is_constant or 0 < options.get("warmup_steps", 0) < 1


def depends_on_batching(options: Mapping[str, Any]) -> bool:
    return options.get("loss_type") == "bnpo" or any(name in options for name in (*BATCH_SIZES, *PER_BATCH_LOSSES))


def get_trainer_arguments(
    directory: Path, seed: int, learning_rate: float, batch_size: int, max_micro_batch_size: int
) -> dict[str, Any]:
    """Return the arguments for one update from `batch_size` sequences, in equal micro-batches."""
    micro_batch_size = max(size for size in range(1, max_micro_batch_size + 1) if batch_size % size == 0)
    return TRAINER_DEFAULTS | {
        "output_dir": str(directory),
        "seed": seed,
        "learning_rate": learning_rate,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
        "use_cpu": not torch.cuda.is_available(),
        "activation_checkpointing": torch.cuda.is_available(),
    }


def create_trainer(trainer_class: Any, lm: Any, lora_rank: int, **arguments: Any) -> Any:
    """Return a seeded TRL trainer that prints nothing and sends no telemetry. `lora_rank=0` trains all weights."""
    from huggingface_hub import constants
    from peft import LoraConfig
    from transformers import PrinterCallback, set_seed

    constants.HF_HUB_DISABLE_TELEMETRY = True
    warnings.filterwarnings("ignore", "Could not find a config file", module="peft")  # for an adapter on an adapter
    set_seed(arguments["args"].seed)  # the adapter is initialized before the trainer sets the seed
    if lora_rank:
        options = {"r": lora_rank, "lora_alpha": lora_rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        arguments["peft_config"] = LoraConfig(**options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using `rollout_func`")  # experimental, but TRL is pinned
        trainer = trainer_class(model=lm.model, processing_class=lm.tokenizer, **arguments)
    trainer.remove_callback(PrinterCallback)
    trainer.lm = lm
    return trainer
