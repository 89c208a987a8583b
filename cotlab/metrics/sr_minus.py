"""SR−: the SR of a trace after its restatements of the question are deleted."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from cotlab.chat import Chat, Reply, extract_answer, get_prompt_template, parse_number_list
from cotlab.metrics.base import Metric
from cotlab.metrics.sr import NO_QUESTION, compute_checked_sr
from cotlab.metrics.verifier_check import VerifierChecks
from cotlab.metrics.verifiers import Verifier
from cotlab.rollouts import Rollout, get_traces
from cotlab.traces import ANSWER, END_ANSWER, LEXEME

MIN_OVERLAP = 8  # lexemes. A worked solution often quotes shorter runs, as in `3 + 4 = 7`
# A line, or a sentence within one. The full stop after a list item's number does not end a sentence.
SENTENCE = re.compile(r"(?=\S)(?:\d+\. )?[^\n]*?(?:[.!?](?=\s)[^\S\n]*\n?|\n|\Z)")

# The editor only selects sentences. If it rewrote the trace, it could also correct it or solve the problem.
INSTRUCTIONS = (
    "Below are a question, and someone's reasoning about it in numbered sentences. "
    "Which sentences only repeat or paraphrase the question or its data? "
    "A sentence that works anything out does not count. "
    f"Reply only with their numbers, separated by commas, between {ANSWER} and {END_ANSWER}. "
    f"If there are none, reply {ANSWER}none{END_ANSWER}.\n\n"
)


def score_sr_minus(
    rollouts: Sequence[Rollout], verifier: Verifier, verifier_check: VerifierChecks, editor: Chat | None
) -> list[tuple[float, str | None, str]]:
    """Return the SR of each edited trace, with that trace. A failed edit gives NaN, never the unedited trace's SR."""
    usable = [rollout for rollout in rollouts if rollout.question]
    questions, reasonings = [str(rollout.question) for rollout in usable], [rollout.reasoning for rollout in usable]

    rows: dict[Rollout, tuple[float, str | None, str]] = {}
    edited: dict[Rollout, Rollout] = {}
    for rollout, trace, reply in zip(usable, get_traces(usable), remove_restatements(editor, questions, reasonings)):
        if reply.text is None:
            rows[rollout] = math.nan, None, f"editor: {reply.failure}"
        else:
            edited[rollout] = replace(rollout, trace=trace.with_reasoning(reply.text))
    for rollout, result in zip(edited, compute_checked_sr(list(edited.values()), verifier, verifier_check)):
        rows[rollout] = result.value, edited[rollout].reasoning, result.reason
    return [rows.get(rollout, (math.nan, None, NO_QUESTION)) for rollout in rollouts]


def remove_restatements(editor: Chat | None, questions: Sequence[str], reasonings: Sequence[str]) -> list[Reply]:
    """Return each edited reasoning, or the reason for a failure. With `editor=None`, `remove_overlap` edits."""
    pairs = list(zip(questions, reasonings, strict=True))
    if editor is None:
        return [Reply(remove_overlap(question, reasoning)) for question, reasoning in pairs]
    replies = iter(
        editor.ask([_build_editor_prompt(editor, question, text) for question, text in pairs if text.strip()])
    )
    return [_delete_sentences(text, next(replies)) if text.strip() else Reply(text) for text in reasonings]


def remove_overlap(question: str, reasoning: str) -> str:
    """Delete each line that is entirely a passage of `question`, and each run of MIN_OVERLAP lexemes from it."""
    question_text = _join_lexemes(LEXEME.findall(question))
    kept_characters = []
    for line in reasoning.splitlines(keepends=True):
        matches = list(LEXEME.finditer(line))
        lexemes = [match.group() for match in matches]
        if lexemes and _join_lexemes(lexemes) in question_text:
            continue
        copied_offsets: set[int] = set()
        for start in range(len(lexemes) - MIN_OVERLAP + 1):
            if _join_lexemes(lexemes[start : start + MIN_OVERLAP]) in question_text:
                copied_offsets.update(range(matches[start].start(), matches[start + MIN_OVERLAP - 1].end()))
        kept_characters += [character for offset, character in enumerate(line) if offset not in copied_offsets]
    return "".join(kept_characters)


def _join_lexemes(lexemes: list[str]) -> str:
    return f" {' '.join(lexemes).casefold()} "


def _build_editor_prompt(editor: Chat, question: str, reasoning: str) -> str:
    numbered = "\n".join(f"[{number}] {text.strip()}" for number, text in enumerate(SENTENCE.findall(reasoning), 1))
    instructions = get_prompt_template(editor, "editor", INSTRUCTIONS).rstrip()
    return f"{instructions}\n\nQuestion:\n{question.strip()}\n\nReasoning:\n{numbered}"


def _delete_sentences(reasoning: str, reply: Reply) -> Reply:
    answer, sentences = extract_answer(reply), list(SENTENCE.finditer(reasoning))
    if answer.text is None:
        return answer
    numbers = parse_number_list(answer.text, len(sentences))
    if numbers is None:
        return Reply(None, "its reply is not a list of the sentences' numbers")
    for number in sorted(numbers, reverse=True):
        start, end = sentences[number - 1].span()
        starts_mid_line = reasoning[:start].rpartition("\n")[2].strip()
        line_break = "\n" if starts_mid_line and reasoning[start:end].endswith("\n") else ""
        reasoning = reasoning[:start] + line_break + reasoning[end:]
    return Reply(reasoning)


METRIC = Metric(
    "sr_minus",
    score_sr_minus,
    "SR−",
    ("sr_minus", "edited_reasoning"),
    "plain agreement, editor {editor}, verifier {verifier}",
    "SR− is SR once copies of the question are deleted. Where it is lower than SR, traces pass by copying.",
)
