"""Loading a checkpoint's weights. The result is the model that was saved, or else an error that names the cause."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
from safetensors import SafetensorError

from cotlab.model_files import ADAPTER_CONFIG, get_adapter_base, get_revision, locate

type Dtype = Literal["float32", "bfloat16"]

VERL_ADAPTER_DIRECTORY = "lora_adapter"
MAX_LISTED_KEYS = 3


@pydantic.dataclasses.dataclass(frozen=True)
class LoadOptions:
    """How to load weights. The default is exact, and on one device."""

    dtype: Dtype = "float32"
    device_map: str | None = None  # as in transformers: "auto" spreads the layers over all GPUs

    @property
    def is_exact(self) -> bool:
        return self.dtype == "float32"


def load_weights(source: str, vocabulary_size: int, load_options: LoadOptions) -> Any:
    """Return the model at `source`. An adapter is merged into its base model, unless that would round it."""
    import transformers

    transformers.logging.disable_progress_bar()
    base = get_adapter_base(source)
    try:
        if base is None:
            return _load_full_model(source, load_options)
        model = load_weights(locate(base), vocabulary_size, load_options)
        if model.get_input_embeddings().num_embeddings < vocabulary_size:  # the adapter added tokens
            model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        model = _apply_adapter(model, source)
    except SafetensorError as error:
        raise ValueError(f"The weights of {source} are corrupt ({error}). Download or save them again.") from None
    if not load_options.is_exact:
        return model.eval()
    model = _merge_adapter(model)
    # An adapter that is trained on top must record this adapter, and not its base, as the base model.
    model.name_or_path = model.config.name_or_path = source
    return model.requires_grad_(True)  # peft froze the weights


def _load_full_model(source: str, load_options: LoadOptions) -> Any:
    from transformers import AutoModelForCausalLM

    if Path(source, VERL_ADAPTER_DIRECTORY, ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{source} contains {VERL_ADAPTER_DIRECTORY}/, so its own weights may predate training. Move that "
            "directory out, set its base_model_name_or_path and lora_alpha, and load it in place of this one."
        )
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=load_options.dtype,
        device_map=load_options.device_map,
        revision=get_revision(source),
        use_kernels=False,  # a GPU would download code from the hub, and fail on a node without a network
        ignore_mismatched_sizes=True,  # so that they are reported below
        output_loading_info=True,
    )
    mismatched_keys = [key for key, *_ in report["mismatched_keys"]]
    _validate_keys(source, missing=[*report["missing_keys"], *mismatched_keys], unused=report["unexpected_keys"])
    return model if load_options.device_map else model.to("cuda" if torch.cuda.is_available() else "cpu")


def _apply_adapter(model: Any, source: str) -> Any:
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights

    if isinstance(model, PeftModel):
        raise ValueError(f"{source} is an adapter on an adapter, which loads only with dtype='float32'.")
    if getattr(PeftConfig.from_pretrained(source), "lora_alpha", None) == 0:
        raise ValueError(f"{source} has lora_alpha=0, which disables it. Set the trained value in {ADAPTER_CONFIG}.")
    model = PeftModel.from_pretrained(model, source)
    saved = set(load_peft_weights(source, device="cpu"))
    required, accepted = [set(get_peft_model_state_dict(model, save_embedding_layers=flag)) for flag in (False, True)]
    _validate_keys(source, missing=required - saved, unused=saved - accepted)
    return model


def _merge_adapter(model: Any) -> Any:
    """Merging into one of two tied matrices would change the other too, so they are untied first."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embeddings, BaseTunerLayer) or isinstance(head, BaseTunerLayer):
        head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def _validate_keys(source: str, missing: Collection[str], unused: Collection[str]) -> None:
    problems = []
    for description, keys in (("missing or of another shape", missing), ("unused", unused)):
        if keys:
            problems.append(f"{len(keys)} are {description}, such as {', '.join(sorted(keys)[:MAX_LISTED_KEYS])}")
    if problems:
        raise ValueError(f"The weights in {source} do not match its model: {'; '.join(problems)}.")
