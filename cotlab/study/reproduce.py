"""`cotlab reproduce`: executing the notebooks with papermill."""

import io
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import nbformat
import papermill
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from cotlab.chat_api import API_PREFIX
from cotlab.lab import copy_notebooks, find_notebooks
from cotlab.presets import PRESETS, Preset, get_skip_reason
from cotlab.storage.files import get_workspace
from cotlab.study.output import get_output_name
from cotlab.study.parameters import INJECTED_HEADER, check_names
from cotlab.study.plan import ACTIVE_PLAN, Plan
from cotlab.training.preflight import check_requirements
from cotlab.utils import validate_names

logger = logging.getLogger(__name__)

NO_TRAINING = ("00_metrics", "12_scorecard")


def reproduce(numbers: Sequence[str], parameters: Mapping[str, str], only_plan: bool = False) -> None:
    """Execute the notebooks with these `numbers`, or all. `parameters` must have `preset`."""
    preset = parameters["preset"]
    validate_names([preset], PRESETS, "preset")
    directory = find_notebooks() if only_plan else copy_notebooks()
    notebooks = select_notebooks(directory, numbers, {"stored": "ignore", **parameters})
    if only_plan or PRESETS[preset].needs_gpu or any(API_PREFIX in value for value in parameters.values()):
        plan = create_plan(notebooks)
        logger.info(f"The plan for {', '.join(path.name[:2] for path in notebooks)} under {preset}:\n{plan}")
        if only_plan:
            return
        try:  # a missing licence, key or cap must fail now, and not weeks into the job
            requirements = [(settings, name) for name, settings in plan.models.items()]
            check_requirements(requirements, has_remote_gpus=parameters.get("workers") == "slurm")
        except OSError as error:
            raise OSError(f"Nothing was started.\n{error}") from None

    with start_kernel() as kernel:
        for path, notebook_parameters in notebooks.items():
            output_path = Path("runs", "notebooks", preset, path.name)
            logger.info(f"Running {path.stem} into {output_path}")
            execute_notebook(path, get_workspace() / output_path, notebook_parameters, kernel)
    if set(parameters) <= {"preset", "stored"}:
        name = get_output_name(preset, {})
        logger.info(f"Tables are in results/{name}, and figures in paper_figures/{name}.")


def select_notebooks(
    directory: Path, numbers: Sequence[str], parameters: Mapping[str, str]
) -> dict[Path, dict[str, str]]:
    """Return each notebook to execute, with the parameters that it receives."""
    # The shortest name comes last, so that `04_auxiliary_rewards-Copy1` does not replace the original.
    paths = sorted(directory.glob("[0-9][0-9]_*.ipynb"), key=lambda path: (path.name[:2], -len(path.name)))
    by_number = {path.name[:2]: path for path in paths}
    numbers = [number.zfill(2) for number in numbers] or list(by_number)
    validate_names(numbers, by_number, "notebook")

    logging.getLogger("papermill").setLevel(logging.ERROR)
    declared = {by_number[number]: list(papermill.inspect_notebook(by_number[number])) for number in numbers}
    all_declared = [name for names in declared.values() for name in names]
    check_names(parameters, all_declared)
    # A setting goes to every notebook that trains, and any other parameter to those that declare it.
    settings = [name for name in parameters if name in Preset.model_fields or name not in all_declared]

    notebooks = {}
    for path, names in declared.items():
        if reason := get_skip_reason(parameters["preset"], path.stem):
            logger.info(f"Skipping {path.stem}: {reason}.")
            continue
        names += [] if path.stem in NO_TRAINING else settings
        notebooks[path] = {name: value for name, value in parameters.items() if name in names}
    return notebooks


def create_plan(notebooks: Mapping[Path, Mapping[str, str]]) -> Plan:
    """Execute the cells that are tagged `parameters` or `plan`. They define each grid, and train nothing."""
    plan = Plan()
    for path, parameters in notebooks.items():
        cells = [(cell.source, cell.metadata.get("tags", [])) for cell in nbformat.read(path, 4).cells]
        if not any("plan" in tags for _, tags in cells):
            continue
        sources = []
        for source, tags in cells:
            if "plan" in tags or "parameters" in tags:
                sources.append(source)
            if "parameters" in tags:
                sources.append(INJECTED_HEADER + "".join(f"{name} = {value!r}\n" for name, value in parameters.items()))
        namespace = {"__name__": "__main__", "In": sources}
        with ACTIVE_PLAN.set(plan), redirect_stdout(io.StringIO()):
            for source in sources:
                exec(compile(source, path.name, "exec"), namespace)  # noqa: S102  (the notebook that is to be executed)
    return plan


@contextmanager
def start_kernel() -> Iterator[AsyncKernelManager]:
    """The notebooks share one kernel, which saves each about 20 seconds of imports and of starting workers."""
    kernel = AsyncKernelManager(transport_encryption="auto")
    try:
        yield kernel
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)(now=True)


def execute_notebook(path: Path, output_path: Path, parameters: dict[str, str], kernel: AsyncKernelManager) -> None:
    reset_cell = new_code_cell("get_ipython().reset()")
    client = NotebookClient(new_notebook(cells=[reset_cell]), km=kernel)
    with client.setup_kernel():
        client.execute_cell(reset_cell, 0, store_history=False)

    output_path.parent.mkdir(parents=True, exist_ok=True)
    options = {"progress_bar": False, "stdout_file": sys.stdout, "stderr_file": sys.stderr}
    try:
        result = papermill.execute_notebook(path, output_path, parameters, km=kernel, **options)
    except papermill.PapermillExecutionError as error:
        if error.ename == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        raise ValueError(f"{path.stem} stopped with {error.ename}: {error.evalue}") from None
    if any(cell.metadata.get("papermill", {}).get("status") != "completed" for cell in result.cells):
        raise KeyboardInterrupt
