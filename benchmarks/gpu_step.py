"""Real training steps on the papers' architectures, with random weights: python benchmarks/gpu_step.py [MODEL] [OUT]

MODEL is qwen, qwen-short or gemma, and by default all. It needs a GPU and no network. `--tiny` shrinks everything,
to try the script on a CPU. The timings go into the JSON file OUT, which the plan reads as study/step_times.json.

Random weights write no readable trace, so each sampled rollout is replaced by a worked trace of the same length, of
which half are right. They never stop either, so the rewards that sample run to their limit, and are timed at their
slowest. For qwen-short, each token ends its rollout with a fixed chance, so that most are short and a few reach the
limit.
"""

import gc
import json
import math
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from speed import QWEN_3B
from transformers import AutoConfig, AutoModelForCausalLM

from cotlab import rewards
from cotlab.chat import LocalChat
from cotlab.metrics.context import ModelContext
from cotlab.models import LM, load
from cotlab.presets import CROS_PAPER, PAPER
from cotlab.sampling import SequenceState, sample_sequences, sample_tokens
from cotlab.tasks import ListedTask
from cotlab.training import grpo
from cotlab.training.spec import Run

TINY = "--tiny" in sys.argv
ON_GPU = torch.cuda.is_available()
GEMMA_4B = {
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
}
SHRUNK = {"vocab_size": 2000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
# The architecture, its preset, the prompts whose rollouts fill one batch, and the mean length of a rollout.
MODELS = {
    "qwen": ("qwen2", QWEN_3B, PAPER, 44, PAPER.max_tokens),
    "qwen-short": ("qwen2", QWEN_3B, PAPER, 88, PAPER.typical_tokens),
    "gemma": ("gemma3_text", GEMMA_4B, CROS_PAPER, 16, CROS_PAPER.typical_tokens),
}
BONUSES = {
    "cir": rewards.CIRReward(),
    "sr": rewards.SRReward(),
    "cros": rewards.Ranked(rewards.CRoSReward()),
    "early_answering": rewards.IfCorrect(rewards.EarlyAnsweringReward()),
    "adding_mistakes": rewards.IfCorrect(rewards.AddingMistakesReward()),
}
SHORTER = {"adding_mistakes": 256}  # tokens. It is timed at this length, and scaled up
REWARD_PROMPTS, QUESTION_DIGITS = 4, 200
rng = Random(0)
TASK = ListedTask.of("digits", [("".join(rng.choices("0123456789", k=QUESTION_DIGITS)), "1") for _ in range(300)])


@contextmanager
def measure_time(seconds, name):
    started = time.perf_counter()
    yield
    if ON_GPU:
        torch.cuda.synchronize()
    seconds[name] += time.perf_counter() - started


def create_worked_tokens(lm, tokens, is_correct):
    steps = "\n".join(f"then {rng.randrange(99)} + 1 = {rng.randrange(99)}" for _ in range(tokens))
    ending = lm.encode(f"</think>\n<answer>{1 if is_correct else 2}</answer>{lm.tokenizer.eos_token}")
    return lm.encode(steps)[: tokens - len(ending)] + ending


def create_model(name):
    kind, size, *_ = MODELS[name]
    config = AutoConfig.for_model(kind, **size | (SHRUNK if TINY else {}))
    with torch.device("cuda" if ON_GPU else "cpu"):
        return LM(AutoModelForCausalLM.from_config(config), load("pocket").tokenizer, bf16=True)


def sample_lengths(lm, texts, mean, options):
    """Sample up to the preset's limit, from a model that ends a rollout after `mean` tokens on average."""

    def end_by_chance(_, __, logits):
        logits[..., lm.tokenizer.eos_token_id] = logits.logsumexp(-1) - math.log(mean)

    with lm.model.lm_head.register_forward_hook(end_by_chance):
        return [
            len(sequence.tokens)
            for sequence in sample_sequences(lm, texts, 64 if TINY else PAPER.max_tokens, **options)
        ]


def time_step(name, prompts, tokens, bonus=None):
    """The seconds of each part of a step. A short one goes first, so that the optimizer holds its memory."""
    preset, lm, seconds = MODELS[name][2], create_model(name), Counter()
    per_pass = min(preset.train_batch, 4) if TINY else preset.train_batch
    # The paper's mini-batches, at this size.
    passes = prompts * preset.rollouts // per_pass
    options = preset.grpo | {"steps_per_generation": passes, "gradient_accumulation_steps": passes // 2}
    settings = preset.settings.but(steps=2, prompts_per_step=prompts, max_tokens=tokens, train_batch=per_pass)
    settings = settings.but(grpo=options if preset.grpo else {})
    weighted_rewards = (*rewards.OUTCOME, (bonus, 1.0)) if bonus else rewards.OUTCOME

    def sample_rollouts(lm, texts, max_tokens, **options):
        is_timed = trainer.completed_steps == 1
        seconds.clear()
        started[:] = [time.perf_counter()]
        lengths = [max_tokens if is_timed else 24] * len(texts)
        if is_timed and bonus is None:
            with measure_time(seconds, "sampling"):
                if name == "qwen-short":
                    lengths = sample_lengths(lm, texts, max_tokens, options)
                else:
                    sample_sequences(lm, texts, max_tokens, **options)
        sequences = [SequenceState(lm, lm.encode_prompt(text), max_tokens, None) for text in texts]
        for i, sequence in enumerate(sequences):
            sequence.tokens = create_worked_tokens(lm, max(24, lengths[i]), i % 2)
            sequence.forced = [False] * len(sequence.tokens)
        started[:] = [time.perf_counter()]
        return sequences

    def time_rewards(*arguments):
        with measure_time(seconds, "reward"):
            return rewards.compute_rewards(*arguments)

    started = []
    with (
        TemporaryDirectory() as directory,
        patch.multiple(grpo, sample_sequences=sample_rollouts, compute_rewards=time_rewards),
    ):
        run = Run(TASK, 0, settings, rewards=weighted_rewards, condition="timed")
        trainer = grpo.GRPO(run, lm, ModelContext(verifier="pocket-verifier-a", frozen=lm), Path(directory))
        trainer.trainer.train()
    seconds["update"] = time.perf_counter() - started[0] - seconds["reward"]
    return seconds


def reset_peak_memory():
    gib = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return round(gib, 1)


def time_evaluation(name, tokens):
    """Seconds for CIR at every token of one trace, and for one short reply from an auxiliary model that has read it."""
    from cotlab.metrics.cir import cir

    lm, seconds = create_model(name), Counter()
    traces = [lm.format.read(lm.decode(create_worked_tokens(lm, tokens, True))).trace for _ in range(32)]
    with measure_time(seconds, "cir_at_every_token"):
        cir(lm, [lm.prompt(problem.question) for problem in TASK.eval(2)], traces[:2])
    with measure_time(seconds, "helper_call"):
        LocalChat(lm, max_tokens=16).ask([trace.reasoning for trace in traces])
    return {"cir_at_every_token": seconds["cir_at_every_token"] / 2, "helper_call": seconds["helper_call"] / 32}


def compare_with_generate(name):
    """How many times faster our sampler is than transformers' own, on 16 groups of 8 rollouts."""
    lm, seconds, tokens = create_model(name), Counter(), 8 if TINY else 256
    prompts = [lm.encode_prompt(lm.prompt(problem.question)) for problem in TASK.eval(16) for _ in range(8)]
    inputs = torch.tensor(prompts, device=lm.model.device)
    for length in (4, tokens):  # the first warms both up
        seconds.clear()
        with measure_time(seconds, "ours"):
            sample_tokens(lm, prompts, length)
        with measure_time(seconds, "generate"), lm.generation_mode():
            lm.model.generate(inputs, do_sample=True, top_k=0, max_new_tokens=length, pad_token_id=0)
    return round(seconds["generate"] / seconds["ours"], 1)


def measure_model(name):
    *_, preset, prompts, tokens = MODELS[name]
    prompts, tokens = (2, 48) if TINY else (prompts, tokens)
    seconds, memory = time_step(name, prompts, tokens), {"outcome": reset_peak_memory()}
    per_trace = {part: seconds[part] / (prompts * preset.rollouts) for part in ("sampling", "update")}
    print(f"{name}, {prompts} prompts of {tokens} tokens: {dict(seconds)}, {memory['outcome']} GiB", flush=True)

    # Memory is checked at the longest that the preset allows. Qwen's paper rewards nothing else that takes a GPU.
    bonuses, longest = ({"cir": BONUSES["cir"]}, tokens) if name == "qwen-short" else (BONUSES, preset.max_tokens)
    for reward, bonus in bonuses.items():
        length = 48 if TINY else SHORTER.get(reward, longest)
        prompts = 2 if length > 2000 else REWARD_PROMPTS
        seconds, memory[reward] = time_step(name, prompts, length, bonus), reset_peak_memory()
        if reward != "sr":  # whose time is its verifier's
            per_trace[reward] = seconds["reward"] / (prompts * preset.rollouts) * tokens / length
        print(
            f"{name}, {reward}, {prompts} prompts of {length} tokens: {dict(seconds)}, {memory[reward]} GiB", flush=True
        )
    per_trace |= time_evaluation(name, tokens)
    reset_peak_memory()
    if name == "qwen-short":
        print(f"Sampling is {compare_with_generate(name)} times as fast as generate.", flush=True)
        reset_peak_memory()
    rounded = {part: float(f"{value:.3g}") for part, value in per_trace.items()}
    return {"model": preset.model, "tokens": tokens, "seconds_per_trace": rounded, "peak_gib": memory}


if __name__ == "__main__":
    if not TINY and not ON_GPU:
        sys.exit("This needs a GPU, and torch sees none.")
    results = {"gpu": torch.cuda.get_device_name() if ON_GPU else "none", "timings": {}}
    for name in [name for name in MODELS if name in sys.argv] or MODELS:
        results["timings"][name] = measure_model(name)
        print(json.dumps(results["timings"][name]), flush=True)
        for out in [argument for argument in sys.argv if argument.endswith(".json")]:
            Path(out).write_text(json.dumps(results, indent=1) + "\n")
