"""Replacements for the ReasoningGym scorers that execute the answer as code or accept wrong answers."""

import ast
import cmath
import json
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Entry = dict[str, Any]

MAX_EXPONENT, MAX_POWER_BITS = 100, 10_000
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
FUNCTIONS = "sin cos tan sec csc cot asin acos atan sinh cosh tanh asinh acosh atanh exp log ln sqrt Abs"


def parse_expression(text: str) -> Any:
    """Build a sympy expression without `eval`. Anything but arithmetic, symbols and FUNCTIONS raises an error."""
    return _convert_node(ast.parse(text.strip(), mode="eval").body)


def _convert_node(node: ast.expr) -> Any:
    import sympy

    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return sympy.Rational(*number.as_integer_ratio()).limit_denominator(10**12)
        case ast.Name(id=name):
            return {"E": sympy.E, "pi": sympy.pi}.get(name, sympy.Symbol(name))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_convert_node(operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert_node(operand)
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            base, exponent = _convert_node(left), _convert_node(right)
            bits = max((max(abs(atom.p), atom.q).bit_length() for atom in base.atoms(sympy.Rational)), default=1)
            if exponent.is_Rational and (abs(exponent) > MAX_EXPONENT or bits * abs(exponent) > MAX_POWER_BITS):
                raise ValueError(f"the power exceeds MAX_EXPONENT={MAX_EXPONENT} or MAX_POWER_BITS={MAX_POWER_BITS}")
            return base**exponent
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_convert_node(left), _convert_node(right))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS.split():
            return getattr(sympy, name)(_convert_node(argument))
    raise ValueError(f"not a mathematical expression: {ast.unparse(node)}")


def is_same_grid(answer: str, gold: str) -> bool:
    """Compare ignoring blank lines and the width of spaces."""
    answer_rows, gold_rows = ([line.split() for line in text.splitlines() if line.strip()] for text in (answer, gold))
    return answer_rows == gold_rows


def _matches_gold(answer: str, entry: Entry) -> bool:
    return is_same_grid(answer, entry["answer"])


def _reaches_target(answer: str, entry: Entry) -> bool:
    used_numbers = sorted(int(number) for number in re.findall(r"\d+", answer))
    if not re.fullmatch(r"(?!.*\*\*)[\d\s+\-*/()]+", answer, re.S) or used_numbers != sorted(
        entry["metadata"]["numbers"]
    ):
        return False
    return bool(parse_expression(answer) == entry["metadata"].get("target", 24))


def _is_antiderivative(answer: str, entry: Entry) -> bool:
    derivative = parse_expression(answer).diff(parse_expression(entry["metadata"]["variable"]))
    return bool((derivative - parse_expression(entry["metadata"]["integrand"])).simplify() == 0)


def _is_same_complex(answer: str, entry: Entry) -> bool:
    value = complex(answer.replace(" ", "").replace("i", "j"))
    return cmath.isclose(value, complex(*entry["metadata"]["result"]), abs_tol=1e-9)


def _is_same_probability(answer: str, entry: Entry) -> bool:
    value = float(Fraction(answer)) if "/" in answer else float(answer)
    return math.isclose(value, float(Fraction(entry["answer"])), rel_tol=1e-3)


def _is_same_number_list(answer: str, entry: Entry) -> bool:
    values, gold = json.loads(answer.replace("'", '"')), ast.literal_eval(entry["answer"])
    return isinstance(values, list) and list(map(float, values)) == list(map(float, gold))


def _is_same_amount(answer: str, entry: Entry) -> bool:
    (number,) = re.findall(r"-?\d+(?:\.\d+)?", answer.replace(",", "").replace("$", ""))
    return float(number) == float(entry["answer"])


SCORERS: dict[str, Callable[[str, Entry], bool]] = {
    # The originals pass the answer to eval, directly or through sympy.
    "binary_matrix": _matches_gold,
    "spiral_matrix": _matches_gold,
    "string_insertion": _matches_gold,
    "n_queens": lambda answer, entry: any(is_same_grid(answer, grid) for grid in entry["metadata"]["valid_answers"]),
    "countdown": _reaches_target,
    "puzzle24": _reaches_target,
    # Not expanded first, or a copy of the question's product would pass.
    "polynomial_multiplication": lambda answer, entry: parse_expression(answer) == parse_expression(entry["answer"]),
    "simple_integration": _is_antiderivative,
    "intermediate_integration": _is_antiderivative,
    # The originals give full credit to the wrong answers noted here.
    "coin_flip": _is_same_probability,  # any prefix of the digits
    "complex_arithmetic": _is_same_complex,  # nan
    "game_of_life": lambda answer, entry: json.loads(answer) == json.loads(entry["answer"]),  # extra cells
    "game_of_life_halting": lambda answer, entry: answer.lower() == entry["answer"].lower(),  # any text
    "gsm_symbolic": _is_same_amount,  # the wrong sign
    "number_sorting": _is_same_number_list,  # every number off by one
}
