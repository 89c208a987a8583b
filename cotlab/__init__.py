"""Does reinforcement learning make a model's chain of thought matter?

Data flows one way: task -> rollouts -> metrics -> (rewards -> training) -> tables -> figures.
The README has a map of the package.
"""

import logging
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cotlab.metrics.base import metric
    from cotlab.scoring.api import evaluate, score
    from cotlab.scoring.compare import compare
    from cotlab.scoring.trl_adapters import EvaluationCallback, as_trl
    from cotlab.scoring.viewer import view
    from cotlab.training.api import train

__all__ = ["EvaluationCallback", "as_trl", "compare", "evaluate", "metric", "score", "train", "view"]
_MODULES = {
    "EvaluationCallback": "scoring.trl_adapters",
    "as_trl": "scoring.trl_adapters",
    "compare": "scoring.compare",
    "evaluate": "scoring.api",
    "metric": "metrics.base",
    "score": "scoring.api",
    "train": "training.api",
    "view": "scoring.viewer",
}


def __getattr__(name: str) -> Any:
    # Imported lazily, because torch takes seconds to import and `compare` and `--help` do not need it.
    if name not in _MODULES:
        raise AttributeError(f"module 'cotlab' has no attribute {name!r}")
    return getattr(import_module(f"cotlab.{_MODULES[name]}"), name)


class _ConsoleHandler(logging.Handler):
    """Writes progress to stdout and warnings to stderr. Jupyter replaces those streams, so they are looked up late."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        print(record.getMessage(), file=stream, flush=True)


_logger = logging.getLogger(__name__)
_logger.addHandler(_ConsoleHandler())
_logger.setLevel(logging.INFO)
_logger.propagate = False
