"""Supervised fine-tuning with no loss on the answer, on TRL's SFTTrainer."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import Dataset, disable_progress_bars
from trl import SFTConfig

from cotlab.models import LM
from cotlab.training.fast_loss import IGNORE_INDEX, FastSFTTrainer
from cotlab.training.options import create_trainer, get_trainer_arguments
from cotlab.training.spec import SFT


def fine_tune(lm: LM, sft: SFT, seed: int = 0, lora_rank: int = 0, train_batch: int = 8) -> LM:
    """Train `lm` in place, or an adapter on it, to write each trace and close it."""
    with TemporaryDirectory() as directory:
        trainer = create_sft_trainer(lm, sft, Path(directory), seed, lora_rank, train_batch)
        trainer.train()
    return replace(lm, model=trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))


def tokenize_examples(lm: LM, sft: SFT) -> list[dict[str, list[int]]]:
    """Return `input_ids` and `labels`. TRL would append EOS to the reasoning, which teaches not to answer."""
    rows = []
    for question, reasoning, *answer in sft.examples:
        prompt, target = lm.encode_prompt(lm.prompt(question)), lm.encode_continuation(reasoning + lm.format.closing)
        input_ids, labels = prompt + target, [IGNORE_INDEX] * len(prompt) + target
        if answer:
            trace = lm.format.trace(reasoning, *answer)
            answer_ids = lm.encode_continuation(trace.before_answer.removeprefix(lm.format.closing) + trace.answer)
            terminator = [*lm.encode_continuation(trace.after_answer), lm.tokenizer.eos_token_id]
            input_ids += answer_ids + terminator
            labels += [IGNORE_INDEX] * len(answer_ids) + terminator
        rows.append({"input_ids": input_ids, "labels": labels})
    max_length = max(len(row["input_ids"]) for row in rows)
    if max_length > lm.context_length:
        raise ValueError(f"An SFT example of {max_length} tokens exceeds context_length={lm.context_length}.")
    return rows


def create_sft_trainer(
    lm: LM, sft: SFT, directory: Path, seed: int, lora_rank: int = 0, train_batch: int = 8
) -> FastSFTTrainer:
    disable_progress_bars()
    arguments = get_trainer_arguments(directory, seed, sft.learning_rate, sft.batch_size, train_batch)
    config = SFTConfig(**arguments | {"bf16": lm.bf16, "num_train_epochs": sft.epochs, "max_length": None})
    dataset = Dataset.from_list(tokenize_examples(lm, sft))
    trainer: FastSFTTrainer = create_trainer(FastSFTTrainer, lm, lora_rank, args=config, train_dataset=dataset)
    return trainer
