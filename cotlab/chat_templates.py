"""Applying a model's chat template, in a form that the template accepts."""

import re
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

Tokenizer = Any  # a Hugging Face tokenizer
Turn = dict[str, str]  # a chat message, with `role` and `content`

# Some templates insert the current date, which would make scores depend on the day.
CURRENT_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
TEMPLATE_DATE = date(2024, 7, 26)
SYSTEM, QUESTION, REPLY = (
    {"role": "system", "content": "INSTRUCTIONS"},
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "REPLY"},
)


def render(tokenizer: Tokenizer, turns: list[Turn], open_turn: bool = True, thinking: bool = True) -> str:
    """Apply the model's chat template.

    Args:
        tokenizer: If it has no template, the turns are joined as plain text.
        turns: Chat messages. If the template rejects or drops a system turn, that is prepended to the next turn.
        open_turn: Whether to append the start of the assistant's turn.
        thinking: Passed to templates that can turn thinking off.

    Returns:
        The prompt as text.

    Example:
        render(tokenizer, [{"role": "user", "content": "What is 3 + 4?"}])
    """
    if not tokenizer.chat_template:
        return "".join(f"{turn['content']}\n\n" for turn in turns)
    uses_parts, accepts_system_turn = _inspect_template(tokenizer, str(tokenizer.chat_template))
    if len(turns) > 1 and turns[0]["role"] == "system" and not accepts_system_turn:
        system, first, *others = turns
        turns = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *others]
    return _apply_template(tokenizer, turns, uses_parts, open_turn, thinking)


@lru_cache(maxsize=8)
def get_end_of_turn_id(tokenizer: Tokenizer) -> int | None:
    """Return the special token that ends an assistant's turn, which some models do not declare as EOS."""
    ending = render(tokenizer, [QUESTION, REPLY], open_turn=False).rpartition(REPLY["content"])[2].strip()
    token_ids = tokenizer.encode(ending, add_special_tokens=False)
    return token_ids[0] if token_ids and token_ids[0] in tokenizer.added_tokens_decoder else None


@lru_cache(maxsize=8)
def _inspect_template(tokenizer: Tokenizer, template: str) -> tuple[bool, bool]:
    """Return whether it reads only lists of parts, as a multimodal model's may, and whether it keeps a system turn.

    `template` is part of the cache key, since a tokenizer's template can be replaced.
    """
    uses_parts = not _preserves_turns(tokenizer, [QUESTION], uses_parts=False)
    if uses_parts and not _preserves_turns(tokenizer, [QUESTION], uses_parts=True):
        raise ValueError(f"The chat template of {tokenizer.name_or_path} omits the user's message.")
    return uses_parts, _preserves_turns(tokenizer, [SYSTEM, QUESTION], uses_parts)


def _preserves_turns(tokenizer: Tokenizer, turns: list[Turn], uses_parts: bool) -> bool:
    with suppress(TemplateError, TypeError):
        text = _apply_template(tokenizer, turns, uses_parts, open_turn=True, thinking=True)
        return all(turn["content"] in text for turn in turns)
    return False


def _apply_template(tokenizer: Tokenizer, turns: list[Turn], uses_parts: bool, open_turn: bool, thinking: bool) -> str:
    messages: list[Any] = turns
    if uses_parts:
        messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    template = CURRENT_DATE_CALL.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), tokenizer.get_chat_template())
    options = {"chat_template": template, "enable_thinking": thinking, "thinking": thinking}
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **options))
