import numpy as np
import pytest
import torch
from helpers import ROW, SMOL
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import cotlab
from cotlab.metrics.segmentation import TokenizedTrace
from cotlab.model_files import get_model_version
from cotlab.models import LM, load
from cotlab.sampling import sample_sequences
from cotlab.traces import Trace


def save_adapter(directory, added_tokens=()):
    lm = load("pocket")
    if lm.tokenizer.add_tokens(list(added_tokens)):
        lm.model.resize_token_embeddings(len(lm.tokenizer))
        lm.tokenizer.save_pretrained(directory)
    model = get_peft_model(lm.model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(directory, save_embedding_layers=bool(added_tokens))
    return cotlab.score([ROW], (model, lm.tokenizer), quiet=True).cir[0]


def test_inference_disables_cudnn_attention():
    lm, allowed = load("pocket"), []
    lm.model.model.norm.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    cotlab.score([ROW], lm, metrics=["cir", "cros", "early_answering"], quiet=True)
    sample_sequences(lm, [lm.prompt(ROW["question"])], max_tokens=2)
    assert allowed and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()  # the user's own models are left as they were


def test_adapter_with_added_tokens_loads(tmp_path):
    expected = save_adapter(tmp_path / "adapter", ["<new>"])
    assert cotlab.score([ROW], tmp_path / "adapter").cir[0] == pytest.approx(expected, abs=1e-4)


def test_adapter_loads_by_hub_name(tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--adapter", "a" * 40
    expected = save_adapter(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert cotlab.score([ROW], "someone/adapter").cir[0] == pytest.approx(expected, abs=1e-4)
    assert get_model_version("someone/adapter") != get_model_version("pocket")


def test_bf16_model_is_scored_in_fp32_and_restored():
    half_precision, full_precision = load("pocket"), load("pocket")
    for rounded, weight in zip(half_precision.model.parameters(), full_precision.model.parameters()):
        rounded.data = rounded.data.bfloat16()
        weight.data = rounded.data.float()
    actual, exact = (cotlab.score([ROW], lm, "cir,cros")[["cir", "cros"]] for lm in (half_precision, full_precision))
    np.testing.assert_allclose(actual, exact, atol=1e-6)
    assert half_precision.model.dtype == torch.bfloat16


def test_default_format_is_tags_and_saved_format_is_restored(tmp_path):
    assert load(SMOL).prompt("2+2?").endswith("<think>")
    load("pocket", format="plain").save_pretrained(tmp_path / "model")
    assert [load(name, format="auto").format.name for name in ("pocket", tmp_path / "model")] == ["tags", "plain"]


def test_sentencepiece_continuation_gains_no_space(pocket):
    pieces = ["▁", *"0123456789abehiknrstwQ<>/\n"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    lm = LM(pocket.model, PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    trace = Trace("a b", "7")
    tokens = TokenizedTrace.from_trace(lm, "Q<think>", trace)
    assert lm.decode(tokens.prompt + tokens.reasoning + tokens.ending) == "Q<think>" + trace.completion
    assert lm.decode(lm.encode_continuation(" a"), after=tokens.prompt) == " a"


def test_corrupt_weights_are_reported_by_name(tmp_path):
    load("pocket").save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ValueError, match=r"The weights of .*model are corrupt"):
        load(tmp_path / "model")


def test_prompt_uses_policy_tokenizer_when_frozen_model_differs(smol):
    expected = cotlab.score([ROW], "pocket", "cir,length", quiet=True)[["cir", "length"]]
    assert cotlab.score([ROW], "pocket", "cir,length", frozen=smol, quiet=True)[["cir", "length"]].equals(expected)
