"""Writes docs/api.md from the docstrings, with griffe2md: `make api`."""

import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
from griffe2md import render_object_docs

ROOT = Path(__file__).parents[1]
INTRODUCTION = """# API reference

`make api` generates this page from the docstrings. [The tutorial](tutorial.md) is a better place to start.
"""
# Each line is an object's import path within cotlab, followed by the methods to show.
SECTIONS = {
    "Measuring": """
        evaluate
        score
        compare
        view
        metric
        metrics.context.Variant
    """,
    "Training": """
        train
        training.api.TrainResult plot save_pretrained
        as_trl
        EvaluationCallback
    """,
    "Settings": """
        training.spec.Settings but
        training.spec.SFT
        presets.Preset
    """,
    "Rewards": """
        rewards.Group
        rollouts.Rollout
        traces.Trace
        rewards.outcome
        rewards.formatting
        rewards.MetricReward
        rewards.CIRReward
        rewards.SRReward
        rewards.CRoSReward
        rewards.EarlyAnsweringReward
        rewards.AddingMistakesReward
        rewards.IfCorrect
        rewards.Ranked
    """,
    "Tasks and models": """
        tasks.Task train eval
        tasks.ListedTask of
        tasks.Mixture
        tasks.grader.is_same_answer
        formats.Format build_turns prompt read trace forced_ending has_answered
        formats.Tags
        formats.Thinking
        formats.Plain
        models.load
        rollouts.generate_rollouts
        chat_api.OpenAIChat
        chat.Chat ask
    """,
    "Studies": """
        study.Study of task create_runs preview train evaluate score view in_force
        study.output.Output save_runs save_metrics save_table save_latex save_figure save_manifest
        training.spec.Run
        study.Policy after before named
        study.say
        study.show_texts
        training.runs.open_run
        study.stored.read_record
    """,
    "Logged keys": "study.runner.Results",
    "Statistics and figures": """
        stats.Estimate text minus
        stats.estimate_mean
        stats.compare_paired
        stats.against
        stats.overall
        stats.add_baselines
        stats.tabulate_learning
        stats.typical_question
        stats.format_table
        figures.grid
        figures.colours
        figures.one_legend
        figures.over_training
        figures.intervals
    """,
}
# With a shorter `line_length`, the output would depend on whether Black is installed.
OPTIONS = {"summary": False, "show_bases": False, "members": False, "inherited_members": False, "line_length": 10_000}
LINE_WIDTH = 100


def render_object(item: Any, name: str, heading_level: int) -> str:
    """Render `item` under `name`, which may differ from the path of its definition."""
    item = item.final_target if item.is_alias else item
    if item.docstring is None:
        raise ValueError(f"{name} has no docstring.")
    item.docstring.value = re.sub(r"(?s)Example:\n(.*)", _fence_example, item.docstring.value)
    options: Any = OPTIONS | {"heading_level": heading_level}
    text = render_object_docs(item, options).replace(f"`{item.path}`", f"`{name}`", 1)
    text = re.sub(rf"(?<=```python\n){item.name}\(.*", _wrap_signature, text, count=1)
    # griffe2md links each type and attribute to an anchor, which this page does not have.
    text = re.sub(r"(?m) \(<code>.*?</code>\)(?= –)|(?<=^- )<code>.*?</code> – ", "", text)
    text = re.sub(r"\[(\*\*\w+\*\*)\]\(#.*?\)", r"\1", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _fence_example(match: re.Match[str]) -> str:
    return f"```python\n{textwrap.dedent(match[1])}\n```"


def _wrap_signature(match: re.Match[str]) -> str:
    return textwrap.fill(match[0], LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def render_page() -> str:
    options: Any = {"docstring_parser": "google", "docstring_options": {"warnings": False}}
    package = griffe.load("cotlab", search_paths=[ROOT], **options)
    parts = [INTRODUCTION + "\n" + " · ".join(f"[{title}](#{title.replace(' ', '-')})" for title in SECTIONS)]
    for title, lines in SECTIONS.items():
        parts.append(f"## {title}")
        for path, *methods in map(str.split, lines.strip().splitlines()):
            parts.append(render_object(package[path], f"cotlab.{path}", 3))
            class_name = path.rpartition(".")[2]
            parts += [render_object(package[path][name], f"{class_name}.{name}", 4) for name in methods]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(render_page(), "utf-8")
