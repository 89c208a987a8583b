"""Opening a published run outside a study."""

from pathlib import Path

import pandas as pd

from cotlab.storage.records import PublishedRecord, read_published


def read_record(path: str | Path) -> PublishedRecord:
    """Read a file in results/stored, whichever release wrote it.

    Args:
        path: The file of a run or of an evaluation.

    Returns:
        Its metadata as `about`, and its `tables`. A run's are its `log`, and the `traces` of its checkpoints.

    Example:
        record = read_record(next(Path("results/stored").glob("gcd-*.json.xz")))
        record.about["identity"], record.tables["traces"], record.tables["log"]
    """
    record, checkpoints = read_published(Path(path)), []
    for step, (key, *names) in record.about.get("evaluations", {}).items():
        tables = read_published(Path(path).with_name(f"{key}.json.xz")).tables
        checkpoints.append(pd.concat([tables[name] for name in names], axis=1).assign(step=int(step)))
    if checkpoints:
        record.tables["traces"] = pd.concat(checkpoints, ignore_index=True)
    return record
