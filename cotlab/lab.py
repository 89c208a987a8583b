"""Locating the notebooks, and opening them in JupyterLab. It needs no torch, so it starts quickly."""

import logging
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

from cotlab.storage.files import (
    IS_WHEEL,
    PACKAGE_DIRECTORY,
    PROJECT_DIRECTORY,
    get_workspace,
    is_checkout,
    write_atomically,
)
from cotlab.utils import import_extra

logger = logging.getLogger(__name__)

MAX_LISTED_FILES = 3


def find_notebooks() -> Path:
    """Return the workspace's notebooks/ if it has one, and otherwise the one that cotlab was installed with."""
    return (get_workspace() if is_checkout(get_workspace()) else PROJECT_DIRECTORY) / "notebooks"


def add_experiments_to_path() -> None:
    """Make `experiments`, the package beside the notebooks, importable from any working directory."""
    if str(find_notebooks()) not in sys.path:
        sys.path.append(str(find_notebooks()))


def copy_notebooks() -> Path:
    """From an installed wheel, copy the notebooks, results, examples and manual to the workspace. Overwrite nothing."""
    written, kept = Counter[str](), []
    for source in sorted(PROJECT_DIRECTORY.rglob("*") if IS_WHEEL else []):
        name = source.relative_to(PROJECT_DIRECTORY)
        if source.is_dir() or "__pycache__" in name.parts:
            continue
        if not (get_workspace() / name).exists():
            with write_atomically(get_workspace() / name) as temporary_path:
                shutil.copyfile(source, temporary_path)
            written[name.parts[0]] += 1
        elif (get_workspace() / name).read_bytes() != source.read_bytes():
            kept.append(str(name))
    for directory, file_count in written.items():
        logger.info(f"Wrote {file_count:,} file(s) to {directory}/")
    if kept:
        names = ", ".join(kept[:MAX_LISTED_FILES]) + (", ..." if len(kept) > MAX_LISTED_FILES else "")
        logger.info(f"Keeping your version of {len(kept):,} file(s): {names}. Move a file away to get ours back.")
    return find_notebooks()


def open_lab(notebook_directory: Path) -> None:
    """The server's root is the parent directory, because JupyterLab follows no link that leaves its root."""
    import_extra("jupyterlab", "lab")
    options = [
        f"--ServerApp.root_dir={notebook_directory.parent}",
        f"--LabApp.default_url=/lab/tree/{notebook_directory.name}/start_here.ipynb",
        f"--LabApp.app_settings_dir={PACKAGE_DIRECTORY / 'lab_settings'}",  # these render the manual's pages
    ]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options])
