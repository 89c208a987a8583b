"""The cost of calls to a paid API, and a cap on it.

The cap and the prices are environment variables, so that workers and Slurm jobs inherit them. They share one file
with the total.
"""

import ipaddress
import math
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from filelock import FileLock

from cotlab.storage.files import get_workspace, read_json, write_json

VARIABLES = {name: f"COTLAB_{name.upper()}" for name in ("max_dollars", "input_price", "output_price")}
_exported: dict[str, str] = {}  # the variables that `Budget.export` set, as opposed to the user


class SpendingCapError(OSError):
    """The job stops. Its replies are cached and its runs have checkpoints, so it resumes under a higher cap."""


@dataclass(frozen=True)
class Budget:
    max_dollars: float = 0.0
    input_price: float = 1.0  # dollars per million tokens. These defaults are estimates, not a provider's prices
    output_price: float = 5.0

    @classmethod
    def from_environment(cls) -> Budget | None:
        """Return None if no cap is set."""
        values = {name: float(os.environ[variable]) for name, variable in VARIABLES.items() if os.environ.get(variable)}
        return cls(**values) if "max_dollars" in values else None

    def export(self) -> None:
        user_values = get_user_budget()
        for name, variable in VARIABLES.items():
            if user_values.get(name) != getattr(self, name):
                os.environ[variable] = _exported[variable] = str(getattr(self, name))

    def compute_cost(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1e6

    def charge(self, dollars: float) -> None:
        """Add `dollars` to the total, unless that would exceed the cap."""
        self.adjust(dollars, self.max_dollars)

    def adjust(self, dollars: float, max_total: float = math.inf) -> None:
        """Add `dollars`, which may be negative. By default the cap does not apply, since the call has been made."""
        path = get_workspace() / "runs" / "spending.json"
        with FileLock(path.with_suffix(".lock")):
            total = get_total_spent()
            if total + dollars > max_total:
                raise SpendingCapError(
                    f"The next call could exceed max_dollars={self.max_dollars:,.2f}, of which ${total:,.2f} is spent. "
                    "Nothing is lost: raise `max_dollars` and run this again."
                )
            write_json(path, {"dollars": total + dollars})


def get_user_budget() -> dict[str, float]:
    """Return the fields of `Budget` that the user set in the environment."""
    values = {name: os.environ.get(variable) for name, variable in VARIABLES.items()}
    return {name: float(value) for name, value in values.items() if value and value != _exported.get(VARIABLES[name])}


def get_total_spent() -> float:
    """Return the cost of all capped calls in this workspace, at the prices that applied to each."""
    path = get_workspace() / "runs" / "spending.json"
    return float(read_json(path)["dollars"]) if path.exists() else 0.0


def is_paid_url(base_url: str | None) -> bool:
    """Only a loopback server is known to be free. None means OpenAI's endpoint."""
    host = urlsplit(base_url or "").hostname or ""
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host != "localhost"
