"""Checking that everything which a job requires is available, before it starts."""

import importlib.util
from collections.abc import Iterable

import torch

from cotlab.chat_api import is_api_model, is_paid_model, load_chat
from cotlab.metrics.base import Metric
from cotlab.metrics.context import AUXILIARY_ROLES, FROZEN, RULE_NAMES
from cotlab.metrics.registry import deduplicate_metrics, get_metrics
from cotlab.metrics.verifiers import FILL_PREFIX
from cotlab.model_files import POCKET_MODELS, get_model_version, is_pocket_model
from cotlab.rewards import get_reward_metric
from cotlab.spending import Budget
from cotlab.tasks import POCKET_TASKS, Task
from cotlab.training.spec import Run, Settings


def list_metrics(run: Run) -> tuple[list[Metric], list[Metric]]:
    """Return the metrics that the run's rewards compute, and those that its evaluations compute."""
    if run.direct:
        return [], []
    reward_metrics = [metric for reward, _ in run.rewards if (metric := get_reward_metric(reward))]
    return reward_metrics, deduplicate_metrics(get_metrics(run.settings.metrics))


def get_auxiliary_models(metric: Metric, settings: Settings, for_rewards: bool = False) -> dict[str, str]:
    """Return the name of the model in each auxiliary role that `metric` requires. Rules are left out."""
    context = settings.create_context(for_rewards).with_options(metric.options)
    names = {role: context.get_name(role) for role in metric.required_models if role in AUXILIARY_ROLES}
    return {role: name for role, name in names.items() if name not in RULE_NAMES}


def list_required_models(run: Run) -> list[str]:
    names = [run.settings.model]
    for metrics, for_rewards in zip(list_metrics(run), (True, False)):
        for metric in metrics:
            names += get_auxiliary_models(metric, run.settings, for_rewards).values()
    return names


def check_runs(runs: Iterable[Run], has_remote_gpus: bool = False) -> None:
    """Raise an error if a model cannot read its task or its traces, or if something is unavailable."""
    requirements = []
    for run in runs:
        model, is_pocket = run.settings.model, is_pocket_model(run.settings.model)
        for task in run.task.get_leaves():
            if is_pocket and type(task) is Task and task.generator not in POCKET_TASKS:
                raise ValueError(
                    f"The pocket model does not know {task.generator}. It knows: {', '.join(POCKET_TASKS)}."
                )
        if not is_pocket and set(list_required_models(run)) & set(POCKET_MODELS):
            raise ValueError(
                f"A pocket verifier cannot read {model}'s traces. Set `verifier`, or use the `small` preset."
            )
        requirements += [(run.settings, name) for name in list_required_models(run)]
    check_requirements(requirements, has_remote_gpus)


def check_requirements(requirements: Iterable[tuple[Settings, str]], has_remote_gpus: bool = False) -> None:
    """Raise one OSError that lists every missing GPU, package, model and key. Each requirement names a model."""
    messages, model_names = [], dict[str, None]()
    for settings, name in requirements:
        if settings.needs_gpu and not has_remote_gpus and torch.cuda.device_count() < settings.processes:
            messages.append(
                f"{settings.model} needs {settings.processes} GPU(s), and {torch.cuda.device_count()} are visible."
            )
        if settings.vllm and importlib.util.find_spec("vllm") is None:
            messages.append('`vllm` is set, but vLLM is not installed: pip install -e ".[vllm]".')
        model_names[name.removeprefix(FILL_PREFIX)] = None
    messages += [_get_access_error(name) for name in model_names if name != FROZEN]
    if any(messages):
        raise OSError("\n".join(dict.fromkeys(filter(None, messages))))


def _get_access_error(name: str) -> str:
    budget = Budget.from_environment()
    if is_paid_model(name) and budget and budget.max_dollars == 0 and budget.compute_cost(1, 1) > 0:
        return f"{name} is a paid model. To consent, set `max_dollars`. `cotlab reproduce --plan` estimates the cost."
    try:
        _ = load_chat(name) if is_api_model(name) else get_model_version(name)
    except OSError as error:
        cause = str(error).splitlines()[0]
        advice = "If it is gated, accept its licence on the hub and run `hf auth login`."
        return cause if is_api_model(name) else f"The model {name} is not available: {cause} {advice}"
    return ""
