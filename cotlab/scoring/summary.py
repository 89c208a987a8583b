"""The summary of `score` and `evaluate`: each mean with its interpretation, and a count of every exclusion."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from cotlab import stats
from cotlab.metrics.base import Metric
from cotlab.rollouts import Rollout

MIN_P_ANSWER = 1e-3
MAX_REASONS, MAX_ROW_NUMBERS = 5, 3
LINE_WIDTH = 88  # the width that JupyterLab shows
FOOTNOTE = "Brackets are 95% intervals. They cover question-sampling variance, not seed variance. Rows count from 1."


def has_low_probability(table: pd.DataFrame) -> pd.Series:
    """Return where `p_answer` is below MIN_P_ANSWER. There the product form of CIR is near 0 for any trace."""
    if "p_answer" not in table:
        return pd.Series(False, table.index)
    return (table.p_answer.astype(float) < MIN_P_ANSWER) & table.cir_variant.str.contains("product")


def format_mean(table: pd.DataFrame, name: str, rollouts: Sequence[Rollout]) -> str:
    questions = [rollout.question or rollout.prompt for rollout in rollouts]
    return stats.estimate_mean(table.assign(question=questions), name)._replace(covers="").text()


def compute_baselines(rollouts: Sequence[Rollout]) -> pd.Series:
    """Return the means of `stats.BASELINES`."""
    answers = [rollout.answer if rollout.trace else None for rollout in rollouts]
    table = pd.DataFrame({"gold": [rollout.gold for rollout in rollouts], "answer": answers})
    return stats.add_baselines(table)[list(stats.BASELINES)].mean()


def mask_rows(table: pd.DataFrame, name: str, rows: pd.Series) -> pd.DataFrame:
    """Return `table` with NaN in the column `name`, except where `rows` is True."""
    return table.assign(**{name: table[name].where(rows)})


def split_by_correctness(table: pd.DataFrame) -> dict[str, pd.Series]:
    """Return masks of the correct and the wrong answers, if there are both. An error inflates CIR."""
    correct = table.correct.where(table.status == "ok") if "correct" in table else pd.Series(dtype=float)
    return {"correct answers": correct == 1, "wrong answers": correct == 0} if correct.nunique() == 2 else {}


def tabulate_groups(
    table: pd.DataFrame, names: Sequence[str], rollouts: Sequence[Rollout], groups: pd.Series
) -> pd.DataFrame:
    """Return a row for each value of `groups`, with the mean of each column in `names` as text."""
    rows = []
    for value, group in table.groupby(groups):
        group_rollouts = [rollouts[index] for index in group.index]
        means = {name: format_mean(group, name, group_rollouts) for name in names}
        rows.append([value, len(group), *means.values()])
    return pd.DataFrame(rows, columns=[groups.name, "rows", *names])


def format_summary(
    table: pd.DataFrame,
    rollouts: Sequence[Rollout],
    metrics: Sequence[Metric],
    variants: Mapping[str, str],
    groups: pd.Series | None = None,
    notes: Sequence[str] = (),
) -> str:
    def format_line(name: str, rows: pd.Series | None = None) -> str:
        values = table if rows is None else mask_rows(table, name, rows)
        row_count = values[name].count()
        return f"mean {format_mean(values, name, rollouts)} over {row_count:,} rows" if row_count else "not measured"

    is_parsed = table.status == "ok"
    formats = Counter(rollout.format.name for rollout in rollouts if rollout.trace)
    format_counts = " and ".join(f"{count:,} in the {name} format" for name, count in formats.most_common())
    lines = [f"{is_parsed.sum():,} of {len(table):,} rows could be read{': ' if formats else ''}{format_counts}."]
    lines += _format_reasons(table.status[~is_parsed], "not measured")
    lines += _format_reasons(pd.Series(notes, dtype="str").replace("", None).dropna(), "with a conflict")
    if cut_off_count := sum(rollout.cut_off for rollout in rollouts):
        lines.append(f"  {cut_off_count:,} ({cut_off_count / len(table):.0%}) were cut off at the limit on tokens.")
    if "correct" in table:
        lines.append(f"correct: {format_line('correct')}")
        if (baselines := compute_baselines(rollouts)).notna().all():
            constant = f"The best constant answer would score {baselines.constant_accuracy:.3f}"
            lines.append(f"  {constant}, and {baselines.mode_frequency:.0%} of the answers are the same.")
        if unanswered_count := (table.correct.notna() & ~is_parsed).sum():
            lines.append(f"  {unanswered_count:,} with no answer count as wrong.")
        if ungraded_count := table.correct.isna().sum():
            lines.append(
                f"  {ungraded_count:,} not graded: they are malformed, or their gold is blank, n/a or a cell error."
            )

    for index, metric in enumerate(metrics):
        lines.append(f"{metric.name}: {format_line(metric.name)} ({variants[metric.name]})")
        if metric.columns not in [earlier.columns for earlier in metrics[:index]]:
            lines += _format_reasons(table[metric.reason_column][is_parsed & table[metric.name].isna()], "not measured")
            if "verifier_check" in metric.columns and table.verifier_check.notna().any():
                lines.append(f"  The verifier scored {table.verifier_check.min():.0%} in its check on known traces.")
        if metric.name == "cir" and (is_low := has_low_probability(table)).any():
            reason = f"p_answer is under {MIN_P_ANSWER}, so CIR is near 0 for any trace"
            lines += _format_reasons(pd.Series(reason, table.index[is_low], dtype="str"), "included in the mean")
            lines.append(f"  Without them: {format_line('cir', ~is_low)}")
        if table[metric.name].notna().any():
            for label, rows in split_by_correctness(table).items():
                lines.append(f"  On {label}: {format_line(metric.name, rows)}")
        lines += textwrap.wrap(metric.meaning, LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    if groups is not None:
        names = [name for name in ("correct", *(metric.name for metric in metrics)) if name in table]
        lines.append(tabulate_groups(table, names, rollouts, groups).to_string(index=False))
    return "\n".join([*lines, FOOTNOTE])


def _format_reasons(reasons: pd.Series, label: str) -> list[str]:
    """Group the reasons that differ only in numbers, and show the first row of each of the largest groups."""
    by_template = reasons.groupby(reasons.map(lambda reason: re.sub(r"\d+", "", reason)), sort=False)
    groups = sorted((rows for _, rows in by_template), key=len, reverse=True)
    lines = []
    for rows in groups[:MAX_REASONS]:
        numbers = ", ".join(str(index + 1) for index in rows.index[:MAX_ROW_NUMBERS])
        suffix = ", ..." if len(rows) > MAX_ROW_NUMBERS else ""
        lines.append(
            f"  {len(rows):,} {label} ({'rows' if len(rows) > 1 else 'row'} {numbers}{suffix}): {rows.iloc[0]}"
        )
    if remaining_count := sum(map(len, groups[MAX_REASONS:])):
        lines.append(f"  {remaining_count:,} more, for other reasons")
    return lines
