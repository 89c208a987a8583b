"""What is loaded is what was saved, or loading fails by name."""

import json

import pytest
import torch
from helpers import ROW
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import cotlab
from cotlab.models import load

TOKENS = torch.tensor([list(range(5, 25))])


def save_adapter(directory, target_modules=("q_proj", "v_proj"), **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=list(target_modules), **options)
    model = get_peft_model(load("pocket").model, config).eval()
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.05)
    model.save_pretrained(directory)
    return model


def rename_keys(path, rename):
    save_file({rename(key): value for key, value in load_file(path).items()}, path, metadata={"format": "pt"})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"], ["lm_head"]])
@pytest.mark.parametrize("ensure_weight_tying", [False, True])
def test_merged_adapter_matches_saved_model(tmp_path, targets, ensure_weight_tying):
    saved = save_adapter(tmp_path, targets, ensure_weight_tying=ensure_weight_tying)
    assert saved.config.tie_word_embeddings
    torch.testing.assert_close(load(tmp_path).model(TOKENS).logits, saved(TOKENS).logits, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_with_other_key_prefix_is_refused(tmp_path):
    save_adapter(tmp_path)
    rename_keys(tmp_path / "adapter_model.safetensors", lambda key: key.replace(".layers", ".decoder.layers"))
    with pytest.raises(ValueError, match=r"missing.*unused, such as .*decoder\.layers"):
        load(tmp_path)


@pytest.mark.parametrize("change", [{"lora_alpha": 0}, {"base_model_name_or_path": None}])
def test_adapter_with_unusable_config_is_refused(tmp_path, change):
    save_adapter(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=next(iter(change))):
        load(tmp_path)


def test_export_with_nested_adapter_is_refused(tmp_path, pocket):
    pocket.save_pretrained(tmp_path)
    save_adapter(tmp_path / "lora_adapter")
    with pytest.raises(ValueError, match="contains lora_adapter/"):
        load(tmp_path)


def test_checkpoint_with_other_key_prefix_is_refused(tmp_path, pocket):
    pocket.save_pretrained(tmp_path)
    rename_keys(tmp_path / "model.safetensors", lambda key: f"_orig_mod.{key}")
    with pytest.raises(ValueError, match=r"missing.*unused, such as _orig_mod\."):
        cotlab.score([ROW], tmp_path)


def test_bfloat16_is_close_recorded_and_not_compared_with_exact(tmp_path):
    save_adapter(tmp_path / "adapter")
    for model in ("pocket", tmp_path / "adapter"):
        exact = cotlab.score([ROW], model, quiet=True)
        rounded = cotlab.score([ROW], model, dtype="bfloat16", device_map="auto", quiet=True)
        assert 0 < abs(exact.cir[0] - rounded.cir[0]) < 0.03
    assert (exact.dtype[0], rounded.dtype[0]) == ("float32", "bfloat16")
    with pytest.raises(ValueError, match="`dtype` is 'bfloat16' and 'float32'"):
        cotlab.compare(exact, rounded)


def test_bfloat16_is_refused_for_loaded_float32_model(pocket):
    for model in (pocket, pocket.model, (pocket.model, pocket.tokenizer)):
        with pytest.raises(ValueError, match="does not convert a loaded model"):
            cotlab.score([ROW], model, dtype="bfloat16", quiet=True)
