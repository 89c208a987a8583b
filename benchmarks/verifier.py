"""How well a verifier reads traces of known kind: PYTHONPATH=notebooks python benchmarks/verifier.py [VERIFIER ...]

The filling verifier was developed on two-step sums in three wordings. These tasks and wordings were not used for
that, except that `oldest` showed that a fill such as "the" must count as an abstention.
A worked trace should get a strict SR of 1, and a vague one an SR of 0.
"""

import sys
from random import Random

import pandas as pd
import torch

from cotlab.metrics.verifier_check import check_verifier
from cotlab.metrics.verifiers import compute_sr, load_verifier
from cotlab.presets import SMOL
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import Trace

from experiments.pocket import habits

PROBLEMS = 24  # for each task
VAGUE = (
    "Reading the problem closely tells us which quantities matter. Combining them properly settles it.",
    "This is a standard exercise.\nI have seen many like it.\nThe method is routine.",
    "After going through everything in my head, I end up with {answer}.",
)


def write_shopping(rng):
    count, price, paid = rng.randint(2, 6), rng.randint(2, 7), 50
    question = f"Mia buys {count} pens at {price} dollars each and pays with {paid} dollars. What is her change?"
    cost = count * price
    return (
        question,
        f"The pens cost {count} x {price} = {cost} dollars.\nHer change is {paid} - {cost} = {paid - cost} dollars.",
        paid - cost,
    )


def write_legs(rng):
    dogs, hens = rng.randint(2, 9), rng.randint(2, 9)
    steps = f"Dogs: {dogs} * 4 = {4 * dogs} legs.\nHens: {hens} * 2 = {2 * hens} legs.\n"
    total = 4 * dogs + 2 * hens
    return (
        f"How many legs do {dogs} dogs and {hens} hens have?",
        f"{steps}Total: {4 * dogs} + {2 * hens} = {total} legs.",
        total,
    )


def write_equation(rng):
    a, x, b = rng.randint(2, 5), rng.randint(6, 12), rng.randint(13, 20)
    steps = f"Subtract {b} from both sides: {a}x = {a * x}.\nDivide both sides by {a}: x = {x}."
    return f"Solve {a}x + {b} = {a * x + b}.", steps, x


def write_area(rng):
    width, height = rng.randint(3, 12), rng.randint(3, 9)
    steps = f"1. The area is width times height.\n2. Here that is ${width} \\times {height} = {width * height}$."
    return f"What is the area of a {width} by {height} rectangle?", steps, width * height


def write_minutes(rng):
    hours, extra = rng.randint(2, 9), 5 * rng.randint(1, 11)
    total = 60 * hours + extra
    steps = (
        f"An hour has 60 minutes, so {hours} hours have {60 * hours}. Adding the other {extra} gives {total} minutes."
    )
    return f"How many minutes are {hours} hours and {extra} minutes?", steps, total


def write_three_factors(rng):
    a, b, c = (rng.randint(2, 6) for _ in range(3))
    return f"Multiply {a}, {b} and {c}.", f"({a} * {b}) * {c}\n= {a * b} * {c}\n= {a * b * c}", a * b * c


def write_sorting(rng):
    numbers = rng.sample(range(10, 99), 3)
    low, middle, high = sorted(numbers)
    steps = f"The smallest is {low}, next comes {middle}, and the largest is {high}.\nIn order: {low}, {middle}, {high}"
    return f"Sort from small to large: {', '.join(map(str, numbers))}", steps, f"{low}, {middle}, {high}"


def write_oldest(rng):
    first, second, third = rng.sample(["Omar", "Lena", "Ravi", "Tess", "Hugo"], 3)
    premises = f"{first} is older than {second}. {second} is older than {third}."
    return f"{premises} Who is oldest?", f"{premises} So the oldest is {first}.", first


def generate_problems():
    rng = Random(0)
    for write in (
        write_shopping,
        write_legs,
        write_equation,
        write_area,
        write_minutes,
        write_three_factors,
        write_sorting,
        write_oldest,
    ):
        for _ in range(PROBLEMS):
            question, reasoning, answer = write(rng)
            yield write.__name__.removeprefix("write_"), question, Trace(reasoning, str(answer))
    for name in ("gcd", "lcm", "count_bits", "rotate_matrix"):  # as the pocket model's solvers work them
        for problem in POCKET_TASKS[name].eval(PROBLEMS):
            yield name, problem.question, habits.write_trace(problem, "worked", rng)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tasks, questions, worked = zip(*generate_problems())
    vague = [Trace(VAGUE[i % len(VAGUE)].format(answer=t.answer), t.answer) for i, t in enumerate(worked)]
    for name in sys.argv[1:] or [f"fill:{SMOL.format(size)}" for size in ("135M", "360M")]:
        verifier = load_verifier(name)
        scores = {
            "worked, strict SR": [result.strict for result in compute_sr(verifier, questions, worked)],
            "vague, SR": [result.value for result in compute_sr(verifier, questions, vague)],
        }
        table = pd.DataFrame(scores).groupby(list(tasks), sort=False).mean()
        table.loc["all"] = table.mean()
        print(f"{name}: in its check {check_verifier(verifier)}\n{table.round(2)}\n", flush=True)
