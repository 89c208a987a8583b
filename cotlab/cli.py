"""The `cotlab` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import cotlab

INTERRUPTED = 130  # the shell's status for Ctrl-C


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="cotlab", description="Does a model's chain of thought matter?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_command in (_add_evaluate, _add_score, _add_compare, _add_view, _add_reproduce, _add_notebooks, _add_runs):
        add_command(commands)

    # An option that was left out takes the default of the function behind the command.
    options = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        options.pop("command")(**options)
    except (ValueError, OSError) as error:
        sys.exit(f"cotlab: {error}")
    except KeyboardInterrupt:
        print("cotlab: interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _add_evaluate(commands: Any) -> None:
    parser = commands.add_parser("evaluate", help="sample a model's traces, grade them and score them")
    parser.set_defaults(command=_run_evaluate)
    parser.add_argument("--model", required=True, help="a hub name, a directory, a LoRA adapter or pocket")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--task", help="a ReasoningGym generator, such as gcd")
    source.add_argument("--questions", type=Path, help="a file with `question` and, if you have it, `answer`")
    parser.add_argument("--n", "-n", type=int, help="how many questions (default: 100 of a task's, or all of a file's)")
    parser.add_argument("--samples", type=int, help="completions for each question (default: 1)")
    parser.add_argument("--max-tokens", type=int, help="for each trace (default: 256 for plain text, or else 1024)")
    parser.add_argument("--temperature", type=float, help="default: 1")
    parser.add_argument("--top-p", type=float, help="default: 1")
    parser.add_argument("--seed", type=int, help="default: 0")
    _add_reading_options(parser)
    _add_metric_options(parser)


def _add_score(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a file of traces")
    parser.set_defaults(command=_run_score)
    parser.add_argument("traces", type=Path, help="a JSONL, JSON, CSV, Excel or Parquet file, or a directory of them")
    parser.add_argument(
        "--model", help="the model that wrote them. SR and other metrics that need no weights need none"
    )
    _add_reading_options(parser)
    _add_metric_options(parser)


def _add_compare(commands: Any) -> None:
    parser = commands.add_parser("compare", help="compare two tables of scores, question by question")
    parser.set_defaults(command=_run_compare)
    parser.add_argument("a", type=Path, help="a file that evaluate or score wrote")
    parser.add_argument("b", type=Path, help="another, on the same questions")
    parser.add_argument("--group-by", metavar="COLUMN", help="compare each value of this column separately")
    parser.add_argument("--out", type=Path, help="a .png, .pdf or .svg file for a figure, or a .csv file for the table")


def _add_view(commands: Any) -> None:
    parser = commands.add_parser("view", help="show traces, token by token, in an HTML file")
    parser.set_defaults(command=_run_view)
    parser.add_argument("traces", type=Path, help="a file, as for score")
    parser.add_argument("--model", required=True, help="the model that wrote them: a hub name, a directory or pocket")
    parser.add_argument("--after", type=Path, help="traces on the same questions, to show beside them")
    parser.add_argument("--after-model", help="the model that wrote those")
    parser.add_argument("--limit", type=int, help="how many to show (default: 10)")
    parser.add_argument("--out", type=Path, required=True, help="an .html file")
    _add_reading_options(parser)


def _add_reproduce(commands: Any) -> None:
    parser = commands.add_parser("reproduce", help="run the notebooks")
    parser.set_defaults(command=_run_reproduce)
    parser.add_argument("numbers", nargs="*", metavar="NN", help="which notebooks (default: all)")
    parser.add_argument("--preset", default="pocket", help="smoke, pocket (the default), small or paper")
    parser.add_argument("--plan", action="store_true", help="print what it would train, call and cost")
    parser.add_argument(
        "-p",
        nargs=2,
        action="append",
        default=[],
        dest="parameters",
        metavar=("NAME", "VALUE"),
        help="set a notebook's parameter, a field of the presets or an option of TRL's GRPOConfig",
    )


def _add_notebooks(commands: Any) -> None:
    parser = commands.add_parser("notebooks", help="copy the notebooks, their results and the manual here")
    parser.add_argument("--open", action="store_true", dest="opens_lab", help="then open the start page in JupyterLab")
    parser.set_defaults(command=_run_notebooks)


def _add_runs(commands: Any) -> None:
    parser = commands.add_parser("runs", help="list, show or delete your runs")
    parser.set_defaults(command=_run_runs)
    parser.add_argument("action", nargs="?", choices=["list", "show", "delete"], default="list")
    parser.add_argument("names", nargs="*", metavar="RUN", help="as the list has it")


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verifier", help="for SR: fill:NAME, a local model, or openai:NAME")
    parser.add_argument(
        "--columns", type=_parse_columns, help="your column for each field: question=problem,completion=reply"
    )
    parser.add_argument("--style", choices=["tags", "prose", "plain"], help="the traces' format (default: their own)")


def _add_metric_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metrics", help="with commas between, such as cir,sr,cros. A wrong name lists them all")
    parser.add_argument("--editor", help="for SR−: overlap (a rule; the default) or a model")
    parser.add_argument("--corrupter", help="for Adding Mistakes: rule (the default) or a model")
    parser.add_argument("--judge", help="for traits and step statistics: rules (the default) or a model")
    parser.add_argument("--frozen", help="for CRoS: the model as it was before RL (default: --model)")
    parser.add_argument("--cir-base", choices=["e", "2"], default="e")
    parser.add_argument("--cir-aggregation", choices=["product", "per_token"], default="product")
    parser.add_argument("--cir-cuts", choices=["tokens", "deciles", "words"], default="tokens")
    parser.add_argument("--group-by", metavar="COLUMN", help="also give the means for each value of this column")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="bfloat16 halves the memory, and rounds")
    parser.add_argument("--device-map", help="auto spreads the model over all GPUs")
    parser.add_argument("--out", type=Path, help="a .csv or .jsonl file for the table, or an .html file for a report")


def _parse_columns(text: str) -> dict[str, str]:
    columns = {}
    for pair in text.split(","):
        field, separator, column = pair.partition("=")
        if not separator:
            raise argparse.ArgumentTypeError("write each as FIELD=COLUMN")
        columns[field.strip()] = column.strip()
    return columns


def _run_evaluate(cir_base: str, cir_aggregation: str, cir_cuts: str, **options: Any) -> None:
    cotlab.evaluate(cir_variant={"base": cir_base, "aggregation": cir_aggregation, "cuts": cir_cuts}, **options)


def _run_score(cir_base: str, cir_aggregation: str, cir_cuts: str, **options: Any) -> None:
    from cotlab.storage.files import format_csv

    with redirect_stdout(sys.stderr):  # stdout is for the table
        table = cotlab.score(
            cir_variant={"base": cir_base, "aggregation": cir_aggregation, "cuts": cir_cuts}, **options
        )
    if not (table.status == "ok").any():
        raise ValueError(f"No row of {options['traces'].name} could be read, so nothing was written.")
    if "out" not in options:
        sys.stdout.write(format_csv(table))


def _run_compare(**options: Any) -> None:
    from cotlab.scoring.compare import compare, format_comparison

    print(format_comparison(compare(**options)))


def _run_view(out: Path, **options: Any) -> None:
    from cotlab.storage.files import check_output_path

    check_output_path(out, [options["traces"]], (".html",))
    cotlab.view(**options).save(out)


def _run_reproduce(numbers: list[str], preset: str, plan: bool, parameters: list[tuple[str, str]]) -> None:
    from cotlab.study.reproduce import reproduce

    reproduce(numbers, {"preset": preset, **dict(parameters)}, only_plan=plan)


def _run_notebooks(opens_lab: bool) -> None:
    from cotlab.lab import copy_notebooks, open_lab

    directory = copy_notebooks()
    print(f"Start at {directory / 'start_here.ipynb'}.", flush=True)
    if opens_lab:
        open_lab(directory)


def _run_runs(action: str, names: list[str]) -> None:
    from cotlab.training import runs

    if (action == "list") == bool(names):
        raise ValueError("`runs show` and `runs delete` take the names of runs, and `runs list` takes none.")
    if action == "list":
        print(runs.format_run_list())
    elif action == "show":
        print("\n\n".join(map(runs.format_run, names)))
    else:
        print(runs.delete_runs(names))
