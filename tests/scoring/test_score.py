import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import QUESTION, REASONING, ROW, SMOL, ScriptedChat, read_cases, verify_last_step

import cotlab
from cotlab import evaluation
from cotlab.cli import main
from cotlab.formats import get_system_prompt
from cotlab.metrics.base import Metric
from cotlab.model_files import locate
from cotlab.scoring import api

pytestmark = pytest.mark.filterwarnings("ignore:p_answer")


def test_malformed_completions_keep_their_rows():
    rows = read_cases("awkward_outputs.jsonl")
    table = cotlab.score(rows, "pocket")
    assert (table.status == "ok").tolist() == table.cir.notna().tolist() == [row["expect_readable"] for row in rows]
    assert table.answer.fillna("").tolist() == [row["expect_answer"] or "" for row in rows]
    assert (table.cir_reason != "").tolist() == table.cir.isna().tolist()
    assert table.completion.tolist() == [row["completion"] for row in rows]


def test_all_row_forms_give_same_scores(pocket):
    rows = [
        ROW,
        {"question": QUESTION, "reasoning": REASONING, "answer": 5},
        {"prompt": pocket.prompt(QUESTION), "completion": ROW["completion"]},
        {"input": f"system\n{get_system_prompt()}\nuser\n{QUESTION}\nassistant\n<think>", "output": ROW["completion"]},
    ]
    table = cotlab.score(rows, "pocket", ["cir", "sr", "cros"])
    assert table.cir[0] > 0.01
    np.testing.assert_allclose(
        table[["cir", "p_answer", "cros"]], [table.loc[0, ["cir", "p_answer", "cros"]].tolist()] * 4, atol=1e-4
    )
    np.testing.assert_array_equal(table.sr_strict, [1, 1, np.nan, 1])
    assert "question" in table.sr_reason[2]


def test_all_model_forms_give_same_scores(pocket):
    forms = ["pocket", locate("pocket"), pocket.model, (pocket.model, pocket.tokenizer)]
    assert len({cotlab.score([ROW], model).cir[0] for model in forms}) == 1


def test_input_columns_and_index_are_preserved():
    given = pd.DataFrame([ROW | {"answer": "6", "status": "draft", "id": "007", "gold": "5"}], index=["x"])
    row = cotlab.score(given, "pocket").loc["x"]
    assert (row.answer, row.input_answer, row.status, row.input_status) == ("5", "6", "ok", "draft")
    assert (row.id, row.correct) == ("007", 1)


def test_jsonl_with_bom_crlf_and_malformed_lines(tmp_path):
    lines = [
        json.dumps(ROW),
        "",
        '{"question": "a\u2028b", "reasoning": "r", "answer": 1.50}',
        "[1]",
        '{"quest": 1}',
        '{"question": "cu',
    ]
    path = tmp_path / "traces.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    table = cotlab.score(path, "pocket")
    assert table.answer[:2].tolist() == ["5", "1.50"]
    assert table.cir.notna().tolist() == [True, True, False, False, False]
    for status, cause in zip(
        table.status[2:], ["line 4 is not a JSON object", "no `completion`", "line 6 is not JSON"]
    ):
        assert cause in status


def test_malformed_line_does_not_round_other_rows(tmp_path):
    path = tmp_path / "traces.jsonl"
    path.write_text(json.dumps(ROW | {"id": 2**60 + 1}) + "\n" + json.dumps(ROW | {"note": "\ud83d"}))
    table = cotlab.score(path, "pocket")
    assert str(table.id[0]) == str(2**60 + 1)
    assert table.status.tolist() == ["ok", "line 2 has an unpaired Unicode surrogate"]


@pytest.mark.parametrize("rows", [[], [{"question": "q", "completion": "never ends"}]])
def test_empty_input_gives_nan_without_error(rows):
    table = cotlab.score(rows, "pocket", ["cir", "sr", "cros"])
    assert len(table) == len(rows)
    assert table[["cir", "p_answer", "sr", "sr_strict", "cros"]].isna().all(axis=None)


def test_invalid_request_fails_before_loading_model():
    with pytest.raises(ValueError, match="'cirr'"):
        cotlab.score([ROW], "./no-such-model", ["cirr"])
    with pytest.raises(ValueError, match="needs a verifier"):
        cotlab.score([ROW], "./no-such-model", ["sr"])


def test_low_p_answer_is_included_and_reported():
    with pytest.warns(UserWarning, match="1 of 2 rows.*per_token"):
        table = cotlab.score([ROW, {"question": QUESTION, "reasoning": REASONING, "answer": "banana"}], "pocket")
    assert f"cir: mean {table.cir.mean():.3f}" in table.attrs["summary"]
    assert "1 included in the mean (row 2)" in table.attrs["summary"]
    assert f"Without them: mean {table.cir[0]:.3f}" in table.attrs["summary"]


def test_unanswered_row_is_wrong_in_score_as_in_evaluate_and_exclusions_are_counted():
    sampled = cotlab.evaluate("pocket", task="count_bits", n=12, max_tokens=30, quiet=True)
    assert 0 < (sampled.status != "ok").sum() < 12
    rows = [*sampled[["question", "completion", "gold"]].to_dict("records"), {"gold": "1"}]
    table = cotlab.score(rows, "pocket", quiet=True)
    assert table.correct[:12].equals(sampled.correct) and np.isnan(table.correct[12])
    assert f"{(sampled.status != 'ok').sum()} with no answer count as wrong" in table.attrs["summary"]
    assert "1 not graded" in table.attrs["summary"]


def test_cir_interval_is_clipped_at_zero():
    vague = {"question": QUESTION.replace("4", "6"), "completion": "Let me think about it.</think>\n<answer>7</answer>"}
    table = cotlab.score([ROW, vague], "pocket", quiet=True)
    assert f"cir: mean {table.cir.mean():.3f} [0.000, " in table.attrs["summary"]


def test_score_command_with_pretrained_model(tmp_path):
    traces, out = tmp_path / "traces.jsonl", tmp_path / "scores.csv"
    rows = [ROW, {"question": "Negate 3.", "reasoning": "=1+1", "answer": "-3"}]
    traces.write_text("\n".join(map(json.dumps, rows)))
    main(["score", str(traces), "--model", SMOL, "--metrics", "cir,cros", "--out", str(out)])
    table = pd.read_csv(out, dtype={"answer": str})
    assert table.cir.between(0, np.log(2), inclusive="neither").all()
    assert table.cros.notna().tolist() == [True, False]
    assert (table.reasoning[1], table.answer[1]) == ("'=1+1", "-3")
    with pytest.raises(SystemExit, match="overwrite"):
        main(["score", str(traces), "--model", SMOL, "--out", str(traces)])


def test_imports_of_torch_and_trl_are_lazy():
    code = "import sys, cotlab.cli, cotlab.lab, cotlab.figures; cotlab.compare; assert 'torch' not in sys.modules;"
    subprocess.run([sys.executable, "-c", code + "cotlab.score; assert 'trl' not in sys.modules"], check=True)


@pytest.mark.parametrize("model", [None, "openai:some-model"])
def test_metrics_without_weights_work_and_cir_raises(model):
    reply = {"role": "assistant", "reasoning_content": REASONING, "content": "5"}
    rows = [
        ROW,
        {"messages": [{"role": "user", "content": QUESTION}, reply]},
        {"prompt": QUESTION, "completion": ROW["completion"]},
    ]
    table = cotlab.score(rows, model, "sr,sr_minus,concrete_steps", verifier=ScriptedChat(verify_last_step))
    assert (table[["sr", "sr_minus", "concrete_steps"]] == 1).all(axis=None)
    with pytest.raises(ValueError, match=r"cir needs the weights.*need none: sr, sr_strict"):
        cotlab.score(rows, model)


def test_score_shows_progress_and_resumes(home, monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "CPU_CHUNK_ROWS", 1)
    monkeypatch.setattr(evaluation, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(api, "CACHE_DELAY", 0)
    rows = [{"question": QUESTION, "reasoning": "1 " * n, "answer": "5"} for n in (999, 1, 2, 3, 4)]
    measured, measure = [], Metric.compute

    def counted(self, chunk, models):
        measured.extend(chunk)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(self, chunk, models)

    monkeypatch.setattr(Metric, "compute", counted)
    with pytest.raises(KeyboardInterrupt):
        cotlab.score(rows, "pocket")
    assert "2/5" in capsys.readouterr().err
    resumed = cotlab.score(rows, "pocket")
    assert len(measured) == 3 + 3
    next(home.glob("runs/evaluations/*/*.parquet")).write_text("{")
    pd.testing.assert_frame_equal(resumed, cotlab.score(rows, "pocket"))
    assert resumed.cir.equals(cotlab.score(rows, cotlab.models.load("pocket")).cir)
    assert not resumed.cir.equals(cotlab.score(rows, "pocket", cir_variant={"base": "2"}).cir)
    assert not resumed.cir.equals(cotlab.score(rows, "pocket-verifier-a").cir)


def test_unwritable_output_fails_before_loading_model(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to"):
        cotlab.score([ROW], "./no-such-model", out=tmp_path / "file" / "out.csv")


def test_keyboard_interrupt_prints_one_line(monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("cotlab.scoring.api.score", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(["score", "traces.jsonl"])
    assert len(capsys.readouterr().err.splitlines()) == 1
