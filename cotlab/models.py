"""A language model with its tokenizer and its format, and how it is loaded and saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cotlab.chat_templates import Tokenizer, get_end_of_turn_id, render
from cotlab.formats import (
    AUTO,
    Format,
    Tags,
    Thinking,
    deserialize_format,
    detect_markers,
    resolve_format,
    serialize_format,
)
from cotlab.model_files import (
    ADAPTER_CONFIG,
    METADATA_FILE,
    get_adapter_base,
    get_revision,
    locate,
    read_model_metadata,
    set_adapter_base,
)
from cotlab.storage.files import write_json
from cotlab.weights import LoadOptions, load_weights

__all__ = ["LM", "ModelLike", "load", "load_tokenizer", "locate"]

# Excludes cuDNN's kernel, which caches a plan for each shape. Nearly every pass here has a new shape.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class PrefixCache:
    """The keys and values, by layer, of the prefix that the latest prompts shared."""

    tokens: list[int] = field(default_factory=list)
    keys: dict[int, torch.Tensor] = field(default_factory=dict)
    values: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class LM:
    """A causal language model, its tokenizer, and the format in which it is prompted."""

    model: Any = field(repr=False)  # a Hugging Face model, with or without a LoRA adapter
    tokenizer: Tokenizer = field(repr=False)
    bf16: bool = False  # for sampling. The weights stay in fp32, and so do the probabilities behind CIR and CRoS
    format: Format = field(default_factory=Tags)
    tasks: dict[str, Any] = field(default_factory=dict)  # the ReasoningGym settings that it was trained on, by name
    prefix_cache: PrefixCache | None = None  # set only by an owner that knows when the weights change
    scores_in_fp32: bool = True  # even with 16-bit weights; see `full_precision`

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def context_length(self) -> int:
        return int(getattr(self.config, "max_position_embeddings", self.tokenizer.model_max_length))

    @cached_property
    def eos_token_ids(self) -> set[int]:
        declared = self.model.generation_config.eos_token_id
        declared = declared if isinstance(declared, list) else [declared]
        token_ids = [*declared, self.tokenizer.eos_token_id, get_end_of_turn_id(self.tokenizer)]
        return {token_id for token_id in token_ids if token_id is not None}

    @property
    def cache_dtype(self) -> torch.dtype:
        dtype: torch.dtype = torch.bfloat16 if self.bf16 else self.model.dtype
        return dtype

    def prompt(self, question: str, direct: bool = False) -> str:
        """Return the text that the model continues with its reasoning, or with `direct` with its answer."""
        return self.format.prompt(self.tokenizer, self.format.build_turns(question, direct), direct)

    def render_message(self, message: str) -> str:
        """Return one user message in the chat template, with no format and with thinking off."""
        prompt = render(self.tokenizer, [{"role": "user", "content": message}], thinking=False)
        markers = self._markers  # some templates open a thinking block regardless
        return prompt + markers.closing if markers and markers.is_opened_by(prompt) else prompt

    @cached_property
    def _markers(self) -> Thinking | None:
        return detect_markers(self.tokenizer)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def needs_bos_token(self, prompt: str) -> bool:
        """As in TRL, a prompt gets the tokenizer's BOS token unless it starts with it already."""
        return self.tokenizer.bos_token is None or not prompt.startswith(self.tokenizer.bos_token)

    def encode_prompt(self, prompt: str) -> list[int]:
        return list(self.tokenizer.encode(prompt, add_special_tokens=self.needs_bos_token(prompt), verbose=False))

    def encode_continuation(self, text: str) -> list[int]:
        """Return tokens that decode to `text` when they follow other tokens.

        SentencePiece would add a leading space, so `text` is also tried after an anchor that does not merge with it.
        """
        context = self.encode("0")
        for anchor in ("", "0", "\n"):
            tokens = self.encode(anchor + text)[len(self.encode(anchor)) :]
            if self.tokenizer.decode(context + tokens) == self.tokenizer.decode(context) + text:
                return tokens
        return self.encode(text)  # the tokenizer normalizes this text

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Return the text of `tokens` without trailing EOS. Other special tokens stay, since a marker may be one.

        `after` holds the preceding tokens. Without them, SentencePiece drops a leading space.
        """
        tokens, context = list(tokens), list(after[-1:])
        while tokens and tokens[-1] in self.eos_token_ids:
            tokens.pop()
        return str(self.tokenizer.decode(context + tokens)).removeprefix(self.tokenizer.decode(context))

    def save_pretrained(self, directory: Path) -> None:
        """Save the weights or the adapter, with the tokenizer, the format and the task settings."""
        self.model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)
        write_json(directory / METADATA_FILE, serialize_format(self.format) | {"tasks": self.tasks})
        if (directory / ADAPTER_CONFIG).exists():
            set_adapter_base(directory, str(get_adapter_base(directory)))

    def copy_frozen(self, share_weights: bool = False) -> LM:
        """Return a copy that training cannot change. Call it before a trainer binds `forward` to the model.

        With LoRA the base weights do not change, so they can be shared. Otherwise the copy is on the CPU.
        """
        if share_weights:
            shared_weights = {id(weight): weight for weight in self.model.parameters()}
            return replace(self, model=deepcopy(self.model, memo=shared_weights), prefix_cache=None)
        return replace(self, model=deepcopy(self.model).cpu(), prefix_cache=None)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Disable dropout and gradients. Train mode is restored afterwards, because TRL branches on it."""
        was_training = self.model.training
        if was_training:
            self.model.eval()
        try:
            with torch.no_grad(), sdpa_kernel(ATTENTION_KERNELS):
                yield
        finally:
            if was_training:
                self.model.train()

    @contextmanager
    def generation_mode(self) -> Iterator[None]:
        """Like `inference_mode`, with bf16 autocast if `bf16` is set."""
        # Autocast caches only weights that require a gradient, and would convert the others again for each token.
        frozen_weights = [weight for weight in self.model.parameters() if not weight.requires_grad] if self.bf16 else []
        try:
            for weight in frozen_weights:
                weight.requires_grad_(True)
            with self.inference_mode(), torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16):
                yield
        finally:
            for weight in frozen_weights:
                weight.requires_grad_(False)

    @contextmanager
    def use_generation_config(self, config: Any) -> Iterator[None]:
        """`generate` takes each option that is not passed from the model, such as a repetition penalty."""
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        previous_config, model.generation_config = model.generation_config, config
        try:
            yield
        finally:
            model.generation_config = previous_config

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Upcast 16-bit weights to fp32. CIR and CRoS are differences of probabilities, and bf16 has three digits."""
        weights = self.model.parameters() if self.scores_in_fp32 else []
        half_weights = [(weight, weight.dtype) for weight in weights if weight.dtype.itemsize == 2]
        try:
            for weight, _ in half_weights:
                weight.data = weight.data.float()
            yield
        finally:
            for weight, dtype in half_weights:
                weight.data = weight.data.to(dtype)


type ModelLike = str | Path | LM | torch.nn.Module | tuple[torch.nn.Module, Tokenizer]


def load(
    model: ModelLike, bf16: bool = False, format: str | Format | None = None, load_options: LoadOptions | None = None
) -> LM:
    """Load a model for sampling and scoring.

    Args:
        model: A hub name, a directory, a LoRA adapter's name or directory, "pocket", a loaded model, or
            (model, tokenizer).
        bf16: Whether to sample in bf16. It does not affect scoring. It is ignored for a LoRA adapter,
            because bf16 would round away most of its update.
        format: "tags", "prose", "plain" or a `Format`. With None or "auto", a model that cotlab trained keeps its
            format. For any other model, None means "tags", and "auto" infers the format from the chat template.
        load_options: The dtype and the devices. The default is fp32 on one device. In bf16, scoring is in bf16 too.

    Returns:
        The model with its tokenizer and format.

    Example:
        lm = load("HuggingFaceTB/SmolLM2-135M-Instruct", format="auto")
        print(lm.prompt("What is 3 + 4?"))
    """
    tokenizer = load_tokenizer(model)
    resolved_format = get_format(model, tokenizer, format)
    load_options = load_options or LoadOptions()
    is_exact = load_options.is_exact
    if not (is_exact or isinstance(model, str | Path) or _get_weights(model).dtype == torch.bfloat16):
        raise ValueError("dtype='bfloat16' does not convert a loaded model. Pass its name, or convert it first.")
    if isinstance(model, LM):
        scores_in_fp32 = model.scores_in_fp32 and is_exact
        return replace(model, bf16=bf16 or model.bf16, format=resolved_format, scores_in_fp32=scores_in_fp32)
    if not isinstance(model, str | Path):
        return LM(_get_weights(model), tokenizer, bf16, resolved_format, scores_in_fp32=is_exact)
    weights = load_weights(locate(model), len(tokenizer), load_options)
    tasks = read_model_metadata(model).get("tasks", {})
    bf16 = bf16 and get_adapter_base(model) is None
    return LM(weights, tokenizer, bf16, resolved_format, tasks, scores_in_fp32=is_exact)


def get_format(model: ModelLike, tokenizer: Tokenizer, format: str | Format | None) -> Format:
    """Return the format that `load` gives `model`, without loading its weights."""
    if format in (None, AUTO) and isinstance(model, LM):
        return model.format
    metadata = read_model_metadata(model) if format in (None, AUTO) and isinstance(model, str | Path) else {}
    if "format_class" in metadata:
        class_name = metadata["format_class"]
        raise ValueError(
            f"{model} was trained in the user-defined format {class_name}. Pass it as `style` or `format`."
        )
    return resolve_format(tokenizer, deserialize_format(metadata) if "format" in metadata else format or Tags())


def get_name_or_config(model: ModelLike) -> Any:
    """Return a name unchanged, or a loaded model's configuration."""
    return model if isinstance(model, str | Path) else _get_weights(model).config


def _get_weights(model: ModelLike) -> Any:
    """Return the torch module of a loaded model."""
    return model[0] if isinstance(model, tuple) else model.model if isinstance(model, LM) else model


def load_tokenizer(model: ModelLike) -> Tokenizer:
    """Return the tokenizer of `model`. An adapter without one uses its base model's."""
    from transformers import AutoTokenizer
    from transformers.utils import has_file

    if isinstance(model, LM | tuple):
        return model.tokenizer if isinstance(model, LM) else model[1]
    name = model if isinstance(model, str | Path) else getattr(model, "name_or_path", "")
    if not name:
        raise ValueError("The model has no name_or_path to load a tokenizer from. Pass model=(model, tokenizer).")
    base = get_adapter_base(name)
    if base is not None and not has_file(locate(name), "tokenizer_config.json"):
        return load_tokenizer(base)
    # The clean-up deletes spaces before punctuation, so decoded text would not match its tokens.
    return AutoTokenizer.from_pretrained(locate(name), revision=get_revision(name), clean_up_tokenization_spaces=False)
