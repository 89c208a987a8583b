import re

import numpy as np
import pandas as pd
import pytest
from helpers import QUESTION, SMOL, ParsedPage
from scipy.stats import ttest_rel

import cotlab
from cotlab import evaluation
from cotlab.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:p_answer")


def test_evaluate_plain_model_and_rescore_output(tmp_path, capsys):
    out = tmp_path / "a.csv"
    options = ["--task", "gcd", "--n", "4", "--max-tokens", "12", "--verifier", f"fill:{SMOL}"]
    main(["evaluate", "--model", SMOL, *options, "--out", str(out)])
    printed, table = capsys.readouterr().err, pd.read_csv(out)
    assert "4 of 4 rows could be read" in printed and "in its check" in printed and "CIR is how far" in printed
    assert f"{table.cut_off.sum()} ({table.cut_off.mean():.0%}) were cut off" in printed
    assert table[["correct", "cir", "sr"]].notna().all(axis=None)
    np.testing.assert_allclose(cotlab.score(out, SMOL).cir, table.cir, atol=1e-5)


def test_evaluate_user_questions(tmp_path):
    (tmp_path / "mine.csv").write_text(f"Problem;Answer\n{QUESTION};5.0\n{QUESTION} ;\n{'1 ' * 2000};1\n")
    table = cotlab.evaluate("pocket", questions=tmp_path / "mine.csv", temperature=0)
    np.testing.assert_array_equal(table.correct, [1, np.nan, 0])
    assert "exceeds the model's context" in table.status[2]
    strict = cotlab.evaluate("pocket", questions=tmp_path / "mine.csv", n=1, temperature=0, is_right=str.__eq__)
    assert strict.correct.tolist() == [0]
    assert cotlab.evaluate("pocket", questions=[QUESTION] * 6).completion.nunique() > 1


def test_evaluate_resumes_and_seeds_by_question(monkeypatch):
    monkeypatch.setattr(evaluation, "CPU_CHUNK_ROWS", 2)
    monkeypatch.setattr("cotlab.scoring.api.CACHE_DELAY", 0)
    sampled, sample = [], evaluation.generate_rollouts

    def counted(lm, questions, *arguments, **options):
        sampled.extend(questions)
        if len(sampled) == 4:
            raise KeyboardInterrupt
        return sample(lm, questions, *arguments, **options)

    monkeypatch.setattr(evaluation, "generate_rollouts", counted)
    with pytest.raises(KeyboardInterrupt):
        cotlab.evaluate("pocket", task="gcd", n=6)
    resumed = cotlab.evaluate("pocket", task="gcd", n=6)
    assert len(sampled) == 4 + 4
    backwards = cotlab.evaluate(cotlab.models.load("pocket"), questions=list(resumed.question[::-1]))
    assert list(backwards.completion[::-1]) == list(resumed.completion)
    assert not cotlab.evaluate("pocket", task="gcd", n=6, seed=1).completion.equals(resumed.completion)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("./absent", {"task": "gdc"}, "Did you mean 'gcd'"),
        ("./absent", {}, "either a `task` or"),
        ("./absent", {"task": "gcd", "n": 10**9}, "from 1 to 100,000"),
        ("./absent", {"task": "gcd", "metrics": "sr"}, "needs a verifier, such as fill:"),
        ("./absent", {"task": "gcd", "out": "a.txt"}, "must be a file that ends in"),
        ("openai:m", {"task": "gcd"}, "save its replies and use score"),
    ],
)
def test_invalid_request_fails_before_loading_model(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        cotlab.evaluate(model, **options)


def test_report_is_self_contained_and_escaped(tmp_path):
    nasty = '<script src="x"></script>'
    table = cotlab.evaluate("pocket", task="count_bits", n=12, out=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")
    page = ParsedPage(html)
    for shown in (f"{table.cir.mean():.3f} [", f"(nats) {table.cir.max():.3f}", f"(nats) {table.cir.min():.3f}"):
        assert shown in page.text
    for shown in (
        "Accuracy",
        "on count_bits",
        "Causal Importance of Reasoning (CIR)",
        "The gold answer is",
        "tends to",
    ):
        assert shown in page.text
    assert re.findall(r'(?:src|href)="(.{10})', html) == ["data:image"] and page.tooltips

    cotlab.score(
        [{"question": nasty, "reasoning": nasty, "answer": "1"}], metrics="concrete_steps", out=tmp_path / "b.html"
    )
    page = ParsedPage((tmp_path / "b.html").read_text("utf-8"))
    assert "script" not in page.tags and page.text.count(nasty) == 2


def test_compare_pairs_by_question_from_tables_or_files(tmp_path, capsys):
    a = cotlab.evaluate("pocket", task="count_bits", n=30, out=tmp_path / "a.jsonl")
    b = cotlab.evaluate("pocket", task="count_bits", n=25, temperature=0, out=tmp_path / "b.csv")
    table = cotlab.compare(a, b[::-1])
    pd.testing.assert_frame_equal(cotlab.compare(tmp_path / "a.jsonl", tmp_path / "b.csv"), table)
    assert list(table)[:6] == ["metric", "a", "b", "change", "low", "high"]
    assert {"correct", "cir", "sr", "sr_strict"} <= set(table.metric)
    row = table.set_index("metric").loc["cir"]
    assert (row.low, row.high) == pytest.approx(ttest_rel(b.cir, a.cir[:25]).confidence_interval())
    assert (row.a, row.questions) == pytest.approx((a.cir[:25].mean(), 25))

    main(["compare", str(tmp_path / "a.jsonl"), str(tmp_path / "b.csv"), "--out", str(tmp_path / "change.png")])
    assert f"cir: {row.a:.3f} in a, {row.b:.3f} in b" in capsys.readouterr().out
    assert (tmp_path / "change.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="no question in common"):
        cotlab.compare(a[:5], b[5:])


def test_compare_rejects_different_settings_and_counts_exclusions(tmp_path):
    traces = cotlab.evaluate("pocket", task="count_bits", n=8, quiet=True)[["question", "completion"]]
    for name, options in {
        "a": {},
        "bits": {"cir_variant": {"base": "2"}},
        "b": {"verifier": "pocket-verifier-b"},
    }.items():
        cotlab.score(traces, "pocket", "cir,sr", out=tmp_path / f"{name}.csv", quiet=True, **options)
    assert set(pd.read_csv(tmp_path / "a.csv").model) == {"pocket"}
    for name, column in (("bits", "cir_variant"), ("b", "verifier")):
        with pytest.raises(ValueError, match=f"not comparable: `{column}`"):
            cotlab.compare(tmp_path / "a.csv", tmp_path / f"{name}.csv")

    scores = cotlab.score(traces, metrics="derives_answer", quiet=True)
    table = cotlab.compare(scores, scores[:3])
    assert table[["metric", "questions", "excluded"]].to_numpy().tolist() == [["derives_answer", 3, 5]]
