import gzip
import json
import random
import re

import pandas as pd
import pytest

from cotlab.storage import readers
from cotlab.storage.files import format_csv
from cotlab.storage.readers import RowError

ROWS = [{"question": f"Café – {i}?", "answer": "007"} for i in range(3)]


def read_rows(path):
    return readers.read_rows(path, ["question", "answer", "completion", "a"])


def to_csv(rows, delimiter=","):
    return pd.DataFrame(rows).to_csv(index=False, sep=delimiter)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_truncated_file_keeps_complete_rows(name, tmp_path):
    rows = [{"question": f"é{i}", "completion": "a b,\n✓ and so on</think>"} for i in range(3)]
    text = {"a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "a.json": json.dumps(rows)}
    content = text.get(name, to_csv(rows)).encode()
    for cut in range(len(content) - 18, len(content) - 2):
        (tmp_path / name).write_bytes(content[:cut])
        *complete_rows, last = read_rows(tmp_path / name)
        assert complete_rows == rows[:2] and isinstance(last, RowError) and re.match(r"line \d", str(last))


SAVED = {
    "array.jsonl": json.dumps(ROWS).encode(),
    "metadata.json": json.dumps({"version": 1, "tags": [{"x": 1}], "rows": ROWS, "n": 3}, indent=1).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "utf16.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode("utf-16"),
    "a.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "cp1252.csv": to_csv(ROWS, ";").encode("cp1252"),
    "utf16.tsv": to_csv(ROWS, "\t").encode("utf-16"),
    "title.csv": f"My traces,\nMade in May, by me\n\n{to_csv(ROWS)}".encode(),
    "sep.csv": f"sep=;\r\n{to_csv(ROWS, ';')}".encode("utf-8-sig"),
    "mac.csv": to_csv(ROWS).replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_encodings_and_layouts(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_rows(tmp_path / name) == ROWS


def test_read_workbook_and_directory(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"note": ["hello"]}).to_excel(book, sheet_name="notes", index=False)
        pd.DataFrame(ROWS).to_excel(book, sheet_name="traces", index=False, startrow=2)
    assert read_rows(tmp_path / "a.xlsx") == ROWS
    (tmp_path / "steps").mkdir()
    for step, row in zip((2, 10, 100), ROWS):
        (tmp_path / "steps" / f"{step}.jsonl").write_text(json.dumps(row))
    assert read_rows(tmp_path / "steps") == [{"file": f"{step}.jsonl"} | row for step, row in zip((2, 10, 100), ROWS)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("two.json", json.dumps({"before": ROWS, "after": ROWS}).encode(), "under `before` or those under `after`"),
        ("twice.csv", b"question,question\na,b\n", "two columns called 'question'"),
        ("cut.jsonl.gz", SAVED["a.jsonl.gz"][:20], "cut.jsonl.gz cannot be read"),
        ("text.xlsx", b"hello", "text.xlsx cannot be read"),
        ("big.jsonl", b" " * 2001, "over the limit"),
        ("bomb.jsonl.gz", gzip.compress(b" " * 10**6), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_raises_with_cause(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BYTES", 2000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_rows(tmp_path / name)


def test_workbook_is_limited_by_unpacked_size(tmp_path, monkeypatch):
    pd.DataFrame({"a": ["x" * 30_000]}).to_excel(tmp_path / "a.xlsx", index=False)
    monkeypatch.setattr(readers, "MAX_BYTES", 2 * (tmp_path / "a.xlsx").stat().st_size)
    with pytest.raises(ValueError, match="over the limit"):
        read_rows(tmp_path / "a.xlsx")


def test_csv_round_trips_any_text(tmp_path):
    rng = random.Random(0)
    rows = [{key: "x" + "".join(rng.choices(',;\t"\n\u2028 é0', k=6)) for key in "ab"} for _ in range(200)]
    for delimiter in ",;\t":
        (tmp_path / "a.csv").write_text(to_csv(rows, delimiter), encoding="utf-8")
        assert read_rows(tmp_path / "a.csv") == rows

    rows = [{"a": "x", "b": "".join(rng.choices("'=-+@ \t\r\n\"1.", k=4))} for _ in range(2000)]
    (tmp_path / "a.csv").write_bytes(format_csv(pd.DataFrame(rows)).encode())
    assert read_rows(tmp_path / "a.csv") == rows
