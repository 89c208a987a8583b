"""Templates that mark thinking, take turns or end them in their own ways."""

import pytest
from helpers import SMOL, load_tokenizer_with_template
from transformers import AutoTokenizer

from cotlab.chat_templates import render
from cotlab.formats import Tags, Thinking, detect_markers
from cotlab.models import LM

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def create_tokenizer(template):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = template
    return tokenizer


def test_markers_without_newlines_stay_compact():
    assert detect_markers(load_tokenizer_with_template("glm5")) == Thinking("<think>", "</think>")


@pytest.mark.parametrize("name", ["smolvlm", "gemma", "mistral_v3", "mistral_7b_v0_3"])
def test_prompt_keeps_system_prompt_and_question(name):
    turns = Tags().build_turns("Why?")
    prompt = Tags().prompt(load_tokenizer_with_template(name), turns)
    assert all(turn["content"] in prompt for turn in turns)


def test_template_that_omits_question_is_refused():
    with pytest.raises(ValueError, match="omits the user's message"):
        render(create_tokenizer("Hello"), [{"role": "user", "content": "Why?"}])


def test_auxiliary_model_is_prompted_outside_thinking_block(pocket):
    assert LM(pocket.model, load_tokenizer_with_template("olmo3_think")).render_message("Why?").endswith("</think>")


def test_undeclared_end_of_turn_token_ends_sampling(pocket):
    tokenizer = create_tokenizer(TURNS.replace("<|im_end|>", "<file_sep>"))
    assert tokenizer.convert_tokens_to_ids("<file_sep>") in LM(pocket.model, tokenizer).eos_token_ids
