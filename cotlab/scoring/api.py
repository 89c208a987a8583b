"""`cotlab.evaluate` samples traces and scores them. `cotlab.score` scores existing ones."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from cotlab.chat import Chat
from cotlab.chat_api import is_api_model
from cotlab.evaluation import Evaluation, Sampling, count_repeats
from cotlab.formats import AUTO, Format, Plain
from cotlab.metrics.context import OVERLAP, RULE, RULES, Variant
from cotlab.metrics.registry import MetricLike
from cotlab.metrics.verifiers import Verifier
from cotlab.models import ModelLike
from cotlab.presets import resolve_task
from cotlab.rollouts import tabulate_rollouts
from cotlab.scoring.fields import Rows, load_rows
from cotlab.scoring.request import create_request
from cotlab.scoring.rows import RowParser, parse_rows
from cotlab.scoring.summary import MIN_P_ANSWER, format_summary, has_low_probability
from cotlab.storage.files import check_output_path, format_csv, format_jsonl, write_text
from cotlab.storage.readers import RawRow, get_group_labels
from cotlab.storage.records import Store
from cotlab.tasks import ListedTask, Problem, Task
from cotlab.tasks.grader import is_same_answer
from cotlab.tasks.questions import Questions, parse_gold_answers, read_questions
from cotlab.utils import derive_seed
from cotlab.weights import Dtype, LoadOptions

OUTPUT_SUFFIXES = (".csv", ".jsonl", ".html")
CACHE_DELAY = 5.0  # seconds; a shorter call leaves no files
DEFAULT_QUESTION_COUNT, MAX_QUESTION_COUNT = 100, 100_000
PLAIN_TOKENS, THINKING_TOKENS = 256, 1024  # the papers allow 1,024


def evaluate(
    model: ModelLike,
    *,
    task: str | Task | None = None,
    questions: Questions | None = None,
    n: int | None = None,
    samples: int = 1,
    metrics: MetricLike | Iterable[MetricLike] | None = None,
    verifier: str | Verifier | None = None,
    style: str | Format = AUTO,
    max_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    is_right: Callable[[str, str], bool] | None = None,
    columns: Mapping[str, str] | None = None,
    cir_variant: Variant | Mapping[str, Any] | None = None,
    group_by: str | None = None,
    dtype: Dtype = "float32",
    device_map: str | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
    **auxiliary_models: Any,
) -> pd.DataFrame:
    """Sample completions for each question, grade them and score them. If it is interrupted, call it again.

    Args:
        model: A hub name, a directory, a LoRA adapter, a loaded model or "pocket".
        task: A `Task`, or a ReasoningGym generator's name, with the settings that suit the model. Its held-out
            questions are used.
        questions: In place of a task: a file, a DataFrame, a Dataset or a list. A row has `question`, and may have
            `answer`, `system`, and `choices` or option columns. Its other columns are carried through.
        n: How many questions. By default it is 100 of a task's, or all of your own.
        samples: How many completions for each question.
        metrics: As for `score`. By default they are CIR and, if there is a verifier, SR.
        verifier: As for `score`.
        style: The format: "tags", "prose", "plain" or a `Format`. By default it is the model's own.
        max_tokens: The limit on each trace. By default it is 256 for plain text, and otherwise 1,024.
        temperature: For sampling. 0 is greedy.
        top_p: For sampling.
        seed: With the question, it determines the random numbers, so two models get the same ones.
        is_right: For your own questions, a function of the answer and the gold one. By default the gold answer's
            type selects the comparison: a choice, a number, a sequence, an expression or text.
        columns: Your names for the columns, as in {"question": "problem", "gold": "solution"}.
        cir_variant: As for `score`.
        group_by: As for `score`.
        dtype: As for `score`.
        device_map: As for `score`.
        out: A .csv or .jsonl file to write the table to, or an .html file for a report.
        quiet: Print no progress or summary.
        auxiliary_models: `editor`, `corrupter`, `judge`, `frozen` or `prompts`, as for `score`.

    Returns:
        A row for each sample, with its `completion`, whether it is `correct`, and the columns that `score` adds.

    Example:
        cotlab.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", task="gcd", n=50)
    """
    if is_api_model(model):
        raise ValueError("evaluate samples from a local model. For one behind an API, save its replies and use score.")
    if temperature < 0 or not 0 < top_p <= 1 or (max_tokens is not None and max_tokens < 1):
        raise ValueError("`temperature` cannot be negative, `top_p` must be in (0, 1], and `max_tokens` at least 1.")
    if (task is None) == (questions is None):
        raise ValueError("Give either a `task` or your own `questions`.")
    if n is not None and not 1 <= n <= MAX_QUESTION_COUNT:
        raise ValueError(f"`n` must be from 1 to {MAX_QUESTION_COUNT:,}.")
    if samples < 1:
        raise ValueError(f"samples={samples} must be at least 1.")
    check_output_path(out, [questions], OUTPUT_SUFFIXES)
    options = {"format": style, "load_options": LoadOptions(dtype, device_map), **auxiliary_models}
    resolved_metrics, context = create_request(metrics, model, verifier, cir_variant, **options)
    if task is None:
        problems, inputs = _load_problems(questions, columns, n, is_right or is_same_answer)
    else:
        problems = resolve_task(task, model).eval(n or DEFAULT_QUESTION_COUNT)
        inputs = pd.DataFrame({"task": [problem.task.name for problem in problems]})
        inputs["difficulty"] = [problem.difficulty for problem in problems]
    problems = [problem for problem in problems for _ in range(samples)]
    inputs = inputs.loc[inputs.index.repeat(samples)].reset_index(drop=True)
    if samples > 1:
        inputs = _join_scores(inputs, pd.DataFrame({"sample": inputs.index % samples}))
    groups = get_group_labels(inputs, group_by) if group_by else None

    context.format = context.detect_format()
    max_tokens = max_tokens or (PLAIN_TOKENS if isinstance(context.format, Plain) else THINKING_TOKENS)
    seeds = [(derive_seed(question, seed, repeat), 0) for question, repeat in count_repeats(problems)]
    sampling = Sampling(problems, seeds, max_tokens, temperature, top_p)
    evaluation = Evaluation(context, resolved_metrics, sampling, Store.open(), CACHE_DELAY, show_progress=not quiet)
    scores, rollouts = _compute_scores(evaluation, groups), evaluation.rollouts

    table = evaluation.completions[["question", "gold", "completion", "cut_off"]].astype({"cut_off": bool}).join(scores)
    # With these two columns, `score` and `view` reproduce the model's exact input and output.
    table["prompt"] = [rollout.prompt for rollout in rollouts]
    table["completion_ids"] = [list(rollout.trace.tokens) if rollout.trace else [] for rollout in rollouts]
    return _report(_join_scores(inputs, table), scores, evaluation, groups, task or questions, out, quiet)


def _load_problems(
    source: Any, columns: Mapping[str, str] | None, n: int | None, is_right: Callable[[str, str], bool]
) -> tuple[list[Problem], pd.DataFrame]:
    """Return the problems, and the columns to carry through."""
    questions, task = read_questions(source, columns)[:n], ListedTask(is_right=is_right)
    if not 1 <= len(questions) <= MAX_QUESTION_COUNT:
        raise ValueError(f"There are {len(questions):,} questions. There must be from 1 to {MAX_QUESTION_COUNT:,}.")
    problems = []
    for question in questions:
        answers = parse_gold_answers(question.gold) if question.text else []
        problems.append(task.create_problem(question.text, answers, question.system))
    return problems, _tabulate_inputs([dict(question.other_columns) for question in questions])


def score(
    traces: Rows,
    model: ModelLike | None = None,
    metrics: MetricLike | Iterable[MetricLike] = ("cir",),
    *,
    verifier: str | Verifier | None = None,
    editor: str | Chat = OVERLAP,
    corrupter: str | Chat = RULE,
    judge: str | Chat = RULES,
    frozen: ModelLike | None = None,
    prompts: Mapping[str, str] | None = None,
    cir_variant: Variant | Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    style: str | Format | None = None,
    group_by: str | None = None,
    dtype: Dtype = "float32",
    device_map: str | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
) -> pd.DataFrame:
    """Compute metrics on existing traces.

    Args:
        traces: A file or a directory of files, a DataFrame, a Dataset or a list of dicts. A row has chat `messages`; or
            `question` or `prompt`, with `completion` or both `reasoning` and `answer`. verl's dumps and TRL's
            completion logs are understood as they are.
        model: The model that wrote the traces: a hub name, a directory, a LoRA adapter, a loaded model or "pocket".
            SR and the other metrics that need no weights work without it.
        metrics: Names, such as "cir", "sr" and "cros", or functions of your own as for `cotlab.metric`.
        verifier: For SR: fill:NAME, a local model or openai:NAME. Only the pocket model has a default.
        editor: For SR−, to delete restatements of the question: the "overlap" rule, a local model or openai:NAME.
        corrupter: For Adding Mistakes: the "rule", or a model.
        judge: For traits and step statistics: the "rules", or a model.
        frozen: The model as it was before RL, which scores CRoS. By default `model` does.
        prompts: Replacements for those models' prompt templates, as in {"verifier": "..."}.
        cir_variant: The log base, aggregation and cuts of CIR. The default is the paper's Eq. 1.
        columns: Your column for each field, as in {"question": "doc.problem", "completion": "resps.0.0"}.
        style: The traces' format: "tags", "prose", "plain" or a `Format`. By default it is inferred for each row.
        group_by: A column, such as "subject". The summary and the report then give each of its values' means too.
        dtype: With "bfloat16", the model takes half the memory and its scores are rounded. The default is exact.
        device_map: With "auto", the model's layers are spread over all GPUs.
        out: A .csv or .jsonl file to write the table to, or an .html file for a report.
        quiet: Print no progress, warning or summary. The summary is also in `attrs["summary"]`.

    Returns:
        The rows in order, with `reasoning`, `answer`, `status`, the metrics and the settings that produced them.
        A value that cannot be measured is NaN, and a column such as `cir_reason` says why.

    Example:
        cotlab.score("traces.jsonl", "HuggingFaceTB/SmolLM2-135M-Instruct", ["cir", "cros"])
    """
    check_output_path(out, [traces], OUTPUT_SUFFIXES)
    sources = {"editor": editor, "corrupter": corrupter, "judge": judge, "frozen": frozen, "prompts": prompts or {}}
    load_options = LoadOptions(dtype, device_map)
    resolved_metrics, context = create_request(
        metrics, model, verifier, cir_variant, load_options=load_options, **sources
    )
    raw_rows = load_rows(traces, columns or {})
    inputs = traces.reset_index(drop=True) if isinstance(traces, pd.DataFrame) else _tabulate_inputs(raw_rows)
    groups = get_group_labels(inputs, group_by) if group_by else None
    tokenizer = None if context.policy is None else context.get("tokenizer")
    rows = parse_rows(raw_rows, columns or {}, RowParser(tokenizer, style))

    context.format = style or "tags"  # a saved user-defined format must not be required, since rows are parsed already
    rollouts = [row.rollout for row in rows]
    evaluation = Evaluation(context, resolved_metrics, rollouts, Store.open(), CACHE_DELAY, show_progress=not quiet)
    scores = _compute_scores(evaluation, groups, [row.note for row in rows])
    table = _join_scores(inputs, scores)
    if isinstance(traces, pd.DataFrame):
        table = table.set_axis(traces.index)
    has_traces = any(rollout.trace for rollout in rollouts)  # an empty result must not replace an earlier file
    return _report(table, scores, evaluation, groups, traces, out if has_traces else None, quiet)


def _compute_scores(evaluation: Evaluation, groups: pd.Series | None, notes: Sequence[str] = ()) -> pd.DataFrame:
    """Return each rollout's parse, grade and metrics, with the settings that produced them."""
    results, context, rollouts = evaluation.run(), evaluation.context, evaluation.rollouts
    parsed = tabulate_rollouts(rollouts)
    table = parsed[["reasoning", "answer", "status"]]
    if parsed.accuracy.notna().any():
        table["correct"] = parsed.accuracy
    table = table.join(results.drop(columns=evaluation.completions.columns, errors="ignore"))
    if context.policy is not None:
        table["model"], table["dtype"] = context.get_name("policy"), context.load_options.dtype
    table["format"] = pd.Series([item.format.name if item.completion else None for item in rollouts], dtype="str")
    table["metrics"] = ",".join(metric.name for metric in evaluation.metrics)

    variants = {}
    for metric in evaluation.metrics:
        variants[metric.name] = metric.variant.format(
            **{role: context.get_name(role) for role in metric.required_models}
        )
    table.attrs = {
        "summary": format_summary(table, rollouts, evaluation.metrics, variants, groups, notes),
        "variants": variants,
    }
    if "cir" in table:
        table.attrs["cir_variant"] = asdict(context.cir_variant)
    return table


def _tabulate_inputs(raw_rows: list[RawRow]) -> pd.DataFrame:
    table = pd.DataFrame([row if isinstance(row, dict) else {} for row in raw_rows], dtype=object)
    for name in table.columns[table.notna().all()]:  # with a missing value, integer ids would become floats
        table[name] = table[name].infer_objects()
    return table


def _join_scores(inputs: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """An input column that `scores` would overwrite with different values is renamed to `input_<name>`."""
    for name in inputs.columns.intersection(scores.columns):
        text = inputs[name].astype("str").fillna("")
        is_redundant = (text == "") | (text == scores[name].astype("str"))
        if pd.api.types.is_float_dtype(scores[name]):
            is_redundant |= (pd.to_numeric(text, errors="coerce") - scores[name]).abs() < 1e-4
        new_name = name
        while new_name in inputs:
            new_name = f"input_{new_name}"
        inputs = inputs.drop(columns=name) if is_redundant.all() else inputs.rename(columns={name: new_name})
    return pd.concat([inputs, scores], axis=1)


def _report(
    table: pd.DataFrame,
    scores: pd.DataFrame,
    evaluation: Evaluation,
    groups: pd.Series | None,
    source: object,
    out: str | Path | None,
    quiet: bool,
) -> pd.DataFrame:
    """Write `out` and print the summary. `source` is the task, the questions or the traces."""
    table.attrs = scores.attrs
    if out is not None and Path(out).suffix.lower() == ".html":
        from cotlab.scoring.viewer import render_report  # matplotlib is slow to import

        name = Path(source).name if isinstance(source, str | Path) else source.name if isinstance(source, Task) else ""
        write_text(Path(out), render_report(scores, evaluation, groups, name))
    elif out is not None:
        write_text(Path(out), format_csv(table) if Path(out).suffix.lower() == ".csv" else format_jsonl(table))
    if not quiet and (low_count := has_low_probability(scores).sum()):
        warnings.warn(
            f"p_answer is under {MIN_P_ANSWER} on {low_count} of {scores.p_answer.count()} rows, so CIR there is "
            "near 0 for any trace. That happens with long answers, and with a model that did not write the traces or "
            "does not know the tags. Try cir_variant={'aggregation': 'per_token'}, or --cir-aggregation per_token.",
            stacklevel=3,
        )
    if not quiet:
        print(scores.attrs["summary"], file=sys.stderr)
    return table
