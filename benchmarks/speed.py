"""Each fast path beside its plain form, in one run: python benchmarks/speed.py [NAME ...]

On a CPU it uses one thread, as a worker does. The names are those in BENCHMARKS, without `measure_`.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback
from trl import GRPOTrainer, SFTTrainer

from cotlab.metrics.cir import cir
from cotlab.metrics.context import ModelContext
from cotlab.models import LM, load
from cotlab.passes.logprobs import ScoringRequest, compute_ending_logprobs, score_with_separate_passes
from cotlab.presets import POCKET, SMALL, SMOL
from cotlab.rewards import CIRReward, Group, compute_rewards
from cotlab.rollouts import generate_rollouts, get_traces
from cotlab.tasks import POCKET_TASKS, SMALL_TASKS
from cotlab.training.grpo import GRPO, create_config
from cotlab.training.options import create_trainer
from cotlab.training.sft import create_sft_trainer
from cotlab.training.spec import SFT, Run
from cotlab.weights import LoadOptions

ON_GPU = torch.cuda.is_available()
ENDING, FIRST_SCORED = list(range(100, 114)), 7  # the shape of a four-digit answer in SmolLM2's tokens
QWEN_3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
EQUAL_SIZE = {  # SmolLM2-135M's layers, but fewer
    **{"vocab_size": 8192, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8, "head_dim": 64},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
ARCHITECTURES = {
    **{name: {} for name in ("llama", "smollm3", "mistral", "phi3", "olmo2", "olmo3")},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768},
}


def time_call(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def create_requests(prompt, trace, count=1, deciles=False, vocabulary=500):
    """Traces of random tokens that share one prompt."""
    rng = np.random.default_rng(0)
    context = rng.integers(10, vocabulary, prompt).tolist()
    ks = [j * trace // 10 for j in range(11)] if deciles else range(1, trace + 1)
    prefixes = [context + rng.integers(10, vocabulary, trace).tolist() for _ in range(count)]
    return [ScoringRequest(prefix, [prompt + k for k in ks], ENDING, FIRST_SCORED) for prefix in prefixes]


def score_with_batched_passes(lm, requests, batch=8):
    """A pass for each cut. Sequences of like length share a batch, and the head sees only the answer."""
    rows = sorted(
        ((f.prefix[:cut] + ENDING, i) for i, f in enumerate(requests) for cut in f.cuts), key=lambda r: len(r[0])
    )
    scored, results = torch.tensor(ENDING[FIRST_SCORED:], device=lm.model.device), [[] for _ in requests]
    with lm.inference_mode():
        for start in range(0, len(rows), batch):
            sequences, request_indices = zip(*rows[start : start + batch])
            tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, 0, "left")
            tokens = tokens.to(lm.model.device)
            mask = None if tokens.all() else tokens != 0
            logits = lm.model(tokens, attention_mask=mask, use_cache=False, logits_to_keep=len(scored) + 1).logits
            for request_index, row in zip(
                request_indices, logits[:, :-1].log_softmax(-1)[:, range(len(scored)), scored].cpu()
            ):
                results[request_index].append(row.numpy())
    return [np.stack(rows) for rows in results]


def compare_paths(lm, requests, plain_path):
    """The speed-up, and the largest difference in log-probability."""
    compute_ending_logprobs(lm, create_requests(8, 8))  # warm up
    (fast_seconds, fast), (plain_seconds, plain) = (
        time_call(compute_ending_logprobs, lm, requests),
        time_call(plain_path, lm, requests),
    )
    return plain_seconds / fast_seconds, np.abs(np.subtract(fast, plain)).max()


def measure_every_token():
    (request,) = requests = create_requests(100, 128)
    ratio, error = compare_paths(
        load(SMOL.format("135M")), requests, lambda lm, requests: [score_with_separate_passes(lm, *requests)]
    )
    width = len(ENDING)
    allowed = sum(cut + width for cut in request.cuts) / (len(request.prefix) + len(request.cuts) * (width - 1))
    return f"{ratio:.1f}x, {ratio / allowed:.0%} of the {allowed:.1f}x allowed; they differ by {error:.0e}"


def measure_every_token_3b():
    if not ON_GPU:
        return "not run: it needs a GPU"
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **QWEN_3B))
    ratio, error = compare_paths(LM(model, None), create_requests(150, 1024), score_with_batched_passes)
    return f"{ratio:.1f}x; they differ by {error:.0e}"


def measure_reward_group():
    ratio, error = compare_paths(
        load(SMOL.format("135M")), create_requests(100, 128, count=8, deciles=True), score_with_batched_passes
    )
    return f"{ratio:.1f}x; they differ by {error:.0e}"


def measure_reward_step():
    """The CIR reward for a pocket step, in one batch and trace by trace."""
    lm, reward, seconds = load("pocket"), CIRReward(), np.zeros(2)
    for task in POCKET_TASKS.values():
        groups = []
        for seed, problem in enumerate(task.train(8, seed=0)):
            groups.append(
                Group(problem, generate_rollouts(lm, [problem] * 8, max_tokens=80, seed=seed), ModelContext(lm))
            )
        pairs = [([group.prompt], [trace]) for group in groups for trace in group.traces if trace]
        unbatched_seconds = sum(time_call(cir, lm, *pair, reward.metric.options["cir_variant"])[0] for pair in pairs)
        seconds += time_call(compute_rewards, reward, groups)[0], unbatched_seconds
    return f"{seconds[1] / seconds[0]:.1f}x"


class Stopwatch(TrainerCallback):
    """Times a trainer's steps, without its setting up."""

    def __init__(self, trainer):
        trainer.add_callback(self)
        trainer.train()

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


def measure_grpo_step(steps=8):
    """The same configuration, prompts and reward, in our trainer and in TRL's own. Every pocket task counts."""
    settings = POCKET.settings.but(steps=steps)
    fast, stock = [], []
    for task in POCKET_TASKS.values():
        with TemporaryDirectory() as directory:
            trainer = GRPO(Run(task, 0, settings), load("pocket"), ModelContext(), Path(directory)).trainer
            shared = {name: getattr(trainer, name) for name in ("args", "train_dataset", "reward_funcs")}
            fast.append(Stopwatch(trainer).seconds)
            lm = load("pocket")
            plain = create_trainer(GRPOTrainer, lm, 0, **shared)
            stock.append(Stopwatch(plain).seconds)
    ratios, step_seconds = np.divide(stock, fast), sum(fast) / len(fast) / steps
    ratio_range = f"from {ratios.min():.1f}x to {ratios.max():.1f}x by task"
    return f"{sum(stock) / sum(fast):.1f}x, {ratio_range}; {step_seconds:.2f} s a step"


def measure_small_step(steps=2):
    """A SmolLM2 step under the `small` preset, against TRL's trainer with the same configuration and adapter.

    TRL cannot force an ending, so its rollouts run to their own end or to the limit. It takes the same gradient in
    passes of 8 rollouts, since 32 at once need over 20 GB.
    """
    fast, stock = [], []
    for name in ("chain_sum", "letter_counting"):
        run, lm = Run(SMALL_TASKS[name], 0, SMALL.settings.but(steps=steps)), load(SMALL.model, format=SMALL.format)
        with TemporaryDirectory() as directory:
            trainer = GRPO(run, lm, ModelContext(frozen=SMALL.model), Path(directory)).trainer
            shared = {name: getattr(trainer, name) for name in ("args", "train_dataset", "reward_funcs")}
            fast.append(Stopwatch(trainer).seconds)
            lm = load(SMALL.model)
            shared["args"], _ = create_config(
                replace(run, settings=run.settings.but(train_batch=8)), Path(directory), 0
            )
            stock.append(Stopwatch(create_trainer(GRPOTrainer, lm, SMALL.lora_rank, **shared)).seconds)
    ratios = " and ".join(f"{ratio:.1f}x" for ratio in np.divide(stock, fast))
    return f"{sum(stock) / sum(fast):.1f}x, {ratios} by task; {sum(fast) / len(fast) / steps:.0f} s a step"


def measure_sft_epoch(example_count=32):
    """One epoch of SFT under the `small` preset, against TRL's trainer with the same configuration and tokens."""
    problems = SMALL_TASKS["chain_sum"].train(example_count, seed=0)
    examples = [
        (problem.question, f"{problem.entry['metadata']['expression']} = {problem.gold}") for problem in problems
    ]
    sft, lm = (
        SFT(examples=examples, learning_rate=SMALL.sft_learning_rate, epochs=1),
        load(SMALL.model, format=SMALL.format),
    )
    with TemporaryDirectory() as directory:
        trainer = create_sft_trainer(lm, sft, Path(directory), 0, SMALL.lora_rank)
        shared = {"args": trainer.args, "train_dataset": trainer.train_dataset}
        fast_seconds = Stopwatch(trainer).seconds
        stock_seconds = Stopwatch(create_trainer(SFTTrainer, load(SMALL.model), SMALL.lora_rank, **shared)).seconds
    return f"{stock_seconds / fast_seconds:.1f}x; {fast_seconds / example_count:.2f} s a trace"


def get_peak_memory(function, *arguments):
    """The most bytes of tensors that are alive at once, beyond those that were before."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*arguments)
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def measure_scaling():
    lm = load(SMOL.format("135M"))
    short, long = (get_peak_memory(compute_ending_logprobs, lm, create_requests(100, trace)) for trace in (100, 1000))
    cache = (100 + 1000) / (100 + 100)
    few, many = (
        time_call(compute_ending_logprobs, lm, create_requests(100, 32, count, deciles=True))[0] for count in (8, 80)
    )
    memory = f"a trace 10x longer takes {long / short:.1f}x the memory ({long / 2**20:.0f} MiB), its cache {cache:.1f}x"
    return f"{memory}; 10x more traces take {many / few:.1f}x the time"


def measure_rounding(count=32):
    """How far `dtype="bfloat16"` moves CIR, on SmolLM2's own traces."""
    lm = load(SMOL.format("135M"), format="plain")
    rollouts = [
        item for item in generate_rollouts(lm, SMALL_TASKS["products"].eval(count), max_tokens=48) if item.trace
    ]
    prompts, traces = [rollout.prompt for rollout in rollouts], get_traces(rollouts)
    rounded_lm = load(SMOL.format("135M"), load_options=LoadOptions("bfloat16"))
    exact, rounded = [np.array([result.value for result in cir(item, prompts, traces)]) for item in (lm, rounded_lm)]
    errors = rounded - exact
    sizes = f"{np.abs(errors).mean():.4f} on average and {np.abs(errors).max():.4f} at most"
    mean = f"the mean of {len(errors)} by {errors.mean():+.4f}, from {exact.mean():.3f}"
    return f"bf16 moves a trace's CIR by {sizes}, and {mean}"


def measure_architectures(repeats=3):
    """CIR at every token against Llama's time, with random weights and equal active parameters."""
    requests, seconds = create_requests(100, 120), {}
    for name, options in ARCHITECTURES.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **EQUAL_SIZE | options))
        lm = LM(model.to("cuda" if ON_GPU else "cpu").eval(), None)
        seconds[name] = min(time_call(compute_ending_logprobs, lm, requests)[0] for _ in range(repeats))
    return ", ".join(f"{name} {value / seconds['llama']:.2f}x" for name, value in seconds.items())


@torch.no_grad()
def measure_onednn(repeats=5):
    """oneDNN's rate of fp32 matrix products, divided by that of torch's default."""

    def multiply_with_onednn(inputs, weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")

    def time_products(multiply, inputs, weights):
        return min(time_call(lambda: [multiply(inputs, weight) for weight in weights])[0] for _ in range(repeats))

    ratios = []
    for name, (shape, count) in {"135M": ((1536, 576), 60), "3B": ((11008, 2048), 3)}.items():
        weights = [torch.randn(shape) for _ in range(count)]
        for row_count in (1, 32, 256):
            inputs = torch.randn(row_count, shape[1])
            default = time_products(torch.nn.functional.linear, inputs, weights)
            ratio = default / time_products(multiply_with_onednn, inputs, weights)
            ratios.append(f"{name} with {row_count} rows {ratio:.2f}x")
    return f"{torch.backends.cpu.get_cpu_capability()}: {', '.join(ratios)}"


BENCHMARKS = (
    measure_every_token,
    measure_every_token_3b,
    measure_reward_group,
    measure_reward_step,
    measure_grpo_step,
    measure_small_step,
    measure_sft_epoch,
    measure_scaling,
    measure_rounding,
    measure_architectures,
    measure_onednn,
)

if __name__ == "__main__":
    torch.set_num_threads(1)
    named = {benchmark.__name__.removeprefix("measure_"): benchmark for benchmark in BENCHMARKS}
    for name in sys.argv[1:] or named:
        print(f"{name}: {named[name]()}", flush=True)
