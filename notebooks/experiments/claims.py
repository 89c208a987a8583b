"""The papers' claims, from claims.toml, and what a notebook can find about one."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cotlab.presets import PRESETS
from cotlab.stats import Estimate
from cotlab.study import Study, say
from cotlab.study.output import find_results, get_short_name
from cotlab.utils import validate_names

VERDICTS = ("reproduced", "inconclusive", "contradicted", "uninformative", "not run")
CONSTRUCTION_NOTE = "*: this follows from the habits that we planted in the pocket model. Notebook 14 says how."
NO_BREAK = "\N{NO-BREAK SPACE}"  # keeps a value and its interval on one line


class Uninformative(NamedTuple):
    """An estimate from a comparison that failed its own check, and so can neither support a claim nor contradict it."""

    estimate: Estimate
    reason: str


type Finding = Estimate | Uninformative | str  # text says why there is no estimate


def read_claims() -> pd.DataFrame:
    """Return a row for each claim, by its id. It holds if the number lies between `above` and `below`."""
    claims = tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))
    defaults = {"above": float("-inf"), "below": float("inf"), "by_construction": False, "main": ""}
    return pd.DataFrame.from_dict({name: defaults | claim for name, claim in claims.items()}, orient="index")


def tabulate_findings(findings: Mapping[str, Finding]) -> pd.DataFrame:
    validate_names(findings, list(read_claims().index), "claim")
    rows = []
    for name, finding in findings.items():
        if isinstance(finding, str):
            estimate, note = Estimate(), finding
        elif isinstance(finding, Uninformative):
            estimate, note = finding
        else:
            estimate, note = finding, ""
        is_measured = pd.notna(estimate.value)
        row = {"id": name, **estimate.to_columns(), "uninformative": is_measured and isinstance(finding, Uninformative)}
        if not is_measured and not isinstance(finding, str):
            note = "the results do not hold that number"
        rows.append(row | {"note": note})
    return pd.DataFrame(rows)


def compare_with_paper(study: Study, findings: Mapping[str, Finding], **entries: Any) -> pd.DataFrame:
    """Save and return a notebook's last table: each claim, the paper's figure and ours. Save the manifest too.

    `findings` maps the id of each claim to its estimate. `entries` go into the manifest.
    """
    estimates = study.save_table("estimates", tabulate_findings(findings))
    claims = read_claims().loc[list(findings)]
    saved = pd.DataFrame({"claim": claims.claim, "paper": claims.paper, "ours": _format_estimates(estimates)})
    study.save_table("beside_the_paper", saved)
    study.save_manifest(settings=study.settings.model_dump(), training_seconds=study.training_seconds, **entries)

    table = pd.DataFrame({"claim": claims.claim, "the paper": claims.paper, "what we estimate": claims.estimate})
    table[get_short_name(study.values.model)] = _format_estimates(estimates, NO_BREAK)
    if study.values.model == "pocket" and claims.by_construction.any():
        table["claim"] = table.claim.mask(claims.by_construction, table.claim + "*")
        say(CONSTRUCTION_NOTE)
    return table.set_index("claim")


def _format_estimates(estimates: pd.DataFrame, separator: str = " ") -> pd.Series:
    texts = {}
    for _, row in estimates.iterrows():
        text = Estimate.from_row(row).text(signed=True, digits=2).replace(" ", separator, 2)
        if pd.isna(row.value):
            text = f"not run: {row.note}"
        elif row.uninformative:
            text += ", but uninformative"
        texts[row.id] = text
    return pd.Series(texts, dtype="str")


def get_verdict(estimate: Estimate, above: float, below: float, uninformative: bool = False) -> str:
    """The claim says that the number lies between `above` and `below`."""
    if pd.isna(estimate.value):
        return "not run"
    if uninformative:
        return "uninformative"
    if above < estimate.low and estimate.high < below:
        return "reproduced"
    if estimate.high < above or below < estimate.low:
        return "contradicted"
    return "inconclusive"


def read_estimates(preset: str) -> dict[str, pd.Series]:
    """Return the estimates that the notebooks saved, by claim: your own if any, or else the published ones."""
    estimates: dict[str, pd.Series] = {}
    # A copy of a notebook has a longer name, so in this order the original takes precedence.
    for _, directory in sorted(find_results(preset).items(), reverse=True):
        if (path := directory / "estimates.csv").exists():
            table = pd.read_csv(path, dtype={"note": "str"}).fillna({"note": ""})
            estimates |= {row.id: row for _, row in table.iterrows()}
    return estimates


def create_scorecard(preset: str) -> pd.DataFrame:
    """Return a row for each claim, with its estimate and its verdict."""
    estimates, rows = read_estimates(preset), []
    for name, claim in read_claims().iterrows():
        estimate, verdict, note = Estimate(), "not run", f"notebook {claim.notebook} has no such result"
        if (saved := estimates.get(str(name))) is not None:
            estimate, note = Estimate.from_row(saved), saved.note
            verdict = get_verdict(estimate, claim.above, claim.below, saved.uninformative)
        row = {"claim": claim.claim, "source": claim.source, "paper": claim.paper}
        row |= {"ours": estimate.value, "low": estimate.low, "high": estimate.high, "verdict": verdict}
        row |= {"notebook": claim.notebook, "region_low": claim.above, "region_high": claim.below, "note": note}
        row["by_construction"] = claim.by_construction and PRESETS[preset].model == "pocket"
        rows.append(row | {"id": name, "covers": estimate.covers})
    return pd.DataFrame(rows)


def format_main_findings(scorecard: pd.DataFrame, notebook_directory: str = "") -> str:
    """Return a Markdown table of the papers' main claims, with links to their notebooks, and the tally of all."""
    notebooks = {path.name[:2]: path.name for path in sorted(Path(__file__).parents[1].glob("[0-9]*.ipynb"))}
    claims = read_claims().query("main != ''")
    lines = ["| The papers' finding | What we estimate | Estimate | Verdict | Notebook |", "|---" * 5 + "|"]
    for name, claim in claims.iterrows():
        row = scorecard[scorecard.id == name].iloc[0]
        estimate = Estimate.from_row(row, "ours")._replace(covers="").text(signed=True, digits=2)
        verdict = f"{row.verdict}, by construction" if row.by_construction else row.verdict
        link = f"[{claim.notebook}]({notebook_directory}{notebooks.get(claim.notebook, '')})"
        lines.append(f"| {claim.claim} | {claim.main} | {estimate.replace(' ', NO_BREAK)} | {verdict} | {link} |")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in count_verdicts(scorecard).items())
    return "\n".join([*lines, "", f"Of all {len(scorecard)} claims: {counts}."])


def count_verdicts(scorecard: pd.DataFrame) -> pd.Series:
    return scorecard.verdict.value_counts().reindex(VERDICTS, fill_value=0)
