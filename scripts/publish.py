"""Regenerates everything that is published from results/stored: `make refresh`.

The notebooks are executed in a staging workspace. Only after all of them have finished does it replace
results/<preset>, paper_figures/<preset>, the notebooks' outputs, docs/results.md and the README's findings.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from results_page import render_page, render_readme

from cotlab.study.output import PUBLISHED_MARKER
from cotlab.study.reproduce import execute_notebook, select_notebooks, start_kernel

ROOT = Path(__file__).parents[1]
PRESETS = ("small", "pocket")
MARKER_TEXT = "Only `make refresh` writes here. Notebooks write to results/custom.\n"
SCORECARD, TEMPLATE = "12_scorecard", "13_your_own_reward"


def execute_notebooks(staging: Path, numbers: list[str]) -> list[Path]:
    """Return the relative paths of the notebooks that were executed under their own default preset."""
    import papermill

    executed = []
    with start_kernel() as kernel:
        for preset in PRESETS:
            paths = select_notebooks(ROOT / "notebooks", numbers, {"preset": preset})
            for path in sorted(paths, key=lambda path: path.stem == SCORECARD):  # it reads the others' results
                is_default = papermill.inspect_notebook(path)["preset"]["default"].strip('"') == preset
                has_published_runs = (ROOT / "results" / preset / path.stem).exists() and path.stem != TEMPLATE
                if is_default or has_published_runs:
                    print(f"Executing {path.stem} under {preset}", flush=True)
                    shutil.rmtree(staging / "results" / preset / path.stem, ignore_errors=True)
                    output_path = Path("notebooks" if is_default else "runs", path.name)
                    execute_notebook(path, staging / output_path, {} if is_default else {"preset": preset}, kernel)
                    remove_execution_metadata(staging / output_path)
                    executed += [output_path] if is_default else []
    return executed


def remove_execution_metadata(path: Path) -> None:
    """papermill records absolute paths and timestamps, which must not be published."""
    notebook = nbformat.read(path, as_version=4)
    for metadata in (notebook.metadata, *(cell.metadata for cell in notebook.cells)):
        metadata.pop("papermill", None)
        metadata.pop("execution", None)
    nbformat.write(notebook, path)


def replace_paths(staging: Path, root: Path, paths: list[Path]) -> None:
    """Move `paths` from `staging` to `root`, and restore all of them if any move fails."""
    backup, replaced = staging / "backup", []
    try:
        for path in paths:
            (backup / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).rename(backup / path)
            replaced.append(path)
            (staging / path).rename(root / path)
    except BaseException:
        for path in replaced:
            shutil.rmtree(root / path, ignore_errors=True)
            (backup / path).replace(root / path)
        raise


def publish(numbers: list[str]) -> None:
    """With `numbers`, execute only those notebooks and the scorecard, and keep the others' results."""
    (ROOT / "runs").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=ROOT / "runs", prefix="publish-") as name:  # on one file system, so moves are renames
        staging = Path(name)
        # With no model to load, a missing published record is an error, and not hours of training.
        os.environ |= {"COTLAB_HOME": name, "HF_HOME": str(staging / "hub"), "HF_HUB_OFFLINE": "1"}
        directories = [Path(parent, preset) for parent in ("results", "paper_figures") for preset in PRESETS]
        if numbers:
            for directory in directories:
                shutil.copytree(ROOT / directory, staging / directory, ignore=shutil.ignore_patterns(PUBLISHED_MARKER))
        paths = execute_notebooks(staging, numbers and [*numbers, SCORECARD[:2]])
        shutil.copytree(ROOT / "docs", staging / "docs")
        (staging / "docs" / "results.md").write_text(render_page(staging), "utf-8")
        shutil.copy(ROOT / "README.md", staging)
        (staging / "README.md").write_text(render_readme(staging), "utf-8")
        for preset in PRESETS:
            (staging / "results" / preset / PUBLISHED_MARKER).write_text(MARKER_TEXT, "utf-8")
        replace_paths(staging, ROOT, [*paths, *directories, Path("docs", "results.md"), Path("README.md")])


if __name__ == "__main__":
    publish(sys.argv[1:])
