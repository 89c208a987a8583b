"""TRL's trainers with optimizations that leave the gradient unchanged. Each is skipped where it would change it.

1. A batch goes through the model as a prefix tree, so shared prefixes are computed once.
2. In GRPO, rollouts with zero advantage skip the backward pass, and identical rollouts are merged.
"""

from typing import Any

import torch
from trl import GRPOTrainer, SFTTrainer

from cotlab.models import LM
from cotlab.passes.attention import use_custom_attention
from cotlab.passes.logprobs import compute_token_logprobs
from cotlab.passes.memory import get_max_backward_tokens
from cotlab.passes.probe import get_probe, supports_tree
from cotlab.passes.tree import MAX_LOGITS

IGNORE_INDEX = -100  # the label of a token that has no loss
# These losses are sums over rollouts, and are linear in each advantage while the policy equals the sampling policy.
ROLLOUT_MEAN_LOSSES, TOKEN_MEAN_LOSSES = ("grpo", "dr_grpo"), ("dapo", "cispo")
ROLLOUT_INPUTS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask")


class PrefixTreeMixin:
    lm: LM  # set by `create_trainer`
    aux_loss_enabled: bool  # TRL's, for the router of a mixture of experts

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        training_step = super().training_step  # type: ignore[misc]
        if not get_probe(self.lm).supports_tree:
            return training_step(*arguments, **options)
        with use_custom_attention(self.lm):  # covers the backward pass, which may recompute activations
            return training_step(*arguments, **options)

    def _supports_tree(self, row_length: int, scored_token_count: int) -> bool:
        # TRL's pass never holds all the logits at once, and ours does.
        fits_memory = scored_token_count * self.lm.config.vocab_size <= MAX_LOGITS
        return fits_memory and not self.aux_loss_enabled and supports_tree(self.lm, row_length)


class FastSFTTrainer(PrefixTreeMixin, SFTTrainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        scored = inputs["labels"] != IGNORE_INDEX
        has_dropout = any(value for name, value in vars(self.lm.config).items() if "drop" in name)
        if has_dropout or not self._supports_tree(scored.shape[1], int(scored.sum())):
            return super().compute_loss(model, inputs, *arguments, **options)
        logprobs, _ = compute_token_logprobs(
            self.lm, model, inputs["input_ids"], inputs["attention_mask"].bool(), scored
        )
        return -logprobs.sum() / options["num_items_in_batch"]


class FastGRPOTrainer(PrefixTreeMixin, GRPOTrainer):
    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        tokens: torch.Tensor,
        mask: torch.Tensor,
        width: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        batch_size = batch_size or len(tokens)
        # Not TRL's `bf16`, which wraps the model permanently and would also round the CIR reward.
        with torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.lm.bf16):
            if not self._can_use_tree(model, mask, width, batch_size, options):
                return super()._get_per_token_logps_and_entropies(model, tokens, mask, width, batch_size, **options)
            is_completion = torch.arange(tokens.shape[1], device=tokens.device) >= tokens.shape[1] - width
            parts = []
            for rows, is_real in zip(tokens.split(batch_size), mask.bool().split(batch_size)):
                scored = is_real & is_completion
                parts.append(compute_token_logprobs(self.lm, model, rows, is_real, scored, self.temperature))
        logprobs, entropies = zip(*parts)
        return torch.cat(logprobs)[:, -width:], torch.cat(entropies)[:, -width:], None

    def _can_use_tree(self, model: Any, mask: Any, width: int, batch_size: int, options: dict[str, Any]) -> bool:
        lengths = mask[:, -width:].sum(1)
        return (
            self._supports_tree(mask.shape[1], int(lengths.sort(descending=True).values[:batch_size].sum()))
            and model is not self.ref_model
            and bool(lengths.all())
            and options.get("sampling_mask") is None
            and not self.args.cast_lm_head_to_fp32
            and self._is_deterministic_without_entropy_bonus()
        )

    def _is_deterministic_without_entropy_bonus(self) -> bool:
        # NEFTune and dropout give each copy of a token its own noise, and the bonus needs the entropy's gradient.
        return self.args.neftune_noise_alpha is None and self.args.disable_dropout and not self._entropy_bonus_enabled

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        if not self._can_merge_rollouts(inputs):
            return super().compute_loss(model, inputs, *arguments, **options)
        names = [name for name in ROLLOUT_INPUTS if name in inputs]
        rows = torch.cat([inputs[name] for name in names], dim=1)
        distinct_rows, inverse = rows.unique(dim=0, return_inverse=True)
        advantages = inputs["advantages"].new_zeros(len(distinct_rows)).index_add_(0, inverse, inputs["advantages"])
        keep = advantages != 0
        if not keep.any():
            keep[0] = True  # the optimizer still expects a gradient, which is zero

        tensors = distinct_rows[keep].split([inputs[name].shape[1] for name in names], dim=1)
        merged_inputs = dict(zip(names, tensors)) | {"advantages": advantages[keep]}
        micro_batches = self._split_by_memory(merged_inputs["completion_mask"].sum(1).tolist())
        total_loss: Any = 0.0
        for selection in micro_batches:
            micro_batch = {name: values[selection] for name, values in merged_inputs.items()}
            loss = super().compute_loss(model, inputs | micro_batch, *arguments, **options)
            if self.loss_type in ROLLOUT_MEAN_LOSSES:
                loss = loss * len(micro_batch["advantages"]) / len(rows)
            if selection is not micro_batches[-1]:  # the trainer runs the last backward pass itself
                self.accelerator.backward(loss)
                loss = loss.detach()
            total_loss = total_loss + loss
        return total_loss

    def _split_by_memory(self, lengths: list[int]) -> list[slice]:
        """Split rollouts of these `lengths` into as few backward passes as fit in memory."""
        selections, start, max_tokens = [], 0, get_max_backward_tokens(self.lm)
        for stop in range(1, len(lengths)):
            if sum(lengths[start : stop + 1]) > max_tokens:
                selections.append(slice(start, stop))
                start = stop
        return [*selections, slice(start, len(lengths))]

    def _can_merge_rollouts(self, inputs: dict[str, Any]) -> bool:
        # Any other input, such as old or reference log-probabilities, adds a term for each row.
        has_other_terms = any(name not in (*ROLLOUT_INPUTS, "advantages", "num_items_in_batch") for name in inputs)
        return (
            self.loss_type in ROLLOUT_MEAN_LOSSES + TOKEN_MEAN_LOSSES
            and not has_other_terms
            and self.top_entropy_quantile == 1
            and self.off_policy_mask_threshold is None
            and self.args.delta is None
            and not self.aux_loss_enabled
            and self._is_deterministic_without_entropy_bonus()
            and self.accelerator.num_processes == 1  # TRL requires the same number of rows in each process
            and not self.args.report_to  # the reported entropy would cover only the remaining rows
        )
