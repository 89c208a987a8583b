"""What format 1 (commit fe06074) and format 2 (commit 3b882a6) stored opens whole."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, create_run, train_runs

import cotlab
from cotlab import stats
from cotlab.chat_api import OpenAIChat
from cotlab.cli import main
from cotlab.spending import get_total_spent
from cotlab.storage.files import FORMAT_VERSION, read_json
from cotlab.study.stored import read_record
from cotlab.training.runs import open_run


@pytest.fixture(params=["format_1", "format_2"])
def directory(request, home):
    shutil.copytree(DATA / request.param / "stored_runs", home / "runs")
    shutil.copytree(DATA / request.param / "results", home / "results")
    (directory,) = (home / "runs").glob("gcd-*")
    return directory


def test_legacy_run_opens_and_model_loads(directory, home):
    traces, log, about = open_run(directory)
    saved = pd.read_csv(home / "results" / "smoke" / "01_rlvr_sweep" / "metrics.csv")
    labelled = traces.assign(model="pocket", algorithm="grpo", task="gcd", condition="outcome", seed=0)
    pd.testing.assert_frame_equal(stats.summarize(labelled), saved, check_dtype=False, rtol=1e-4)
    assert log.step.tolist() == [1, 2] and about.run[0] == directory.name
    last = traces.query("step == 2")
    np.testing.assert_allclose(
        cotlab.score(last[["question", "completion"]], directory / "model").cir, last.cir, atol=1e-4
    )

    path = [*directory.glob("traces/*"), *directory.glob("traces.parquet")][0]
    path.unlink()
    with pytest.raises(ValueError, match=f"{path.name} is missing"):
        open_run(directory)


def test_legacy_run_is_listed_and_not_modified(directory, capsys):
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    main(["runs", "show", directory.name])
    assert "task: gcd" in capsys.readouterr().out
    new = train_runs([create_run("gcd", lora_rank=1, eval_questions=4, eval_every=1)]).traces
    assert new.completion.tolist() == open_run(directory)[0].completion.tolist()
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == before


def test_legacy_reply_cache_hits(directory):
    chat = OpenAIChat("m", base_url="http://127.0.0.1:9/v1")
    assert chat.cache.get_replies(["What is 2 + 2?"]) == {"What is 2 + 2?": "<answer>4</answer>"}


def test_manifest_opens(directory, home):
    assert read_json(home / "results" / "smoke" / "01_rlvr_sweep" / "manifest.json")["notebook"] == "01_rlvr_sweep"


@pytest.mark.parametrize("directory", ["format_2"], indirect=True)
def test_published_record_spending_and_scores_open(directory, home):
    record = read_record(next(home.glob("results/stored/gcd-*")))
    assert (
        record.tables["traces"].completion.equals(open_run(directory)[0].completion) and len(record.tables["log"]) == 2
    )
    assert get_total_spent() == 0.25
    scores = DATA / "format_2" / "scores.csv"
    assert cotlab.compare(scores, scores).set_index("metric").change["cir"] == 0


def test_newer_format_version_raises(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="newer cotlab"):
        read_json(tmp_path / "run.json")
