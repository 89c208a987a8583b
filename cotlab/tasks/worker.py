"""A subprocess for all calls into ReasoningGym and math-verify.

Some generators and scorers never return, and only a process can be killed safely. Others iterate over sets, so
their questions depend on PYTHONHASHSEED, which can be fixed only when a process starts.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from loky.backend import get_context

type Call = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def _serve_calls(pipe: Connection) -> None:
    import reasoning_gym  # noqa: F401  (a slow import, which must not count against the first call's timeout)

    warnings.simplefilter("ignore")  # numpy warns about every malformed matrix
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the parent has exited
        pipe.send("ready")
        while True:
            for function, arguments in pipe.recv():
                try:
                    result = function(*arguments)
                except Exception as error:
                    result = RuntimeError(f"{type(error).__name__}: {error}")
                pipe.send(result)


@cache
def _get_worker() -> tuple[Any, Connection]:
    context = get_context("loky")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_serve_calls, args=(child_pipe,), daemon=True, env={"PYTHONHASHSEED": "0"})
    process.start()
    child_pipe.close()
    parent_pipe.recv()
    return process, parent_pipe


def run_calls(calls: Sequence[Call], timeout: float) -> list[Any]:
    """Return each call's result, or an exception object if it raised, crashed or took over `timeout` seconds."""
    results: list[Any] = []
    while len(results) < len(calls):
        process, pipe = _get_worker()
        if not process.is_alive():  # Jupyter's interrupt also kills an idle worker
            _get_worker.cache_clear()
            continue
        try:
            pipe.send(calls[len(results) :])
            while len(results) < len(calls):
                if not pipe.poll(timeout):
                    raise TimeoutError(f"no result within timeout={timeout} s")
                results.append(pipe.recv())
        except (TimeoutError, EOFError, ConnectionError) as error:
            results.append(error)
            _kill_worker(process)
        except BaseException:
            _kill_worker(process)  # otherwise the next caller would receive its unread results
            raise
    return results


def _kill_worker(process: Any) -> None:
    process.terminate()
    process.join()
    _get_worker.cache_clear()
