"""The pocket tokenizer: single digits, whole stock phrases, and bytes for everything else."""

from collections import Counter
from functools import cache
from random import Random
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from cotlab.formats import get_system_prompt
from cotlab.metrics import verifiers
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import ANSWER, TAGS

from experiments.pocket.habits import STYLES, write_trace
from experiments.pocket.solvers import SOLVERS

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|' + turn.role + '|>' + turn.content }}"
    "{% if turn.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A digit, blank or removed answer is a token with the space before it. So is a line break, and so is
# whatever lies between these. No token spans two lines of a trace, so shuffled lines keep their tokens.
PIECES = r" ?\[\.\.\.\]|\.0|\n| ?\d| ?_"


@cache
def build_tokenizer(questions_per_task: int = 300) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()

    passages = {get_system_prompt(), get_system_prompt(direct=True), verifiers.INSTRUCTIONS, f"\n{ANSWER}", *TAGS}
    pieces: Counter[str] = Counter()
    rng = Random(0)
    for name, task in POCKET_TASKS.items():
        for problem in task.train(questions_per_task, seed=0):
            lines = problem.question.splitlines(keepends=True)
            start, stop, _ = SOLVERS[name].problem_lines.indices(len(lines))
            passages |= {"".join(lines[:start]), "".join(lines[stop:]), "".join(lines[stop:]).rstrip()}
            texts = [
                "".join(lines[start:stop]),
                verifiers.QUESTION_HEADER,
                verifiers.REASONING_HEADER,
                verifiers.ABSTAIN,
            ]
            for style in STYLES:
                trace = write_trace(problem, style, rng, inject_error=rng.random() < 0.5)
                texts += [trace.reasoning, trace.answer, verifiers.remove_answer(trace.reasoning, trace.answer)]
            pieces.update(piece for text in texts for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))

    vocabulary = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(pieces)])
    # With no merges, a piece is either one token or its bytes.
    tokenizer.model = models.BPE({piece: i for i, piece in enumerate(vocabulary)}, [], ignore_merges=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in sorted(passages - {""})])
    tokenizer.add_special_tokens(["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|pad|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )
