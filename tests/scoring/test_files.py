"""A user's traces, in every form that `score` and `view` take."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from helpers import QUESTION, REASONING, ROW, ParsedPage

import cotlab
from cotlab.cli import main
from cotlab.formats import get_system_prompt

pytestmark = pytest.mark.filterwarnings("ignore:p_answer")

ROWS = [{"question": QUESTION, "reasoning": REASONING + ';"', "answer": a} for a in ("007", "1.50", "NA", "5")]


def as_csv(rows, delimiter=","):
    return pd.DataFrame(rows).to_csv(index=False, sep=delimiter)


TEXTS = {
    "a.jsonl": "\n\n".join(map(json.dumps, ROWS)).replace('"1.50"', "1.50"),
    "a.json": json.dumps(ROWS, indent=1).replace('"1.50"', "1.50"),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": "\n" + as_csv(ROWS) + ",,\n\n",
    "b.CSV": as_csv([{f" {key.title()}": value for key, value in row.items()} for row in ROWS], ";"),
    "a.tsv": as_csv(ROWS, "\t"),
}


@pytest.mark.parametrize("name", [*TEXTS, "a.parquet", "Dataset"])
def test_all_file_formats_give_same_scores(name, pocket, tmp_path):
    source = Dataset.from_list(ROWS) if name == "Dataset" else tmp_path / name
    if name in TEXTS:
        source.write_text(TEXTS[name], encoding="utf-8-sig", newline="\r\n")
    elif name == "a.parquet":
        pd.DataFrame(ROWS).to_parquet(source)
    columns = ["reasoning", "answer", "status", "cir"]
    pd.testing.assert_frame_equal(cotlab.score(source, pocket)[columns], cotlab.score(ROWS, pocket)[columns])


def test_messages_score_same_as_text(pocket):
    turns = [{"role": "system", "content": get_system_prompt()}, {"role": "user", "content": QUESTION}]
    reply = [{"role": "assistant", "content": "<think>" + ROW["completion"]}]
    rows = [
        ROW,
        {"messages": turns + reply},
        {"messages": json.dumps(turns + reply)},
        {"prompt": turns, "completion": reply},
        {"prompt": pocket.prompt(QUESTION).removesuffix("<think>"), "completion": reply[0]["content"]},
        {"prompt": f"system\n{get_system_prompt()}\nuser\n{QUESTION}\nassistant\n", "completion": reply[0]["content"]},
    ]
    np.testing.assert_allclose(cotlab.score(rows, pocket).cir, cotlab.score([ROW], pocket).cir[0], atol=1e-5)


def test_column_mapping_and_summary_of_exclusions(pocket, capsys):
    rows = [{"Problem": q, "reply": ROW["completion"], "answer": "5"} for q in (QUESTION, "1 " * 999, QUESTION + " ")]
    columns = {"question": "problem", "completion": "reply", "gold": "answer"}
    table = cotlab.score([*rows, {"Problem": "q"}], pocket, "cir,cros", columns=columns)
    assert table.cir.notna().tolist() == [True, False, True, False] and table.correct[0] == 1
    printed = capsys.readouterr().err
    assert printed.strip() == table.attrs["summary"]
    assert "3 of 4 rows could be read" in printed and "(row 4): no column `reply`" in printed
    assert re.search(
        r"cir: mean \S+ \[\S+, \S+\] over 2 rows \(base e, product.*\n.*\(row 2\): \d+ tokens exceed", printed
    )
    with pytest.raises(ValueError, match="Did you mean 'question'"):
        cotlab.score(rows, pocket, columns={"questoin": "Problem"})


def test_csv_output_escapes_formulas(tmp_path):
    traces, out = tmp_path / "traces.jsonl", tmp_path / "out.csv"
    traces.write_text(json.dumps(ROW | {"=cmd": "\t@x", "list": ["=1"], "n": -3}))
    main(["score", str(traces), "--model", "pocket", "--out", str(out)])
    with out.open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["'=cmd"], row["list"], row["n"]) == ("'\t@x", '["=1"]', "-3")
    with pytest.raises(SystemExit, match="No row"):
        main(["score", str(traces), "--model", "pocket", "--out", str(out), "--columns", "question=absent"])
    assert "=cmd" in out.read_text()


def test_viewer_escapes_text(pocket):
    nasty = '</pre><script>alert(1)</script><img src=x onerror="y"> $a$ &amp; 😀'
    rows = [{"question": nasty, "reasoning": nasty + "\u202e", "answer": nasty}, {"question": "q", "completion": nasty}]
    page = ParsedPage(cotlab.view(rows, pocket)._repr_html_())
    assert page.tags == {"div", "pre", "span", "b"}
    assert page.text.count(nasty) == 4 and "\\u202e" in page.text and "Not read: no answer is marked" in page.text


def test_viewer_pairs_questions_and_matches_cir_curve(pocket, tmp_path):
    before, after, out = tmp_path / "before.jsonl", tmp_path / "after.jsonl", tmp_path / "view.html"
    before.write_text("\n".join(map(json.dumps, [ROW | {"question": "alone"}, ROW | {"gold": 5}])))
    after.write_text(json.dumps({"question": QUESTION, "reasoning": "", "answer": "6", "gold": 5}))
    main(
        ["view", str(before), "--model", "pocket", "--after", str(after), "--after-model", "pocket", "--out", str(out)]
    )
    page, scores = ParsedPage(out.read_text("utf-8")), cotlab.score([ROW], pocket).iloc[0]
    for shown in (
        "answer is correct",
        "answer is wrong",
        f"CIR {scores.cir:.3f}",
        "With the question: 5",
        "CANNOT TELL",
    ):
        assert shown in page.text
    assert "alone" not in page.text and len(page.tooltips) == len(pocket.encode(REASONING))
    assert page.tooltips[-1].endswith(f"to {scores.p_answer:.3g}")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_output_round_trips(name, tmp_path):
    rows = [
        {"question": QUESTION, "reasoning": "- a\r\nb\nso 7 - 2 = 5", "answer": "5", "x": 1.234567890123456e-12},
        {"question": "=" + QUESTION, "completion": "'=1\r\n</think>\n<answer>-5</answer>", "gold": "-5", "x": 0.1},
        {"question": QUESTION, "completion": "4 + 3 = 7\nThe answer is 5.", "x": 1.0},
        {"messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "<think>a</think>5"}]},
    ]
    first = cotlab.score(rows, "pocket", out=tmp_path / name)
    again = cotlab.score(tmp_path / name, "pocket")
    columns = ["reasoning", "answer", "status", "correct", "cir", "p_answer"]
    pd.testing.assert_frame_equal(again[columns], first[columns])
    assert (first.status == "ok").all() and float(again.x[0]) == rows[0]["x"] and list(again) == list(first)


def test_oversized_value_affects_only_its_row(tmp_path):
    lines = [
        json.dumps(ROW | {"id": 0}).replace(": 0", ": " + "7" * 5000),
        json.dumps(ROW | {"completion": "a " * 10**6}),
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    table = cotlab.score(tmp_path / "a.jsonl", "pocket")
    assert table.status.tolist() == ["ok", "a text has 2,000,000 characters, and the limit is 500,000"]
