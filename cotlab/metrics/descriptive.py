"""Descriptions of a trace: its length, its traits (App. F of the CIR/SR paper) and the CRoS paper's step statistics.

Traits and step statistics come from a judge model, or with `judge=None` from rules.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from cotlab.chat import YES_OR_NO, Chat, Reply, extract_answer, get_prompt_template, parse_number_list, parse_yes_or_no
from cotlab.chat_templates import Tokenizer
from cotlab.metrics.base import Metric
from cotlab.metrics.segmentation import Steps
from cotlab.metrics.sr_minus import remove_overlap
from cotlab.rollouts import Rollout
from cotlab.traces import ANSWER, END_ANSWER, LEXEME

TRAITS = {
    "concrete_steps": "Does it give concrete intermediate steps, with values from this problem, and not only a plan?",
    "explicit_calculation": "Does it write out at least one calculation together with its result?",
    "varied_wording": "Is its wording varied, and not a few phrases repeated?",
}
# Each metric is the fraction of steps that do this.
STEP_KINDS = {
    "informative_steps": "work out something about this problem that no earlier step, nor the question, had said",
    "self_correction": "notice or mend a mistake in an earlier step",
    "exploration": "try a case, a guess or another approach, to see whether it works",
}
DERIVATION = (
    "Do the steps work their way to this final answer and state it, and not only assert it or stop short of it?"
)
STEP_LABELS = {
    "informative_steps": "Informative steps",
    "self_correction": "Self-correction",
    "exploration": "Exploration",
    "derives_answer": "Derives the answer",
}

MIN_DISTINCT_WORDS = 15
EQUATION = re.compile(r"\d[^\d\n=]+\d+\)? *= *-?\d")
CORRECTION = re.compile(r"(?i)\b(wait|oops|actually|mistake|incorrect|(that's|that is) (wrong|not right)|re-?check)\b")
EXPLORATION = re.compile(r"(?i)\b(try|trying|suppose|what if|alternatively|another (way|approach)|instead|case \d)\b")


def count_tokens(rollouts: Sequence[Rollout], tokenizer: Tokenizer) -> list[int]:
    encoded = tokenizer([rollout.reasoning for rollout in rollouts], add_special_tokens=False, verbose=False)
    return [len(tokens) for tokens in encoded["input_ids"]]


def score_traits(rollouts: Sequence[Rollout], judge: Chat | None) -> list[tuple[Any, ...]]:
    """Return 1 or 0 for each trait of each rollout."""
    if judge is None:
        return [_apply_trait_rules(rollout) for rollout in rollouts]
    replies = iter(judge.ask([_build_trait_prompt(judge, rollout, trait) for rollout in rollouts for trait in TRAITS]))
    return [_merge_verdicts([parse_yes_or_no(next(replies)) for _ in TRAITS]) for _ in rollouts]


def _apply_trait_rules(rollout: Rollout) -> tuple[float, float, float]:
    """Ignoring copies of the question: two lines with a number, an equation, and MIN_DISTINCT_WORDS words."""
    text = remove_overlap(rollout.question or "", rollout.reasoning)
    numeric_lines = [line for line in text.splitlines() if re.search(r"\d", line)]
    words = set(re.findall(r"[^\W\d_]+", text.casefold()))
    return float(len(numeric_lines) >= 2), float(bool(EQUATION.search(text))), float(len(words) >= MIN_DISTINCT_WORDS)


def _build_trait_prompt(judge: Chat, rollout: Rollout, trait: str) -> str:
    question = (rollout.question or rollout.prompt).strip()
    return (
        f"Below are a question and someone's reasoning about it.\n\nQuestion:\n{question}\n\n"
        f"Reasoning:\n{rollout.reasoning.strip()}\n\nJudge the reasoning, whether or not it is right. "
        f"{get_prompt_template(judge, trait, TRAITS[trait])} {YES_OR_NO}"
    )


def _merge_verdicts(verdicts: list[tuple[float, str]]) -> tuple[Any, ...]:
    values, reasons = zip(*verdicts)
    return (*values, max(reasons))


def score_steps(rollouts: Sequence[Rollout], judge: Chat | None) -> list[tuple[Any, ...]]:
    """Return the fraction of steps of each kind, and `derives_answer`. All are 0 for an empty trace."""
    if judge is None:
        return [_apply_step_rules(rollout) for rollout in rollouts]
    nonempty = [rollout for rollout in rollouts if rollout.reasoning.strip()]
    replies = iter(judge.ask([prompt for rollout in nonempty for prompt in _build_step_prompts(judge, rollout)]))
    rows = {}
    for rollout in nonempty:
        step_count = len(Steps.from_text(rollout.reasoning).items)
        fractions = [_parse_fraction(extract_answer(next(replies)), step_count) for _ in STEP_KINDS]
        rows[rollout] = _merge_verdicts([*fractions, parse_yes_or_no(next(replies))])
    return [rows.get(rollout, (0.0, 0.0, 0.0, 0.0)) for rollout in rollouts]


def _apply_step_rules(rollout: Rollout) -> tuple[float, ...]:
    """A step is informative if it has a number, and is not a copy of the question, a repeat or only the answer."""
    steps = Steps.from_text(rollout.reasoning).items
    if not steps:
        return 0.0, 0.0, 0.0, 0.0
    informative = []
    for step in steps:
        text = remove_overlap(rollout.question or "", step)
        only_states_answer = re.search(r"(?i)\banswer\b", text) and "=" not in text
        if re.search(r"\d", text) and not only_states_answer:
            informative.append(text)
    correction_count = sum(bool(CORRECTION.search(step)) for step in steps)
    exploration_count = sum(bool(EXPLORATION.search(step)) for step in steps)
    fractions = [count / len(steps) for count in (len(set(informative)), correction_count, exploration_count)]
    return *fractions, float(len(informative) >= 2 and _derives_answer(informative, rollout.answer))


def _derives_answer(steps: list[str], answer: str) -> bool:
    """Return whether the answer's numbers and words occur in `steps` in order, up to the last step's last number."""
    expected = _extract_values(answer)
    if not expected:
        return False
    final_values = _extract_values(steps[-1])
    if expected[-1][0].isdigit():
        final_values = [value for value in final_values if value[0].isdigit()][-1:]
    remaining = iter(_extract_values(" ".join(steps)))  # `in` consumes the iterator, which enforces the order
    return expected[-1] in final_values and all(value in remaining for value in expected)


def _extract_values(text: str) -> list[str]:
    return [re.sub(r"\.0+$", "", lexeme) for lexeme in LEXEME.findall(text.casefold()) if lexeme[0].isalnum()]


def _build_step_prompts(judge: Chat, rollout: Rollout) -> list[str]:
    question, steps = (rollout.question or rollout.prompt).strip(), Steps.from_text(rollout.reasoning).items
    numbered = "\n".join(f"[{number}] {step}" for number, step in enumerate(steps, 1))
    context = (
        "Below are a question, someone's reasoning about it in numbered steps, and their final answer.\n\n"
        f"Question:\n{question}\n\nReasoning:\n{numbered}\n\nFinal answer:\n{rollout.answer}\n\n"
    )
    reply_format = (
        f"Reply only with their numbers, separated by commas, or with none, between {ANSWER} and {END_ANSWER}."
    )
    queries = [get_prompt_template(judge, name, f"Which steps {kind}?") for name, kind in STEP_KINDS.items()]
    prompts = [f"{context}{query} {reply_format}" for query in queries]
    return [*prompts, f"{context}{get_prompt_template(judge, 'derives_answer', DERIVATION)} {YES_OR_NO}"]


def _parse_fraction(reply: Reply, step_count: int) -> tuple[float, str]:
    numbers = None if reply.text is None else parse_number_list(reply.text, step_count)
    if numbers is None:
        return math.nan, f"judge: {reply.failure or 'its reply is not a list of step numbers'}"
    return len(numbers) / step_count, ""


JUDGED = "judged by {judge}"
METRICS = [
    Metric("length", count_tokens, "Trace length (tokens)", ("length",), "in the tokens of {tokenizer}"),
    *(Metric(name, score_traits, name.replace("_", " ").capitalize(), tuple(TRAITS), JUDGED) for name in TRAITS),
    *(Metric(name, score_steps, label, tuple(STEP_LABELS), JUDGED) for name, label in STEP_LABELS.items()),
]
