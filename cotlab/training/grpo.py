"""GRPO and Dr. GRPO on TRL's GRPOTrainer. One step samples groups of rollouts, rewards them, and updates the policy.

The differences from TRL's defaults:
- The loss is the one in the algorithm's paper, where TRL's default is DAPO's.
- Rollouts come from cotlab's sampler, seeded by the step, so a resumed run equals an uninterrupted one.
- A reward receives a whole group. A missing value becomes the group's mean, and not 0.
- The learning rate is constant, dropout is off, and the weights stay in fp32, even with bf16 arithmetic.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from peft.tuners.lora import LoraLayer
from trl import GRPOConfig

from cotlab.metrics.context import ModelContext
from cotlab.model_files import get_root_model
from cotlab.models import LM, PrefixCache, load
from cotlab.rewards import LogFunction, compute_rewards, create_groups, get_unique_names, prefix_log
from cotlab.rollouts import Completion, build_rollouts
from cotlab.sampling import sample_sequences
from cotlab.training import options
from cotlab.training.fast_loss import FastGRPOTrainer
from cotlab.training.spec import Run
from cotlab.utils import derive_seed

# cotlab's sampler supports a temperature and a top-p. With any of these options, TRL samples instead.
TRL_SAMPLER_OPTIONS = (
    *("top_k", "min_p", "repetition_penalty"),
    *("generation_kwargs", "cache_implementation", "use_transformers_continuous_batching"),
)
# The entries of TRL's log that are kept, with their column names.
LOG_COLUMNS = {
    "frac_reward_zero_std": "no_signal",
    "completions/mean_length": "completion_tokens",
    "kl": "kl",
    "sampling/importance_sampling_ratio/mean": "vllm_ratio",
    "sampling/frac_modified_importance_sampling_ratio": "vllm_truncated",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
}


class GRPO:
    """The trainer of one run. `self.trainer.train()` trains `lm` in place, or an adapter on it.

    `context` supplies the rewards' models. If it has no frozen model, `lm` is copied now.
    """

    def __init__(self, run: Run, lm: LM, context: ModelContext, directory: Path) -> None:
        settings = run.settings
        self.run, self.reward_names = run, get_unique_names(run.rewards)
        self.rollouts: list[pd.DataFrame] = []  # a table for each step, with every reward of every rollout
        self.problems = run.task.train(settings.steps * settings.prompts_per_step, run.seed)
        prompts = [lm.prompt(problem.question, run.direct) for problem in self.problems]
        prompt_length = max(len(lm.encode_prompt(prompt)) for prompt in set(prompts))
        if prompt_length >= lm.context_length:
            raise ValueError(
                f"{run.task.name} has a prompt of {prompt_length} tokens, and the context is {lm.context_length}."
            )

        if settings.lora_rank or context.frozen is None:
            context = replace(context, frozen=lm.copy_frozen(share_weights=settings.lora_rank > 0))
        self.context = replace(context, policy=lm)
        self.merged_policy = replace(lm.copy_frozen(), prefix_cache=PrefixCache()) if should_merge(run, lm) else None
        self.merged_at_update = -1

        max_length = min(lm.context_length, prompt_length + settings.max_tokens)
        config, self.updates_per_step = create_config(run, directory, max_length)
        model_name = lm.model.name_or_path
        if settings.vllm:  # it reads its configuration from this path, and then receives its weights from TRL
            lm.model.name_or_path = get_root_model(model_name)
        self.trainer = options.create_trainer(
            FastGRPOTrainer,
            lm,
            settings.lora_rank,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts, "index": range(len(prompts))}),
            reward_funcs=[self._create_reward_function(index) for index in range(len(run.rewards))],
            rollout_func=self._sample_rollouts if uses_cotlab_sampler(run, lm) else None,
        )
        lm.model.name_or_path = model_name
        if settings.lora_rank:
            self.trainer.model.peft_config["default"].base_model_name_or_path = model_name
        self.policy = replace(lm, model=self.trainer.model)

    @property
    def completed_steps(self) -> int:
        return int(self.trainer.state.global_step // self.updates_per_step)

    @torch.no_grad()
    def get_inference_policy(self) -> LM:
        """Return the live policy, with its adapter merged into a copy of the weights if that is faster."""
        if self.merged_policy is None:
            return self.policy
        if self.merged_at_update != self.trainer.state.global_step:
            for name, layer in self.policy.model.get_base_model().named_modules():
                if isinstance(layer, LoraLayer):
                    merged_weight = self.merged_policy.model.get_submodule(name).weight
                    torch.add(layer.get_base_layer().weight, layer.get_delta_weight("default"), out=merged_weight)
            self.merged_policy = replace(self.merged_policy, prefix_cache=PrefixCache())
            self.merged_at_update = self.trainer.state.global_step
        return self.merged_policy

    def _sample_rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        """TRL calls this at each step, with each prompt repeated once for each rollout of its group."""
        run, settings = self.run, self.run.settings
        seed = derive_seed(run.task.name, run.seed, self.completed_steps)
        # Each process takes its own rows of one random matrix, so together they sample what one process would.
        first_row = trainer.accelerator.process_index * len(prompts)
        sequences = sample_sequences(
            self.get_inference_policy(),
            prompts,
            settings.max_tokens,
            direct=run.direct,
            temperature=trainer.args.temperature,
            top_p=trainer.args.top_p,
            seed=[(seed, first_row + index) for index in range(len(prompts))],
            batch_size=settings.sample_batch,
        )
        return {
            "prompt_ids": [sequence.prompt for sequence in sequences],
            "completion_ids": [sequence.tokens for sequence in sequences],
            "logprobs": None,
            "env_mask": [[int(not forced) for forced in sequence.forced] for sequence in sequences],  # 0 has no loss
            "forced": [sequence.forced for sequence in sequences],
        }

    def _create_reward_function(self, reward_index: int) -> Callable[..., list[float]]:
        """TRL gets each reward separately, and applies the weights. The first function computes all of them."""

        def get_values(**batch: Any) -> list[float]:
            if reward_index == 0:
                self.rollouts.append(self._score_rollouts(**batch))
            return list(self.rollouts[-1][f"reward_{reward_index}"])

        get_values.__name__ = self.reward_names[reward_index]
        return get_values

    def _score_rollouts(
        self, completion_ids: list[list[int]], index: Sequence[int], log_metric: LogFunction, **columns: Any
    ) -> pd.DataFrame:
        run, step = self.run, self.completed_steps + 1
        policy = self.context.loaded["policy"] = self.get_inference_policy()
        problems = [self.problems[problem_index] for problem_index in index]
        prompts = {text: policy.encode_prompt(text) for text in set(columns["prompts"])}
        completions = []
        for prompt, tokens in zip(columns["prompts"], completion_ids):
            text = policy.decode(tokens, after=prompts[prompt])
            completions.append(Completion(text, tokens, cut_off=tokens[-1] not in policy.eos_token_ids))
        rollouts = build_rollouts(policy.tokenizer, policy.format, problems, completions, run.direct)

        table = pd.DataFrame({"step": step, "problem": index, "tokens": completion_ids})
        table["forced"] = columns.get("forced") or [[False] * len(tokens) for tokens in completion_ids]
        for name in ("question", "completion", "cut_off", "correct"):
            table[name] = [getattr(rollout, name) for rollout in rollouts]
        if not run.is_builtin:
            table["signature"] = [rollout.compute_signature() for rollout in rollouts]
        log_metric("cotlab/accuracy", float(table.correct.mean()))
        log_metric("cotlab/readable", float(np.mean([rollout.trace is not None for rollout in rollouts])))
        log_metric("cotlab/cut_off", float(table.cut_off.mean()))

        groups = create_groups(problems, rollouts, run.settings.rollouts, self.context, step)
        with policy.inference_mode():
            for reward_index, ((reward, _), name) in enumerate(zip(run.rewards, self.reward_names)):
                table[f"reward_{reward_index}"] = compute_rewards(reward, groups, prefix_log(log_metric, name)).ravel()
        return table

    def get_log(self) -> pd.DataFrame:
        """Return a row for each step so far. A step with several updates gets their mean."""
        entries = pd.DataFrame([entry for entry in self.trainer.state.log_history if "grad_norm" in entry])
        names = {name: name.removeprefix("cotlab/") for name in entries if name.startswith("cotlab/")} | LOG_COLUMNS
        log = entries.filter(items=list(names)).rename(columns=names).apply(pd.to_numeric)
        return log.groupby((entries.step - 1) // self.updates_per_step + 1).mean().reset_index()


def should_merge(run: Run, lm: LM) -> bool:
    """On a CPU, an adapter's overhead is a third of the sampling time.

    In bf16, merging would round away most of a small update. On a GPU, a second copy of the weights costs too much.
    The stacked weights of a mixture of experts get adapters that are not linear layers.
    """
    has_experts = any(weight.ndim > 2 for weight in lm.model.parameters())
    return run.settings.lora_rank > 0 and not (lm.bf16 or has_experts) and lm.model.device.type == "cpu"


def create_config(run: Run, directory: Path, max_length: int) -> tuple[GRPOConfig, int]:
    """Return TRL's configuration, and the number of updates that it makes from each batch of rollouts."""
    settings = run.settings
    batch_size = settings.prompts_per_step * settings.rollouts // settings.processes  # TRL counts per process
    micro_batch_size = settings.grpo.get("per_device_train_batch_size", settings.train_batch)
    arguments = options.get_trainer_arguments(directory, run.seed, settings.learning_rate, batch_size, micro_batch_size)
    arguments |= options.GRPO_DEFAULTS | options.ALGORITHMS[run.algorithm]
    arguments |= {
        "num_generations": settings.rollouts,
        "max_completion_length": settings.max_tokens,
        "beta": settings.kl_weight,
        "reward_weights": [weight for _, weight in run.rewards],
    }
    if "generation_batch_size" not in settings.grpo:
        arguments["steps_per_generation"] = arguments["gradient_accumulation_steps"]
    if settings.vllm:
        arguments |= options.VLLM_DEFAULTS | {"vllm_max_model_length": max_length}
    config = GRPOConfig(**arguments | settings.grpo)

    updates, remainder = divmod(config.steps_per_generation * config.num_iterations, config.gradient_accumulation_steps)
    if config.steps_per_generation * config.per_device_train_batch_size != batch_size or remainder:
        raise ValueError(
            f"These options must divide each process's {batch_size} rollouts of a step into whole passes and updates. "
            "To change the size of a step, set `prompts_per_step` or `rollouts`."
        )
    config.max_steps = settings.steps * updates
    return config, updates


def uses_cotlab_sampler(run: Run, lm: LM) -> bool:
    effective_options = options.get_effective_options(run.settings.grpo, run.algorithm)
    unsupported_options = [name for name in TRL_SAMPLER_OPTIONS if name in effective_options]
    if run.settings.vllm:
        unsupported_options.append("vllm")
    if unsupported_options and lm.format.answer_tokens:
        raise ValueError(
            f"With `{unsupported_options[0]}` TRL samples, and it cannot force an ending. Use format='tags'."
        )
    return not unsupported_options


def preview_first_step(run: Run) -> pd.DataFrame:
    """Return the first step's rollouts, with each weighted reward and the advantage that the trainer computes."""
    if run.sft:
        raise ValueError("A run that starts with SFT has no policy to preview until it has been trained.")
    settings = run.settings.but(steps=1, processes=1, vllm=False, report_to="none")
    context = settings.create_context(for_rewards=True, frozen=settings.model)
    with TemporaryDirectory() as directory:
        grpo = GRPO(
            replace(run, settings=settings),
            load(settings.model, settings.bf16, settings.format),
            context,
            Path(directory),
        )
        grpo.trainer.model.train()
        rows = [row for row in grpo.trainer.train_dataset for _ in range(settings.rollouts)]
        advantages = grpo.trainer._generate_and_score_completions(rows)["advantages"]

    (rollouts,) = grpo.rollouts
    table = rollouts[["problem", "question", "completion"]].rename(columns={"problem": "group"})
    for reward_index, ((_, weight), name) in enumerate(zip(run.rewards, grpo.reward_names)):
        table[name] = weight * rollouts[f"reward_{reward_index}"]
    del grpo
    release_memory()
    return table.assign(advantage=advantages.cpu().numpy().astype(float))


def release_memory() -> None:
    gc.collect()  # a trainer has reference cycles
    torch.cuda.empty_cache()
