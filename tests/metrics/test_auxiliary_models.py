"""The auxiliary models and their prompt templates."""

import pytest
from helpers import ROW, create_response, verify_last_step

import cotlab
from cotlab.chat import PROMPT_NAMES, LocalChat
from cotlab.metrics.context import ModelContext
from cotlab.metrics.registry import METRICS
from cotlab.presets import CROS_PAPER, SMOKE

USED_BY_NOTEBOOKS = {"expert", "soundness", "acknowledgement", "abstention"}


def test_every_prompt_template_can_be_overridden(server):
    server.script = lambda request: create_response(verify_last_step(request["messages"][0]["content"]))
    prompts = {name: f"My own words for {name}." for name in set(PROMPT_NAMES) - USED_BY_NOTEBOOKS}
    sources = dict.fromkeys(["verifier", "editor", "corrupter", "judge"], "openai:m")
    metrics = [name for name in METRICS if name != "sr_soft"]
    cotlab.score([ROW], "pocket", metrics, **sources, prompts=prompts, quiet=True)

    prompts_sent = [request["messages"][0]["content"] for request in server.requests]
    assert all(any(text in prompt for prompt in prompts_sent) for text in prompts.values())
    assert all("My own words" in prompt for prompt in prompts_sent)


def test_prompt_override_changes_version_and_unknown_name_raises():
    actual, expected_values = (
        ModelContext(verifier="pocket"),
        ModelContext(verifier="pocket", prompts={"verifier": "Read this."}),
    )
    assert actual.get_version("verifier") != expected_values.get_version("verifier")
    with pytest.raises(ValueError, match="Did you mean 'verifier'"):
        SMOKE.but(prompts={"verifer": "Read this."})


def test_frozen_auxiliary_models_share_one_instance():
    models = CROS_PAPER.settings.but(bf16=False).create_context(policy="pocket", frozen="pocket-verifier-a")
    for role in ("verifier", "corrupter", "editor", "judge"):
        assert isinstance(models.get(role), LocalChat) and models.get(role).lm.model is models.get("frozen").model
    assert not models.get("verifier_check").get_check("number").rejection_reason and "policy" not in models.loaded
