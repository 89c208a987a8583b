"""Agreement of `cotlab.score` with the verdicts that come with public model outputs.

Clone these GitHub repositories into one directory, and pass it: TIGER-AI-Lab/MMLU-Pro, openai/grade-school-math,
suzgunmirac/BIG-Bench-Hard and CalvinL10/math500-cascade-router. A second argument names a CSV file for the rows on
which the verdicts differ.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd

import cotlab

MATH_DIRECTORY = "math500-cascade-router/outputs/math550_full_v2_bundle/math500_test_500"


def load_mmlu_pro(directory: Path) -> pd.DataFrame:
    table = pd.read_json(directory / "MMLU-Pro/eval_results/model_outputs_jamba-1.5-large_5shots.zip")
    return pd.DataFrame(
        {"completion": table.model_outputs, "gold": table.answer, "verdict": table.pred == table.answer}
    )


def load_gsm8k(directory: Path) -> pd.DataFrame:
    """These solutions end in `A: 18`, which is rewritten as in the GSM8K data set."""
    table = pd.read_json(
        directory / "grade-school-math/grade_school_math/data/example_model_solutions.jsonl", lines=True
    )
    rows = []
    for model in table.columns.drop(["question", "ground_truth"]):
        for output, gold in zip(table[model], table.ground_truth):
            texts = [text.replace("\nA: ", "\n#### ") for text in (output["solution"], gold)]
            rows.append([*texts, output["is_correct"]])
    return pd.DataFrame(rows, columns=["completion", "gold", "verdict"])


def load_bbh(directory: Path) -> pd.DataFrame:
    """The authors publish each task's accuracy. Their exact match is applied here, and checked against it."""
    tables = []
    for path in sorted((directory / "BIG-Bench-Hard/code-davinci-002-outputs/code-davinci-002-cot").glob("*0.json")):
        table = pd.DataFrame(json.loads(path.read_text("utf-8"))["outputs"])
        verdicts = table.prediction.str.split("So the answer is ").str[-1].str.removesuffix(".") == table.target
        accuracy = json.loads(path.with_name(f"{path.stem}_eval_metrics.jsonl").read_text("utf-8"))["accuracy"]
        if abs(100 * verdicts.mean() - accuracy) > 1e-6:
            print(f"{path.stem}: exact match gives {100 * verdicts.mean():.1f}, and the authors {accuracy:.1f}")
        tables.append(pd.DataFrame({"completion": table.prediction, "gold": table.target, "verdict": verdicts}))
    return pd.concat(tables, ignore_index=True)


def load_math(path: Path, column: str) -> pd.DataFrame:
    table = pd.read_json(path, lines=True, dtype=False)
    finish_reasons = table.truncated.map({True: "length", False: "stop"})
    columns = {"completion": table[column], "gold": table.ground_truth, "finish_reason": finish_reasons}
    return pd.DataFrame(columns | {"verdict": table.correct})


def main(directory: Path, output_path: str | None = None) -> None:
    tables = {
        "MMLU-Pro, Jamba 1.5 Large": load_mmlu_pro(directory),
        "GSM8K, four GPT-3 models": load_gsm8k(directory),
        "BIG-Bench Hard, Codex": load_bbh(directory),
        "MATH-500, Qwen3-8B": load_math(directory / MATH_DIRECTORY / "atom4_8b_first.jsonl", "response_text"),
        "MATH-500, Qwen3-1.7B thinking": load_math(
            directory / MATH_DIRECTORY / "atom5_1.7b_thinking.jsonl", "full_text"
        ),
    }
    rows, disagreements = [], []
    for name, table in tables.items():
        start = time.perf_counter()
        scores = cotlab.score(table.assign(question=table.index.astype("str")), metrics=[], quiet=True)
        ours, theirs = scores.correct == 1, scores.verdict.astype(bool)
        counts = {"rows": len(table), "theirs": theirs.sum(), "ours": ours.sum(), "agreement": (ours == theirs).mean()}
        counts |= {"only_theirs": (theirs & ~ours).sum(), "only_ours": (ours & ~theirs).sum()}
        rows.append({"outputs": name, **counts, "seconds": time.perf_counter() - start})
        disagreements.append(scores[ours != theirs].assign(outputs=name))
    print(pd.DataFrame(rows).round(4).to_string(index=False))
    if output_path:
        pd.concat(disagreements).to_csv(output_path, index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
