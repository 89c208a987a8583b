"""Reading what was stored in format versions 1 and 2. No other module knows those layouts."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from cotlab.storage.files import CorruptFileError, read_json, read_parquet

LEGACY_METADATA_FILE = "run.json"


def is_legacy_run(directory: Path) -> bool:
    return (directory / LEGACY_METADATA_FILE).exists()


def read_legacy_metadata(directory: Path) -> dict[str, Any]:
    """Return the metadata of a run in format 1 or 2, with the keys that format 3 has."""
    path = directory / LEGACY_METADATA_FILE
    content = read_json(path)
    if "identity" in content:
        state = read_json(directory / "state.json") if (directory / "state.json").exists() else {}
        return content | {"steps": state.get("steps", 0), "seconds": state.get("seconds", 0.0)}

    is_finished = (directory / "done.json").exists()
    return {
        "identity": content | {"rewards": [[name, weight] for name, _, weight in content["rewards"]]},
        "condition": "(format 1)",
        "created": datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(),
        "reward_sources": ["Format 1 stored no source."] * len(content["rewards"]),
        "steps": content["steps"] if is_finished else 0,
        "seconds": read_json(directory / "done.json")["seconds"] if is_finished else 0.0,
    }


def read_legacy_traces(directory: Path) -> pd.DataFrame:
    """Return the evaluation table of a run. Format 1 has a file for each step."""
    config = read_json(directory / LEGACY_METADATA_FILE)
    if "identity" in config:
        return read_parquet(directory / "traces.parquet")
    steps = [*range(0, config["steps"], config["eval_every"]), config["steps"]]
    return pd.concat([read_parquet(directory / "traces" / f"step_{step:06}.parquet") for step in steps])


def read_legacy_reply(directory: Path, key: str) -> str | None:
    """Return a cached reply in format 1, which has a file for each."""
    with suppress(CorruptFileError):
        return read_json(directory / key[:2] / f"{key}.json").get("reply")
    return None


def migrate_base_model_name(name: str) -> str:
    """Format 2 adapters refer to a pocket model by the absolute path of the installation that trained them."""
    match = re.search(r"cotlab[/\\]pocket[/\\]weights[/\\]([\w-]+)$", name)
    return match[1] if match else name
