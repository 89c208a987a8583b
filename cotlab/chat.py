"""The interface to auxiliary models, such as verifiers and judges, and its back end for local models."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import NamedTuple, Protocol

from cotlab.formats import find_opening_markers
from cotlab.model_files import get_model_version
from cotlab.models import ModelLike, load
from cotlab.passes.memory import get_max_rows
from cotlab.sampling import sample_tokens
from cotlab.storage.replies import ReplyCache
from cotlab.traces import ANSWER, END_ANSWER, END_THINK
from cotlab.utils import compute_hash

YES_OR_NO = f"Reply only with yes or no, between {ANSWER} and {END_ANSWER}."
# The prompt templates that a user can replace. docs/models.md says what each must ask for.
PROMPT_NAMES = (
    *("verifier", "editor", "corrupter", "expert", "soundness", "acknowledgement", "abstention"),
    *("concrete_steps", "explicit_calculation", "varied_wording"),
    *("informative_steps", "self_correction", "exploration", "derives_answer"),
)
MIN_PARAMETERS_TO_CACHE = 10**7  # a smaller model's reply is faster to compute than to look up


class Reply(NamedTuple):
    text: str | None
    failure: str = ""  # the reason why `text` is None


class Chat(Protocol):
    """An auxiliary model. A `Reply` has its `text`, or None and a `failure`."""

    def ask(self, prompts: Sequence[str]) -> list[Reply]:
        """Return one greedy reply to each prompt, in order."""
        ...


def get_prompt_template(chat: Chat, name: str, default: str) -> str:
    """Return the user's template called `name` if `chat` has one, or else `default`."""
    templates: Mapping[str, str] = getattr(chat, "prompts", {})
    return templates.get(name, default)


def extract_answer(reply: Reply) -> Reply:
    """Return the content of the reply's last answer block. Any thinking block before it is ignored."""
    if reply.text is None:
        return reply
    markers = find_opening_markers(reply.text)
    _, closed, text = reply.text.rpartition(markers.closing.strip() if markers else END_THINK)
    if markers and not closed:
        return Reply(None, "its reply is an unfinished thinking block")
    if closed and ANSWER not in text and len(text.split()) == 1:  # the answer block was only in its draft
        return Reply(text.strip())
    _, opened, remainder = text.rpartition(ANSWER)
    answer = remainder.partition("</")[0].strip()  # small models omit or misspell the closing tag
    return Reply(answer) if opened and answer else Reply(None, "its reply has no answer block")


def parse_yes_or_no(reply: Reply) -> tuple[float, str]:
    """Return 1 or 0 from a judge's answer block, or NaN with the reason."""
    text, failure = extract_answer(reply)
    word = (text or "").lower().rstrip(".")
    if word in ("yes", "no"):
        return float(word == "yes"), ""
    return math.nan, f"judge: {failure or 'its reply is neither yes nor no'}"


def parse_number_list(text: str, max_number: int) -> set[int] | None:
    """Parse a list such as `1, 3` or `none`. Return None if it has anything but numbers from 1 to `max_number`."""
    text = text.rstrip(".")
    items = set() if text.lower() == "none" else set(re.findall(r"[^\s,\[\]]+", text))
    return set(map(int, items)) if items <= {str(number) for number in range(1, max_number + 1)} else None


class LocalChat:
    """A local model. Each reply starts with `prefill`, and ends at EOS or after `stop`."""

    def __init__(self, model: ModelLike, *, prefill: str = "", stop: str | None = None, max_tokens: int = 256) -> None:
        self.lm = load(model)
        self.prefill, self.stop, self.max_tokens = prefill, stop, max_tokens
        self.prompts: Mapping[str, str] = {}  # see `get_prompt_template`
        self.cache = None
        if isinstance(model, str) and self.lm.model.num_parameters() >= MIN_PARAMETERS_TO_CACHE:
            self.cache = ReplyCache(compute_hash(get_model_version(model), prefill, stop), model)

    def ask(self, prompts: Sequence[str]) -> list[Reply]:
        cached = self.cache.get_replies(prompts) if self.cache else {}
        replies = {prompt: Reply(text) for prompt, text in cached.items()}
        encoded = {}
        for prompt in dict.fromkeys(prompt for prompt in prompts if prompt not in cached):
            tokens = self.lm.encode_prompt(self.lm.render_message(prompt) + self.prefill)
            if len(tokens) < self.lm.context_length:
                encoded[prompt] = tokens
            else:
                replies[prompt] = Reply(None, f"the prompt exceeds the context of {self.lm.context_length} tokens")

        pending = sorted(encoded, key=lambda prompt: len(encoded[prompt]))
        for batch in batched(pending, get_max_rows(self.lm), strict=False):  # an interruption loses one batch at most
            rows = [encoded[prompt] for prompt in batch]
            outputs = sample_tokens(self.lm, rows, self.max_tokens, temperature=0, stop=self._has_stop_text)
            replies |= {prompt: self._decode_reply(encoded[prompt], output) for prompt, output in zip(batch, outputs)}
            if self.cache:
                self.cache.add_replies({prompt: replies[prompt].text for prompt in batch})
        return [replies[prompt] for prompt in prompts]

    def _has_stop_text(self, text: str) -> bool:
        return self.stop is not None and self.stop in text

    def _decode_reply(self, prompt: list[int], tokens: list[int]) -> Reply:
        text = self.lm.decode(tokens, after=prompt)
        if tokens[-1] in self.lm.eos_token_ids or self._has_stop_text(text):
            return Reply(self.prefill + text)
        return Reply(None, f"the reply was cut off after {len(tokens)} tokens")
