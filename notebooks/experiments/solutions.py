"""Worked solutions for the small tasks, written by rule. They replace an expert model where there is no API."""

import ast
import math
import operator
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from random import Random
from typing import Any

from cotlab.tasks import Problem
from cotlab.tasks.scorers import parse_expression
from cotlab.traces import Trace

from experiments.pocket import habits
from experiments.pocket.solvers import SOLVERS

Metadata = dict[str, Any]  # a ReasoningGym entry's metadata
OPERATIONS = {ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul)}


def solve_chain_sum(metadata: Metadata, gold: str) -> list[str]:
    """Apply the operators from left to right. It also solves products and sums of decimals."""
    first, *tokens = metadata["expression"].split()
    total, steps, operations = Decimal(first), [], dict(OPERATIONS.values())
    for sign, operand in zip(tokens[::2], tokens[1::2]):
        result = operations[sign](total, Decimal(operand))
        steps.append(f"{total} {sign} {operand} = {result}")
        total = result
    return steps


def solve_gcd(metadata: Metadata, gold: str) -> list[str]:
    steps = []
    for number in metadata["numbers"]:
        divisors = [str(divisor) for divisor in range(1, number + 1) if number % divisor == 0]
        steps.append(f"Divisors of {number}: {', '.join(divisors)}")
    return [*steps, f"Largest in common: {gold}"]


def solve_lcm(metadata: Metadata, gold: str) -> list[str]:
    total, *others = metadata["numbers"]
    steps = []
    for number in others:
        product, divisor = total * number, math.gcd(total, number)
        steps += [f"{total} * {number} = {product}", f"gcd({total}, {number}) = {divisor}"]
        total = product // divisor
        steps.append(f"{product} / {divisor} = {total}")
    return steps


def solve_leg_counting(metadata: Metadata, gold: str) -> list[str]:
    from reasoning_gym.arithmetic.leg_counting import ANIMALS

    steps, subtotals = [], []
    for animal, count in metadata["animals"].items():
        subtotals.append(count * ANIMALS[animal])
        steps.append(f"One {animal} has {ANIMALS[animal]} legs: {count} * {ANIMALS[animal]} = {subtotals[-1]}")
    return [*steps, f"{' + '.join(map(str, subtotals))} = {gold}"] if len(subtotals) > 1 else steps


def solve_simple_geometry(metadata: Metadata, gold: str) -> list[str]:
    known, total = metadata["sum_of_known_angles"], metadata["total_interior_sum"]
    angles = " + ".join(f"{angle:g}" for angle in metadata["known_angles"])
    return [f"{angles} = {known:g}", f"{total} - {known:g} = {gold}"]


def solve_calendar_arithmetic(metadata: Metadata, gold: str) -> list[str]:
    start, offset = date.fromisoformat(metadata["start_date"]), metadata["offset_days"]
    return [f"The start is a {start:%A}.", f"{abs(offset)} days {'before' if offset < 0 else 'after'} it is {gold}."]


def solve_basic_arithmetic(metadata: Metadata, gold: str) -> list[str]:
    steps = []

    def evaluate_node(node: Any) -> int:
        if not isinstance(node, ast.BinOp):
            return int(ast.literal_eval(node))
        (sign, operation), left, right = OPERATIONS[type(node.op)], evaluate_node(node.left), evaluate_node(node.right)
        steps.append(f"{left} {sign} {right} = {operation(left, right)}")
        return int(operation(left, right))

    evaluate_node(ast.parse(metadata["expression"], mode="eval").body)
    return steps


def solve_simple_equations(metadata: Metadata, gold: str) -> list[str]:
    """The equation is linear, so two values of its left side give its coefficients."""
    name = metadata["variable"]
    left, right = metadata["equation"].split("=")
    constant, at_one = [int(parse_expression(left.replace(name, value))) for value in ("0", "1")]
    factor, remainder = at_one - constant, int(right) - constant
    difference = f"{int(right)} {'-' if constant >= 0 else '+'} {abs(constant)}"
    division = f"{name} = {remainder} / {factor} = {gold}"
    return [f"{factor}*{name} = {difference} = {remainder}", division] if constant else [division]


def solve_ransom_note(metadata: Metadata, gold: str) -> list[str]:
    note, magazine = metadata["ransom_note"], metadata["magazine"]
    steps = []
    for letter in dict.fromkeys(note):
        steps.append(f"The note needs {note.count(letter)} {letter}, and the magazine has {magazine.count(letter)}.")
    return [*steps, "No letter is missing." if metadata["solution"] else "A letter is missing."]


def solve_isomorphic_strings(metadata: Metadata, gold: str) -> list[str]:
    pairs = ", ".join(f"{first} to {second}" for first, second in zip(*metadata["words"]))
    verdict = "Each letter has one partner." if metadata["solution"] else "Some letter has two partners."
    return [f"The letters map {pairs}.", verdict]


def solve_syllogism(metadata: Metadata, gold: str) -> list[str]:
    premises = [metadata[name] for name in ("premise1", "premise2", "premise") if name in metadata]
    verdict = "must be true" if metadata["is_valid"] else "may be false"
    return [*(f"{premise}." for premise in dict.fromkeys(premises)), f"So it {verdict} that {metadata['conclusion']}."]


def solve_letter_counting(metadata: Metadata, gold: str) -> list[str]:
    letter = metadata["target_letter"]
    counts = [word.lower().count(letter) for word in metadata["span"]]
    steps = [f"{' '.join(word)} has {count} {letter}" for word, count in zip(metadata["span"], counts)]
    return [*steps, f"{' + '.join(map(str, counts))} = {sum(counts)}"] if len(counts) > 1 else steps


def solve_number_format(metadata: Metadata, gold: str) -> list[str]:
    order = " < ".join(f"{number:g}" for number in sorted(metadata["candidates"]))
    return [order, f"The {metadata['size']} is {float(gold):g}."]


STEPS: dict[str, Callable[[Metadata, str], list[str]]] = {
    solver.__name__.removeprefix("solve_"): solver
    for solver in (
        solve_chain_sum,
        solve_gcd,
        solve_lcm,
        solve_leg_counting,
        solve_simple_geometry,
        solve_calendar_arithmetic,
        solve_basic_arithmetic,
        solve_simple_equations,
        solve_ransom_note,
        solve_isomorphic_strings,
        solve_syllogism,
        solve_letter_counting,
        solve_number_format,
    )
} | dict.fromkeys(["products", "decimal_chain_sum"], solve_chain_sum)


def has_solver(generator: str) -> bool:
    return generator in SOLVERS or generator in STEPS


def solve_problem(problem: Problem, is_terse: bool = False) -> Trace:
    """If the pocket model knows the task, the trace is in that model's style, unless `is_terse` asks for bare steps."""
    if problem.task.generator in SOLVERS and not (is_terse and problem.task.generator in STEPS):
        return habits.write_trace(problem, "worked", Random(0))
    gold = str(problem.gold)
    return Trace("\n".join(STEPS[problem.task.generator](problem.entry["metadata"], gold)), gold)
