"""HTML output: `cotlab.view`, and the report of `score` and `evaluate`. The markup is in templates/."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from cotlab.evaluation import Evaluation
from cotlab.formats import Format
from cotlab.metrics import cir, sr
from cotlab.metrics.context import ModelContext
from cotlab.metrics.verifiers import Verifier
from cotlab.models import ModelLike
from cotlab.rollouts import Rollout
from cotlab.scoring.fields import Rows, load_rows
from cotlab.scoring.request import get_default_verifier
from cotlab.scoring.rows import RowParser, parse_rows
from cotlab.scoring.summary import compute_baselines, format_mean, mask_rows, split_by_correctness, tabulate_groups
from cotlab.storage.files import write_text
from cotlab.storage.readers import RawRow

EXAMPLE_COUNT = 3  # of the highest and of the lowest traces in a report
FULL_NAMES = {
    "CIR": "Causal Importance of Reasoning",
    "SR": "Sufficiency of Reasoning",
    "CRoS": "Causality Reward on Scrambled chains of thought",
}
NOTES = {("cir", "wrong answers"): "A wrong answer tends to have a high CIR, since only its own trace leads to it."}
CUT_OFF_MEANING = "These reached the limit on tokens, so their reasoning is incomplete. Raise it with max_tokens."


def escape_controls(value: Any) -> Any:
    """Replace control characters, such as those that reverse a line, by their escape sequences."""
    if isinstance(value, Markup):
        return value
    return "".join(char if char.isprintable() or char.isspace() else ascii(char)[1:-1] for char in str(value))


TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, finalize=escape_controls, trim_blocks=True, lstrip_blocks=True
)


def render_macro(name: str, *arguments: Any) -> str:
    return str(getattr(TEMPLATES.get_template("view.html.jinja").module, name)(*arguments))


@dataclass(frozen=True)
class Card:
    """One trace. Its `scores` may have the columns of SR and of `cir.CURVE`."""

    title: str
    rollout: Rollout
    scores: Mapping[Any, Any]

    @property
    def _curve(self) -> Any:
        text = self.scores.get("curve")
        return json.loads(text) if isinstance(text, str) else {"p": [], "offsets": []}

    @property
    def probabilities(self) -> list[float]:
        return list(self._curve["p"])

    @property
    def tokens(self) -> list[str]:
        """The text of each scored token, and then the remainder of the reasoning."""
        offsets = [0, *self._curve["offsets"][: len(self.probabilities) - 1], None]
        return [self.rollout.reasoning[start:stop] for start, stop in pairwise(offsets)]


@dataclass(frozen=True)
class View:
    """Questions, each with its traces side by side."""

    questions: Sequence[tuple[str, Sequence[Card]]]
    note: str = ""

    def _repr_html_(self) -> str:
        return render_macro("view", self.questions, self.note)

    def __repr__(self) -> str:
        return f"<a view of {sum(len(cards) for _, cards in self.questions)} traces>"

    def save(self, path: str | Path) -> None:
        """Write one HTML page, which works offline."""
        write_text(Path(path), TEMPLATES.get_template("page.html.jinja").render(views={"": self}))


def view(
    traces: Rows,
    model: ModelLike,
    *,
    after: Rows | None = None,
    after_model: ModelLike | None = None,
    verifier: str | Verifier | None = None,
    columns: Mapping[str, str] | None = None,
    style: str | Format | None = None,
    limit: int = 10,
) -> View:
    """Show traces in Jupyter, with each token coloured by how far it moved the answer's probability.

    Args:
        traces: As for `score`.
        model: The model that wrote them.
        after: Other traces. Each trace is then put beside the first one there on the same question.
        after_model: The model that wrote those.
        verifier: To show its answers for each trace.
        columns: As for `score`.
        style: As for `score`.
        limit: How many to show.

    Returns:
        An object that Jupyter displays. Its `save` writes an HTML page.

    Example:
        cotlab.view("traces.jsonl", "HuggingFaceTB/SmolLM2-135M-Instruct").save("traces.html")
    """
    if (after is None) != (after_model is None):
        raise ValueError("`after` and `after_model` go together: a trace is shown under the model that wrote it.")
    context = ModelContext(model, verifier=verifier or get_default_verifier(model), format=style or "tags")
    raw_rows = load_rows(traces, columns or {})
    row_count = len(raw_rows)

    def parse_rollouts(rows: Sequence[RawRow], context: ModelContext) -> list[Rollout]:
        return [row.rollout for row in parse_rows(rows, columns or {}, RowParser(context.get("tokenizer"), style))]

    if after is None:
        sides = [_create_cards("Trace", parse_rollouts(raw_rows[:limit], context), context)]
    else:
        after_context = ModelContext(after_model, verifier=context.verifier, format=context.format)
        after_rollouts = parse_rollouts(load_rows(after, columns or {}), after_context)
        by_question = {_get_question(rollout): rollout for rollout in reversed(after_rollouts) if rollout.trace}
        paired = [
            item for item in parse_rollouts(raw_rows, context) if item.trace and _get_question(item) in by_question
        ]
        if not paired:
            raise ValueError("No question has a readable trace both before and after.")
        row_count, matches = len(paired), [by_question[_get_question(rollout)] for rollout in paired[:limit]]
        sides = [_create_cards("Before", paired[:limit], context), _create_cards("After", matches, after_context)]

    questions = [(_get_question(cards[0].rollout), cards) for cards in zip(*sides)]
    return View(questions, f"These are the first {limit} of {row_count:,}." if row_count > limit else "")


def _get_question(rollout: Rollout) -> str:
    return rollout.question or rollout.prompt


def _create_cards(title: str, rollouts: list[Rollout], context: ModelContext) -> list[Card]:
    scores = Evaluation(context, [cir.CURVE, sr.METRIC] if context.verifier else [cir.CURVE], rollouts).run()
    return [Card(title, rollout, row) for rollout, row in zip(rollouts, scores.to_dict("records"))]


def render_report(scores: pd.DataFrame, evaluation: Evaluation, groups: pd.Series | None, source: str) -> str:
    """Return one offline page with the means, their distributions, and the highest and lowest traces.

    `source` names the task or the file, and may be empty.
    """
    from cotlab import figures

    descriptions = {metric.name: (metric.label, _spell_out(metric.meaning)) for metric in evaluation.metrics}
    if "correct" in scores:
        meaning = "The proportion of correct answers."
        if pd.notna(constant_accuracy := compute_baselines(evaluation.rollouts).constant_accuracy):
            meaning += f" Always giving the most frequent gold answer would score {constant_accuracy:.3f}."
        descriptions = {"correct": ("Accuracy", meaning), **descriptions}
    means = []
    for name, (label, meaning) in descriptions.items():
        means.append([label, format_mean(scores, name, evaluation.rollouts), f"{scores[name].count():,} rows", meaning])
        for subset, rows in split_by_correctness(scores).items() if name != "correct" else []:
            values = mask_rows(scores, name, rows)
            mean = format_mean(values, name, evaluation.rollouts)
            means.append(
                [f"{label}, on {subset}", mean, f"{values[name].count():,} rows", NOTES.get((name, subset), "")]
            )
    if cut_off_count := sum(rollout.cut_off for rollout in evaluation.rollouts):
        means.append(["Cut off", f"{cut_off_count / len(scores):.0%}", f"{cut_off_count:,} rows", CUT_OFF_MEANING])
    group_rows = []
    if groups is not None:
        group_rows = [[groups.name, "Rows", *(label for label, _ in descriptions.values())]]
        group_rows += tabulate_groups(scores, list(descriptions), evaluation.rollouts, groups).to_numpy().tolist()

    image = io.BytesIO()
    values = pd.DataFrame({label: scores[name] for name, (label, _) in descriptions.items()})
    figures.plot_distributions(values).savefig(image, format="png", dpi=130)
    return TEMPLATES.get_template("page.html.jinja").render(
        model=evaluation.context.policy and evaluation.context.get_name("policy"),
        source=source,
        means=means,
        group_rows=group_rows,
        histograms=base64.b64encode(image.getvalue()).decode(),
        views=_select_extremes(scores, evaluation),
        summary=scores.attrs["summary"],
    )


def _spell_out(meaning: str) -> str:
    """Expand the abbreviation that `meaning` starts with."""
    abbreviation, _, remainder = meaning.partition(" ")
    return f"{FULL_NAMES[abbreviation]} ({abbreviation}) {remainder}" if abbreviation in FULL_NAMES else meaning


def _select_extremes(scores: pd.DataFrame, evaluation: Evaluation) -> dict[str, View]:
    """Rank by the first metric that has any value."""
    metric = next((metric for metric in evaluation.metrics if scores[metric.name].notna().any()), None)
    if metric is None:
        return {}
    ranked = scores[metric.name].dropna().sort_values(ascending=False, kind="stable")
    highest = ranked.head(min(EXAMPLE_COUNT, (len(ranked) + 1) // 2))
    lowest = ranked.drop(highest.index).tail(EXAMPLE_COUNT)[::-1]

    views = {}
    for extreme, values in (("Highest", highest), ("Lowest", lowest)):
        rollouts, rows = [evaluation.rollouts[index] for index in values.index], scores.loc[values.index]
        if evaluation.context.policy is not None:
            rows = rows.join(cir.CURVE.compute(rollouts, evaluation.context).set_axis(values.index))
        questions = []
        for index, rollout, row in zip(values.index, rollouts, rows.to_dict("records")):
            card = Card(f"Row {index + 1}, {metric.label} {row[metric.name]:.3f}", rollout, row)
            questions.append((_get_question(rollout), [card]))
        views[f"{extreme} {metric.label}"] = View(questions)
    return views
