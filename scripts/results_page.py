"""Writes the tables of docs/results.md and the README from the scorecards. publish.py runs it."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

import cotlab.study  # noqa: F401  (it makes `experiments` importable)
from cotlab.stats import Estimate
from cotlab.stats.estimate import QUESTIONS_ONLY

from experiments.claims import count_verdicts, format_main_findings, read_claims

MODELS = {"small": "SmolLM2-135M", "pocket": "Pocket model"}
TABLES_START = "| | Reproduced"  # the text above this is written by hand
FINDINGS = re.compile(r"^\| The papers' finding.*?^Of all [^\n]*", re.DOTALL | re.MULTILINE)  # in the README


def render_page(checkout: Path) -> str:
    """Return the text of the page."""
    cards = {}
    for preset, model in MODELS.items():
        path = checkout / "results" / preset / "12_scorecard" / "claims.csv"
        if path.exists():
            cards[model] = pd.read_csv(path, index_col="id")

    claims = read_claims()
    table = claims[["claim", "source", "paper", "estimate"]]
    table = table.set_axis(["Claim", "Source", "The paper's figure", "What we estimate"], axis="columns")
    for model, card in cards.items():
        table[model] = card.apply(_format_cell, axis="columns")

    is_cros = claims.source == "CRoS"
    parts = [
        _format_markdown(_tabulate_verdicts(cards)),
        "## The CIR/SR paper",
        _format_markdown(table[~is_cros]),
        "## The CRoS paper",
        _format_markdown(table[is_cros].drop(columns="Source")),
    ]
    introduction, _, _ = (checkout / "docs" / "results.md").read_text("utf-8").partition(TABLES_START)
    return introduction + "\n\n".join(parts) + "\n"


def render_readme(checkout: Path) -> str:
    """Return the README with the current main findings."""
    scorecard = pd.read_csv(checkout / "results" / "small" / "12_scorecard" / "claims.csv")
    findings = format_main_findings(scorecard, "notebooks/")
    return FINDINGS.sub(lambda _: findings, (checkout / "README.md").read_text("utf-8"))


def _format_cell(row: pd.Series) -> str:
    if pd.isna(row.ours):
        return "not run"
    estimate = Estimate.from_row(row, "ours")
    text = f"{estimate._replace(covers='').text(signed=True, digits=2)} {row.verdict}"
    if row.by_construction:
        text += r"\*"
    if estimate.covers == QUESTIONS_ONLY:
        text += "†"
    return text


def _tabulate_verdicts(cards: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    counts = {model: count_verdicts(card) for model, card in cards.items()}
    return pd.DataFrame(counts).T.rename(columns=str.capitalize).reset_index(names="")


def _format_markdown(table: pd.DataFrame) -> str:
    lines = []
    for row in [table.columns, *table.to_numpy()]:
        cells = [str(cell).replace("|", r"\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |".replace("|  |", "| |"))
    lines.insert(1, "|---" * len(table.columns) + "|")
    return "\n".join(lines)
