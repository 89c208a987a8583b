"""Stored runs: their directories, `open_run`, and the `cotlab runs` command. docs/formats.md lists the files."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from cotlab.storage import migration
from cotlab.storage.files import CorruptFileError, get_workspace, read_parquet
from cotlab.storage.records import METADATA_FILE, Record
from cotlab.utils import validate_names

DIAGNOSIS_WINDOW = 10  # steps

type RunTables = tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]  # the traces, the log, and one row about the run


class RunRecord(Record):
    """The record of a training run, which is either local or published."""

    @property
    def name(self) -> str:
        return self.directory.name if self.directory else Path(str(self.published_path)).name.removesuffix(".json.xz")

    def get_checkpoint_path(self, step: int) -> Path:
        assert self.directory is not None
        return self.directory / ("sft" if step == 0 else f"checkpoints/step_{step:06}")

    def find_weights(self, step: int) -> Path | None:
        """Return the directory of the policy at `step`, or None if it is not stored. Step 0 is the model after SFT."""
        if self.directory is None:
            return None
        is_latest = step > 0 and step == max(map(int, self.metadata["checkpoints"]))
        candidates = [self.get_checkpoint_path(step), *([self.directory / "model"] if is_latest else [])]
        return next((path for path in candidates if path.exists()), None)

    def read_log(self, steps: int) -> pd.DataFrame:
        log = read_parquet(self.directory / "log.parquet") if self.directory else self.published.tables["log"]
        return log.head(steps)

    def read_rollouts(self, steps: int) -> pd.DataFrame:
        """Return every training rollout of the first `steps` steps, with its rewards."""
        if self.directory is None:
            return self.published.tables["rollouts"].query("step <= @steps")
        paths = sorted(self.directory.glob("rollouts/from_*.parquet"))
        tables = [read_parquet(path) for path in paths if int(path.stem.removeprefix("from_")) <= steps]
        if not tables or not set(pd.concat(tables).step) >= set(range(1, steps + 1)):
            raise CorruptFileError(f"{self.directory / 'rollouts'} lacks some of the run's steps.")
        return pd.concat(tables, ignore_index=True).query("step <= @steps")


def open_run(folder: str | Path) -> RunTables:
    """Read a finished run, whichever release stored it.

    Args:
        folder: The run's directory in runs/. `cotlab runs` lists them.

    Returns:
        Its traces as they were last evaluated, its training log, and one row about it.

    Example:
        traces, log, about = open_run("runs/gcd-0123456789abcdef")
    """
    directory = Path(folder)
    seconds = _read_metadata(directory)["seconds"]
    is_legacy = migration.is_legacy_run(directory)
    traces = migration.read_legacy_traces(directory) if is_legacy else read_parquet(directory / "traces.parquet")
    log = read_parquet(directory / "log.parquet")
    return traces, log, summarize_run(directory.name, seconds, diagnose_training(log))


def summarize_run(name: str, seconds: float, not_learning: str = "", failure: str = "") -> pd.DataFrame:
    return pd.DataFrame([{"run": name, "seconds": seconds, "not_learning": not_learning, "failure": failure}])


def diagnose_training(log: pd.DataFrame) -> str:
    """Return why a run is not learning, judged by its first and last steps, or "" if it is."""
    first, last = log.head(DIAGNOSIS_WINDOW).mean(), log.tail(DIAGNOSIS_WINDOW).mean()
    if last.cut_off > 0.9:
        return f"{last.cut_off:.0%} of rollouts are cut off before they end: raise max_tokens"
    if last.readable < 0.05:
        advice = "the model does not know this task or this format (format='plain' needs no tags)"
        return f"{1 - last.readable:.0%} of rollouts have no answer: {advice}"
    for name, fraction in last.filter(regex="^(measured|scored)/").items():
        if fraction < 0.05:
            return (
                f"the reward {str(name).partition('/')[2]} fails on {1 - fraction:.0%} of rollouts, so it has no effect"
            )
    if last.accuracy == 0:
        return "no rollout is correct, so the outcome reward gives no gradient: the task is too hard for this model"
    if first.no_signal > 0.9 and last.no_signal > 0.9:
        cause = "the task is too easy" if last.accuracy > 0.9 else "the model's rollouts hardly differ"
        return f"{last.no_signal:.0%} of groups tie on reward, which gives no gradient: {cause}"
    if len(log) >= 2 * DIAGNOSIS_WINDOW and last.accuracy <= first.accuracy < 0.9:
        change = f"accuracy went from {first.accuracy:.2f} to {last.accuracy:.2f}"
        return f"{change}, and {1 - last.no_signal:.0%} of groups have signal: try another learning_rate"
    return ""


def list_run_directories() -> list[Path]:
    directories = sorted((get_workspace() / "runs").glob("*"))
    return [path for path in directories if (path / METADATA_FILE).exists() or migration.is_legacy_run(path)]


def format_run_list() -> str:
    rows = [_describe_run(directory) for directory in list_run_directories()]
    if not rows:
        return f"There are no runs in {get_workspace() / 'runs'}."
    return str(pd.DataFrame(rows, dtype=object).fillna("").sort_values("date", kind="stable").to_string(index=False))


def format_run(name: str) -> str:
    (directory,) = _find_directories([name])
    metadata = _read_metadata(directory)
    lines = [f"{key}: {value}" for key, value in _describe_run(directory).items() if key != "rewards"]
    lines += [f"directory: {directory}", "", "Settings"]
    lines += [f"  {key}: {json.dumps(value)}" for key, value in metadata["identity"].items() if key != "rewards"]
    for (reward, weight), source in zip(metadata["identity"]["rewards"], metadata["reward_sources"]):
        lines += ["", f"Reward {reward}, with weight {weight}", textwrap.indent(textwrap.dedent(source).rstrip(), "  ")]
    return "\n".join(lines)


def delete_runs(names: Sequence[str]) -> str:
    """Delete the runs, or none if a name is unknown. A run that is in use raises a ValueError."""
    lines = []
    for directory in _find_directories(names):
        size = _describe_run(directory)["size"]
        try:
            with FileLock(directory / "lock", timeout=0):
                shutil.rmtree(directory)
        except Timeout:
            raise ValueError(f"{directory.name} is in use, so it was not deleted.") from None
        lines.append(f"Deleted {directory.name} ({size}).")
    return "\n".join(lines)


def get_directory_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _read_metadata(directory: Path) -> dict[str, Any]:
    return (
        migration.read_legacy_metadata(directory) if migration.is_legacy_run(directory) else Record(directory).metadata
    )


def _find_directories(names: Sequence[str]) -> list[Path]:
    directories = {directory.name: directory for directory in list_run_directories()}
    if not directories:
        raise ValueError(format_run_list())
    names = [name.rstrip("/").rpartition("/")[2] for name in names]
    validate_names(names, directories, "run")
    return [directories[name] for name in dict.fromkeys(names)]


def _describe_run(directory: Path) -> dict[str, Any]:
    size = f"{get_directory_bytes(directory) / 1e6:,.1f} MB"
    try:
        metadata = _read_metadata(directory)
    except CorruptFileError as error:
        return {"run": directory.name, "date": "", "size": size, "rewards": str(error)}
    return {
        "run": directory.name,
        "task": metadata["identity"]["task"][0],
        "condition": metadata["condition"],
        "seed": metadata["identity"]["seed"],
        "steps": metadata["steps"],
        "date": metadata["created"][:16].replace("T", " "),
        "size": size,
        "rewards": " + ".join(f"{weight:g} {name}" for name, weight in metadata["identity"]["rewards"]),
    }
