"""Running a function in other processes: serializing the user's code, and data-parallel training."""

import os
import pickle
import site
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import psutil
import torch

from cotlab.chat_api import RESULTS_ARE_STORED

LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def list_user_modules() -> list[str]:
    """Return the imported modules that are neither installed libraries nor cotlab."""
    names = []
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")  # getattr would trigger a lazy module's imports
        is_library = not isinstance(path, str) or not Path(path).is_absolute() or path.startswith(LIBRARY_DIRECTORIES)
        if not is_library and name == module.__name__ and name.partition(".")[0] not in ("cotlab", "__main__"):
            names.append(name)
    return names


def serialize_function(function: Callable[..., Any]) -> bytes:
    """Pickle the user's modules by value, so that a worker runs the code in memory and not an edited file.

    A module that cannot be pickled by value, such as one with a `singledispatch` function, is imported by the worker.
    """
    modules = [sys.modules[name] for name in list_user_modules()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except TypeError, pickle.PicklingError:
        pass
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return bytes(cloudpickle.dumps(function))


def exit_with_ancestor(ancestor_pid: int) -> None:
    """Exit when that process does, so that a killed notebook leaves no workers behind."""

    def watch_ancestor() -> None:
        while any(process.pid == ancestor_pid for process in psutil.Process().parents()):
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch_ancestor, daemon=True).start()


def run_distributed(function: Callable[[], None], process_count: int) -> None:
    """Call `function` here, or in `process_count` processes that accelerate connects. Each gets one GPU, if any."""
    if process_count == 1:
        function()
        return
    torch.cuda.empty_cache()
    with TemporaryDirectory() as directory:
        path = Path(directory) / "function.pkl"
        path.write_bytes(serialize_function(function))
        # This is what `accelerate launch` calls for GPUs. For CPUs that command would require MPI.
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [sys.executable, "-m", __name__, str(path), str(os.getpid())]
        command = [*launcher, f"--nproc-per-node={process_count}", "--no-python", *script]
        thread_count = max(1, torch.get_num_threads() // process_count)
        environment = os.environ | {"OMP_NUM_THREADS": str(thread_count), "PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        error = RuntimeError(f"One of the run's {process_count} processes failed.")
        error.add_note(result.stderr)
        raise error


if __name__ == "__main__":
    RESULTS_ARE_STORED.set(True)
    exit_with_ancestor(int(sys.argv[2]))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    pickle.loads(Path(sys.argv[1]).read_bytes())()
