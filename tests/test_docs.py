"""The manual's examples, as they are printed."""

import re
import shlex
import shutil
from dataclasses import replace
from string import Template

import api_page
import papermill
import pytest
import results_page
from helpers import DATA, ROOT, SMOL, assert_links_resolve, create_run, read_python_blocks, train_runs

import cotlab
from cotlab.cli import main
from cotlab.presets import Preset
from cotlab.rewards import OUTCOME, CIRReward
from cotlab.training.grpo import LOG_COLUMNS

PAGES = [ROOT / "docs" / name for name in ("tutorial.md", "training.md", "scoring.md", "rewards.md", "runs.md")]
RELEASED_PAGES = sorted((DATA / "release_0_3").glob("*.md"))  # the Python examples at commit 3b882a6


@pytest.mark.filterwarnings("ignore:p_answer")
@pytest.mark.parametrize("path", PAGES + RELEASED_PAGES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_python_examples_run(path, home, server, monkeypatch):
    (home / "examples").symlink_to(ROOT / "examples")
    (home / "results").symlink_to((DATA / "format_2" if path in RELEASED_PAGES else ROOT) / "results")
    shutil.copytree(DATA / "format_2" / "stored_runs", home / "runs")
    monkeypatch.chdir(home)
    namespace = {"__name__": "__main__"}
    for block in read_python_blocks(path):
        if "GRPOTrainer" not in block or path in RELEASED_PAGES:  # today's has its own test
            exec(block, namespace)  # noqa: S102  (our own manual)
    assert len(namespace) > 2
    if path.name == "tutorial.md":
        changes = cotlab.compare(namespace["before"], namespace["after"]).set_index("metric")
        assert changes.low["sr"] > 0 and (home / "adapter" / "adapter_config.json").exists()


def test_released_template_notebook_runs_unchanged(home):
    path = DATA / "release_0_3" / "your_own_reward.ipynb"
    papermill.execute_notebook(path, home / "out.ipynb", {"preset": "smoke"}, progress_bar=False)
    assert (home / "results" / "smoke" / "13_your_own_reward" / "manifest.json").exists()


def list_commands(page):
    """The lines of its code blocks that call cotlab, with the variables that those blocks set."""
    variables, commands = {}, []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M):
        for line in [] if language else block.splitlines():
            if re.match(r"[A-Z]+=", line):
                variables |= dict(word.split("=") for word in line.split())
            elif line.startswith("cotlab "):
                commands.append(shlex.split(Template(line).substitute(variables), comments=True)[1:])
    return commands


@pytest.mark.parametrize("pages", [["README.md", "docs/scoring.md"], ["docs/scaling.md", "docs/models.md"]], ids=str)
def test_documented_commands_run(pages, home, server, monkeypatch, capsys):
    """The scripted server stands in for the one that the manual starts."""
    (home / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(home)
    for command in dict.fromkeys(tuple(command) for page in pages for command in list_commands(page)):
        main(command)
        printed = capsys.readouterr().out
        if "--out" in command:
            assert (home / command[command.index("--out") + 1]).stat().st_size > 0
        else:
            assert "GPU-hours" in printed if "--plan" in command else "failed its check" in printed


def test_results_page_and_readme_match_scorecards():
    page = (ROOT / "docs" / "results.md").read_text("utf-8")
    assert page == results_page.render_page(ROOT), "Run `make refresh`."
    readme = (ROOT / "README.md").read_text("utf-8")
    assert results_page.FINDINGS.search(readme) and readme == results_page.render_readme(ROOT), "Run `make refresh`."


def test_example_traces_match_model_tokenization(smol):
    scores = cotlab.score(ROOT / "examples" / "traces.jsonl", SMOL, "length", quiet=True)
    assert (scores.status == "ok").all()
    assert list(scores.prompt) == [smol.prompt(question) for question in scores.question]
    assert list(scores.completion) == [smol.decode(tokens) for tokens in scores.completion_ids]


def test_links_resolve():
    assert_links_resolve(ROOT)


def test_api_page_is_current_and_complete():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert page == api_page.render_page(), "Run `make api`."
    assert all(f"### `cotlab.{name}`" in page for name in cotlab.__all__)
    assert all(f"- **{name}** –" in page for name in Preset.model_fields)

    run = replace(create_run(metrics=[]), rewards=(*OUTCOME, (CIRReward(), 1.0)), condition="cir")
    keys = [*train_runs([run]).log.drop(columns=[*run.labels, "run"]), *LOG_COLUMNS.values()]
    assert all(f"`{re.sub('/.*', '/NAME', key)}`" in page.partition("## Logged keys")[2] for key in keys)
