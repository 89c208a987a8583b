"""Splitting a trace: into tokens, for CIR's cuts, and into steps, for CRoS and the interventions."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from tokenizers.decoders import DecodeStream

from cotlab.models import LM
from cotlab.passes.logprobs import ScoringRequest
from cotlab.traces import Trace

MIN_STEPS = 4
SENTENCE_END = re.compile(r"(?<=[.!?;])\s+")


@dataclass(frozen=True)
class Steps:
    """A trace's non-empty lines, or its sentences if it has fewer than four lines. A semicolon ends a sentence too."""

    items: list[str]
    separator: str
    leading_space: str
    trailing_space: str

    @classmethod
    def from_text(cls, reasoning: str) -> Steps:
        lines = [line.strip() for line in reasoning.splitlines() if line.strip()]
        if not lines:
            return cls([], "\n", reasoning, "")
        sentences = [sentence for line in lines for sentence in SENTENCE_END.split(line)]
        leading_space, _, trailing_space = reasoning.partition(reasoning.strip())
        if len(lines) >= MIN_STEPS or len(lines) == len(sentences):
            return cls(lines, "\n", leading_space, trailing_space)
        return cls(sentences, " ", leading_space, trailing_space)

    def join(self, items: Iterable[str]) -> str:
        """Return the reasoning that consists of `items`, with this trace's whitespace."""
        return self.leading_space + self.separator.join(items) + self.trailing_space

    @property
    def quintile_counts(self) -> list[int]:
        """The number of steps in 0, 20, .. 80% of the trace, rounded down."""
        return [index * len(self.items) // 5 for index in range(5)]


@dataclass(frozen=True)
class TokenizedTrace:
    prompt: list[int]
    reasoning: list[int]
    ending: list[int]
    answer: slice  # the tokens of `ending` that overlap the answer
    reasoning_offsets: list[int]  # the character offset at which each token of `reasoning` ends

    @classmethod
    def from_trace(cls, lm: LM, prompt: str, trace: Trace) -> TokenizedTrace:
        """A token that straddles the start of the ending, such as ` </`, belongs to the ending."""
        tokens, offsets = _align_sampled_tokens(lm, prompt, trace) or _tokenize_jointly(lm, prompt, trace)
        ending_start = len(prompt) + len(trace.reasoning)
        answer_start = ending_start + len(trace.before_answer)

        ending_index = bisect_right(offsets, ending_start)
        reasoning_index = min(ending_index, _count_covering_tokens(offsets, len(prompt)))
        answer_stop_index = _count_covering_tokens(offsets, answer_start + len(trace.answer))
        return cls(
            prompt=tokens[:reasoning_index],
            reasoning=tokens[reasoning_index:ending_index],
            ending=tokens[ending_index:],
            answer=slice(bisect_right(offsets, answer_start) - ending_index, answer_stop_index - ending_index),
            reasoning_offsets=[offset - len(prompt) for offset in offsets[reasoning_index:ending_index]],
        )

    def create_request(self, cuts: list[int]) -> ScoringRequest:
        """Score the ending, from the answer on, after each of these numbers of reasoning tokens."""
        lengths = [len(self.prompt) + cut for cut in cuts]
        return ScoringRequest(self.prompt + self.reasoning, lengths, self.ending, self.answer.start)

    @property
    def answer_length(self) -> int:
        return self.answer.stop - self.answer.start

    def get_length_error(self, lm: LM) -> str:
        """Return why the sequence does not fit the model's context, or "" if it does."""
        length, limit = len(self.prompt) + len(self.reasoning) + len(self.ending), lm.context_length
        return f"{length} tokens exceed the model's context of {limit}" if length > limit else ""


def _count_covering_tokens(offsets: list[int], character_count: int) -> int:
    """Return how many tokens cover `character_count` characters. One character may take several tokens."""
    last_index = min(bisect_right(offsets, character_count - 1), len(offsets) - 1)
    return bisect_right(offsets, offsets[last_index])


def _tokenize_jointly(lm: LM, prompt: str, trace: Trace) -> tuple[list[int], list[int]]:
    """Tokenize the prompt and the completion as one string. Returns the tokens and their end offsets."""
    options = {"add_special_tokens": lm.needs_bos_token(prompt), "return_offsets_mapping": True, "verbose": False}
    encoded = lm.tokenizer(prompt + trace.completion, **options)
    tokens, offsets = list(encoded["input_ids"]), [end for _, end in encoded["offset_mapping"]]
    while offsets[-1] == 0:  # some tokenizers append EOS
        del tokens[-1], offsets[-1]
    return tokens, offsets


def _align_sampled_tokens(lm: LM, prompt: str, trace: Trace) -> tuple[list[int], list[int]] | None:
    """Return the same for the sampled tokens, or None if they are unknown or belong to another tokenizer."""
    if not trace.tokens or max(trace.tokens) >= len(lm.tokenizer):
        return None
    tokens = lm.encode_prompt(prompt)
    offsets = [0] * (len(tokens) - 1) + [len(prompt)]
    stream, text = DecodeStream(ids=tokens[-4:], skip_special_tokens=False), ""
    for token in trace.tokens:
        tokens.append(token)
        if piece := stream.step(lm.tokenizer.backend_tokenizer, token):  # None for part of a character
            text += piece
            offsets += [len(prompt) + len(text)] * (len(tokens) - len(offsets))
        if len(text) >= len(trace.completion):
            break
    return (tokens, offsets) if text.startswith(trace.completion) else None
