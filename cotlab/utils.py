"""Dependency-free utilities: stable hashes, name validation and optional imports."""

import hashlib
import importlib
import json
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from types import ModuleType


def compute_hash(*values: object) -> str:
    """Return a hash of JSON-serializable `values` that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*values: object) -> int:
    """Return a random seed that depends only on `values`."""
    return int(compute_hash(*values), 16) % 2**31


def validate_names(names: Iterable[str], valid_names: Collection[str], kind: str = "parameter") -> None:
    """Raise a ValueError that lists each of `names` that is not in `valid_names`, with its closest match."""
    messages = []
    for name in names:
        if name not in valid_names:
            messages.append(f"Unknown {kind} {name!r}.")
            messages += [f"Did you mean {match!r}?" for match in get_close_matches(name, valid_names, n=1)]
    if messages:
        raise ValueError(f"{' '.join(messages)} Choose from: {', '.join(valid_names)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an OSError that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise OSError(f'{module} is not installed. Install the `{extra}` extra: pip install -e ".[{extra}]".') from None
