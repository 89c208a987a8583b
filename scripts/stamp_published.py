"""Puts results/stored back in use after an edit to cotlab's core that changes no number: `make check-stored`.

It checks the reference values of every metric and reward, and then retrains one published run of each preset.
"""

import os
from tempfile import TemporaryDirectory

import pandas as pd
from reference_values import COMPUTATIONS, assert_matches_reference

from cotlab.presets import PILOT_SEED
from cotlab.storage.files import PROJECT_DIRECTORY, write_json
from cotlab.storage.records import CODE_HASH, STAMP_FILE, Store, get_library_versions
from cotlab.study import Study
from cotlab.study.stored import read_record
from cotlab.training.reuse import get_published_key
from cotlab.training.spec import Run

DIRECTORY = PROJECT_DIRECTORY / "results" / "stored"
RUNS = {"pocket": ("chain_sum", 0), "small": ("products", PILOT_SEED)}
STEP_COUNT = 2  # later steps amplify the rounding differences between processors
QUESTION_COUNT = 40  # the first of the published run's
MIN_SAME_COMPLETIONS = 0.95  # another processor's rounding changes an unlikely token now and then
TOLERANCE = {"atol": 2e-3, "rtol": 1e-2}


def assert_retraining_matches(preset: str) -> None:
    """Compare the evaluation before RL, and the log of the first steps."""
    study, (task_name, seed) = Study.of("stamp", preset=preset, stored="ignore"), RUNS[preset]
    run = Run(study.task(task_name), seed, study.settings.but(steps=STEP_COUNT, eval_questions=QUESTION_COUNT))
    path = Store(DIRECTORY, DIRECTORY).get_published_path(get_published_key(run))
    assert path is not None
    published, results = read_record(path).tables, study.train([run])
    columns = ["step", "completion", "accuracy", "cir", "sr", "sr_strict", "length"]
    actual, expected = (traces[columns].head(QUESTION_COUNT) for traces in (results.traces, published["traces"]))
    is_same = actual.completion == expected.completion
    assert is_same.mean() >= MIN_SAME_COMPLETIONS, f"only {is_same.mean():.0%} of {preset}'s completions are the same"
    pd.testing.assert_frame_equal(actual[is_same], expected[is_same], obj=f"{preset} evaluation", **TOLERANCE)
    columns = ["accuracy", "reward/outcome", "reward/formatting", "grad_norm"]
    pd.testing.assert_frame_equal(
        results.log[columns], published["log"][columns].head(STEP_COUNT), obj=f"{preset} log", **TOLERANCE
    )


if __name__ == "__main__":
    with TemporaryDirectory() as workspace:
        os.environ["COTLAB_HOME"] = workspace
        for compute in COMPUTATIONS:
            assert_matches_reference(compute())
        for preset_name in RUNS:
            assert_retraining_matches(preset_name)
    write_json(DIRECTORY / STAMP_FILE, {"code_hash": CODE_HASH, "libraries": get_library_versions()})
    print("All values match, so the published runs are in use again.")
