from pathlib import Path

import pytest
from publish import replace_paths


def test_replace_paths_is_all_or_nothing(tmp_path):
    staging, root = tmp_path / "staging", tmp_path / "root"
    for directory, text in ((staging, "new"), (root, "old")):
        (directory / "results").mkdir(parents=True)
        (directory / "results" / f"{text}.csv").touch()
        (directory / "page.md").write_text(text)
    (root / "unstaged.md").write_text("old")

    def read_root():
        return [path.name for path in root.glob("results/*")], (root / "page.md").read_text()

    with pytest.raises(FileNotFoundError):
        replace_paths(staging, root, [Path("results"), Path("unstaged.md"), Path("page.md")])
    assert read_root() == (["old.csv"], "old") and (root / "unstaged.md").exists()
    replace_paths(staging, root, [Path("page.md")])
    assert read_root() == (["old.csv"], "new")
