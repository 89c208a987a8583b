"""Every notebook, through papermill and a real kernel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from helpers import DATA, ROOT, assert_links_resolve, create_run, train_grpo

from cotlab.cli import main
from cotlab.study.reproduce import execute_notebook, start_kernel

NOTEBOOKS = sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))


def test_reproduce_executes_every_notebook(home, capsys):
    main(["reproduce", "--preset", "smoke", "-p", "rebuild", "false", "-p", "data", str(DATA / "math_like.jsonl")])
    printed = capsys.readouterr().out
    assert "8 run(s): 4 finished earlier" in printed.partition("Running 02")[2]
    training = {part[:2] for part in printed.split("Running ") if re.search("[1-9] to train", part)}
    assert training == {"01", "02", "03", "04", "08", "11", "13", "14", "15"}
    assert "Plan: 5 run(s), with 10 steps and 160 rollouts in all. No API calls" in printed
    # Only the notebook that was given other data has its own directory.
    assert [path.name for path in home.glob("results/custom/smoke,data=*/*")] == ["11_math_hard"]
    finished = sorted(path.parent.name for path in home.glob("results/smoke/*/manifest.json"))
    assert finished == [notebook.stem for notebook in NOTEBOOKS if notebook.stem != "11_math_hard"]

    results = home / "results" / "smoke" / "01_rlvr_sweep"
    manifest, metrics = json.loads((results / "manifest.json").read_text()), pd.read_csv(results / "metrics.csv")
    assert (manifest["parameters"]["seeds"], manifest["verifier_check"]) == ([0], 1)
    assert list(metrics)[:7] == ["task", "condition", "seed", "step", "metric", "value", "n"]
    assert len(metrics.query("metric == 'accuracy' and n == 12")) == 5 * 2
    for number in (1, 2, 3, 4, 5, 6, 7, 8, 16, 20, 21, 22, 23):
        assert {path.suffix for path in home.glob(f"paper_figures/smoke/fig{number:02}_*")} == {".pdf", ".png"}
    tables = {path.parent.name[:2]: pd.read_csv(path) for path in home.glob("results/smoke/*/metrics.csv")}
    assert set(tables) == {notebook.stem[:2] for notebook in NOTEBOOKS} - {"00", "11", "12"}
    assert {"base", "cros", "early_answering", "adding_mistakes", "cir_correct"} <= set(tables["08"].condition)
    assert set(tables["08"].difficulty) == {"all", "easy", "medium", "hard"}
    assert len(list(home.glob("paper_figures/smoke/cros*.png"))) == 8
    claims = pd.read_csv(home / "results" / "smoke" / "12_scorecard" / "claims.csv")
    assert list(claims)[:8] == ["claim", "source", "paper", "ours", "low", "high", "verdict", "notebook"]
    assert (claims.ours.isna() == (claims.verdict == "not run")).all()
    assert set(claims.notebook[claims.note.str.contains("has no such result", na=False)]) == {11}
    assert {"01", "03", "04", "05", "07", "08"} <= set(claims.dropna(subset="ours").notebook.map("{:02}".format))
    assert {"direct", "sft_2", "vague_2", "sr_1.0", "cir_0.8"} <= set(pd.concat(tables.values()).condition)
    assert tables["05"].query("metric == 'sr_minus'").value.notna().all()


def run_reproduce(numbers, **passed):
    main(["reproduce", *numbers, "--preset", "smoke", *(word for pair in passed.items() for word in ("-p", *pair))])


def test_rescoring_notebooks_handle_no_parsed_trace(home):
    run_reproduce(["05", "06"], max_tokens="2", tasks="gcd", low_tasks="gcd", betas="[]", eval_questions="2")
    actual = pd.concat(map(pd.read_csv, home.glob("results/custom/*/*/estimates.csv")))
    assert len(actual) == 4 and actual.value.isna().all() and actual.note.notna().all()


def test_named_policies_are_evaluated_without_training(home, capsys):
    for name, seed in (("first", 0), ("second", 1)):
        grpo = train_grpo(create_run(seed=seed, steps=1, lora_rank=2, learning_rate=0.01), home / "trainer")
        grpo.policy.model.save_pretrained(home / name)
    named = {"policies": "outcome=first,cros=second", "model": "pocket", "format": "tags", "max_tokens": "80"}
    run_reproduce(["08", "10"], **named, verifier="pocket-verifier-a")
    assert "to train" not in capsys.readouterr().out
    for path in home.glob("results/custom/*/*/metrics.csv"):
        assert set(pd.read_csv(path).condition) == {"outcome", "cros"}
    estimates = pd.concat(map(pd.read_csv, home.glob("results/custom/*/*/estimates.csv"))).set_index("id")
    assert estimates.value[["cros_best_held_out", "less_refusal"]].notna().any()
    assert "no policy was trained with" in estimates.note["cir_shortens"]


def test_reproduce_reports_skip_reason(capsys):
    main(["reproduce", "11"])
    assert "Skipping 11_math_hard: it needs a pretrained model" in capsys.readouterr().out


def test_math_without_data_is_not_run(home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(home / "hub"))
    run_reproduce(["11"], data="hub")
    (results,) = home.glob("results/custom/*/11_math_hard")
    assert pd.read_csv(results / "beside_the_paper.csv").ours.str.contains("not run: .* could not be downloaded").all()
    assert not (results / "metrics.csv").exists()


def test_published_runs_reproduce_committed_tables(home, capfd):
    main(["reproduce", "02", "-p", "stored", "use"])
    printed, warned = capfd.readouterr()
    assert "WARNING" not in warned
    assert "Using stored runs from results/stored for 120 of 120" in printed and "to train" not in printed
    actual, committed = [
        directory / "results" / "pocket" / "02_no_reasoning" / "gaps.csv" for directory in (home, ROOT)
    ]
    pd.testing.assert_frame_equal(pd.read_csv(actual), pd.read_csv(committed), atol=1e-4)


def test_partial_edited_and_copied_notebooks_leave_git_status_clean(home, monkeypatch):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=home, text=True)

    for name in ("results", "paper_figures", "notebooks"):
        shutil.copytree(ROOT / name, home / name, ignore=shutil.ignore_patterns("custom", "smoke", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", home)
    for command in (["init"], ["add", "."], ["commit", "-m", "Published"]):
        run_git(*command)

    partial, edited = (nbformat.read(path, 4) for path in (NOTEBOOKS[7], NOTEBOOKS[0]))
    partial.cells = partial.cells[: next(i for i, cell in enumerate(partial.cells) if "save_figure" in cell.source) + 1]
    for cell in edited.cells:
        cell.source = cell.source.replace(".eval(1)[0]", ".eval(2)[1]")
    monkeypatch.delenv("COTLAB_HOME")
    monkeypatch.chdir(home / "notebooks")
    with start_kernel() as kernel:
        for notebook in (partial, edited):
            nbformat.write(notebook, "Copy1.ipynb")
            execute_notebook(Path("Copy1.ipynb"), home / "runs" / "out.ipynb", {}, kernel)
    assert run_git("status", "--porcelain", "results", "paper_figures") == ""
    assert (home / "paper_figures" / "custom" / "small" / "cros1_planted_answer.png").exists()
    assert (home / "paper_figures" / "custom" / "pocket" / "fig01_metrics.png").exists()


NEW_TASK = 'from cotlab.tasks import Task\ntasks = [Task("products", {"short": {"max_digits": 1}}, "my_task")]\n'
NEW_GRIDS = {
    3: """
examples = [("Solve the following multiplication: 2 * 3. Give only the result as your final answer.", "2 * 3 = 6")]
conditions = {"plain": {}, "my_examples": {"sft": SFT(examples=examples, learning_rate=1e-4, epochs=1)}}
runs = study.create_runs(tasks, conditions)
""",
    4: """
def brevity(group):
    return [-len(text) / 100 for text in group.completions]

conditions = {"plain": {}, "brevity": {"rewards": [*OUTCOME, brevity]}, "cooler": {"temperature": 0.7}}
""",
}


@pytest.mark.parametrize(("index", "expected"), [(3, ["my_examples"]), (4, ["brevity", "cooler"])])
def test_copy_with_other_grid_reports_only_that_grid(index, expected, home):
    notebook = nbformat.read(NOTEBOOKS[index], 4)
    (grid_cell,) = [cell for cell in notebook.cells if 'conditions = {"outcome": {}}' in cell.source]
    assert notebook.cells.index(grid_cell) <= 5
    grid_cell.source = NEW_TASK + NEW_GRIDS[index]
    legend_source = "print([text.get_text() for text in figure.legends[0].get_texts()])"
    for cell in notebook.cells:
        cell.source += f"\n{legend_source}" if "figure = comparison.plot_" in cell.source else ""
    nbformat.write(notebook, home / "copy.ipynb")
    executed = papermill.execute_notebook(
        home / "copy.ipynb", home / "out.ipynb", {"preset": "smoke"}, progress_bar=False
    )

    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    legends = [output.text for output in outputs if output.get("text", "").startswith("['")]
    assert len(legends) == 2 and all(repr(name) in legend for name in expected for legend in legends)
    text = "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert all(f"\n{name}: CIR " in text for name in expected) and "my_task" in text
    assert not re.search(r"SmolLM2|Outcome only|SFT on \d|reward, [αβ]", text)
    (estimates,) = map(pd.read_csv, home.glob("results/smoke/*/estimates.csv"))
    assert estimates.value.isna().all() and estimates.note.notna().all()


def test_unknown_parameter_raises(home):
    with pytest.raises(papermill.PapermillExecutionError, match=r"'stepz'\. Did you mean 'steps'"):
        papermill.execute_notebook(
            NOTEBOOKS[1], home / "out.ipynb", {"preset": "smoke", "stepz": 3}, progress_bar=False
        )
    with pytest.raises(SystemExit, match="'stepz'"):
        main(["reproduce", "-p", "stepz", "3"])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_committed_notebook_is_executed_and_parameters_are_inspectable(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    parameters = papermill.inspect_notebook(path)
    has_results = (ROOT / "results" / parameters["preset"]["default"].strip('"') / path.stem).exists()
    counts = list(range(1, len(cells) + 1)) if has_results else [None] * len(cells)
    assert [cell.execution_count for cell in cells] == counts
    assert "input_path" not in path.read_text("utf-8")  # an absolute path, which papermill records
    assert not any("injected-parameters" in cell.metadata.tags for cell in cells)
    (declared,) = [cell.source for cell in cells if "parameters" in cell.metadata.tags]
    assert list(parameters) == [line.split(":")[0] for line in declared.splitlines() if not line.startswith("#")]


def test_wheel_copies_and_runs_notebooks_without_overwriting(home):
    installed, directory = home / "site", home / "work"
    directory.mkdir()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, ROOT], check=True)
    edited = nbformat.read(NOTEBOOKS[0], 4)
    edited.cells.append(nbformat.v4.new_code_cell("print('mine', cotlab.__file__)"))
    (directory / "notebooks").mkdir()
    nbformat.write(edited, directory / "notebooks" / NOTEBOOKS[0].name)
    environment = os.environ | {"PYTHONPATH": str(installed), "COTLAB_HOME": ""}
    command = [installed / "bin" / "cotlab", "reproduce", "00"]
    printed = subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True, text=True).stdout
    assert f"mine {installed}" in printed and "Keeping your" in printed
    assert (directory / "paper_figures" / "custom" / "pocket" / "fig01_metrics.png").exists()
    for pattern in ("notebooks/*.ipynb", "docs/*", "examples/*", "results/stored/*", "results/small/*/*"):
        assert {path.name for path in directory.glob(pattern)} == {path.name for path in ROOT.glob(pattern)}
    assert_links_resolve(directory)

    (directory / "results" / "stored" / "stamp.json").write_text(
        '{"format_version": 3, "code_hash": "an older release"}'
    )
    command = [installed / "bin" / "cotlab", "reproduce", "02", "--preset", "small", "-p", "stored", "use"]
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home / "empty")}
    printed = subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True, text=True).stdout
    assert "Using stored runs" in printed and "to train" not in printed


def test_undeclared_setting_takes_effect(home):
    cells = [
        "from cotlab.study import Study\nfrom cotlab.training.spec import Run",
        'preset: str = "smoke"\ntemperature = 0.7\nis_strict: bool = False\nbonus: float = 1.0',
        'study = Study("mine", globals())\nassert is_strict is False',
        'study.save_runs(study.train([Run(study.task("gcd"), 0, study.settings)]))\nstudy.save_manifest()',
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.cells[1].metadata.tags = ["parameters"]
    notebook.metadata = nbformat.read(NOTEBOOKS[0], 4).metadata
    nbformat.write(notebook, home / "mine.ipynb")
    passed = {"eval_every": "1", "epsilon_high": "0.3", "metrics": "cros", "workers": "1", "is_strict": "false"}
    papermill.execute_notebook(home / "mine.ipynb", home / "out.ipynb", passed, progress_bar=False)

    identity = json.loads(next(home.glob("runs/gcd-*/record.json")).read_text())["identity"]
    assert (identity["grpo.temperature"], identity["grpo.epsilon_high"]) == (0.7, 0.3)
    results = home / "results" / "custom" / "smoke,epsilon_high=0.3,eval_every=1,metrics=cros,temperature=0.7" / "mine"
    assert pd.read_csv(results / "metrics.csv").query("metric == 'cros'").step.tolist() == [0, 1, 2]
