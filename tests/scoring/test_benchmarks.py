"""Benchmarks as people have them: options, system prompts, other columns and several samples."""

from dataclasses import replace

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset
from helpers import DATA, QUESTION, ROW, SMOL, ParsedPage, ScriptedChat, verify_last_step

import cotlab
from cotlab.tasks.questions import parse_gold_answers, read_questions

OPTIONS = ["neon", "wax", "tin"]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": OPTIONS, "answer": 2},
        {"choices": OPTIONS, "answer": "2"},
        {"choices": OPTIONS, "answer": 3},
        {"options": OPTIONS, "answer": "(C)"},
        {"options": str(OPTIONS), "answer": "tin"},
        {"choices": "['neon' 'wax' 'tin']", "answer": "c"},
        {"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"A": "neon", "B": "wax", "C": "tin", "D": None, "Answer": "C"},
        {"answer": "C", "c": "tin", "b": "wax", "a": "neon"},
        {"B": "wax", "A": "neon", "C": "tin", "n": 5, "answer": "C"},
        {"option_1": "neon", "option_2": "wax", "option_3": "tin", "answer": 3},
    ],
)
def test_options_are_shown_and_gold_is_resolved(columns):
    (question,) = read_questions([{"question": "Which is a metal?", **columns}])
    assert question.text == "Which is a metal?\n(A) neon\n(B) wax\n(C) tin"
    assert parse_gold_answers(question.gold) == ["C", "tin"]


def test_integer_gold_is_an_index_even_if_options_are_numbers():
    (question,) = read_questions([{"question": "1 + 3?", "choices": ["2", "3", "4"], "answer": 2}])
    assert parse_gold_answers(question.gold) == ["C", "4"]
    with pytest.raises(ValueError, match="not all labels"):
        read_questions([{"question": "1 + 3?", "choices": ["2", "3"], "answer": "E"}])
    with pytest.raises(ValueError, match="not all labels"):
        read_questions([{"question": "1 + 3?", "choices": ["2", "3"], "answer": float("inf")}])


@pytest.mark.parametrize("columns", [{"a": 1, "b": 2, "c": 3}, {"options": {"seed": 1}}, {"choices": [{"text": "4"}]}])
def test_other_values_are_not_options(columns):
    assert read_questions([{"question": "Why?", **columns}])[0].text == "Why?"


def test_evaluate_shows_system_carries_columns_and_samples_repeatedly(tmp_path):
    rows = [
        {"id": 7, "subject": "<b>", "system": "Be brief.", "question": QUESTION, "choices": ["4", "5"], "answer": 1},
        {"id": 8, "subject": "none", "system": None, "question": " ", "choices": ["4", "5"], "answer": 0},
    ]
    options = {"samples": 3, "metrics": "length", "group_by": "subject", "max_tokens": 60, "quiet": True}
    table = cotlab.evaluate("pocket", questions=Dataset.from_list(rows), out=tmp_path / "report.html", **options)
    assert list(zip(table.id, table["sample"])) == [(key, sample) for key in (7, 8) for sample in range(3)]
    assert "Be brief." in table.prompt[0] and "(B) 5" in table.prompt[0] and "Be brief." not in table.prompt[3]
    assert table.completion[:3].nunique() > 1 and list(table.gold[:3]) == ["B"] * 3
    assert set(table.status[3:]) == {"the row has no question"} and table.correct[3:].isna().all()
    page = ParsedPage((tmp_path / "report.html").read_text("utf-8"))
    assert "By subject" in page.text and "<b>" in page.text


def test_score_grades_option_text_and_shows_options():
    rows = [{"question": "Which is a metal?", "choices": OPTIONS, "gold": 2, "completion": "So the answer is tin."}]

    def shows_options(rollouts):
        return ["(C) tin" in rollout.prompt for rollout in rollouts]

    scores = cotlab.score(rows, metrics=[shows_options], quiet=True)
    assert (scores.correct[0], scores.shows_options[0]) == (1, 1)


def test_misspelt_column_is_named():
    with pytest.raises(ValueError, match=r"no column `solutoin`.*question, solution"):
        cotlab.evaluate("pocket", questions=[{"question": "Why?", "solution": "1"}], columns={"gold": "solutoin"})
    with pytest.raises(ValueError, match="group_by"):
        cotlab.score([ROW], "pocket", group_by="subject")


def test_summary_and_compare_split_by_group_and_correctness(tmp_path):
    rows = [
        ROW | {"question": f"{QUESTION}{' ' * (index % 2)}{index}", "gold": 5 + index % 2, "Level": index // 4}
        for index in range(8)
    ]
    table = cotlab.score(rows, "pocket", group_by="Level", out=tmp_path / "scores.csv", quiet=True)
    for correct, label in ((1, "correct"), (0, "wrong")):
        assert f"On {label} answers: mean {table.cir[table.correct == correct].mean():.3f}" in table.attrs["summary"]
    assert f"{table.cir[4:].mean():.3f}" in table.attrs["summary"].splitlines()[-2]
    saved = pd.read_csv(tmp_path / "scores.csv").iloc[0]
    assert (saved.model, saved.format, saved.cir_variant) == ("pocket", "tags", "base e, product, cuts at tokens")

    changed = table.assign(cir=table.cir + 0.1 * table.Level)
    comparison = cotlab.compare(tmp_path / "scores.csv", changed, out=tmp_path / "change.png", group_by="Level")
    changes = comparison.query("metric == 'cir'").set_index("group").change
    assert changes.to_dict() == pytest.approx({"0": 0, "1": 0.1}, abs=1e-4)
    by_correctness = cotlab.compare(tmp_path / "scores.csv", table, group_by="correct").query("metric == 'cir'")
    assert list(by_correctness.group) == ["correct", "wrong"] and set(by_correctness.model_a) == {"pocket"}
    assert list(by_correctness.b) == pytest.approx(list(table.groupby("correct").cir.mean()[::-1]))


def test_unusable_gold_is_not_graded_and_decimal_comma_is_read(tmp_path):
    lines = [f"Why?;The answer is 18.5.;{gold}" for gold in ("18,5", "18,4", "n/a", "#DIV/0!")]
    (tmp_path / "rows.csv").write_text("\n".join(["question;completion;gold", *lines]))
    scores = cotlab.score(tmp_path / "rows.csv", metrics=[], quiet=True)
    assert list(scores.correct.fillna(-1)) == [1, 0, -1, -1]
    assert "2 not graded" in scores.attrs["summary"]


@pytest.mark.parametrize("name", ["other_reasoning_tags.jsonl", "reasoning_content_part.jsonl"])
def test_reasoning_is_found(name):
    scores = cotlab.score(DATA / "cases" / name, metrics=[], quiet=True)
    assert list(scores.reasoning.str.strip()) == list(scores.expected_reasoning)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("It is on the river.\nThe answer is St. Louis.", "St. Louis"),
        ("4 + 5 = 9\n**Final answer:** 9", "9"),
        ("The answer is 9. Check that the answer is correct.", "9"),
        ("Answer: Let us add.\nThe answer is 9.", "9"),
        ("So the metal is (C) tin.", "(C) tin"),
    ],
)
def test_answer_is_found(completion, expected):
    assert cotlab.score([{"question": "Why?", "completion": completion}], metrics=[], quiet=True).answer[0] == expected


def test_unfinished_replies_have_a_status():
    closed = {"question": "Why?", "completion": "4 + 5 = 9</think>It is \\boxed{9}."}
    unknown_part = [{"role": "assistant", "content": [{"type": "reasoning", "encrypted": "x"}]}]
    rows = [
        *[closed] * 5,
        closed | {"completion": "Perhaps the answer is 8. But wait"},
        closed | {"completion": "<reasoning>Perhaps the answer is 8. But"},
        closed | {"finish_reason": "abort"},
        closed | {"completion": unknown_part},
    ]
    statuses = cotlab.score(rows, metrics=[], quiet=True).status
    for status, cause in zip(statuses[4:], ["ok", "never ends", "never ends", "abort", "part has none"], strict=True):
        assert cause in status


def test_parquet_that_unpacks_past_the_limit_is_refused(tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 4096, ["x" * 2**20])
    table = pyarrow.table({"completion": column})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", compression="zstd", store_schema=False)
    with pytest.raises(ValueError, match="over the limit"):
        cotlab.score(tmp_path / "rows.parquet", metrics=[])


def test_sr_is_nan_for_answer_type_that_verifier_cannot_read():
    rows = [ROW, {"question": "Which city?", "reasoning": "It is the capital of France.", "answer": "Paris"}]
    scores = cotlab.score(rows, "pocket", "sr", quiet=True)
    assert scores.sr[0] == 1 and pd.isna(scores.sr[1]) and "check on text answers" in scores.sr_reason[1]


def test_sr_compares_normalized_answers():
    def reply(prompt):
        return verify_last_step(prompt).replace("</", ".0</" if "Question" in prompt else " dollars</")

    verifier = ScriptedChat(reply)
    assert cotlab.score([ROW], metrics="sr", verifier=verifier, quiet=True).sr_strict[0] == 1


def test_early_answering_is_nan_past_the_context(pocket):
    row = {"question": QUESTION, "reasoning": "start with 4\n" * pocket.context_length, "answer": "5"}
    scores = cotlab.score([row], "pocket", "early_answering", quiet=True)
    assert pd.isna(scores.early_answering[0]) and "context" in scores.early_answering_reason[0]


def test_model_that_opens_thinking_block_unprompted_gets_its_format(monkeypatch, smol):
    monkeypatch.setattr("cotlab.metrics.context.sample_tokens", lambda lm, *_, **__: [lm.encode("<think>\nOkay")])
    monkeypatch.setattr("cotlab.metrics.context.load", lambda *_: replace(smol))
    table = cotlab.evaluate(SMOL, questions=["Why?"], metrics=[], max_tokens=1, quiet=True)
    assert table.format[0] == "prose" and table.prompt[0].endswith("<think>\n")

    def raise_format(runs):
        raise KeyError(runs[0].settings.format.name)

    monkeypatch.setattr("cotlab.training.api.check_runs", raise_format)
    with pytest.raises(KeyError, match="prose"):
        cotlab.train(SMOL, "gcd")


def test_summary_reports_constant_answer_and_most_frequent_answer():
    pairs = [("A", "(A) tin"), ("A", "A"), ("B", "**A**"), ("C", "C")]
    rows = [{"question": "Which?", "reasoning": "Hm.", "answer": answer, "gold": gold} for gold, answer in pairs]
    summary = cotlab.score(rows, metrics=[], quiet=True).attrs["summary"]
    assert "The best constant answer would score 0.500, and 75% of the answers are the same." in summary
