"""Validating the metrics and models that a call requests, before any work."""

from collections.abc import Iterable, Mapping
from typing import Any

from cotlab.chat_api import API_PREFIX, is_api_model
from cotlab.metrics import sr
from cotlab.metrics.base import Metric
from cotlab.metrics.context import AUXILIARY_ROLES, DEFAULT_VERIFIER, POCKET_VERIFIER, ModelContext, Variant
from cotlab.metrics.registry import METRICS, MetricLike, get_metrics
from cotlab.metrics.verifiers import Verifier
from cotlab.model_files import is_pocket_model
from cotlab.models import ModelLike, get_name_or_config

POLICY_ROLES = {"policy", "frozen", "tokenizer"}
NO_VERIFIER = f"SR needs a verifier, such as {DEFAULT_VERIFIER}, or openai:NAME for one behind an API."


def create_request(
    metrics: MetricLike | Iterable[MetricLike] | None,
    model: ModelLike | None,
    verifier: str | Verifier | None,
    cir_variant: Variant | Mapping[str, Any] | None = None,
    **fields: Any,
) -> tuple[list[Metric], ModelContext]:
    """Return the metrics and their context. With `metrics=None` they are CIR, and SR if there is a verifier."""
    model = None if is_api_model(model) else model
    verifier = verifier or get_default_verifier(model)
    default_metrics = ["cir", "sr"] if verifier else ["cir"]
    resolved = get_metrics(default_metrics if metrics is None else metrics)
    if sr.METRIC in resolved and sr.STRICT not in resolved:  # a verifier can agree with itself on a wrong answer
        resolved.insert(resolved.index(sr.METRIC) + 1, sr.STRICT)
    variant = Variant(**cir_variant) if isinstance(cir_variant, Mapping) else cir_variant or Variant()
    context = ModelContext(policy=model, verifier=verifier, cir_variant=variant, **fields)

    for metric in resolved:
        if model is None and POLICY_ROLES & set(metric.required_models):
            names = [name for name, item in METRICS.items() if not POLICY_ROLES & set(item.required_models)]
            raise ValueError(
                f"{metric.name} needs the weights of the model that wrote the traces, which no API gives. "
                f"Name that model, or choose from the metrics that need none: {', '.join(names)}."
            )
        if verifier is None and "verifier" in metric.required_models:
            raise ValueError(NO_VERIFIER)
        if metric.name == sr.SOFT.name and context.get_name("verifier").startswith(API_PREFIX):
            raise ValueError(sr.NO_PROBABILITIES)
    for role in {role for metric in resolved for role in metric.required_models} & set(AUXILIARY_ROLES):
        context.get(role)  # so that a missing key or model fails now
    return resolved, context


def get_default_verifier(model: ModelLike | None) -> str | None:
    """Only the pocket model and its checkpoints have one, since any other would need a download."""
    return POCKET_VERIFIER if model is not None and is_pocket_model(get_name_or_config(model)) else None
