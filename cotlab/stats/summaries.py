"""Summaries of a table of traces: means, missing values, and a representative example."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from cotlab.tasks.spellings import extract_bare_answer

METRICS = ("accuracy", "cir", "p_answer", "sr", "sr_strict", "length", "readable", "cut_off")
BASELINES = ("constant_accuracy", "mode_frequency")
MIN_LEARNED_GAIN = 0.15  # of accuracy over the best constant answer
RUN_COLUMNS = ["model", "algorithm", "task", "condition", "seed"]
COLUMNS = ["task", "condition", "seed", "step", "metric", "value", "n", "model", "algorithm", "split", "difficulty"]


def list_metrics(traces: pd.DataFrame) -> list[str]:
    """Return the table's columns that are in METRICS or that have a column of reasons, as a user's metric does."""
    standard = [name for name in METRICS if name in traces]
    return standard + [name for name in traces.columns if f"{name}_reason" in traces and name not in standard]


def add_baselines(traces: pd.DataFrame) -> pd.DataFrame:
    """Add two columns that show whether a policy gains accuracy only by repeating one answer.

    Args:
        traces: A table with `gold` and `answer`, whose markup is ignored. Each run and step is treated separately.

    Returns:
        The table with `constant_accuracy`, which is 1 where the gold answer is the most frequent one, and
        `mode_frequency`, which is 1 where the policy gave its own most frequent answer. Their means are the accuracy
        of the best constant answer, and the fraction of the policy's answers that are the same.

    Example:
        add_baselines(results.traces).groupby("step")[["accuracy", "constant_accuracy", "mode_frequency"]].mean()
    """

    def flag_mode(texts: pd.Series) -> pd.Series:
        return texts.isin(texts.mode()[:1]).astype(float).where(texts.notna())

    keys = [traces[name].to_numpy() for name in (*RUN_COLUMNS, "split", "step") if name in traces]
    texts = traces[["gold", "answer"]].astype("str").reset_index(drop=True)
    texts = texts.map(cache(extract_bare_answer), na_action="ignore")
    by_run = texts.groupby(keys or np.zeros(len(traces)), dropna=False)
    gold_flags, answer_flags = [by_run[name].transform(flag_mode).to_numpy(float) for name in texts]
    return traces.assign(constant_accuracy=gold_flags, mode_frequency=answer_flags)


def tabulate_learning(traces: pd.DataFrame, keys: Sequence[str] = ("task",)) -> pd.DataFrame:
    """Compare the accuracy at each run's last step with the best constant answer's.

    Args:
        traces: Such as `results.traces`.
        keys: The columns to average by.

    Returns:
        A row for each value of `keys`, with `accuracy`, `constant_accuracy`, `mode_frequency`, and `is_learned`, which
        is whether the accuracy exceeds the constant answer's by at least 0.15. It is NA if either is missing.

    Example:
        tabulate_learning(results.traces, ["task", "condition"])
    """
    traces = traces.reset_index(drop=True)
    last_steps = traces.groupby(list(traces.filter(RUN_COLUMNS))).step.transform("max")
    final = add_baselines(traces[traces.step == last_steps])
    table = final.groupby(list(keys), sort=False)[["accuracy", *BASELINES]].mean()
    gain = (table.accuracy - table.constant_accuracy).astype("Float64")  # so that NaN gives NA, and not False
    return table.assign(is_learned=gain >= MIN_LEARNED_GAIN)


def summarize(traces: pd.DataFrame, metrics: Sequence[str] | None = None, by_difficulty: bool = False) -> pd.DataFrame:
    """Return each metric's mean for each run and step, with `n`, the number of values that are not NaN."""
    traces = traces.assign(split=traces.get("split", "eval"))
    parts = [traces.assign(difficulty="all")]
    if by_difficulty:
        parts.append(traces)
    keys = [*RUN_COLUMNS, "split", "difficulty", "step"]
    scores = pd.concat(parts).melt(keys, list(metrics or list_metrics(traces)), var_name="metric", value_name="score")
    return scores.groupby([*keys, "metric"]).score.agg(value="mean", n="count").reset_index()[COLUMNS]


def count_missing(traces: pd.DataFrame) -> pd.DataFrame:
    """Count the traces that lack each metric, by reason."""
    keys = ["task", "condition", "step"]
    reasons = traces.melt(keys, list(traces.filter(regex="_reason$")), var_name="metric", value_name="reason")
    reasons = reasons[reasons.reason.fillna("") != ""]
    reasons["metric"] = reasons.metric.str.removesuffix("_reason")
    return reasons.groupby([*keys, "metric", "reason"]).size().reset_index(name="traces")


def typical_question(traces: pd.DataFrame, column: str) -> pd.DataFrame:
    """Select one question by a fixed rule, so that no example is cherry-picked.

    The candidates are the questions that every side answers correctly, because an error has a high CIR by itself, and
    not all with the same text. Of those whose CIR changes at least as far as the mean does, it takes the median.

    Args:
        traces: The traces of one task.
        column: Such as "step" or "condition". The change is from its first value to the others.

    Returns:
        The first seed's rows for that question.

    Example:
        rows = typical_question(final[final.task == "gcd"], "condition")
    """
    by_question = traces.groupby(["seed", "question"])
    all_correct = by_question.accuracy.transform("min") == 1
    has_distinct_texts = by_question.completion.transform("nunique") > 1
    for is_candidate in (all_correct & has_distinct_texts, all_correct):
        if is_candidate.any():
            traces = traces[is_candidate]
            break
    scores = traces.pivot(index=["seed", "question"], columns=column, values="cir")[traces[column].unique()]
    changes = (scores.iloc[:, 1:].mean(axis=1) - scores.iloc[:, 0]).astype(float)
    first_seed = traces.seed.min()
    signed_changes = (changes.loc[first_seed] * np.sign(changes.mean())).sort_values(kind="stable")
    large_changes = signed_changes[signed_changes >= abs(changes.mean())]
    question = large_changes.index[len(large_changes) // 2] if len(large_changes) else signed_changes.index[0]
    return traces[(traces.seed == first_seed) & (traces.question == question)]
