"""Reading a notebook's parameters.

papermill only warns about an unknown name, and passes `false` and `[2, 8]` as strings. This module finds what was set,
validates the names, and converts each value to its type.
"""

import ast
import json
from annotationlib import Format, ForwardRef
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from cotlab.presets import Preset
from cotlab.training import options
from cotlab.utils import validate_names

INJECTED_HEADER = "# Parameters\n"  # the first line of the cell that papermill adds
NOT_SETTINGS = ("preset", "beta", *options.RESERVED)  # in notebooks `beta` weights the CIR reward. TRL's is `kl_weight`
MIN_SIMILARITY = 0.88  # as of "step" to "steps"
PLAIN_TYPES = (str, int, float, list, tuple, dict, type(None))


def read_parameters(namespace: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of the parameters in `globals()`, and the literal defaults in the notebook's own cell.

    In a notebook, the parameters are what the cell that sets `preset` assigns, what papermill injected, and any
    annotated setting. In a script, they are the annotated globals that are settings or plain values.
    """
    cells = namespace.get("In", [])
    injected = [_parse_assignments(cell) for cell in cells if cell.startswith(INJECTED_HEADER)]
    declared = [_parse_assignments(cell) for cell in cells if not cell.startswith(INJECTED_HEADER) and "preset" in cell]
    executions = [cell for cell in declared if "preset" in cell]  # of the parameters cell
    assignments: dict[str, Any] = executions[-1] if executions else {}
    deleted_names = {name for cell in executions for name in cell} - set(assignments)

    defaults = {}
    for name, statement in assignments.items():
        with suppress(ValueError):  # a computed value, such as the study itself, is not a literal
            defaults[name] = ast.literal_eval(statement.value)
    for name in defaults:
        _check_spelling(name, is_annotated=isinstance(assignments[name], ast.AnnAssign))
    types = {}
    for name, annotation in _get_annotations(namespace).items():
        is_candidate = (name in assignments or not cells) and isinstance(namespace[name], PLAIN_TYPES)
        if is_candidate or (is_setting(name) and name not in deleted_names):
            types[name] = annotation.evaluate(globals=namespace) if isinstance(annotation, ForwardRef) else annotation

    names = list(dict.fromkeys([*types, *defaults, *(name for name in assignments if name in Preset.model_fields)]))
    passed = list(injected[-1]) if injected else []
    check_names(passed, names)
    values = {name: convert_value(name, namespace.get(name), _get_type(name, types)) for name in [*names, *passed]}
    return values, defaults


def is_setting(name: str) -> bool:
    """Return whether `name` is a field of the presets or an option of TRL's GRPOConfig."""
    return name in Preset.model_fields or (name not in NOT_SETTINGS and name in options.get_grpo_fields())


def check_names(names: Iterable[str], declared: list[str]) -> None:
    unknown = [name for name in names if name not in declared and not is_setting(name)]
    validate_names(unknown, list(dict.fromkeys([*declared, *Preset.model_fields])))


def _check_spelling(name: str, is_annotated: bool) -> None:
    """Refuse a near miss of a setting's name. An annotated singular, such as `seed: int`, is the notebook's own."""
    matches = get_close_matches(name, Preset.model_fields, n=1, cutoff=MIN_SIMILARITY)
    if matches and not is_setting(name) and not (is_annotated and matches[0] == f"{name}s"):
        raise ValueError(f"{name!r} is not a setting. Did you mean {matches[0]!r}? If not, give it another name.")


def _get_type(name: str, declared: Mapping[str, Any]) -> Any:
    if name in Preset.model_fields:
        return Preset.model_fields[name].annotation
    if name in declared or not is_setting(name):
        return declared.get(name, Any)
    return options.get_grpo_fields()[name].type


def _get_annotations(namespace: dict[str, Any]) -> dict[str, Any]:
    """Python keeps only a notebook's last annotation, so those are parsed from its cells, which Jupyter has in `In`."""
    annotate = namespace.get("__annotate__")
    annotations = dict(
        annotate(Format.VALUE) if annotate and "In" not in namespace else namespace.get("__annotations__", {})
    )
    for cell in namespace.get("In", []):
        for name, statement in _parse_assignments(cell).items():
            if isinstance(statement, ast.AnnAssign):
                annotations[name] = ForwardRef(ast.unparse(statement.annotation))
    return {name: annotation for name, annotation in annotations.items() if name in namespace}


def _parse_assignments(cell: str) -> dict[str, Any]:
    assignments = {}
    with suppress(SyntaxError):
        for statement in ast.parse(cell).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name), *_])
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr())
                ):
                    assignments[name] = statement
    return assignments


def convert_value(name: str, value: Any, annotation: Any) -> Any:
    if value is None:
        return None
    try:
        if isinstance(value, str) and value.lstrip().startswith("{") and annotation is not str:
            value = json.loads(value)
        elif get_origin(annotation) in (list, tuple) and isinstance(value, str):  # [2, 8], 2,8 or ["a", "b"]
            value = [item.strip(" '\"") for item in value.strip(" []()").split(",") if item.strip()]
        elif get_origin(annotation) in (list, tuple) and not isinstance(value, Iterable):
            value = [value]
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"Parameter {name!r} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"Parameter {name!r} cannot be {value!r}. It is not JSON: {error.msg}.") from None
