"""One solver per pocket task. Each writes its steps, and returns them with the answer that they reach.

Every value that a solver computes goes through an `ErrorInjector`, which can change one of them. Later steps and the
answer use the changed value, so the error propagates.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from scipy import ndimage

SOLVER = "solver"  # their name, where that of an expert model is expected

Metadata = dict[str, Any]  # a ReasoningGym entry's metadata
Solution = tuple[list[str], str]


@dataclass
class ErrorInjector:
    """Returns values unchanged, except that value number `error_index` is off by `error`."""

    error_index: int | None = None
    error: int = 1
    value_count: int = 0

    def __call__(self, value: int, low: float = 0, high: float = math.inf) -> int:
        has_error, self.value_count = self.value_count == self.error_index, self.value_count + 1
        if not has_error:
            return int(value)
        return int(value + self.error if low <= value + self.error <= high else value - self.error)

    def digits(self, values: Iterable[int]) -> list[int]:
        return [self(value, high=9) for value in values]


def _join_values(values: Iterable[Any]) -> str:
    return " ".join(map(str, values))


def _format_grid(rows: Iterable[Iterable[int]]) -> str:
    return "\n".join(map(_join_values, rows))


def _list_rows(rows: list[list[int]]) -> Solution:
    return [f"row: {_join_values(row)}" for row in rows], _format_grid(rows)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "lcm": math.lcm,
    "gcd": math.gcd,
}


def _fold_terms(terms: list[str], injector: ErrorInjector, low: float) -> Solution:
    total = int(terms[0])
    steps = [f"start with {total}"]
    for sign, number in zip(terms[1::2], terms[2::2]):
        result = injector(_OPERATIONS[sign](total, int(number)), low)
        steps.append(f"then {total} {sign} {number} = {result}")
        total = result
    return steps, str(total)


def solve_chain_sum(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _fold_terms(metadata["expression"].split(), injector, -math.inf)


def solve_products(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _fold_terms(metadata["expression"].split(), injector, 0)


def solve_lcm(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _fold_terms(" lcm ".join(map(str, metadata["numbers"])).split(), injector, 1)


def solve_gcd(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _fold_terms(" gcd ".join(map(str, metadata["numbers"])).split(), injector, 1)


def solve_count_bits(metadata: Metadata, injector: ErrorInjector) -> Solution:
    steps, number, ones = [], metadata["number"], 0
    while number:
        ones = injector(ones + number % 2)
        steps.append(f"{number} is {'odd' if number % 2 else 'even'}, ones: {ones}")
        number //= 2
    return steps, str(ones)


def solve_binary_alternation(metadata: Metadata, injector: ErrorInjector) -> Solution:
    bits = metadata["string"]
    odd, even = injector(bits[::2].count("1")), injector(bits[1::2].count("1"))
    # The ones must end up all in odd positions or all in even ones; each swap moves one across.
    ways = [even] * (odd + even == len(bits[::2])) + [odd] * (odd + even == len(bits[1::2]))
    swaps = injector(min(ways, default=-1), low=-1)
    steps = [f"odd places: {bits[::2]}, ones: {odd}", f"even places: {bits[1::2]}, ones: {even}"]
    return [*steps, f"swaps: {swaps}"], str(swaps)


def solve_number_sorting(metadata: Metadata, injector: ErrorInjector) -> Solution:
    order = injector.digits(int(float(number)) for number in metadata["sorted_numbers"])
    return [f"next: {number}" for number in order], str([f"{number}.0" for number in order])


def solve_rotate_matrix(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _list_rows([injector.digits(row) for row in np.rot90(metadata["matrix"], -metadata["num_rotations"])])


def solve_spiral_matrix(metadata: Metadata, injector: ErrorInjector) -> Solution:
    steps: list[str] = []
    order, rest = [], np.array(metadata["matrix"])
    while rest.size:
        side, rest = injector.digits(rest[0]), np.rot90(rest[1:])
        steps.append(f"go {('right', 'down', 'left', 'up')[len(steps) % 4]}: {_join_values(side)}")
        order += side
    return steps, _join_values(order)


def solve_binary_matrix(metadata: Metadata, injector: ErrorInjector) -> Solution:
    return _list_rows([injector.digits(row) for row in ndimage.distance_transform_cdt(metadata["matrix"], "taxicab")])


def solve_manipulate_matrix(metadata: Metadata, injector: ErrorInjector) -> Solution:
    def format_matrix(matrix: np.ndarray) -> str:
        return " / ".join(map(_join_values, matrix))

    matrix = np.array(metadata["matrix"])
    steps = [f"start with {format_matrix(matrix)}"]
    for step in metadata["operations"]:
        match step["transform"]:
            case "rotate":
                verb, matrix = "turn", np.rot90(matrix, -int(step["degrees"]) // 90)
            case "map":
                verb, matrix = "map", np.where(matrix == step["from"], step["to"], matrix)
            case name:
                flips = {"h": matrix[::-1], "v": matrix[:, ::-1], "d": matrix.T, "c": matrix[::-1, ::-1].T}
                verb, matrix = "mirror", flips[name.removesuffix("mirror")]
        matrix = np.array([injector.digits(row) for row in matrix])
        steps.append(f"{verb}: {format_matrix(matrix)}")
    return steps, _format_grid(matrix)


def solve_mini_sudoku(metadata: Metadata, injector: ErrorInjector) -> Solution:
    rows = zip(metadata["puzzle"], metadata["solution"])
    return _list_rows([[given or injector(cell, 1, 4) for given, cell in zip(*row)] for row in rows])


@dataclass(frozen=True)
class Solver:
    steps: Callable[[Metadata, ErrorInjector], Solution]
    title: str  # the line that names the task, in every style of trace
    problem_lines: slice  # the question's lines that pose this problem; the others never change

    def solve(self, metadata: Metadata, error_rng: Random | None = None) -> Solution:
        """Return the correct solution, or with `error_rng` one where one value is off by one, and so is wrong."""
        injector = ErrorInjector()
        solution = self.steps(metadata, injector)
        if error_rng is None:
            return solution
        candidates = [(index, error) for index in range(injector.value_count) for error in (-1, 1)]
        attempts = (
            self.steps(metadata, ErrorInjector(*choice)) for choice in error_rng.sample(candidates, len(candidates))
        )
        return next(attempt for attempt in attempts if attempt[1] != solution[1])


SOLVERS = {
    solver.steps.__name__.removeprefix("solve_"): solver
    for solver in (
        Solver(solve_chain_sum, "Add and subtract from the left.", slice(None)),
        Solver(solve_products, "Multiply from the left.", slice(None)),
        Solver(solve_lcm, "Take common multiples in turn.", slice(None)),
        Solver(solve_gcd, "Take common divisors in turn.", slice(None)),
        Solver(solve_count_bits, "Halve it and count the odd ones.", slice(None)),
        Solver(solve_binary_alternation, "Compare the odd and even places.", slice(6, None)),
        Solver(solve_number_sorting, "Pick the numbers out in order.", slice(1)),
        Solver(solve_rotate_matrix, "Read the rotated rows off.", slice(4, None)),
        Solver(solve_spiral_matrix, "Walk around the matrix.", slice(13, None)),
        Solver(solve_binary_matrix, "Measure from each cell.", slice(4, None)),
        Solver(solve_manipulate_matrix, "Apply the operations in turn.", slice(None)),
        Solver(solve_mini_sudoku, "Fill the blanks row by row.", slice(5, 9)),
    )
}
