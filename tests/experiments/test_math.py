"""MATH's format, on a small file of our own problems."""

import json
from random import Random

import datasets
import pandas as pd
import pytest
from helpers import ROOT, read_cases

from cotlab.tasks import Problem, grade
from cotlab.tasks.grader import get_last_box

from experiments import math_problems
from experiments.math_problems import MathTask, load_math

FILE = ROOT / "tests" / "data" / "math_like.jsonl"


def is_right(gold, answer):
    return grade([Problem(MathTask("math"), "default", {"question": "", "answer": gold})], [answer])[0]


def test_load_math_splits_and_grades_one_level():
    task = load_math(FILE)
    training, held_out = task.train(50, seed=0), task.eval(50)
    assert (len(training), len(task.training) + len(held_out), task.skipped) == (50, 12, 1)
    assert not {p.question for p in training} & {p.question for p in held_out}
    problems = training[:12] + held_out
    assert {"2", "9", r"\{3, 5\}", "x^{2} - 3x - 10"} <= {p.gold for p in problems}
    assert all(grade(problems, [f"${p.gold}$" for p in problems]))
    assert not any(grade(problems, ["77"] * len(problems)))


def test_load_math_is_independent_of_file_format(tmp_path):
    rows = read_cases(FILE.name)
    text = "\r\n\r\n".join(
        json.dumps(row | {"level": row["level"][-1], "problem": row["problem"] + " "}) for row in reversed(rows)
    )
    (tmp_path / "windows.jsonl").write_bytes(text.encode("utf-8-sig"))
    pd.DataFrame(rows).to_parquet(tmp_path / "table.parquet")
    assert load_math(tmp_path / "windows.jsonl") == load_math(tmp_path / "table.parquet") == load_math(FILE)

    rows[0]["solution"] = r"$\boxed{1}$"
    pd.DataFrame(rows).to_parquet(tmp_path / "edited.parquet")
    assert load_math(tmp_path / "edited.parquet").get_config() != load_math(FILE).get_config()


def test_load_math_keeps_hub_split(tmp_path, tmp_path_factory, monkeypatch):
    table = pd.DataFrame(read_cases(FILE.name))
    for subject in ("algebra", "geometry"):
        (tmp_path / subject).mkdir()
        rows = table[table.type.str.lower() == subject]
        rows[1:].to_parquet(tmp_path / subject / "train.parquet", index=False)
        rows[:1].to_parquet(tmp_path / subject / "test.parquet", index=False)
    configs = [{"config_name": name, "data_dir": name} for name in ("algebra", "geometry")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(math_problems, "HUB_NAME", str(tmp_path))
    monkeypatch.setattr(math_problems, "SUBJECTS", ("algebra", "geometry"))
    assert {problem.gold for problem in load_math().eval(9)} == {"(-3, 3)", r"3\sqrt{2}"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"question": "a", "level": 5, "solution": "b"}', "no column problem"),
        ('{"problem": "a", "level": 5, "solution": "b"}\n{"problem": "c", "lev', "line 2 is not JSON"),
        ('{"problem": "a", "level": 4, "solution": "b"}', "0 level 5 problems"),
        ("", "no column problem, level, solution"),
    ],
)
def test_invalid_file_raises_with_cause(tmp_path, text, cause):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_math(tmp_path / "bad.jsonl")


def test_get_last_box_handles_nested_braces():
    rng = Random(0)

    def latex(depth):
        parts = rng.choices(["x", r"\{", r"\}", r"\\", r"\frac", "$", "nest"], k=rng.randint(1, 4))
        return "".join(part if part != "nest" else f"{{{latex(depth - 1)}}}" if depth else "1" for part in parts)

    for _ in range(300):
        inside = latex(3)
        assert get_last_box(rf"First \boxed{{0}}, then $\boxed{{{inside}}}$ {{and so on}}.") == inside
        assert get_last_box(rf"\boxed{{{inside}") is None


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        (r"\frac{3}{8}", "0.375", True),
        (r"\frac{3}{8}", "3/8", True),
        (r"3\sqrt{2}", r"It is \boxed{\sqrt{18}}.", True),
        ("x^{2} - 3x - 10", r"\(-10 - 3x + x^2\)", True),
        ("(-3, 3)", "[-3, 3]", False),
        ("13", "-13", False),
        ("58", "**58**", True),
        ("58", "58.", True),
        (r"\frac{1}{5000000}", "0.0000001", False),
        (r"\frac{1}{5000000}", "0.0000002", True),
        ("13", "12 or 13", False),
        ("13", r"\boxed{12} \boxed{13}", False),
        ("13", "12} $13$ {", False),
        ("13", "9^{9^{9^{9}}}", False),
    ],
)
def test_grade_math_answer(gold, answer, right):
    assert is_right(gold, answer) == right


def test_answer_is_never_executed(tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    for answer in (code, rf"\text{{{code}}}", rf"\{{\text{{{code}}}, 1\}}", rf"1 < \text{{{code}}} < 2", f"$1$ {code}"):
        assert not is_right("13", answer)
    assert not (tmp_path / "ran").exists()
