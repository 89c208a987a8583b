"""A study's output: text in its notebook, and its tables, figures and manifest on disk.

A directory of results/ that has a PUBLISHED file is never written here. Only scripts/publish.py replaces it.
"""

import json
import logging
import platform
import re
import subprocess
import textwrap
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
from IPython.display import HTML, display
from loky import cpu_count
from matplotlib.figure import Figure

from cotlab import figures, stats
from cotlab.presets import Preset
from cotlab.scoring.summary import LINE_WIDTH
from cotlab.scoring.viewer import TEMPLATES, render_macro
from cotlab.storage.files import PACKAGE_DIRECTORY, format_csv, get_workspace, write_atomically, write_json, write_text
from cotlab.storage.records import get_library_versions
from cotlab.study.runner import Results, Runner
from cotlab.utils import compute_hash

logger = logging.getLogger(__name__)

PUBLISHED_MARKER, MANIFEST_FILE = "PUBLISHED", "manifest.json"
POCKET_DESCRIPTION = "cotlab's pocket model, whose habits were planted"
MAX_NAME_LENGTH = 80
DPI = 200


def say(text: str) -> None:
    """Display `text`, such as a sentence that was computed from the results, as a paragraph."""
    display({"text/html": TEMPLATES.from_string("<p>{{ text }}</p>").render(text=text), "text/plain": text}, raw=True)


def show_texts(texts: Mapping[str, str]) -> None:
    """Display questions or traces side by side. `texts` maps each title to its text."""
    display(HTML(render_macro("panels", texts)))


def get_short_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct")


def get_output_name(preset: str, changes: Mapping[str, Any]) -> str:
    """Return the directory within results/ and paper_figures/, such as `custom/pocket,seeds=0,steps=10`."""
    if not changes and not (get_workspace() / "results" / preset / PUBLISHED_MARKER).exists():
        return preset
    parts, is_lossless = [preset], True
    for name, value in sorted(changes.items()):
        text = "+".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        parts.append(f"{name}={re.sub(r'[^A-Za-z0-9_.+-]+', '-', text).strip('-')}")
        is_lossless &= parts[-1] == f"{name}={text}"
    name = ",".join(parts)
    if not is_lossless or len(name) > MAX_NAME_LENGTH:
        name = f"{name[:MAX_NAME_LENGTH]},{compute_hash(changes)[:6]}"
    return f"custom/{name}"


def find_results(preset: str) -> dict[str, Path]:
    """Return each notebook's finished results under the preset's defaults: your own if any, or else the published."""
    directories = [get_workspace() / "results" / name for name in (preset, f"custom/{preset}")]
    return {path.parent.name: path.parent for item in directories for path in sorted(item.glob(f"*/{MANIFEST_FILE}"))}


def to_json(value: Any) -> Any:
    """Convert parameters to JSON. An object becomes its name, and never its `repr`, which could hold a key."""

    def get_name(item: Any) -> str:
        return (
            str(item)
            if isinstance(item, Path)
            else str(getattr(item, "name", getattr(item, "__name__", type(item).__name__)))
        )

    return json.loads(json.dumps(value, default=get_name))


class Output:
    """The part of `Study` that writes results."""

    notebook: str
    preset: str
    values: Preset
    parameters: dict[str, Any]
    changes: dict[str, Any]
    runner: Runner

    def __init__(self, name: str) -> None:
        if Path(self.notebook).name != self.notebook or self.notebook == "..":
            raise ValueError(f"The study's name {self.notebook!r} must not be a path.")
        self.results = get_workspace() / "results" / name / self.notebook
        self.figure_directory = get_workspace() / "paper_figures" / name
        self.started_at, self.training_seconds = time.monotonic(), 0
        self.verifier_check: float | None = None
        self.filenames: list[str] = []

    def _claim_path(self, directory: Path, filename: str) -> Path:
        if Path(filename).name != filename:
            raise ValueError(f"The name {filename!r} must not be a path.")
        if not self.filenames:  # from now on the directory mixes two executions, until the manifest is written again
            (self.results / MANIFEST_FILE).unlink(missing_ok=True)
        self.filenames.append(filename)
        return directory / filename

    def save_runs(self, results: Results) -> pd.DataFrame:
        """Save the list of runs, their logs, their metrics and their missing values. Return the metrics."""
        self.training_seconds += round(results.runs.seconds.sum())
        learning = stats.tabulate_learning(results.traces, ["run"])
        self.save_table("runs", results.runs.join(learning, on="run"))
        self.save_table("training_log", results.log.drop(columns="run").round(3))
        return self.save_metrics(results.traces)

    def save_metrics(
        self, traces: pd.DataFrame, metrics: Sequence[str] | None = None, by_difficulty: bool = False
    ) -> pd.DataFrame:
        """Save and return each metric's mean for each run and step. The default `metrics` are all in `traces`."""
        missing = self.save_table("unmeasured", stats.count_missing(traces)).groupby("metric").traces.sum()
        if not missing.empty:
            counts = ", ".join(f"{metric} for {count:,}" for metric, count in missing.items())
            logger.info(
                textwrap.fill(f"Of {len(traces):,} completions, we lack {counts}. unmeasured.csv says why.", LINE_WIDTH)
            )
        if "verifier_check" in traces and traces.verifier_check.notna().any():
            self.verifier_check = float(traces.verifier_check.min())
            logger.info(f"The verifier scored {self.verifier_check:.0%} in its check on known traces.")
        metrics = list(metrics or stats.list_metrics(traces))
        if "accuracy" in metrics and "gold" in traces:
            traces, metrics = stats.add_baselines(traces), [*metrics, *stats.BASELINES]
        return self.save_table("metrics", stats.summarize(traces, metrics, by_difficulty))

    def save_table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Save `table` as `name`.csv in `self.results`, and return it."""
        write_text(self._claim_path(self.results, f"{name}.csv"), format_csv(table, quoting=None, float_format="%.5g"))
        return table

    def save_latex(self, name: str, table: pd.DataFrame) -> None:
        """Save `table` with its index as `name`.tex beside the figures. It needs the booktabs package."""
        names = {"index": [None] * table.index.nlevels, "columns": [None] * table.columns.nlevels}
        styled = table.rename_axis(**names).style.format(escape="latex", precision=3, na_rep="--")
        styled = styled.format_index(escape="latex", axis="index").format_index(escape="latex", axis="columns")
        write_text(
            self._claim_path(self.figure_directory, f"{name}.tex"), styled.to_latex(hrules=True, sparse_index=False)
        )

    def save_figure(self, name: str, figure: Figure, note: str = "", model: str | None = None) -> None:
        """Save `figure` as `name`.pdf and `name`.png. Unless `footers` is off, a footer has the `model` and `note`."""
        model, failures = model or self.values.model, self.runner.failures
        if self.values.footers:
            excluded = f"Failed, and left out: {'; '.join(failures)}." if failures else ""
            figures.add_footer(
                figure, f"Model: {POCKET_DESCRIPTION if model == 'pocket' else model}. {note} {excluded}"
            )
        for suffix, metadata in ((".pdf", {"CreationDate": None}), (".png", {})):
            with write_atomically(self._claim_path(self.figure_directory, name + suffix)) as temporary_path:
                figure.savefig(temporary_path, dpi=DPI, metadata=metadata)

    def seeds_note(self, table: pd.DataFrame) -> str:
        """Return the footer note for a figure that `over_training` drew from `table`."""
        return "Bands span the seeds." if table.seed.nunique() > 1 else ""

    def save_manifest(self, **entries: Any) -> None:
        """Record the parameters, versions, hardware and files, with any `entries`. It marks the results as finished."""
        failures = self.runner.failures
        manifest = {
            "notebook": self.notebook,
            "parameters": self.values.model_dump() | self.parameters,
            **entries,
            "files": sorted(set(self.filenames)),
            "verifier_check": self.verifier_check,
            "stored_used": self.runner.published_count,
            "failed_runs": failures,
            **_get_provenance(),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self.started_at),
        }
        write_json(self.results / MANIFEST_FILE, to_json(manifest))
        if failures:
            lines = [f"{name}: {cause}" for name, cause in failures.items()]
            raise RuntimeError("\n".join(["The results are saved, but without these, which failed:", *lines]))


def _get_provenance() -> dict[str, Any]:
    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=PACKAGE_DIRECTORY, capture_output=True, text=True).stdout.strip()

    commit = None
    if (PACKAGE_DIRECTORY.parent / ".git").exists():
        commit = run_git("rev-parse", "HEAD") + ("+changes" if run_git("status", "--porcelain", ".") else "")
    versions = {"python": platform.python_version(), **{name: version(name) for name in ("cotlab", "openai", "scipy")}}
    hardware = {
        "machine": platform.machine(),
        "cores": cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }
    return {"versions": versions | get_library_versions(), "commit": commit, "hardware": hardware}
