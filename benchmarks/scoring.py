"""`score`, `evaluate` and `view` beside the time that their tokens need: python benchmarks/scoring.py [WORD ...]

It runs the cases whose names hold all the words, on one thread. The policy and the verifier are `--model`.
Every token that goes through the model is counted, with its attention to its own past and, where its logits are
needed, the head. Two limits follow from this machine's matrix products, which are timed in the same run:

peak    that arithmetic at the best rate, which takes some hundreds of tokens in one product
passes  each pass at the rate for its own number of tokens. Sampling has few, and is bound by reading the weights
"""

import argparse
import time
import warnings
from itertools import accumulate
from random import Random

import numpy as np
import torch

import cotlab
from cotlab.metrics.registry import METRICS, deduplicate_metrics
from cotlab.metrics.verifiers import FillingVerifier
from cotlab.models import load
from cotlab.presets import SMOL

MATMUL_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_TIMED_WEIGHTS = 2 * 10**8  # more than any CPU cache holds
# Each is the steps in a trace and the number of rows. A step has some 11 tokens.
SIZES = {"short few": (4, 4), "short many": (4, 48), "long few": (165, 1), "long many": (165, 4)}


class Meter:
    """Counts what a model is asked to compute."""

    def __init__(self, lm):
        config, self.passes = lm.config, []
        self.head = 2 * config.hidden_size * config.vocab_size
        matrices = [weight for weight in lm.model.model.layers.parameters() if weight.ndim == 2]
        self.body = 2 * sum(weight.numel() for weight in matrices)
        self.pair = 4 * config.hidden_size * config.num_hidden_layers
        totals = accumulate(weight.numel() for weight in matrices)
        timed = [weight for weight, total in zip(matrices, totals) if total <= MAX_TIMED_WEIGHTS]
        self.rates = [self.measure_rate(timed, rows) for rows in MATMUL_ROW_COUNTS]
        lm.model.register_forward_hook(self.record_pass, with_kwargs=True)

    @torch.no_grad()
    def measure_rate(self, matrices, rows):
        inputs, seconds = {weight.shape[1]: torch.randn(rows, weight.shape[1]) for weight in matrices}, []
        for _ in range(3):
            started = time.perf_counter()
            for weight in matrices:
                torch.nn.functional.linear(inputs[weight.shape[1]], weight)
            seconds.append(time.perf_counter() - started)
        return 2 * rows * sum(weight.numel() for weight in matrices) / min(seconds)

    def record_pass(self, model, arguments, options, output):
        positions = options["position_ids"]
        self.passes.append((positions.numel(), output.logits[..., 0].numel(), int((positions + 1).sum())))

    def get_limits(self):
        tokens, logits, pairs = np.array(self.passes or [(0, 0, 0)], dtype=float).T
        peak = max(self.rates)
        products = tokens * self.body + logits * self.head
        pass_rates = np.interp(tokens, MATMUL_ROW_COUNTS, self.rates)
        attention = pairs.sum() * self.pair / peak
        return products.sum() / peak + attention, (products / pass_rates).sum() + attention


def create_rows(steps, count):
    """Running sums in plain text. Each seed and size gives others."""
    rng, rows = Random(steps * count), []
    for _ in range(count):
        total, lines, terms = rng.randint(2, 9), [], [rng.randint(1, 9) for _ in range(steps)]
        question = f"Start with {total}. Add {', '.join(map(str, terms[:12]))}, and so on. What is the total?"
        for term in terms:
            lines.append(f"{total} + {term} = {total + term}")
            total += term
        rows.append({"question": question, "completion": "\n".join([*lines, f"The answer is {total}."])})
    return rows


def generate_cases(lm, verifier):
    for size, (steps, count) in SIZES.items():
        inputs = create_rows(steps, count)
        for metric in deduplicate_metrics(METRICS.values()):
            name = metric.columns[0]
            yield f"score {name} {size}", lambda g=inputs, n=name: cotlab.score(g, lm, n, verifier=verifier, quiet=True)
        yield f"view {size}", lambda g=inputs: cotlab.view(g, lm, limit=len(g))._repr_html_()
    for task, count in (("gcd", 50), ("chain_sum", 50), ("gcd", 4)):
        options = {"task": task, "n": count, "metrics": "cir,sr", "verifier": verifier, "quiet": True}
        yield f"evaluate {task} {count}", lambda o=options: cotlab.evaluate(lm, **o)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--model", default=SMOL.format("135M"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    lm = load(arguments.model, format="auto")
    cotlab.evaluate(lm, task="gcd", n=1, max_tokens=2, quiet=True)  # so that no case pays for the imports or the probe
    meter = Meter(lm)
    print(f"Products peak at {max(meter.rates) / 1e9:.0f} GFLOP/s, and one row gets {meter.rates[0] / 1e9:.0f}.")
    verifier = FillingVerifier(lm)
    for name, run_case in generate_cases(lm, verifier):
        if not all(word in name.split() for word in arguments.words):
            continue
        meter.passes.clear()
        verifier.cache.clear()
        started = time.perf_counter()
        run_case()
        seconds = time.perf_counter() - started
        peak, passes = meter.get_limits()
        ratios = f"{seconds / peak:5.2f}x peak, {seconds / passes:5.2f}x passes" if peak else "it runs no model"
        print(f"{name:38} {seconds:7.2f} s  {ratios}  ({len(meter.passes)} passes)", flush=True)
