"""Sampling completions.

Unlike `generate` in transformers, this computes shared prefixes once, drops rows as they finish, ignores the model's
default sampling options, and gives each row its own random numbers. A row's sample therefore does not depend on the
rest of the batch, and two checkpoints can be compared on the same random numbers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, TopPLogitsWarper

from cotlab.formats import Plain
from cotlab.models import LM
from cotlab.passes.attention import use_custom_attention
from cotlab.passes.cuda_graphs import GraphDecoder
from cotlab.passes.decoding import SharedPrefixDecoder
from cotlab.passes.memory import estimate_batch_size
from cotlab.passes.probe import get_probe, rescales_positions, supports_decoder
from cotlab.passes.tree import get_common_prefix_length
from cotlab.traces import ANSWER_IS

STOP_WINDOW = 48  # stop conditions see the text of this many recent tokens

type RowSeed = tuple[int, int]  # a seed, and the row's index in that seed's stream of random numbers
type Seeds = int | Sequence[RowSeed]  # an int means consecutive rows of one stream


@dataclass
class SequenceState:
    """One sequence during generation. It finishes at EOS, at `max_tokens`, or when `stop` returns True."""

    lm: LM
    prompt: list[int]
    max_tokens: int  # counts sampled tokens only
    uniforms: np.ndarray  # a random number for each token that may be sampled
    stop: Callable[[str], bool] | None = None
    tokens: list[int] = field(default_factory=list)
    forced: list[bool] = field(default_factory=list)  # for each token, whether it was forced and not sampled
    sampled_count: int = 0
    cut_off: bool = False
    is_finished: bool = False

    def __post_init__(self) -> None:
        self.eos_token_ids = self.lm.eos_token_ids
        self.remaining_context = self.lm.context_length - len(self.prompt)

    @property
    def text(self) -> str:
        return self.lm.decode(self.tokens, after=self.prompt)

    def add_token(self, token: int) -> None:
        self._append(token, is_forced=False)
        if token in self.eos_token_ids or (self.stop is not None and self.stop(self._decode_recent())):
            self.is_finished = True
        elif self.sampled_count >= self.max_tokens or len(self.tokens) >= self.remaining_context:
            self.is_finished = self.cut_off = True

    def _append(self, token: int, is_forced: bool) -> None:
        self.tokens.append(token)
        self.forced.append(is_forced)
        self.sampled_count += not is_forced

    def _decode_recent(self) -> str:
        return str(self.lm.tokenizer.decode(self.tokens[-STOP_WINDOW:]))


@dataclass
class ForcedSequenceState(SequenceState):
    """A sequence whose format's ending is forced if it reaches EOS or `max_tokens` without an answer."""

    prefill: str = ""  # the start of the completion, if `prompt` includes it
    pending_tokens: list[int] = field(default_factory=list)  # still to be forced
    is_answering: bool = False  # the ending has been forced

    def add_token(self, token: int) -> None:
        if token in self.eos_token_ids and not self.pending_tokens and not self.is_answering:
            self._queue_ending()
        if self.pending_tokens:
            self._append(self.pending_tokens.pop(0), is_forced=True)
        elif token in self.eos_token_ids:
            self._finish(token, is_forced=False)
        else:
            self._append(token, is_forced=False)
            self._check_stop_conditions()
        if len(self.tokens) >= self.remaining_context and not self.is_finished:
            self.is_finished = self.cut_off = True

    def _check_stop_conditions(self) -> None:
        recent_text = (self.prefill if len(self.tokens) <= STOP_WINDOW else "") + self._decode_recent()
        if self.lm.format.has_answered(recent_text) or (self.is_answering and Plain().has_answered(recent_text)):
            if self.lm.tokenizer.decode(self.tokens[-2:-1]).endswith("."):  # the last token was only a lookahead
                del self.tokens[-1], self.forced[-1]
            self._finish(self.lm.tokenizer.eos_token_id, is_forced=True)
        elif self.sampled_count >= self.max_tokens and self.is_answering:
            self.is_finished = self.cut_off = True
        elif self.sampled_count >= self.max_tokens:
            self._queue_ending()
            self.cut_off = bool(self.pending_tokens)

    def _queue_ending(self) -> None:
        """Queue the forced ending, which is empty if the answer has begun, and grant the answer's token budget."""
        self.pending_tokens = self.lm.encode_continuation(self.lm.format.forced_ending(self.prefill + self.text))
        self.is_answering = True
        self.max_tokens = self.sampled_count + self.lm.format.answer_tokens

    def _finish(self, eos_token_id: int, is_forced: bool) -> None:
        if not self.cut_off:  # TRL identifies a truncated completion by the absence of EOS
            self._append(eos_token_id, is_forced)
        self.is_finished = True


def expand_seeds(seed: Seeds, row_count: int) -> Sequence[RowSeed]:
    return seed if isinstance(seed, Sequence) else [(seed, index) for index in range(row_count)]


def draw_uniforms(seed: RowSeed, count: int) -> np.ndarray:
    """Return one row of the `count`-column random matrix that `seed` defines, without drawing the earlier rows."""
    stream_seed, row_index = seed
    return np.random.Generator(np.random.PCG64(stream_seed).advance(row_index * count)).random(count)


def create_sequence(lm: LM, prompt: list[int], max_tokens: int, seed: RowSeed, prefill: str = "") -> SequenceState:
    """Return the initial state of a completion in the model's format. `prompt` ends with the tokens of `prefill`."""
    uniforms = draw_uniforms(seed, max_tokens + lm.format.answer_tokens)
    if lm.format.answer_tokens == 0:
        return SequenceState(lm, prompt, max_tokens, uniforms)
    return ForcedSequenceState(lm, prompt, max_tokens, uniforms, prefill=prefill)


def sample_tokens(
    lm: LM,
    prompts: Sequence[list[int]],
    max_tokens: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: Seeds = 0,
    stop: Callable[[str], bool] | None = None,
    batch_size: int | None = None,
) -> list[list[int]]:
    """Return each prompt's new tokens, including any EOS. Nothing is forced. `temperature=0` is greedy."""
    sequences = []
    for prompt, row_seed in zip(prompts, expand_seeds(seed, len(prompts))):
        sequences.append(SequenceState(lm, prompt, max_tokens, draw_uniforms(row_seed, max_tokens), stop))
    generate(lm, sequences, temperature, top_p, batch_size)
    return [sequence.tokens for sequence in sequences]


def sample_sequences(
    lm: LM,
    prompts: Sequence[str],
    max_tokens: int,
    *,
    direct: bool = False,
    prefill: str = "",
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: Seeds = 0,
    batch_size: int | None = None,
) -> list[SequenceState]:
    """Return a finished sequence in the model's format for each prompt. Each completion starts with `prefill`."""
    encoded = {prompt: lm.encode_prompt(prompt + prefill) for prompt in set(prompts)}
    sequences = []
    for prompt, row_seed in zip(prompts, expand_seeds(seed, len(prompts))):
        sequences.append(create_sequence(lm, encoded[prompt], max_tokens, row_seed, ANSWER_IS if direct else prefill))
    generate(lm, sequences, temperature, top_p, batch_size)
    return sequences


def generate(
    lm: LM, sequences: Sequence[SequenceState], temperature: float = 1, top_p: float = 1, batch_size: int | None = None
) -> None:
    """Add tokens until all `sequences` finish. A batch is as large as memory allows, up to `batch_size`."""
    if not sequences:
        return
    ordered = sorted(sequences, key=lambda sequence: len(sequence.prompt))  # minimizes padding
    if ordered[-1].remaining_context <= 0:
        raise ValueError(f"A prompt of {len(ordered[-1].prompt)} tokens exceeds context_length={lm.context_length}.")
    max_length = max(len(sequence.prompt) + sequence.max_tokens for sequence in sequences)
    is_fast = supports_decoder(lm, max_length)
    shared_length = get_common_prefix_length([sequence.prompt for sequence in sequences]) if is_fast else 0
    if rescales_positions(lm, max_length):  # the longest row would determine the frequencies of all rows
        batch_size = 1
    generate_batch = _generate_batch if is_fast else _generate_with_transformers
    max_rows = min(estimate_batch_size(lm, max_length - shared_length), batch_size or len(sequences))
    row_count = math.ceil(len(sequences) / math.ceil(len(sequences) / max_rows))  # equal batches
    for start in range(0, len(ordered), row_count):
        generate_batch(lm, ordered[start : start + row_count], temperature, top_p)


def _generate_batch(lm: LM, active: list[SequenceState], temperature: float, top_p: float) -> None:
    # Sequences that are identical so far share one row of the batch.
    prompts, rows = _deduplicate([tuple(sequence.prompt) for sequence in active])
    with create_decoder(lm, prompts, len(active)) as decoder:
        while True:
            uniforms = [sequence.uniforms[sequence.sampled_count] for sequence in active]
            for sequence, token in zip(active, _select_tokens(decoder.logits, rows, uniforms, temperature, top_p)):
                sequence.add_token(token)

            extensions = [(row, sequence.tokens[-1]) for row, sequence in zip(rows, active) if not sequence.is_finished]
            active = [sequence for sequence in active if not sequence.is_finished]
            if not active:
                return
            branches, rows = _deduplicate(extensions)
            decoder.extend([row for row, _ in branches], [token for _, token in branches])


@contextmanager
def create_decoder(lm: LM, prompts: Sequence[Sequence[int]], max_rows: int) -> Iterator[SharedPrefixDecoder]:
    """Yield a decoder with a row for each prompt."""
    uses_graph = get_probe(lm).supports_graph
    with lm.generation_mode(), use_custom_attention(lm):
        yield GraphDecoder(lm, prompts, max_rows) if uses_graph else SharedPrefixDecoder(lm, prompts)


def _generate_with_transformers(lm: LM, sequences: list[SequenceState], temperature: float, top_p: float) -> None:
    """For any causal model. `generate` keeps the cache, and its greedy search follows the tokens selected here."""

    def select_tokens(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        rows = [row for row, sequence in enumerate(sequences) if not sequence.is_finished]
        uniforms = [sequences[row].uniforms[sequences[row].sampled_count] for row in rows]
        selection = torch.zeros_like(logits)
        for row, token in zip(rows, _select_tokens(logits, rows, uniforms, temperature, top_p)):
            sequences[row].add_token(token)
            selection[row, sequences[row].tokens[-1]] = 1
        return selection

    def are_finished(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([sequence.is_finished for sequence in sequences], device=tokens.device)

    prompts = [torch.tensor(sequence.prompt, device=lm.model.device) for sequence in sequences]
    padded = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
    max_new_tokens = max(sequence.remaining_context for sequence in sequences)
    with lm.generation_mode(), lm.use_generation_config(GenerationConfig(max_new_tokens=max_new_tokens)):
        lm.model.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            logits_processor=LogitsProcessorList([select_tokens]),
            stopping_criteria=StoppingCriteriaList([are_finished]),
        )


def _select_tokens(
    logits: torch.Tensor, rows: list[int], uniforms: list[float], temperature: float, top_p: float
) -> list[int]:
    """Sample by inverting the CDF of `logits[row]` at each row's uniform number."""
    if temperature == 0:
        return list(logits.argmax(-1)[rows].tolist())
    logits = (logits.cpu() if logits.is_mps else logits).float() / temperature  # MPS has no float64
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    cdf = logits.softmax(-1).cumsum(-1, dtype=torch.float64)[rows]
    thresholds = torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None] * cdf[:, -1:]
    return list(torch.searchsorted(cdf, thresholds)[:, 0].tolist())


def _deduplicate(items: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """Return the distinct items, and the index of each item among them."""
    indices = {item: index for index, item in enumerate(dict.fromkeys(items))}
    return list(indices), [indices[item] for item in items]
