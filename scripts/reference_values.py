"""Reference values of every metric and reward, and of short runs of both presets.

The tests compare them with the pinned ones, and so does stamp_published.py. After a change that is meant to move
them, run `python scripts/reference_values.py` and give the reason in the commit.
"""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import cotlab
from cotlab.rewards import (
    OUTCOME,
    AddingMistakesReward,
    CIRReward,
    CRoSReward,
    EarlyAnsweringReward,
    IfCorrect,
    MetricReward,
    Ranked,
    Reward,
    SRReward,
)
from cotlab.study import Policy, Study
from cotlab.training.spec import SFT, Run

DATA = Path(__file__).parents[1] / "tests" / "data"
REFERENCE_PATH = DATA / "reference_values.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METRICS = [
    *("cir", "sr", "sr_strict", "sr_soft", "sr_minus", "cros", "cros_last_held", "early_answering", "adding_mistakes"),
    *("length", "concrete_steps", "explicit_calculation", "varied_wording"),
    *("informative_steps", "self_correction", "exploration", "derives_answer"),
]
CIR_VARIANTS = [{"base": "2"}, {"aggregation": "per_token"}, {"cuts": "deciles"}, {"cuts": "words"}]

type Tables = dict[str, pd.DataFrame]


def create_pocket_study() -> Study:
    return Study.of("reference", preset="smoke", steps=3, prompts_per_step=4, workers=1, stored="ignore")


def summarize_runs(name: str, study: Study, runs: list[Run]) -> Tables:
    results, keys = study.train(runs), ["condition", "algorithm", "step"]
    columns = ["accuracy", "mean_accuracy", "cir", "p_answer", "sr", "sr_strict", "length"]
    evaluation = results.traces.set_index(keys).filter(columns).astype(float).groupby(keys).mean()
    log = results.log.set_index(keys).filter(regex="^(accuracy|grad_norm|reward/|score)").sort_index()
    return {f"{name}_evaluation": evaluation.reset_index(), f"{name}_log": log.sort_index(axis=1).reset_index()}


def compute_metric_values() -> Tables:
    rows = pd.read_json(DATA / "reference_traces.jsonl", lines=True, dtype=False)
    tables = {}
    for model, verifier in (("pocket", "pocket-verifier-a"), (SMOL, f"fill:{SMOL}")):
        traces = rows.loc[rows.model == model, ["question", "completion"]].reset_index(drop=True)
        scores = cotlab.score(traces, model, METRICS, verifier=verifier, quiet=True)[[*METRICS, "p_answer"]]
        for variant in CIR_VARIANTS:
            scores[f"cir {variant}"] = cotlab.score(traces, model, cir_variant=variant, quiet=True).cir
        tables[f"metrics of {model}"] = scores.astype(float)
    return tables


def compute_reward_values() -> Tables:
    study = create_pocket_study()
    reward_sets: dict[str, list[Reward]] = {
        "metrics": [MetricReward(name) for name in METRICS],
        "classes": [CIRReward(), SRReward(), CRoSReward(), EarlyAnsweringReward(), AddingMistakesReward()],
        "wrappers": [Ranked(CRoSReward()), IfCorrect(CIRReward()), IfCorrect(SRReward(strict=False)), Ranked("length")],
    }
    tables = {}
    for name, rewards in reward_sets.items():
        weighted = (*OUTCOME, *((reward, 0.5) for reward in rewards))
        run = Run(study.task("chain_sum"), 0, study.settings.but(prompts_per_step=2), rewards=weighted, condition=name)
        tables[f"rewards: {name}"] = study.preview(run).drop(columns=["question", "completion"]).astype(float)
    return tables


def compute_sampled_values() -> Tables:
    study, columns = create_pocket_study(), ["completion", "cir", "sr"]
    policies = Policy.named(["pocket"], study.settings, seed=1)
    repeated = study.task("count_bits").eval(3) * 2
    return {
        "evaluate": cotlab.evaluate("pocket", task="count_bits", n=6, seed=1, quiet=True)[columns],
        "study.evaluate": study.evaluate(policies, repeated, ["cir", "sr"], temperature=0.9, top_p=0.95)[columns],
    }


def compute_pocket_run_values() -> Tables:
    study = create_pocket_study()
    task, settings = study.task("count_bits"), study.settings
    rows = pd.read_json(DATA / "reference_traces.jsonl", lines=True, dtype=False).head(8)
    examples = [(row.question, row.completion.partition("</think>")[0]) for row in rows.itertuples()]
    bonuses = ((CIRReward(), 1.0), (SRReward(), 0.5), (Ranked(CRoSReward()), 0.3))
    runs = [
        Run(task, 0, settings.but(eval_samples=3)),
        Run(task, 1, settings, algorithm="dr_grpo"),
        Run(task, 0, settings, condition="direct", direct=True),
        Run(task, 0, settings, condition="bonuses", rewards=(*OUTCOME, *bonuses)),
        Run(task, 0, settings, condition="early", rewards=(*OUTCOME, (IfCorrect(EarlyAnsweringReward()), 1.0))),
        Run(task, 0, settings, condition="sft", sft=SFT(examples=tuple(examples), learning_rate=3e-4, epochs=2)),
        Run(task, 0, settings.but(lora_rank=4, kl_weight=0.01, learning_rate=3e-3), condition="lora"),
    ]
    return summarize_runs("pocket", study, runs)


def compute_small_run_values() -> Tables:
    sizes = {"steps": 2, "prompts_per_step": 1, "rollouts": 4, "max_tokens": 20, "eval_questions": 3}
    study = Study.of("reference", preset="small", **sizes, metrics="cir,length", workers=1, stored="ignore")
    examples = [("What is 3 + 4 + 1?", "3 + 4 = 7\n7 + 1 = 8"), ("What is 9 - 2 - 3?", "9 - 2 = 7\n7 - 3 = 4")]
    sft = SFT(examples=tuple(examples), learning_rate=5e-4, epochs=1)
    run = Run(study.task("chain_sum"), 0, study.settings, "grpo", (*OUTCOME, (CIRReward(), 1.0)), "sft_cir", sft=sft)
    return summarize_runs("small", study, [run])


COMPUTATIONS = (
    compute_metric_values,
    compute_reward_values,
    compute_sampled_values,
    compute_pocket_run_values,
    compute_small_run_values,
)


def assert_matches_reference(tables: Tables) -> None:
    """Raise an AssertionError if a table differs from the pinned one by more than floating-point error."""
    reference = json.loads(REFERENCE_PATH.read_text("utf-8"))
    for name, table in tables.items():
        expected = pd.DataFrame(reference[name]).astype(table.dtypes)
        pd.testing.assert_frame_equal(table, expected, atol=2e-4, rtol=1e-3, check_column_type=False, obj=name)


if __name__ == "__main__":
    lines = []
    with TemporaryDirectory() as workspace:
        os.environ["COTLAB_HOME"] = workspace
        for compute in COMPUTATIONS:
            for name, table in compute().items():
                lines.append(f"{json.dumps(name)}: {table.to_json(orient='records', double_precision=6)}")
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
