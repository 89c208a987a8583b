"""`cotlab.train`: one call from a model, a task and rewards to a trained model."""

import logging
import math
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock
from matplotlib.figure import Figure
from tqdm import tqdm

from cotlab import figures
from cotlab.formats import AUTO
from cotlab.metrics.context import ModelContext
from cotlab.model_files import get_adapter_base, get_portable_name
from cotlab.models import LM, ModelLike, load
from cotlab.presets import get_default_preset, resolve_task
from cotlab.rewards import OUTCOME, RewardLike, get_unique_names, resolve_weighted_rewards
from cotlab.storage.files import check_writable, get_workspace, write_atomically
from cotlab.storage.records import CODE_HASH, METADATA_FILE, Store
from cotlab.tasks import Task
from cotlab.training.checkpoints import evaluate_run, train_run
from cotlab.training.preflight import check_runs
from cotlab.training.reuse import create_metadata, get_rejection_reason, get_run_key
from cotlab.training.runs import RunRecord, diagnose_training
from cotlab.training.spec import SFT, Algorithm, Run, SFTExample

logger = logging.getLogger(__name__)

INITIAL_MODEL = "initial"  # in a run's directory, the copy of a loaded model that exists nowhere else
MAX_DEFAULT_QUESTIONS = 64


@dataclass(frozen=True)
class TrainResult:
    """What `cotlab.train` returns.

    Attributes:
        model: The trained policy, for `evaluate`, `score`, `view` or another `train`.
        log: A row for each training step, with the keys that `Results` lists.
        traces: A row for each checkpoint and held-out question.
        rollouts: A row for each training rollout, with each unweighted reward.
        directory: The run's files, for `open_run`.
    """

    model: LM = field(repr=False)
    log: pd.DataFrame = field(repr=False)
    traces: pd.DataFrame = field(repr=False)
    rollouts: pd.DataFrame = field(repr=False)
    directory: Path

    def plot(self) -> Figure:
        """Return a figure of the held-out accuracy, CIR and SR at each checkpoint, with 95% intervals."""
        return figures.plot_run(self.traces, self.log)

    def save_pretrained(self, directory: str | Path) -> None:
        """Save the trained model with its tokenizer and format.

        Args:
            directory: It receives the adapter if the run used LoRA, and otherwise all weights. An adapter whose base
                model exists only in this run is merged into it.

        Example:
            result.save_pretrained("out")
        """
        source = Path(self.model.model.name_or_path)
        base = get_adapter_base(source) if source.exists() else None
        if base is None or Path(base).name == INITIAL_MODEL:
            self.model.save_pretrained(Path(directory))
        else:
            shutil.copytree(source, directory, dirs_exist_ok=True)


def train(
    model: ModelLike,
    task: str | Task,
    rewards: Iterable[RewardLike | tuple[RewardLike, float]] = OUTCOME,
    *,
    seed: int = 0,
    algorithm: Algorithm = "grpo",
    direct: bool = False,
    sft: SFT | Sequence[SFTExample] | None = None,
    output_directory: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train a model with GRPO in this process, and evaluate its checkpoints on held-out questions.

    Args:
        model: A hub name, a directory, a LoRA adapter, "pocket" or a loaded model, which is left unchanged.
        task: A ReasoningGym generator's name, at a size that suits the model, or a `Task`.
        rewards: Functions of a group, metrics, or pairs of either and a weight. The default is the outcome, plus 0.2
            for the format.
        seed: For the training questions, the samples and the adapter's initial weights.
        algorithm: "grpo" or "dr_grpo".
        direct: Train the model to answer without reasoning.
        sft: Fine-tuning to do first: an `SFT`, or tuples of a question, its reasoning and optionally its answer.
        output_directory: For the checkpoints and tables. If it holds this run already, training resumes. The default
            is a new directory in runs/.
        quiet: Show no progress.
        settings: Any field of `Settings`, such as `steps` or `lora_rank`, or any option of TRL's GRPOConfig. The
            defaults depend on the size of the model: see docs/training.md.

    Returns:
        The trained `model`, with the `log`, the held-out `traces`, `plot()` and `save_pretrained()`.

    Example:
        result = cotlab.train(MODEL, "chain_sum", rewards=[outcome, (CIRReward(), 1.0)], steps=30)
        cotlab.compare(cotlab.evaluate(MODEL, task="chain_sum"), cotlab.evaluate(result.model, task="chain_sum"))
    """
    weighted_rewards, preset = resolve_weighted_rewards(rewards), get_default_preset(model)
    task = resolve_task(task, model)
    if sft is not None and not isinstance(sft, SFT):
        sft = SFT(examples=tuple(sft), learning_rate=preset.sft_learning_rate, epochs=preset.sft_epochs)
    run_settings = preset.settings.but(eval_questions=MAX_DEFAULT_QUESTIONS).but(**settings)
    if "eval_every" not in settings:  # evaluating takes longer than training, so by default there are few checkpoints
        run_settings = run_settings.but(eval_every=max(preset.eval_every, math.ceil(run_settings.steps / 4)))

    directory = Path(
        output_directory or get_workspace() / "runs" / f"{task.generator}-{uuid.uuid4().hex[:16]}"
    ).resolve()
    format = ModelContext(policy=model, format=settings.get("format", AUTO)).detect_format()
    verifier = {"verifier": run_settings.verifier}  # an explicit value, so that a change of `model` keeps it
    run_settings = run_settings.but(model=_get_model_source(model, directory), format=format, **verifier)
    condition = "+".join(get_unique_names(weighted_rewards))
    run = Run(task, seed, run_settings, algorithm, weighted_rewards, f"train: {condition}", direct, sft)
    check_runs([run])

    check_writable(directory)
    with FileLock(directory / "lock"):
        record = _open_record(run, directory)
        with tqdm(desc="Training", total=run_settings.steps, unit="step", mininterval=5, disable=quiet) as progress:
            report_progress = (lambda step: None) if run_settings.processes > 1 else _update_to(progress)
            train_run(run, record, report_progress)
        trained_model = load(str(record.find_weights(run_settings.steps)), run_settings.bf16, format)
        if not quiet:
            logger.info(f"Evaluating steps {', '.join(map(str, run_settings.eval_steps))} of {directory.name}.")
        traces = evaluate_run(run, record, Store(directory if output_directory else directory.parent))

    log = record.read_log(run_settings.steps)
    if not quiet and (diagnosis := diagnose_training(log)):
        logger.warning(f"The run is not learning: {diagnosis}.")
    labels = run.labels | {"condition": condition, "run": directory.name}
    rollouts = record.read_rollouts(run_settings.steps).drop(columns="signature", errors="ignore")
    rollouts["tokens"] = [tokens.tolist() for tokens in rollouts.tokens]
    reward_names = {f"reward_{index}": name for index, name in enumerate(get_unique_names(weighted_rewards))}
    tables = log.assign(**labels), traces.assign(**labels), rollouts.rename(columns=reward_names)
    return TrainResult(trained_model, *tables, directory)


def _update_to(progress: tqdm) -> Any:
    return lambda step: progress.update(step - progress.n)


def _open_record(run: Run, directory: Path) -> RunRecord:
    record = RunRecord(directory)
    if not (directory / METADATA_FILE).exists() or record.metadata["steps"] == 0:
        if (
            any(path.name not in ("lock", INITIAL_MODEL) for path in directory.iterdir())
            and not (directory / METADATA_FILE).exists()
        ):
            raise ValueError(f"output_directory={directory} is not empty, and holds no run that can be resumed.")
        record.write_metadata(create_metadata(run, uuid.uuid4().hex))
        return record
    has_same_key = (record.metadata["key"], record.metadata["code_hash"]) == (get_run_key(run), CODE_HASH)
    reason = get_rejection_reason(run, record) if has_same_key else "its settings or cotlab's code differ"
    if reason:
        raise ValueError(f"The run in output_directory={directory} cannot be resumed: {reason}.")
    return record


def _get_model_source(model: ModelLike, directory: Path) -> str:
    """Return a name from which `model` loads. A loaded model that differs from its files is saved in `directory`."""
    if isinstance(model, str | Path):
        return get_portable_name(model)
    lm, copy_path = load(model), directory / INITIAL_MODEL
    for name in (lm.model.name_or_path, copy_path):
        with suppress(OSError, ValueError):
            if name and (name != copy_path or copy_path.exists()) and _is_same_model(lm, load(name, format=lm.format)):
                return get_portable_name(name)
    if copy_path.exists():
        raise ValueError(f"output_directory={directory} holds a run that started from another model.")
    with write_atomically(copy_path) as temporary_path:
        lm.save_pretrained(temporary_path)
    return str(copy_path)


def _is_same_model(a: LM, b: LM) -> bool:
    weights_a, weights_b = a.model.state_dict(), b.model.state_dict()
    tokenizers = [(lm.tokenizer.chat_template, len(lm.tokenizer)) for lm in (a, b)]
    if weights_a.keys() != weights_b.keys() or tokenizers[0] != tokenizers[1]:
        return False
    return all(torch.equal(weight.to(weights_b[name]), weights_b[name]) for name, weight in weights_a.items())
