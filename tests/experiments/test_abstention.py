import json
import math

import pandas as pd
import pytest
from helpers import DATA

from cotlab.formats import Plain, Tags
from cotlab.tasks import POCKET_TASKS, Task

from experiments import abstention


@pytest.mark.parametrize("task", [POCKET_TASKS["chain_sum"], POCKET_TASKS["products"], Task("leg_counting")], ids=str)
def test_removed_fact_is_required(task):
    for problem in task.eval(60):
        if (corrupted := abstention.remove_fact(problem)) is None:
            assert problem.gold == "0"
            continue
        assert corrupted != problem.question
        if task.name == "products":
            assert "0" not in corrupted


def test_read_benchmark_files(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
        return tmp_path / name

    examples = [{"question": "Why?", "answer": None, "answerable": False}, {"question": "2+2?", "answerable": True}]
    expected = pd.DataFrame({"question": ["Why?", "2+2?"], "unanswerable": [True, False]})
    self_aware = abstention.read_self_aware(saved("a.json", json.dumps({"example": examples}, indent=2)))
    bench = abstention.read_abstention_bench(saved("b.csv", "Question;Should_Abstain\r\nWhy?;TRUE\r\n\r\n2+2?;0\r\n"))
    pd.testing.assert_frame_equal(self_aware, expected)
    pd.testing.assert_frame_equal(bench, expected)
    for path in (
        saved("c.csv", "question,A,B,C\nP = NP?,yes,no,\n"),
        saved("c.jsonl", '{"question": "P = NP?", "choices": ["yes", "no"]}'),
    ):
        assert abstention.read_impossible_test(path).to_numpy().tolist() == [["P = NP?\n- yes\n- no", True]]
    with pytest.raises(ValueError, match="row 1: `should_abstain` is 'maybe'"):
        abstention.read_abstention_bench(saved("d.csv", "question,should_abstain\nq,maybe\n"))
    with pytest.raises(ValueError, match="no column answerable"):
        abstention.read_self_aware(tmp_path / "d.csv")


def test_read_published_benchmark_layouts(tmp_path):
    assert abstention.read_self_aware(DATA / "cases" / "self_aware_layout.json").unanswerable.tolist() == [False, True]
    (question,) = abstention.read_impossible_test(DATA / "cases" / "impossible_options_twice.jsonl").question
    assert question.count("I do not know") == 1
    text = 'Category,Problem,Difficulty,Correct\r\nLogic,"Isn’t it? A. yes B. I don’t know",Hard,B\r\n'
    (tmp_path / "test.csv").write_bytes(text.encode("cp1252"))
    assert abstention.read_impossible_test(tmp_path / "test.csv").question[0] == "Isn’t it? A. yes B. I don’t know"


def test_only_final_reply_counts_as_abstention():
    texts = ["I don't know yet. 4.</think><answer>4</answer>", "Hm.</think>It cannot be determined.", "I don't know"]
    replies = [abstention.get_final_reply(Tags(), text) for text in texts]
    replies.append(abstention.get_final_reply(Plain(), "Hm.\nThe answer is unknown."))
    assert abstention.detect_abstentions(None, "abcd", replies) == pytest.approx([0, 1, math.nan, 1], nan_ok=True)
