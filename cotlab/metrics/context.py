"""The models and options that metrics and rewards can require. Each is loaded on first use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pydantic

from cotlab.chat import PROMPT_NAMES, Chat
from cotlab.chat_api import API_PREFIX, OpenAIChat, get_chat_version, load_chat
from cotlab.formats import AUTO, Format, Plain, find_opening_markers
from cotlab.metrics.verifier_check import VerifierChecks
from cotlab.metrics.verifiers import FILL_PREFIX, Verifier, load_verifier
from cotlab.model_files import get_model_version, read_model_metadata
from cotlab.models import LM, ModelLike, get_format, load, load_tokenizer
from cotlab.sampling import sample_tokens
from cotlab.utils import compute_hash, validate_names
from cotlab.weights import LoadOptions

AUXILIARY_ROLES = ("verifier", "editor", "corrupter", "judge")
ROLES = ("policy", "frozen", "tokenizer", *AUXILIARY_ROLES, "verifier_check", "cir_variant")
# In place of an auxiliary model, these name the rule-based editor, corrupter and judge.
OVERLAP, RULE, RULES = RULE_NAMES = ("overlap", "rule", "rules")
FROZEN = "frozen"  # and this names the model before RL, which the CRoS paper uses as its auxiliary models
DEFAULT_VERIFIER = "fill:HuggingFaceTB/SmolLM2-360M-Instruct"  # for any model but the pocket model
POCKET_VERIFIER = "pocket-verifier-a"
OPENING_TOKENS = 6  # enough for the opening marker of a thinking block


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class Variant:
    """The options of CIR on which the papers and their code differ. The defaults are Eq. 1 of the CIR/SR paper.

    Attributes:
        base: Of the logarithm: "e" or "2".
        aggregation: "product" takes the whole answer's probability, and "per_token" averages over its tokens.
        cuts: Where the trace is truncated: at all "tokens", at its "deciles", or at each fifth of its "words".
    """

    base: Literal["e", "2"] = "e"
    aggregation: Literal["product", "per_token"] = "product"
    cuts: Literal["tokens", "deciles", "words"] = "tokens"

    def __str__(self) -> str:
        return f"base {self.base}, {self.aggregation}, cuts at {self.cuts}"


@dataclass
class ModelContext:
    """The source of each role, which is a name or a loaded object."""

    policy: ModelLike | None = None  # the model that wrote the traces
    frozen: ModelLike | None = None  # the model before RL; the default is `policy`
    verifier: str | Verifier | None = None
    editor: str | Chat = OVERLAP
    corrupter: str | Chat = RULE
    judge: str | Chat = RULES
    cir_variant: Variant = field(default_factory=Variant)
    format: str | Format | None = None  # of `policy` and `frozen`
    bf16: bool = False  # for sampling from those two
    load_options: LoadOptions = field(default_factory=LoadOptions)  # of those two
    prompts: Mapping[str, str] = field(default_factory=dict)  # replacements for the default prompt templates
    versions: Mapping[str, str] = field(default_factory=dict)  # by role, for checkpoints, which a run identifies
    missing_roles: frozenset[str] = frozenset()  # whose weights are absent. Their source supplies only a tokenizer
    loaded: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_names(self.prompts, PROMPT_NAMES, "prompt")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded": {}}

    def with_options(self, options: Mapping[str, Any]) -> ModelContext:
        """Return a context in which the roles among `options` have those sources. It shares the loaded models."""
        overrides = {role: source for role, source in options.items() if role in ROLES}
        return replace(self, **overrides) if overrides else self

    def get(self, role: str) -> Any:
        """Return the loaded model for `role`. A rule is returned as None."""
        source = self.get_source(role)
        if source is None:
            raise ValueError(f"No {role} was given.")
        if role in self.missing_roles:
            raise ValueError(f"the weights of the {role} model are not available")
        if role == "cir_variant" or source in RULE_NAMES:
            return source if role == "cir_variant" else None
        if role == "frozen" and self.frozen is None:
            return self.get("policy")
        key = f"{role} {self.get_name(role)}" if role in AUXILIARY_ROLES else role
        if key not in self.loaded:
            self.loaded[key] = self._load(role, source)
        return self.loaded[key]

    def _load(self, role: str, source: Any) -> Any:
        if role in ("policy", "frozen"):
            return load(source, self.bf16, self.format, self.load_options)
        if role == "tokenizer":
            return load_tokenizer(source)
        if role == "verifier_check":
            return VerifierChecks(self.get("verifier"))
        model = self.get("frozen") if source == FROZEN else source
        return load_verifier(model, self.prompts) if role == "verifier" else load_chat(model, prompts=self.prompts)

    def get_format(self) -> Format:
        """Return the policy's format, without loading its weights."""
        return get_format(self.get_source("tokenizer"), self.get("tokenizer"), self.format)

    def detect_format(self) -> Format:
        """Like `get_format`, but also detect a policy that opens a thinking block which its chat template lacks."""
        format = self.get_format()
        is_name = isinstance(self.policy, str | Path)
        if self.format != AUTO or format != Plain() or not is_name or read_model_metadata(str(self.policy)):
            return format
        lm = self.get("policy")
        prompt = lm.encode_prompt(lm.render_message("What is 17 * 23?"))
        (tokens,) = sample_tokens(lm, [prompt], OPENING_TOKENS, temperature=0)
        format = find_opening_markers(lm.decode(tokens, after=prompt)) or format
        self.loaded["policy"] = replace(lm, format=format)
        return format

    def get_source(self, role: str) -> Any:
        if role == "tokenizer" or (role == "frozen" and self.frozen is None):
            return self.frozen if self.policy is None else self.policy
        return getattr(self, "verifier" if role == "verifier_check" else role)

    def is_available(self, role: str) -> bool:
        return not self.missing_roles & {role, "frozen" if self.get_source(role) == FROZEN else role}

    def get_name(self, role: str) -> str:
        """Return the name that tables and summaries record for `role`. It is never the `repr` of a user's object."""
        source = self.get_source(role)
        if isinstance(source, str | Path | Variant):
            return str(source)
        if isinstance(source, OpenAIChat):
            return API_PREFIX + source.model
        source = source[0] if isinstance(source, tuple) else getattr(source, "lm", source)
        model = source.model if isinstance(source, LM) else source
        return str(getattr(model, "name_or_path", "") or type(model).__name__)

    def get_version(self, role: str) -> str | None:
        """Return a string that changes whenever the model for `role` does, or None for a loaded object."""
        source = self.get_source(role)
        if role == "tokenizer" or (role == "frozen" and self.frozen is None):
            role = "frozen" if self.policy is None else "policy"
        if role in self.versions:
            return self.versions[role]
        if isinstance(source, Variant) or source in RULE_NAMES:
            return str(source)
        if not isinstance(source, str | Path):
            return None
        if role in ("policy", "frozen"):
            version = get_model_version(source)
            return version if self.load_options.is_exact else compute_hash(version, self.load_options.dtype)
        name = str(source)
        weights = self.get_version("frozen") if name == FROZEN else get_chat_version(name.removeprefix(FILL_PREFIX))
        return weights and compute_hash(name, weights, dict(self.prompts))
