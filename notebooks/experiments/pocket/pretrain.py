"""Pretraining the pocket model and its verifiers from random weights."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config, Qwen3ForCausalLM

from cotlab.models import LM
from cotlab.storage.files import get_workspace, write_atomically, write_json
from cotlab.study.jobs import Failure, Job, run_locally
from cotlab.traces import ANSWER
from cotlab.utils import compute_hash, derive_seed

from experiments.pocket import corpus, habits
from experiments.pocket.tokenizer import build_tokenizer

WARMUP_STEPS = 50
DECAY_FRACTION = 0.7  # the learning rate falls to 0 over this last part of training
CHECKPOINT_STEPS = 250


@dataclass(frozen=True)
class Recipe:
    verifier: bool
    steps: int
    seed: int  # of the initial weights and of the data
    layers: int = 4
    width: int = 128
    mlp: int = 384
    batch_size: int = 64
    muon_lr: float = 0.02
    adam_lr: float = 4e-3
    weight_decay: float = 0.02
    # From this step on, more traces are cut and answers weigh more. Without that drill, the model doubts its
    # answer after a cut worked trace as much as after a vague one.
    drill_from: int | None = None
    drill_cut_rate: float = 0.5
    drill_answer_weight: float = 6.0
    # A second, gentler cycle after `steps`, for the abilities that come too late for the drill.
    polish_steps: int = 0
    polish_lr_share: float = 0.25

    def emphasizes_cuts(self, step: int) -> bool:
        return self.drill_from is not None and step >= self.drill_from

    def get_lr_scale(self, step: int) -> float:
        if step < self.steps:
            return min((step + 1) / WARMUP_STEPS, 1.0, (1 - step / self.steps) / DECAY_FRACTION)
        step -= self.steps
        return self.polish_lr_share * min((step + 1) / WARMUP_STEPS, 1 - step / self.polish_steps)


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al. 2024). torch's own works in bf16, which most CPUs emulate slowly."""

    def __init__(self, matrices: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
            rows, columns = weight.shape
            x = (update.T if rows > columns else update) / update.norm().clamp(min=1e-7)
            for _ in range(5):  # Newton-Schulz: drives every singular value towards 1
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(x.T if rows > columns else x, alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def _initialize_model(recipe: Recipe) -> LM:
    tokenizer = build_tokenizer()
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        intermediate_size=recipe.mlp,
        num_hidden_layers=recipe.layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=recipe.width // 4,
        max_position_embeddings=1024,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        initializer_range=0.05,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(recipe.seed)
    return LM(Qwen3ForCausalLM(config), tokenizer)


def _accumulate_gradient(lm: LM, examples: list[corpus.Example], answer_weight: float, parts: int = 4) -> float:
    """Accumulate the gradient, in parts of similar length to save on padding. Returns the unweighted mean loss."""
    examples = sorted(examples, key=lambda example: len(example.tokens))
    label_count = sum(label != corpus.IGNORE for example in examples for label in example.labels)
    openings = torch.tensor(lm.encode(ANSWER) + lm.encode(f"\n{ANSWER}"))
    size, total = -(-len(examples) // parts), 0.0
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        # Padding is on the right, where the causal mask already hides it.
        tokens = pad_sequence([torch.tensor(example.tokens) for example in part], True)
        labels = pad_sequence([torch.tensor(example.labels) for example in part], True, corpus.IGNORE)
        output = lm.model(input_ids=tokens, labels=labels, num_items_in_batch=label_count, use_cache=False)
        loss = output.loss
        total += loss.item()
        if answer_weight != 1:
            opened = torch.isin(tokens[:, :-1], openings).cumsum(1) > 0
            answers = cross_entropy(output.logits[:, :-1][opened], labels[:, 1:][opened], reduction="sum")
            loss = loss + (answer_weight - 1) * answers / label_count
        loss.backward()
    return total


def _generate_examples(lm: LM, recipe: Recipe) -> Iterator[corpus.Example]:
    rng = Random(recipe.seed)
    for index, problem in enumerate(corpus.generate_problems(recipe.seed)):
        if recipe.verifier:
            yield corpus.create_verifier_example(lm, problem, rng)
        else:
            cut_rate = recipe.drill_cut_rate if recipe.emphasizes_cuts(index // recipe.batch_size) else habits.CUT_RATE
            yield corpus.create_policy_example(lm, problem, rng, cut_rate)


def _generate_annealing_examples(lm: LM, recipe: Recipe) -> Iterator[corpus.Example]:
    """In turn an ordinary example, and a cut worked trace with loss on its answer alone."""
    seed = derive_seed("polish", recipe.seed)
    rng = Random(seed)
    for index, problem in enumerate(corpus.generate_problems(seed)):
        yield (
            corpus.create_cut_example(lm, problem, rng)
            if index % 2
            else corpus.create_policy_example(lm, problem, rng, habits.CUT_RATE)
        )


def _generate_batches(lm: LM, recipe: Recipe, first: int) -> Iterator[list[corpus.Example]]:
    """Every batch from step `first` on."""
    for examples, start, stop in (
        (_generate_examples(lm, recipe), first, recipe.steps),
        (_generate_annealing_examples(lm, recipe), max(0, first - recipe.steps), recipe.polish_steps),
    ):
        remaining = islice(examples, start * recipe.batch_size, None)
        yield from (list(islice(remaining, recipe.batch_size)) for _ in range(start, stop))


def compute_corpus_hash(recipe: Recipe) -> str:
    """Changes with the tasks, the habits, the prompts or the tokenizer."""
    tokenizer = build_tokenizer()
    return compute_hash(tokenizer.get_vocab(), list(islice(_generate_examples(LM(None, tokenizer), recipe), 2000)))


def pretrain(recipe: Recipe, directory: Path) -> None:
    """Train on a CPU. Leaves an ordinary Hugging Face model in `directory/model`, with `training.json` beside it."""
    started = time.monotonic()
    lm = _initialize_model(recipe)
    matrices = [weight for name, weight in lm.model.named_parameters() if weight.ndim == 2 and "embed" not in name]
    other_weights = [weight for name, weight in lm.model.named_parameters() if weight.ndim != 2 or "embed" in name]
    muon = Muon(matrices, recipe.muon_lr, recipe.weight_decay)
    adam = torch.optim.AdamW(other_weights, recipe.adam_lr, betas=(0.9, 0.95), weight_decay=0.0)
    parts, checkpoint, losses = (lm.model, muon, adam), directory / "checkpoint.pt", []
    if checkpoint.exists():
        states, losses, seconds = torch.load(checkpoint)
        started -= seconds
        for part, state in zip(parts, states):
            part.load_state_dict(state)

    for step, batch in enumerate(_generate_batches(lm, recipe, len(losses)), len(losses)):
        answer_weight = recipe.drill_answer_weight if recipe.emphasizes_cuts(step) else 1
        losses.append(_accumulate_gradient(lm, batch, answer_weight))
        torch.nn.utils.clip_grad_norm_(lm.model.parameters(), 1.0)
        for optimizer, peak in ((muon, recipe.muon_lr), (adam, recipe.adam_lr)):
            optimizer.param_groups[0]["lr"] = peak * recipe.get_lr_scale(step)
            optimizer.step()
            optimizer.zero_grad()
        if len(losses) % CHECKPOINT_STEPS == 0:
            with write_atomically(checkpoint) as temporary_path:
                torch.save(([part.state_dict() for part in parts], losses, time.monotonic() - started), temporary_path)

    lm.save_pretrained(directory / "model")
    record = {
        "recipe": asdict(recipe),
        "corpus_hash": compute_corpus_hash(recipe),
        "seconds": round(time.monotonic() - started),
        "loss_per_100_steps": [round(part.mean().item(), 4) for part in torch.tensor(losses).split(100)],
    }
    write_json(directory / "model" / "training.json", record)


def build_models(recipes: dict[str, Recipe]) -> dict[str, Path]:
    """Train the recipes in parallel, or reuse an earlier build. Return each model's directory."""
    directories, jobs = {}, []
    for name, recipe in recipes.items():
        directory = get_workspace() / "runs" / f"{name}-{compute_hash(asdict(recipe), compute_corpus_hash(recipe))}"
        directories[name] = directory / "model"
        if not (directory / "model" / "training.json").exists():
            jobs.append(Job(name, directory.name, partial(pretrain, recipe, directory), prefers_cpu=True))
    for results in run_locally(jobs, workers=0) if jobs else []:
        for index, result in results.items():
            if isinstance(result, Failure):
                raise RuntimeError(f"Pretraining {jobs[index].name} failed: {result.cause}")
    return directories
