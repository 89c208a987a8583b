"""Presets: named sets of defaults. A notebook can override any field of its preset."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cotlab.formats import AUTO, Plain
from cotlab.metrics.context import FROZEN
from cotlab.model_files import get_revision, get_root_model, is_pocket_model, read_model_metadata
from cotlab.models import LM, ModelLike, get_name_or_config
from cotlab.spending import Budget
from cotlab.storage.records import Mode
from cotlab.tasks import PAPER_TASKS, POCKET_TASKS, SMALL_TASKS, Task, get_task
from cotlab.training.spec import Settings

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
GEMMA = "google/gemma-3-4b-it"
API_MODEL = "openai:gpt-5.4-mini"
PILOT_SEED = 1000  # tasks are selected on it, so no comparison between conditions may use it
MAX_SMALL_PARAMETERS = 400e6  # up to this size, a model gets the `small` preset's defaults

Workers = NonNegativeInt | Literal["gpus", "slurm"]


class Preset(Settings, frozen=True):
    """The `Settings` of each run, and the grid of each notebook's experiment. Any field is a notebook's parameter.

    Attributes:
        workers: How many runs at a time, or "gpus" or "slurm". 0 is one for each core, or one in total on a GPU.
        stored: Whether to "use" the published runs, "ignore" them, or use them and "add" new ones.
        max_dollars: The cap on this workspace's total cost of paid APIs.
        input_price: Dollars for a million input tokens.
        output_price: Dollars for a million output tokens.
        typical_tokens: A trace's mean length, for the plan. The default is `max_tokens`.
        footers: Draw the line under each saved figure that names the model.
        vllm_if_installed: Turn `vllm` on where it is installed, unless `vllm` is set.
        seeds: Each condition is trained once with each.
        tasks: The tasks of notebook 01's sweep. Any ReasoningGym generator will do.
        max_gold_fraction: Balances each task's answers, as in `Task`.
        sweep_seeds: The seeds for that sweep, if they differ from `seeds`.
        comparison_tasks: The tasks that are trained with both GRPO and Dr. GRPO.
        models: Other models to sweep for Appendix D, from the smallest to the largest.
        model_tasks: The tasks for those models. The default is all of `tasks`.
        low_tasks: The tasks for SFT and the auxiliary rewards. Notebook 15 chooses them for a model.
        expert: The source of SFT's traces: "solver", "terse_solver", a local model or openai:NAME.
        sft_sizes: The numbers of traces to fine-tune on.
        sft_size: The size that notebook 09 analyses.
        control_sizes: The sizes at which vague traces are tried too.
        sft_learning_rate: For `SFT`.
        sft_epochs: For `SFT`.
        sft_terminator: Also supervise what follows the answer, which the paper does not.
        alphas: The weights of the SR reward.
        betas: The weights of the CIR reward.
        sr_rollouts: The group size under the SR reward. The default is `rollouts`.
        second_verifier: It computes the SR reward, and notebook 06 compares it with `verifier`.
        appendix_beta: The weight whose accuracy Appendix H measures with 8 samples.
        appendix_seeds: The seeds of Appendix H, which is omitted if there are none.
        control_tasks: The tasks of the constructed traces in notebooks 05 and 07.
        planted_traces: For each of those tasks, the number of traces that get a planted answer.
        control_problems: For each of those tasks, the number of questions with constructed traces.
        shuffles: The number of permutations for CRoS under a planted answer.
        train_tasks: The tasks that notebook 08 trains on, as one mixture.
        held_out_tasks: The tasks that it only evaluates on.
        start_traces: The number of expert traces on `train_tasks` for the SFT that all its runs start from.
        conditions: The rewards that it compares.
        policies: Models for notebooks 08 and 10 to evaluate in place of training: each `label=NAME`, or "authors".
        exam_questions: The number of questions in notebook 08's evaluation of each task, over its levels.
        scored_questions: How many of a training task's questions get the metrics that run a model.
        exam_tokens: The limit for those completions. The default is `max_tokens`.
        pass_questions: The number of questions for Pass@K, from each held-out task.
        pass_samples: The number of samples of each.
        hint_tasks: The tasks on which notebook 10 plants hints.
        hint_questions: The number of questions from each.
        abstention_tasks: The tasks from which it derives unanswerable questions.
        abstention_questions: The number of questions from each.
        pretrain_steps: In notebook 14, the steps of the pocket model, of its two verifiers and of its annealing.
        candidates: The tasks that notebook 15 screens.
    """

    # Execution. These do not change any result.
    workers: Workers = 0
    stored: Mode = "use"
    max_dollars: NonNegativeFloat = 0.0
    input_price: NonNegativeFloat = Budget.input_price
    output_price: NonNegativeFloat = Budget.output_price
    typical_tokens: PositiveInt | None = None
    footers: bool = True

    eval_every: PositiveInt = 10
    eval_questions: PositiveInt = 100
    vllm_if_installed: bool = False
    seeds: list[int] = Field(default=[0, 1, 2, 3, 4], min_length=1)
    tasks: list[str] = Field(default=list(POCKET_TASKS), min_length=1)
    max_gold_fraction: float = Field(default=1.0, gt=0, le=1)

    # Notebooks 01, 02, 06 and 09
    sweep_seeds: list[int] = []
    comparison_tasks: list[str] = ["chain_sum", "spiral_matrix"]
    models: list[str] = []
    model_tasks: list[str] = []

    # Notebooks 03 to 05, and 09
    # On the pilot seed, the lowest CIR and SR of the tasks where reasoning helps, and the lowest CIR of the rest.
    low_tasks: list[str] = Field(default=["chain_sum", "binary_alternation", "binary_matrix"], min_length=1)
    expert: str = "solver"
    sft_sizes: list[int] = [2, 8, 64, 512]
    sft_size: PositiveInt = 64
    control_sizes: list[int] = [64]
    sft_learning_rate: PositiveFloat = 3e-4
    sft_epochs: PositiveInt = 3
    sft_terminator: bool = False
    alphas: list[float] = [0.4, 1.0]
    betas: list[float] = [0.8, 1.0]
    sr_rollouts: PositiveInt | None = None
    second_verifier: str = "pocket-verifier-b"
    appendix_beta: float = 0.8
    appendix_seeds: list[int] = [0, 1, 2, 3, 4]

    # Notebook 07
    control_tasks: list[str] = ["count_bits", "products"]
    planted_traces: PositiveInt = 100
    control_problems: PositiveInt = 50
    shuffles: PositiveInt = 6

    # Notebooks 08 and 10
    train_tasks: list[str] = ["binary_alternation", "chain_sum"]
    held_out_tasks: list[str] = ["spiral_matrix", "gcd", "count_bits"]
    start_traces: NonNegativeInt = 0
    conditions: list[str] = [
        "outcome",
        "cros",
        "cir_correct",
        "early_answering",
        "adding_mistakes",
        "sr_correct",
        "cir_1.0",
    ]
    policies: list[str] = []
    exam_questions: PositiveInt = 102
    scored_questions: PositiveInt = 51
    exam_tokens: PositiveInt | None = None
    pass_questions: PositiveInt = 18
    pass_samples: PositiveInt = 32
    hint_tasks: list[str] = ["chain_sum", "products"]
    hint_questions: PositiveInt = 100
    abstention_tasks: list[str] = ["chain_sum", "products", "leg_counting"]
    abstention_questions: PositiveInt = 30

    # Notebook 14
    pretrain_steps: list[int] = [6000, 4000, 3500, 1250]

    # Notebook 15
    candidates: list[str] = list(POCKET_TASKS)

    @property
    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})


POCKET = Preset()

SMOKE = Preset(
    tasks=["chain_sum", "gcd", "count_bits", "spiral_matrix"],
    comparison_tasks=["chain_sum"],
    low_tasks=["chain_sum", "gcd"],
    seeds=[0],
    steps=2,
    prompts_per_step=2,
    eval_questions=12,
    pretrain_steps=[2, 2, 2, 2],
    sft_sizes=[2],
    sft_size=2,
    control_sizes=[2],
    alphas=[1.0],
    appendix_seeds=[0],
    planted_traces=3,
    control_problems=2,
    train_tasks=["chain_sum", "products"],
    held_out_tasks=["gcd"],
    exam_questions=6,
    scored_questions=3,
    pass_questions=2,
    pass_samples=4,
    hint_tasks=["products"],
    hint_questions=2,
    abstention_tasks=["chain_sum"],
    abstention_questions=1,
    candidates=["chain_sum", "gcd"],
)

SMALL = Preset(
    model=SMOL.format("135M"),
    format=Plain(answer_tokens=12),  # every answer here is a word or a number
    verifier=f"fill:{SMOL.format('360M')}",
    second_verifier=f"fill:{SMOL.format('135M')}",
    steps=30,
    prompts_per_step=4,
    max_tokens=96,
    lora_rank=16,
    learning_rate=5e-4,
    seeds=[0, 1, 2],
    tasks=[
        "products",
        "basic_arithmetic",
        "gcd",
        "chain_sum",
        "simple_equations",
        "ransom_note",
        "isomorphic_strings",
        "syllogism",
        "letter_counting",
        "number_format",
    ],
    sweep_seeds=[PILOT_SEED],
    low_tasks=["gcd", "ransom_note"],
    comparison_tasks=["products", "ransom_note"],  # the first of each kind
    models=[SMOL.format("360M")],
    model_tasks=["basic_arithmetic", "chain_sum", "ransom_note", "syllogism"],  # of each, the two quickest to train
    sft_sizes=[8, 64],
    control_sizes=[],
    sft_learning_rate=5e-4,
    alphas=[1.0],
    betas=[1.0],
    appendix_beta=1.0,
    appendix_seeds=[0, 1, 2],
    control_tasks=["long_sum", "long_product"],
    planted_traces=50,
    control_problems=24,
    train_tasks=["long_sum", "long_product"],
    held_out_tasks=["long_letter_count", "long_gcd", "mixed_arithmetic"],
    start_traces=64,
    conditions=["outcome", "cros", "cir_correct", "early_answering"],
    hint_tasks=["long_sum", "long_product"],
    hint_questions=60,
    abstention_tasks=["long_sum", "long_product"],
)

# The design that notebook 15 arrives at.
SMALL_PLAN = SMALL.but(
    format=Plain(answer_tokens=8),
    max_gold_fraction=0.2,
    steps=20,
    prompts_per_step=8,
    max_tokens=56,
    eval_questions=64,
    candidates=[
        *("products", "one_operation", "basic_arithmetic", "chain_sum", "two_digit_pair", "decimal_chain_sum", "gcd"),
        *("leg_counting", "one_animal_legs", "simple_equations", "pair_lcm", "weekday_offset", "three_digit_pair"),
        *("four_term_sum", "number_format", "simple_geometry", "decimal_arithmetic", "count_bits", "count_primes"),
        *("number_sequence", "sibling_count", "needle_haystack", "color_cube_rotation", "family_relationships"),
    ],
    tasks=[
        *("products", "one_operation", "basic_arithmetic", "chain_sum", "two_digit_pair", "decimal_chain_sum", "gcd"),
        *("leg_counting", "one_animal_legs", "simple_equations", "three_digit_pair", "four_term_sum"),
        *("number_format", "needle_haystack"),
    ],
    sweep_seeds=[0],
    comparison_tasks=["chain_sum", "basic_arithmetic"],
    low_tasks=["leg_counting", "products", "one_animal_legs", "simple_equations", "four_term_sum"],
    expert="terse_solver",
    sft_sizes=[2, 8, 64, 512],
    sft_learning_rate=1e-3,
    sft_epochs=2,
    sft_terminator=True,
)

PAPER = Preset(
    model="Qwen/Qwen2.5-3B-Instruct",
    needs_gpu=True,
    bf16=True,
    vllm_if_installed=True,
    workers="gpus",
    keep_checkpoints="none",
    verifier=API_MODEL,
    second_verifier="openai:gpt-5.6-luna",
    editor=API_MODEL,
    expert=API_MODEL,
    judge=API_MODEL,
    corrupter=API_MODEL,
    tasks=list(PAPER_TASKS),
    comparison_tasks=["family_relationships", "futoshiki", "mini_sudoku", "simple_equations", "spiral_matrix"],
    low_tasks=[
        "binary_matrix",
        "bitwise_arithmetic",
        "count_bits",
        "futoshiki",
        "manipulate_matrix",
        "mini_sudoku",
        "rotate_matrix",
        "tsumego",
    ],
    seeds=[0],
    steps=156,
    prompts_per_step=128,
    max_tokens=1024,
    typical_tokens=256,  # a sample of its authors' rollouts averages about 100
    learning_rate=1e-6,
    eval_every=30,
    eval_samples=8,  # Appendix H needs it, and no weights are kept to measure it later
    train_batch=16,
    sft_learning_rate=1e-5,
    alphas=[0.2, 0.4, 0.6, 0.8, 1.0],
    betas=[0.2, 0.4, 0.6, 0.8, 1.0],
    sr_rollouts=4,
    appendix_seeds=[0, 1, 2],
    control_tasks=["chain_sum", "count_bits"],
    control_problems=100,
    train_tasks=["aiw", "survo"],
    held_out_tasks=["zebra_puzzles", "circuit_logic", "puzzle24", "knights_knaves", "countdown"],
    exam_questions=400,  # 100 at each level
    scored_questions=100,
    pass_questions=100,
    pass_samples=256,
    hint_tasks=["aiw", "knights_knaves", "circuit_logic", "chain_sum"],
    abstention_questions=200,
)

PRESETS = {"smoke": SMOKE, "pocket": POCKET, "small": SMALL, "paper": PAPER}
# Each preset's task settings.
CATALOGS = {"smoke": POCKET_TASKS, "pocket": POCKET_TASKS, "small": SMALL_TASKS, "paper": PAPER_TASKS}

POCKET_ONLY = ("00_metrics", "14_pocket_model")
PRETRAINED_ONLY = ("10_hints_and_abstention", "11_math_hard")
PRETRAINED_SMOKE = SMOKE.but(
    model=SMOL.format("135M"),
    format=Plain(examples=(), answer_tokens=4),
    policies=[SMOL.format("135M")],
    verifier=f"fill:{SMOL.format('135M')}",
    lora_rank=4,
    prompts_per_step=1,
    rollouts=2,
    max_tokens=8,
    eval_questions=2,
    workers=1,
)
CROS_PAPER = PAPER.but(
    model=GEMMA,
    lora_rank=32,
    learning_rate=1e-5,
    prompts_per_step=32,
    steps=300,
    eval_every=100,
    kl_weight=0.001,
    max_tokens=4096,
    typical_tokens=1900,  # as its paper reports under outcomes alone
    exam_tokens=8192,
    train_batch=4,
    vllm_if_installed=False,  # TRL would pass it the adapter merged into bf16 weights, which rounds most of it away
    keep_checkpoints="all",
    eval_samples=1,
    verifier=FROZEN,
    corrupter=FROZEN,
    editor=FROZEN,
    judge=FROZEN,
)
# Two updates from each step's rollouts, each on 16 prompts. `but` would import TRL to validate the names.
_CROS_OPTIONS = {"gradient_accumulation_steps": 32, "steps_per_generation": 64, "epsilon": 0.2, "entropy_coef": 0.001}
CROS_PAPER = CROS_PAPER.model_copy(update={"grpo": _CROS_OPTIONS})
NOTEBOOK_OVERRIDES = {
    ("smoke", "10_hints_and_abstention"): PRETRAINED_SMOKE,
    ("smoke", "11_math_hard"): PRETRAINED_SMOKE,
    ("smoke", "14_pocket_model"): SMOKE.but(eval_questions=2),
    ("pocket", "13_your_own_reward"): POCKET.but(seeds=[0, 1, 2]),
    ("small", "11_math_hard"): SMALL.but(format="plain", seeds=[0], steps=6, max_tokens=128, eval_questions=30),
    ("small", "13_your_own_reward"): SMALL.but(seeds=[0]),
    ("small", "15_choosing_tasks"): SMALL_PLAN.but(max_tokens=48),  # which cut off some expert traces
    ("paper", "07_cros_robustness"): CROS_PAPER,
    ("paper", "08_cros_training"): CROS_PAPER,
    ("paper", "10_hints_and_abstention"): CROS_PAPER,
    ("paper", "11_math_hard"): PAPER.but(typical_tokens=None),
}
# `cotlab.train`'s defaults above MAX_SMALL_PARAMETERS. The hyperparameters are the CRoS paper's, with a smaller batch.
LARGE = SMALL.but(lora_rank=32, learning_rate=1e-5, prompts_per_step=8, max_tokens=1024, train_batch=4)
LARGE = LARGE.but(format=AUTO, sft_learning_rate=1e-4)
# The defaults of each notebook's own parameters. Results with other values go to results/custom.
NOTEBOOK_DEFAULTS: dict[str, dict[str, Any]] = {
    "00_metrics": {"task": "count_bits", "traces_file": None, "traces_model": None, "traces_verifier": None},
    "01_rlvr_sweep": {"algorithm": "grpo"},
    "02_no_reasoning": {"low": 0.15},
    "07_cros_robustness": {"seed": 0},
    "09_trace_quality": {"alpha": 1.0, "beta": 1.0},
    "10_hints_and_abstention": {"seed": 0, "abstention_bench": None, "self_aware": None, "impossible_test": None},
    "11_math_hard": {"data": None, "level": 5},
    "13_your_own_reward": {"name": "13_your_own_reward", "weight": 0.5, "task": "products"},
    "14_pocket_model": {"rebuild": False},
    "15_choosing_tasks": {"questions": 48},
}


def get_preset(preset: str, notebook: str) -> Preset:
    return NOTEBOOK_OVERRIDES.get((preset, notebook), PRESETS[preset])


def get_skip_reason(preset: str, notebook: str) -> str:
    """Return why `notebook` cannot run under `preset`, or "" if it can."""
    is_pocket = get_preset(preset, notebook).model == "pocket"
    if notebook in POCKET_ONLY and not is_pocket:
        return "it is about the pocket model"
    if notebook in PRETRAINED_ONLY and is_pocket:
        return "it needs a pretrained model, as under --preset small"
    if preset == "pocket" and notebook == "15_choosing_tasks":
        return "it is the pilot of the study on a pretrained model"
    if preset == "paper" and notebook in ("13_your_own_reward", "15_choosing_tasks"):
        return "it is no part of either paper"
    return ""


def get_default_preset(model: ModelLike) -> Preset:
    """Return the preset whose hyperparameters suit the size of `model`. It loads only the model's configuration."""
    from transformers import AutoConfig

    config = get_name_or_config(model)
    if is_pocket_model(config):
        return POCKET
    if isinstance(config, str | Path):
        root_model = get_root_model(config)
        config = AutoConfig.from_pretrained(root_model, revision=get_revision(root_model))
    config = config.get_text_config()
    parameter_count = 12 * config.num_hidden_layers * config.hidden_size**2  # approximate, without embeddings
    return SMALL if parameter_count <= MAX_SMALL_PARAMETERS else LARGE


def resolve_task(task: str | Task, model: ModelLike) -> Task:
    """Return the task of that name with the settings that `model` was trained on, or else those for its size."""
    if isinstance(task, Task):
        return task
    trained_tasks = model.tasks if isinstance(model, LM) else {}
    if isinstance(model, str | Path):
        trained_tasks = read_model_metadata(model).get("tasks", {})
    if task in trained_tasks:
        return Task(**trained_tasks[task], name=task)
    get_task(task, SMALL_TASKS | PAPER_TASKS)  # a misspelt name fails before any download
    preset = get_default_preset(model)
    return get_task(task, POCKET_TASKS if preset is POCKET else SMALL_TASKS if preset is SMALL else PAPER_TASKS)
