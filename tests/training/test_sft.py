import math

import pytest
import torch
from helpers import SMOL
from transformers import AutoTokenizer

from cotlab.formats import Plain
from cotlab.models import LM, load
from cotlab.tasks import POCKET_TASKS
from cotlab.training import sft
from cotlab.training.fast_loss import FastSFTTrainer, PrefixTreeMixin
from cotlab.training.spec import SFT

from experiments.experts import get_expert_traces
from experiments.pocket import checks


def create_sft(n, **changes):
    examples = get_expert_traces("solver", POCKET_TASKS["chain_sum"], n, seed=0)
    return SFT(**{"examples": examples, "learning_rate": 1e-4, "epochs": 3} | changes)


def test_labels_cover_only_reasoning_and_closing_tag(tmp_path):
    lm = load("pocket")
    trainer = sft.create_sft_trainer(lm, create_sft(1, examples=[("1 + 1", "so 1 + 1 = 2")]), tmp_path, seed=0)
    batch = next(iter(trainer.get_train_dataloader()))
    assert lm.tokenizer.decode(batch["labels"][batch["labels"] != -100]) == "so 1 + 1 = 2</think>"
    assert lm.tokenizer.decode(batch["input_ids"][0]) == lm.prompt("1 + 1") + "so 1 + 1 = 2</think>"


@pytest.mark.parametrize(("n", "train_batch"), [(2, 8), (20, 8), (20, 3)])
def test_update_count(n, train_batch, tmp_path):
    trainer = sft.create_sft_trainer(load("pocket"), create_sft(n), tmp_path, seed=0, train_batch=train_batch)
    assert trainer.train().global_step == 3 * math.ceil(n / 8)


def test_model_still_answers_after_sft():
    tuned = sft.fine_tune(load("pocket"), create_sft(512, learning_rate=3e-4))  # the largest dose in notebook 03
    table = checks.sample_answers(tuned, POCKET_TASKS["chain_sum"].eval(60))
    assert table.answered.mean() > 0.95 and (table["style"] == "worked").mean() > 0.9


@pytest.mark.parametrize(("lora_rank", "train_batch"), [(0, 8), (2, 3)])
def test_prefix_tree_update_matches_trl_with_fewer_tokens(lora_rank, train_batch, tmp_path, monkeypatch):
    def train_weights():
        lm, token_counts = load("pocket"), []
        lm.model.model.norm.register_forward_hook(lambda _, __, output: token_counts.append(output[..., 0].numel()))
        trainer = sft.create_sft_trainer(
            lm, create_sft(12, epochs=1, learning_rate=0.05), tmp_path, 0, lora_rank, train_batch
        )
        trainer.args.optim = "sgd"  # Adam would amplify the rounding of a zero gradient
        trainer.train()
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()]), sum(token_counts)

    fast_weights, fast_count = train_weights()
    monkeypatch.delattr(FastSFTTrainer, "compute_loss")
    monkeypatch.delattr(PrefixTreeMixin, "training_step")
    weights, count = train_weights()
    torch.testing.assert_close(fast_weights, weights, atol=2e-5, rtol=0)
    assert fast_count < count


def test_first_token_is_supervised_when_it_could_merge_with_prompt(pocket):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["\n3"])  # as GPT-2's vocabulary merges across the end of a prompt
    lm = LM(pocket.model, tokenizer, format=Plain(examples=()))
    (row,) = sft.tokenize_examples(lm, create_sft(1, examples=[("3 + 4?", "3 + 4 = 7")]))
    assert tokenizer.decode([label for label in row["labels"] if label != -100]) == "3 + 4 = 7\nThe answer is"


@pytest.mark.parametrize(
    ("format", "ending", "supervised"),
    [
        ("plain", "\nThe answer is -1.", "\nThe answer is."),
        ("tags", "</think>\n<answer>-1</answer>", "</think></answer>"),
    ],
)
def test_answer_has_no_loss_and_terminator_has(smol, format, ending, supervised):
    lm = load(smol, format=format)
    (row,) = sft.tokenize_examples(lm, create_sft(1, examples=[("3 - 4?", "3 - 4", "-1")]))
    assert lm.tokenizer.decode(row["input_ids"]) == f"{lm.prompt('3 - 4?')}3 - 4{ending}<|im_end|>"
    assert lm.tokenizer.decode([label for label in row["labels"] if label != -100]) == f"3 - 4{supervised}<|im_end|>"
