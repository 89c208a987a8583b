"""`cotlab.compare`: two tables of scores, paired by question. It needs no torch."""

import os
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from cotlab import stats
from cotlab.storage.files import check_output_path, format_csv, write_atomically, write_text
from cotlab.storage.readers import get_group_labels, read_table

type Scores = str | os.PathLike[str] | pd.DataFrame
KEY_COLUMNS = ("question", "prompt", "input")
DIAGNOSTICS = ("p_answer", "readable", "accuracy")
# Each column that records a setting, with the prefixes of the metrics that depend on it.
SETTINGS = {
    "cir_variant": ("cir",),
    "cir_aggregation": ("cir",),
    "dtype": ("cir", "cros"),
    "verifier": ("sr",),
    "editor": ("sr_minus",),
    "corrupter": ("adding_mistakes",),
    "judge": ("concrete", "explicit", "varied", "informative", "derives", "self_correction", "exploration"),
}


def compare(a: Scores, b: Scores, out: str | Path | None = None, group_by: str | None = None) -> pd.DataFrame:
    """For each metric that both tables have, estimate b minus a on the questions where both measured it.

    Args:
        a: A table from `evaluate` or `score`, or a file that one of them wrote.
        b: Another, on the same questions, with the same CIR variant and auxiliary models.
        out: A .png, .pdf or .svg file for a figure of the differences, or a .csv file for the table.
        group_by: A column of both tables, such as "subject". Each of its values is then compared separately. With
            "correct", questions that both answer correctly are compared apart from those that both answer wrongly.

    Returns:
        `metric`, the means `a` and `b`, their `change` with its 95% interval from `low` to `high`, the number of paired
        `questions`, and the number `excluded` because either table lacks the question or its value. The interval
        covers question-sampling variance, not seed variance. Further columns record the models and the settings.

    Example:
        cotlab.compare("before.jsonl", "after.jsonl", out="change.png")
    """
    check_output_path(out, [a, b], (".png", ".pdf", ".svg", ".csv"))
    tables = [item if isinstance(item, pd.DataFrame) else read_table(Path(item), [], KEY_COLUMNS) for item in (a, b)]
    key = next((name for name in KEY_COLUMNS if all(name in table for table in tables)), None)
    if key is None:
        raise ValueError("Both tables need a `question` column to be paired by.")
    metrics = _list_shared_metrics(tables, key)
    settings = _get_shared_settings(tables, metrics)
    table = _compare_groups(tables, key, metrics, group_by) if group_by else _compare_tables(tables, key, metrics)
    table = table.assign(**settings)
    for column, (side, scores) in product(("model", "format"), zip("ab", tables)):
        if column in scores:
            table[f"{column}_{side}"] = ", ".join(sorted(set(scores[column].dropna()) - {""}))

    if out is not None and Path(out).suffix.lower() == ".csv":
        write_text(Path(out), format_csv(table))
    elif out is not None:
        from cotlab import figures

        with write_atomically(Path(out)) as temporary_path:
            figures.plot_differences(table).savefig(temporary_path, dpi=180)
    return table


def _list_shared_metrics(tables: list[pd.DataFrame], key: str) -> list[str]:
    if not _get_questions(tables[0], key).isin(_get_questions(tables[1], key)).any():
        raise ValueError("The two tables have no question in common.")
    metrics_a, metrics_b = map(_list_metrics, tables)
    if set(metrics_a).isdisjoint(metrics_b):
        raise ValueError("The two tables have no metric in common. Compare what `evaluate` or `score` wrote.")
    return [name for name in metrics_a if name in metrics_b]


def _compare_tables(tables: list[pd.DataFrame], key: str, metrics: list[str]) -> pd.DataFrame:
    means_a, means_b = [_average_by_question(table, key, metrics) for table in tables]
    settings = _get_shared_settings(tables, metrics)
    return pd.DataFrame([_compare_metric(means_a[metric], means_b[metric], settings) for metric in metrics])


def _compare_groups(tables: list[pd.DataFrame], key: str, metrics: list[str], group_by: str) -> pd.DataFrame:
    labels = [get_group_labels(table, group_by) for table in tables]
    comparisons = {}
    for value in sorted({*labels[0], *labels[1]}):
        groups = [table[table_labels == value] for table, table_labels in zip(tables, labels)]
        comparisons[value] = _compare_tables(groups, key, metrics)
    return pd.concat(comparisons, names=["group"]).reset_index("group").reset_index(drop=True)


def _compare_metric(a: pd.Series, b: pd.Series, settings: dict[str, str]) -> dict[Any, Any]:
    """`a` and `b` are one metric's means, by question."""
    metric, all_pairs = str(a.name), pd.DataFrame({"a": a, "b": b}).rename_axis("question")
    pairs = all_pairs.dropna()
    traces = pairs.reset_index().melt("question", var_name="_side", value_name=metric)
    change = stats.compare_paired(traces.assign(task="", seed=0, **settings), "_side", "a", "b", [metric])
    counts = {"questions": len(pairs), "excluded": len(all_pairs) - len(pairs)}
    return {"metric": metric, **pairs.mean(), **change[["change", "low", "high"]].mean(), **counts}


def _get_shared_settings(tables: list[pd.DataFrame], metrics: list[str]) -> dict[str, str]:
    """Return the recorded settings of `metrics`. Raise a ValueError if one has two values."""
    settings = {}
    for column, prefixes in SETTINGS.items():
        values = {value for table in tables for value in table.get(column, []) if isinstance(value, str) and value}
        if values and any(metric.startswith(prefixes) for metric in metrics):
            if len(values) > 1:
                listed = " and ".join(map(repr, sorted(values)))
                raise ValueError(f"The tables are not comparable: `{column}` is {listed}. Score both with one of them.")
            (settings[column],) = values
    return settings


def _list_metrics(table: pd.DataFrame) -> list[str]:
    names = stats.list_metrics(table)
    if "metrics" in table:  # the requested ones, without those that were only computed along with them
        names = [name for text in table.metrics.dropna().unique() for name in str(text).split(",")]
    return [name for name in dict.fromkeys(["correct", *names, "cut_off"]) if name in table and name not in DIAGNOSTICS]


def _get_questions(table: pd.DataFrame, key: str) -> pd.Series:
    return table[key].astype("str").str.strip()


def _average_by_question(table: pd.DataFrame, key: str, metrics: list[str]) -> pd.DataFrame:
    values = pd.DataFrame(index=range(len(table)))
    for name in metrics:
        column = table[name].replace({"True": 1, "False": 0})  # in a CSV file the values are text
        values[name] = pd.to_numeric(column, errors="coerce").to_numpy(float)
    return values.groupby(_get_questions(table, key).to_numpy()).mean()


def format_comparison(table: pd.DataFrame) -> str:
    lines = []
    for _, row in table.iterrows():
        verdict = "higher in b" if row.low > 0 else "lower in b" if row.high < 0 else "no clear difference"
        means = f"{row.a:.3f} in a, {row.b:.3f} in b, " if row.questions else ""
        counts = f"{row.questions} questions" + (f" ({row.excluded} excluded)" if row.excluded else "")
        label = f"{row.group}, {row.metric}" if "group" in row else row.metric
        lines.append(f"{label}: {means}change {stats.format_interval(row)} on {counts}: {verdict}")
    return "\n".join([*lines, "Brackets are 95% intervals. They cover question-sampling variance, not seed variance."])
