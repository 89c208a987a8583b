"""Locating a model's files, hashing them, and combining LoRA adapters. Nothing here loads a model."""

import hashlib
import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from cotlab.storage.files import PACKAGE_DIRECTORY, read_json
from cotlab.storage.migration import migrate_base_model_name
from cotlab.utils import compute_hash

POCKET_WEIGHTS = PACKAGE_DIRECTORY / "pocket" / "weights"
POCKET_MODELS = ("pocket", "pocket-verifier-a", "pocket-verifier-b")
MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
METADATA_FILE = "cotlab.json"  # beside a model that cotlab trained: its format and tasks
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KNOWN_MODELS: dict[str, dict[str, Any]] = tomllib.loads((PACKAGE_DIRECTORY / "models.toml").read_text("utf-8"))


def locate(name: str | Path) -> str:
    """Return what to pass to `from_pretrained` for a model.

    Args:
        name: A pocket model's name, a directory or a hub name.

    Returns:
        An absolute path, or the hub name unchanged.

    Example:
        AutoModelForCausalLM.from_pretrained(locate("pocket"))
    """
    if name in POCKET_MODELS:
        return str(POCKET_WEIGHTS / name)
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


def get_portable_name(name: str | Path) -> str:
    """Like `locate`, but name a pocket model and not its path, which depends on the installation."""
    return migrate_base_model_name(locate(name))


def get_revision(name: str | Path) -> str | None:
    """Return the pinned commit of a hub model, if models.toml has one."""
    return KNOWN_MODELS.get(str(name), {}).get("revision")


def read_adapter_config(name: str | Path) -> dict[str, Any] | None:
    """Return the configuration of a local or hub LoRA adapter, or None if `name` is not an adapter."""
    if Path(locate(name)).is_dir():
        path: Path | None = Path(locate(name)) / ADAPTER_CONFIG
    else:
        path = None if str(name) in KNOWN_MODELS else _download_adapter_config(str(name))
    return json.loads(path.read_text("utf-8")) if path and path.exists() else None


@cache
def _download_adapter_config(name: str) -> Path | None:
    from transformers.utils import find_adapter_config_file

    path = find_adapter_config_file(name)
    return None if path is None else Path(path)


@cache
def _get_hub_commit(name: str, filename: str) -> str:
    from transformers.utils import cached_file

    return Path(cached_file(name, filename)).parent.name


def get_adapter_base(name: str | Path) -> str | None:
    """Return the model that an adapter applies to, or None if `name` is not an adapter."""
    config = read_adapter_config(name)
    if config is not None and not config.get("base_model_name_or_path"):
        raise ValueError(f"The {ADAPTER_CONFIG} of {name} has no base_model_name_or_path. Set it to the base model.")
    return None if config is None else migrate_base_model_name(str(config["base_model_name_or_path"]))


def get_root_model(name: str | Path) -> str:
    """Return the full model beneath any number of adapters."""
    base = get_adapter_base(name)
    return locate(name) if base is None else get_root_model(base)


def read_model_metadata(name: str | Path) -> dict[str, Any]:
    path = Path(locate(name)) / METADATA_FILE
    return read_json(path) if path.exists() else {}


def is_pocket_model(model: Any) -> bool:
    """Return whether a name or a transformers config is a pocket model or one of its checkpoints. Needs no network."""
    if isinstance(model, str | Path):
        path = Path(get_root_model(model)) / "config.json" if Path(locate(model)).is_dir() else None
        config = json.loads(path.read_text("utf-8")) if path and path.exists() else {}
    else:
        config = model.to_dict()
    pocket_config = json.loads((POCKET_WEIGHTS / "pocket" / "config.json").read_text("utf-8"))
    return all(config.get(key) == pocket_config[key] for key in ("model_type", "vocab_size"))


def get_model_version(name: str | Path) -> str:
    """Return a hub model's commit, or a hash of a directory's files. An adapter's version covers its base model."""
    if revision := get_revision(name):
        return revision
    source, base = Path(locate(name)), get_adapter_base(name)
    base_version = [] if base is None else [get_model_version(base)]
    if source.is_dir():
        paths = [path for path in sorted(source.iterdir()) if path.suffix in MODEL_SUFFIXES]
        file_hashes = [_hash_file(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
        return compute_hash(file_hashes + base_version)
    commit = _get_hub_commit(str(name), "config.json" if base is None else ADAPTER_CONFIG)
    return commit if base is None else compute_hash(commit, base_version)


@cache
def _hash_file(path: Path, modified_at: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def set_adapter_base(directory: Path, base: str) -> None:
    """Point the adapter in `directory` at `base`, so that it loads on any machine.

    If `base` is itself a local adapter, as after SFT, the two are concatenated into one whose rank is the sum of
    theirs. That is exact, because B₁A₁ + B₂A₂ = [B₁ B₂][A₁; A₂].
    """
    import torch
    from safetensors.torch import load_file, save_file

    config, base_config = read_adapter_config(directory), read_adapter_config(base)
    assert config is not None
    if (
        base_config
        and Path(base, ADAPTER_WEIGHTS).exists()
        and _has_unit_scale(config)
        and _has_unit_scale(base_config)
    ):
        first, second = load_file(Path(base, ADAPTER_WEIGHTS)), load_file(directory / ADAPTER_WEIGHTS)
        if first.keys() == second.keys() and all(".lora_A." in key or ".lora_B." in key for key in first):
            weights = {key: torch.cat([first[key], second[key]], dim=int(".lora_B." in key)) for key in first}
            save_file(weights, directory / ADAPTER_WEIGHTS, metadata={"format": "pt"})
            config["r"] = config["lora_alpha"] = config["r"] + base_config["r"]
            base = str(get_adapter_base(base))
    config["base_model_name_or_path"] = get_portable_name(base)
    (directory / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
    (directory / "README.md").unlink(missing_ok=True)  # peft's empty model card, which has the absolute path


def _has_unit_scale(config: dict[str, Any]) -> bool:
    variants = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
    return config.get("r") == config.get("lora_alpha", 0) and not any(config.get(name) for name in variants)
