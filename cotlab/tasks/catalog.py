"""The named sets of tasks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cotlab.tasks.task import Task
from cotlab.utils import validate_names

# The CIR/SR paper's 40, as far as they can be recovered: see docs/methods.md.
_PAPER_SETTINGS: dict[str, dict[str, Any]] = {
    "advanced_geometry": {},
    "base_conversion": {},
    "basic_arithmetic": {"min_terms": 5, "max_terms": 10, "min_digits": 2, "max_digits": 5},
    "binary_alternation": {},
    "binary_matrix": {"min_n": 2, "max_n": 6},
    "bitwise_arithmetic": {},
    "caesar_cipher": {},
    "chain_sum": {},
    "count_bits": {},
    "countdown": {},
    "cryptarithm": {},
    "decimal_arithmetic": {},
    "family_relationships": {},
    "fraction_simplification": {},
    "futoshiki": {},
    "largest_island": {},
    "leg_counting": {},
    "letter_counting": {},
    "letter_jumble": {},
    "manipulate_matrix": {"min_rows": 2, "max_rows": 6, "min_cols": 2, "max_cols": 6},
    "mini_sudoku": {"min_empty": 6, "max_empty": 10},
    "number_format": {},
    "number_sorting": {},
    "palindrome_generation": {},
    "palindrome_partitioning": {},
    "polynomial_multiplication": {},
    "pool_matrix": {},
    "power_function": {},
    "quantum_lock": {},
    "rotate_matrix": {"min_n": 2, "max_n": 6, "min_rotations": 1},
    "simple_equations": {},
    "simple_geometry": {},
    "simple_integration": {},
    "spiral_matrix": {"min_n": 2, "max_n": 4},
    "string_manipulation": {},
    "string_splitting": {},
    "string_synthesis": {},
    "tsumego": {},
    "word_sequence_reversal": {},
    "word_sorting": {},
}
PAPER_TASKS = {name: Task(name, {"default": settings}) for name, settings in _PAPER_SETTINGS.items()}

# The CRoS paper's seven, at its four levels. It trains at ReasoningGym's defaults, which are the empty settings here.
_NO_FRIENDS = {"task_type_weights": [0.5, 0.0, 0.5]}
_BOARD_OF_4 = {"min_board_size": 4, "max_board_size": 4}
_CROS_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "aiw": [{"max_entities": entities, **_NO_FRIENDS} for entities in (4, 6, 10, 16)],
    "survo": [*({"min_empty": cells, "max_empty": cells, **_BOARD_OF_4} for cells in (1, 2, 3)), {}],
    "zebra_puzzles": [{"num_people": size, "num_characteristics": size} for size in (3, 4, 5, 6)],
    "circuit_logic": [
        {"min_terms": 2, "max_terms": 3, "min_inputs": 2, "max_inputs": 2},
        {},
        {"min_terms": 5, "max_terms": 8, "min_inputs": 4, "max_inputs": 6},
        {"min_terms": 8, "max_terms": 12, "min_inputs": 6, "max_inputs": 8},
    ],
    "puzzle24": [{"max_value": 5}, {"max_value": 7}, {}, {"min_value": 5}],
    "knights_knaves": [{"n_people": people} for people in (2, 3, 4, 5)],
    "countdown": [
        {"min_numbers": 3, "max_numbers": 4},
        {},
        {"min_numbers": 6, "max_numbers": 8},
        {"min_numbers": 8, "max_numbers": 10},
    ],
}
CROS_TASKS = {name: Task(name, dict(zip(("L1", "L2", "L3", "L4"), levels))) for name, levels in _CROS_SETTINGS.items()}


def _create_task(generator: str, size: str, ranges: list[tuple[int, int]], **fixed: Any) -> Task:
    """Return a task whose three levels differ only in the generator's `min_<size>` and `max_<size>`."""
    levels = {}
    for level, (smallest, largest) in zip(("easy", "medium", "hard"), ranges, strict=True):
        levels[level] = {f"min_{size}": smallest, f"max_{size}": largest, **fixed}
    return Task(generator, levels)


# The generator takes a softmax of these weights, so -100 turns a transform off.
_DISABLED_TRANSFORMS = {
    f"w_{name}": -100 for name in ("crop", "remove_every_nth_row", "remove_every_nth_col", "zero_divisible")
}

# The pocket model was pretrained on exactly these settings, and no others.
POCKET_TASKS = {
    task.name: task
    for task in (
        _create_task("chain_sum", "terms", [(3, 3), (4, 4), (5, 5)], max_digits=1),
        _create_task("products", "terms", [(2, 2), (3, 3), (4, 4)], max_digits=1),
        _create_task("lcm", "numbers", [(2, 2), (3, 3), (4, 4)], min_value=2, max_value=10),
        _create_task("gcd", "numbers", [(2, 2), (3, 3), (4, 4)], min_value=2, max_value=24),
        _create_task("count_bits", "n", [(4, 127), (128, 511), (512, 999)]),
        _create_task("binary_alternation", "n", [(6, 8), (9, 10), (11, 12)]),
        _create_task("number_sorting", "numbers", [(3, 3), (4, 4), (5, 5)], max_decimals=0, min_value=0, max_value=9),
        _create_task("rotate_matrix", "rotations", [(1, 1), (2, 2), (3, 3)], min_n=2, max_n=3),
        _create_task("spiral_matrix", "n", [(2, 2), (3, 3), (4, 4)]),
        _create_task("binary_matrix", "n", [(2, 3), (3, 3), (4, 4)], p_zero=0.35),
        _create_task(
            "manipulate_matrix",
            "transforms",
            [(1, 1), (2, 2), (3, 3)],
            max_rows=2,
            max_cols=2,
            **_DISABLED_TRANSFORMS,
        ),
        _create_task("mini_sudoku", "empty", [(1, 2), (3, 4), (5, 6)]),
    )
}

# Do not turn parentheses off: ReasoningGym then ignores precedence, and its gold answers for divisions are wrong.
_ONE_DIGIT_MIXED = {"max_digits": 1, "allow_negation": False, "operators": ["+", "-", "*"]}
# The candidates for a 135M model, each at about its smallest size. Notebook 15 chooses among them.
_SMALL_SETTINGS: dict[str, dict[str, Any]] = {
    "chain_sum": {"min_terms": 3, "max_terms": 3, "max_digits": 1},
    "products": {"min_terms": 2, "max_terms": 3, "max_digits": 1},
    "basic_arithmetic": {"max_terms": 3, **_ONE_DIGIT_MIXED},
    "gcd": {"min_value": 2, "max_value": 30},
    "lcm": {"max_numbers": 3, "min_value": 2, "max_value": 10},
    "simple_equations": {"max_terms": 2, "max_value": 9},
    "leg_counting": {"min_animals": 1, "max_animals": 2, "max_instances": 3},
    "count_bits": {"max_n": 999},
    "number_sequence": {"max_terms": 5, "min_value": 0, "max_value": 20, "max_complexity": 1},
    "needle_haystack": {"min_num_statements": 2, "max_num_statements": 3},
    "family_relationships": {"max_family_size": 4},
    "syllogism": {},
    "letter_counting": {"min_words": 1, "max_words": 3},
    "spell_backward": {"max_word_len": 3},
    "word_sequence_reversal": {"min_words": 2, "max_words": 2},
    "aiw": {"max_entities": 3},
    "isomorphic_strings": {"max_string_length": 3},
    "ransom_note": {"max_note_length": 2, "max_magazine_length": 4},
    "number_format": {"max_num_candidates": 2, "min_n": 1, "max_n": 20},
    "calendar_arithmetic": {"tasks": ["weekday_offset"], "offset_upper_bound": 7},
}

# Its candidates for the CRoS comparison, which requires several steps and several levels.
_TWO_TO_FOUR = [(2, 2), (3, 3), (4, 4)]
_SMALL_MULTILEVEL = {
    "long_sum": POCKET_TASKS["chain_sum"],
    "long_product": POCKET_TASKS["products"],
    "long_lcm": POCKET_TASKS["lcm"],
    "long_gcd": POCKET_TASKS["gcd"],
    "mixed_arithmetic": _create_task("basic_arithmetic", "terms", _TWO_TO_FOUR, **_ONE_DIGIT_MIXED),
    "two_digit_sum": _create_task("chain_sum", "terms", _TWO_TO_FOUR, min_digits=2, max_digits=2),
    "long_equation": _create_task("simple_equations", "terms", _TWO_TO_FOUR, max_value=9),
    "long_leg_count": _create_task("leg_counting", "animals", [(1, 1), (2, 2), (3, 3)], max_instances=3),
    "long_letter_count": _create_task("letter_counting", "words", [(1, 1), (2, 2), (3, 3)]),
}
# Further multi-class tasks for that model, each with a generator and its settings.
_SMALL_MULTICLASS: dict[str, tuple[str, dict[str, Any]]] = {
    "four_term_sum": ("chain_sum", {"min_terms": 4, "max_terms": 4, "max_digits": 1}),
    "two_digit_pair": ("chain_sum", {"max_terms": 2, "min_digits": 2, "max_digits": 2}),
    "three_digit_pair": ("chain_sum", {"max_terms": 2, "min_digits": 3, "max_digits": 3}),
    "decimal_chain_sum": ("decimal_chain_sum", {"max_terms": 2, "max_digits": 1, "max_decimal_places": 1}),
    "decimal_arithmetic": (
        "decimal_arithmetic",
        {"min_terms": 2, "max_terms": 2, "min_num_decimal_places": 1, "max_num_decimal_places": 1, "precision": 3},
    ),
    "one_operation": ("basic_arithmetic", {"max_terms": 2, **_ONE_DIGIT_MIXED}),
    "pair_lcm": ("lcm", {"min_value": 2, "max_value": 20}),
    "one_animal_legs": ("leg_counting", {"min_animals": 1, "max_animals": 1, "max_instances": 5}),
    "sibling_count": ("aiw", {"max_entities": 9, "task_type_weights": [1.0, 0.0, 0.0]}),
    "weekday_offset": ("calendar_arithmetic", {"tasks": ["weekday_offset"], "offset_upper_bound": 1}),
    "color_cube_rotation": ("color_cube_rotation", {"max_rotations": 1}),
    "simple_geometry": ("simple_geometry", {"max_sides": 3}),
    "count_primes": ("count_primes", {"max_n": 40}),
}
SMALL_TASKS = {
    **POCKET_TASKS,
    **{name: Task(name, {"default": settings}) for name, settings in _SMALL_SETTINGS.items()},
    **{name: Task(generator, {"default": settings}, name) for name, (generator, settings) in _SMALL_MULTICLASS.items()},
    **{name: replace(task, name=name) for name, task in _SMALL_MULTILEVEL.items()},
}


def get_task(name: str, catalog: Mapping[str, Task] = PAPER_TASKS) -> Task:
    """Return the task from `catalog`, or else the ReasoningGym generator of that name at its default settings."""
    if name in catalog:
        return catalog[name]
    from reasoning_gym.factory import DATASETS

    validate_names([name], sorted(DATASETS), "task")
    return Task(name)
