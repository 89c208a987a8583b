import re
import runpy
from dataclasses import dataclass, replace

import cloudpickle
import pandas as pd
import pytest
from helpers import KEY, SMOL
from matplotlib.figure import Figure

from cotlab.metrics.context import DEFAULT_VERIFIER
from cotlab.presets import PRESETS
from cotlab.rollouts import generate_rollouts
from cotlab.study import Study
from cotlab.study.output import find_results
from cotlab.study.parameters import convert_value
from cotlab.study.policies import Policy
from cotlab.tasks import POCKET_TASKS
from cotlab.training.spec import Run


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("[2,8]", list[int], [2, 8]),
        ("2, 8", list[int], [2, 8]),
        (2, list[int], [2]),
        ("[]", list[str], []),
        ("['gcd', \"lcm\"]", list[str], ["gcd", "lcm"]),
        ("false", bool, False),
        ("1e-6", float, 1e-6),
    ],
)
def test_convert_command_line_value(text, kind, value):
    assert convert_value("name", text, kind) == value


def create_study(**parameters):
    return Study.of("01_rlvr_sweep", **parameters)


def test_script_parameters_are_annotated_plain_globals(home):
    lines = [
        'preset: str = "smoke"',
        'sizes: list[int] = "2,8"',
        "table: pd.DataFrame = pd.DataFrame()",
        'study = Study("mine", globals())',
    ]
    (home / "script.py").write_text("\n".join(lines))
    names = runpy.run_path(str(home / "script.py"), {"Study": Study, "pd": pd})
    assert names["study"].parameters == {"preset": "smoke", "sizes": [2, 8]}


def test_invalid_parameter_raises():
    with pytest.raises(ValueError, match="'steps' cannot be 'many'"):
        convert_value("steps", "many", int)
    with pytest.raises(ValueError, match="steps"):
        create_study(preset="smoke", steps=0)
    with pytest.raises(ValueError, match="Did you mean 'pocket'"):
        create_study(preset="poket")
    with pytest.raises(ValueError, match="Did you mean 'chain_sum'"):
        create_study(preset="smoke").task("chainsum")


def test_changing_model_replaces_inherited_pocket_verifier():
    settings = create_study(preset="pocket").settings.but(model=SMOL)
    assert settings.verifier == create_study(preset="pocket", model=SMOL).settings.verifier == DEFAULT_VERIFIER
    with pytest.raises(ValueError, match="pocket verifier cannot read"):
        create_study(preset="smoke").train([Run(POCKET_TASKS["gcd"], 0, settings.but(verifier="pocket-verifier-a"))])


def test_annotated_global_that_is_not_parameter_is_ignored():
    cells = [
        'preset: str = "smoke"\nbonus: float = 1',
        "table: pd.DataFrame = pd.DataFrame()\nlabel: str = 'x'\nsteps: int = 3",
    ]
    namespace = {
        "In": cells,
        "pd": pd,
        "preset": "smoke",
        "bonus": 1,
        "table": pd.DataFrame(),
        "label": "x",
        "steps": 3,
    }
    assert Study("mine", namespace).parameters == {"preset": "smoke", "bonus": 1.0, "steps": 3}


def test_failed_run_gives_nan_rows_and_raises_at_manifest(home):
    def broken(group):
        raise ZeroDivisionError("my reward")

    study = Study.of("01_rlvr_sweep", preset="smoke")
    good = Run(POCKET_TASKS["gcd"], 0, study.settings)
    runs = [replace(good, rewards=((broken, 1),), condition="broken"), good]
    results = study.train(runs)
    metrics, rows = study.save_runs(results).groupby("condition"), results.traces.groupby("condition").tail(1)
    assert re.search(r"Not read: the run failed.*CIR \d", study.view(rows, rows.condition)._repr_html_(), re.S)
    assert metrics.size().tolist() == [20, 20] and metrics.value.count()["outcome"] == 20
    assert set(metrics.get_group("broken").dropna().metric) == {"constant_accuracy"}  # which needs only the questions
    assert pd.read_csv(study.results / "runs.csv").is_learned.isna().tolist() == [True, False]
    assert pd.read_csv(study.results / "runs.csv").failure[0] == "ZeroDivisionError: my reward"
    assert "my reward" in (study.results / "unmeasured.csv").read_text()
    with pytest.raises(RuntimeError, match=r"gcd \(broken, grpo, seed 0\): ZeroDivisionError"):
        study.save_manifest()
    assert "my reward" in (study.results / "manifest.json").read_text()


def test_failed_evaluation_gives_nan_rows_and_resumes(home, monkeypatch):
    batch_sizes = []

    def fail_once(lm, problems, *arguments, **options):
        batch_sizes.append(len(problems))
        if len(batch_sizes) == 2:
            raise MemoryError("out of memory")
        return generate_rollouts(lm, problems, *arguments, **options)

    monkeypatch.setattr("cotlab.evaluation.generate_rollouts", fail_once)
    monkeypatch.setattr("cotlab.evaluation.CPU_CHUNK_ROWS", 4)
    study = Study.of("08_cros_training", preset="smoke")
    policies, problems = Policy.named(["first=pocket"], study.settings), study.task("gcd").eval(2) * 3

    failed = study.evaluate(policies, problems)
    assert len(failed) == 6 and failed.accuracy.isna().all()
    assert set(failed.accuracy_reason) == {"the evaluation failed: MemoryError: out of memory"}
    with pytest.raises(RuntimeError, match="evaluation of first"):
        study.save_manifest()

    resumed = Study.of("08_cros_training", preset="smoke").evaluate(policies, problems)
    assert batch_sizes == [4, 2, 2] and resumed.accuracy.notna().all()


@pytest.mark.parametrize("preset", PRESETS)
def test_comparison_tasks_are_subset_of_tasks(preset):
    assert set(PRESETS[preset].comparison_tasks) <= set(PRESETS[preset].tasks)


def test_output_directory_depends_on_changed_parameters(home):
    def get_directory(**parameters):
        return str(create_study(preset="smoke", **parameters).results.parent.relative_to(home / "results"))

    assert (
        get_directory()
        == get_directory(steps=2, seeds="0", workers=1, algorithm="grpo", report_to="tensorboard")
        == "smoke"
    )
    assert get_directory(steps="10", seeds="1,2") == "custom/smoke,seeds=1+2,steps=10"
    assert get_directory(algorithm="dr_grpo") == "custom/smoke,algorithm=dr_grpo"
    assert get_directory(grpo='{"beta": 0.1}') == get_directory(kl_weight=0.1) == "custom/smoke,kl_weight=0.1"
    assert len({get_directory(own=text) for text in ("../a", "..-a", "x" * 300, "x" * 301)}) == 4
    assert get_directory(own="../../a").count("/") == 1


def test_published_directory_is_never_written_and_local_results_take_precedence(home):
    create_study(preset="smoke").save_manifest()
    (home / "results" / "smoke" / "PUBLISHED").touch()
    published = {path: path.read_bytes() for path in home.glob("results/smoke/*/*")}
    local = create_study(preset="smoke")
    local.save_table("a", pd.DataFrame({"x": [1]}))
    local.save_figure("plot", Figure(figsize=(2, 1)))
    assert find_results("smoke") == {"01_rlvr_sweep": home / "results" / "smoke" / "01_rlvr_sweep"}
    local.save_manifest()
    assert find_results("smoke") == {"01_rlvr_sweep": home / "results" / "custom" / "smoke" / "01_rlvr_sweep"}
    assert {path: path.read_bytes() for path in home.glob("results/smoke/*/*")} == published
    assert not (home / "paper_figures" / "smoke").exists()

    create_study(preset="smoke").save_table("a", pd.DataFrame({"x": [2]}))
    assert not (local.results / "manifest.json").exists()  # the directory now mixes two executions


def test_saved_files_have_no_formula_and_no_repr(home):
    @dataclass
    class Client:
        api_key: str

    saved = create_study(preset="smoke", client=[Client(KEY)])
    saved.save_table("a", pd.DataFrame({"text": ["=cmd()"], "value": [-1.5]}))
    saved.save_manifest(extra=Client(KEY))
    assert (saved.results / "a.csv").read_text() == "text,value\n'=cmd(),-1.5\n"
    assert KEY not in str(saved.results) + (saved.results / "manifest.json").read_text()


def test_pickled_study_keeps_parameters_only():
    copy = cloudpickle.loads(cloudpickle.dumps(create_study(preset="smoke", steps=3)))
    assert copy.settings.steps == 3 and not hasattr(copy, "runner")


def execute_cells(*cells):
    """Return the namespace of a notebook in which these cells were executed."""
    namespace = {"In": list(cells)}
    for cell in cells:
        exec(cell, namespace)  # noqa: S102  (our own cells)
    return namespace


@pytest.mark.parametrize("line", ["step = 4", "learning_rte = 1e-3", "learning_rte: float = 1e-3"])
def test_near_miss_of_setting_is_refused(line):
    with pytest.raises(ValueError, match="Did you mean"):
        Study("mine", execute_cells(f'preset = "smoke"\n{line}'))


def test_deleted_parameter_is_not_in_force():
    cell = 'preset = "smoke"\nseed: int = 3'
    assert Study("mine", execute_cells(f"{cell}\nsteps: int = 7")).settings.steps == 7
    study = Study("mine", execute_cells(f"{cell}\nsteps: int = 7", cell))
    assert study.settings.steps == Study.of("mine", preset="smoke").settings.steps


def test_train_accepts_one_run():
    study = Study.of("mine", preset="smoke", steps=1, metrics=[], workers=1)
    assert len(study.train(Run(study.task("gcd"), 0, study.settings)).runs) == 1
