"""Converting a user's row to a rollout: the model's completion under its own prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from jinja2 import TemplateError

from cotlab.chat_api import INCOMPLETE_REASONS
from cotlab.chat_templates import Tokenizer, Turn, render
from cotlab.formats import (
    AUTO,
    KNOWN_MARKERS,
    Format,
    Plain,
    Tags,
    Thinking,
    detect_markers,
    find_opening_markers,
    resolve_format,
)
from cotlab.rollouts import Rollout, grade_rollouts
from cotlab.scoring.fields import ROLES, Fields, Message
from cotlab.storage.readers import RawRow, RowError
from cotlab.tasks import ListedTask
from cotlab.tasks.questions import Options, append_options, parse_gold_answers, resolve_choices
from cotlab.traces import ANSWER, BOX, EMPTY_ANSWER, END_THINK, THINK, Reading, find_answer

END_TOKEN = r"<\|(?:im_end|endoftext|eot_id|end_of_text|end|return)\|>|</s>|<eos>|<pad>|<end_of_turn>|<turn\|>"
# verl and TRL decode their prompts without special tokens, which leaves each turn's role before it. In Llama's
# layout a blank line follows the role, and nothing separates it from the previous turn.
DUMPED_ROLE = re.compile(r"(?:\A|\n)(system|user|assistant|model)\n")
DUMPED_LLAMA_ROLE = re.compile(r"(system|user|assistant)\n\n")


@dataclass(frozen=True)
class Row:
    rollout: Rollout
    gold: object = None
    note: str = ""  # describes a column that conflicts with the completion
    options: Options = field(default_factory=dict)
    lacks_markers: bool = False  # its format was inferred as plain, since nothing marks a thinking block


def parse_rows(raw_rows: Sequence[RawRow], columns: Mapping[str, str], parser: RowParser) -> list[Row]:
    """Parse and grade each row. A completion with no answer is wrong, and a malformed row is not graded."""
    rows = []
    for raw_row in raw_rows:
        try:
            if isinstance(raw_row, RowError):
                raise raw_row
            rows.append(parser.parse(Fields(raw_row, columns)))
        except RowError as error:
            rows.append(Row(Rollout(None, "", "", None, status=str(error))))
    rows = _mark_unclosed_rows(rows)
    golds = resolve_choices([row.gold for row in rows], [row.options for row in rows])
    problems = [ListedTask().create_problem("", parse_gold_answers(gold)) for gold in golds]
    rollouts = grade_rollouts(problems, [row.rollout for row in rows])
    return [replace(row, rollout=rollout) for row, rollout in zip(rows, rollouts)]


def _mark_unclosed_rows(rows: list[Row]) -> list[Row]:
    """If most completions only close a thinking block, the template opened it, and those with no marker never ended."""
    closings = []
    for rollout in (row.rollout for row in rows):
        if isinstance(rollout.format, Thinking) and rollout.trace and not find_opening_markers(rollout.completion):
            closings.append(rollout.format.closing.strip())
    if 2 * len(closings) <= len(rows):
        return rows
    status = f"no {closings[0]}, which most rows have: the reasoning never ends"
    return [
        replace(row, rollout=replace(row.rollout, trace=None, status=status)) if row.lacks_markers else row
        for row in rows
    ]


class RowParser:
    """With no tokenizer, as for a model behind an API, prompts are not rebuilt. With no style, it is inferred."""

    def __init__(self, tokenizer: Tokenizer | None, style: str | Format | None = None) -> None:
        self.tokenizer = tokenizer
        self.style = resolve_format(tokenizer, style) if style and style != AUTO else None
        self.model_markers = detect_markers(tokenizer)
        self.special_tokens = list(tokenizer.get_added_vocab()) if tokenizer else []
        model_end_tokens = [tokenizer.eos_token, tokenizer.pad_token] if tokenizer else []
        self.end_token = re.compile("|".join([END_TOKEN, *(re.escape(token) for token in model_end_tokens if token)]))
        # If the model cannot turn thinking off, a completion with no closing marker was truncated.
        prompt = render(tokenizer, [{"role": "user", "content": "?"}], thinking=False) if tokenizer else ""
        always_thinks = self.model_markers is not None and self.model_markers.is_opened_by(prompt)
        self.expected_markers = self.model_markers if always_thinks else None
        if isinstance(self.style, Thinking):
            self.expected_markers = self.style

    def parse(self, fields: Fields) -> Row:
        turns, reply = _split_conversation(fields)
        prompt_text = None if turns else fields.get_text("prompt") or fields.get_text("input")
        instructions = "".join([prompt_text or "", fields.get_text("system") or "", *(turn.content for turn in turns)])
        format, completion, reading, note = self._parse_completion(fields, reply, instructions)
        question, options = fields.get_text("question"), fields.get_options()
        question = question and append_options(question, options)
        prompt, prompt_question = self._build_prompt(fields, question, turns, prompt_text, format, completion)

        trace = reading.trace
        finish_reason = (fields.get_text("finish_reason") or "").lower()
        was_cut_off = finish_reason in ("length", "max_tokens")
        if finish_reason in (*INCOMPLETE_REASONS, "content_filter"):
            raise RowError(f"the server stopped the reply, with finish_reason={finish_reason}")
        if trace and was_cut_off and not trace.after_answer:
            trace, reading = None, Reading(None, "the reply was cut off at the limit on tokens")
        if trace and isinstance(format, Thinking | Tags) and completion.lstrip().startswith(_get_opening(format)):
            # The template has written the opening marker and the whitespace after it.
            whitespace = prompt[len(prompt.rstrip()) :]
            continuation = completion.partition(_get_opening(format))[2]
            prompt = prompt if continuation.startswith(whitespace) else prompt.rstrip()
            trace = trace.with_reasoning(trace.reasoning.removeprefix(whitespace))
        rollout = Rollout(
            question=question or prompt_question,
            prompt=prompt,
            completion=completion,
            trace=trace and replace(trace, tokens=fields.get_tokens()),
            status=reading.status,
            well_formed=reading.well_formed,
            cut_off=was_cut_off or str(fields.get_value("cut_off")).lower() in ("1", "1.0", "true"),
            format=format,
        )
        return Row(rollout, fields.get_value("gold"), note, options, self.style is None and isinstance(format, Plain))

    def _parse_completion(
        self, fields: Fields, reply: Message | None, instructions: str
    ) -> tuple[Format, str, Reading, str]:
        """Return the row's format, its completion, the parse of that, and any note."""
        reasoning = fields.get_text("reasoning")
        thinking = fields.get_text("reasoning_content") or (reply.thinking if reply else None)
        if reply is None or (reasoning and not reply.content):  # in a CSV file, "" may mean no value
            return self._parse_two_columns(fields, reasoning if thinking is None else thinking, instructions)

        text = self._strip_end_tokens(reply.content)
        has_markers = self._find_markers(text) is not None
        if thinking is None and reasoning and not has_markers:
            thinking = self._infer_thinking(text, reasoning)
        if thinking is not None and not has_markers:
            text = self._join_thinking(thinking, text)
        format = self._infer_format(text, instructions)
        reading = format.read(text)

        conflicts = []
        if reading.trace and reasoning and reasoning.strip() != reading.trace.reasoning.strip():
            conflicts.append("`reasoning`")
        if reading.trace and str(fields.get_value("answer") or "").strip() not in ("", reading.trace.answer):
            conflicts.append("`answer`")
        note = f"the completion was scored, and not the {' and '.join(conflicts)} beside it" if conflicts else ""
        return format, text, reading, note

    def _parse_two_columns(
        self, fields: Fields, reasoning: str | None, instructions: str
    ) -> tuple[Format, str, Reading, str]:
        answer = fields.get_text("answer")
        if reasoning is None or answer is None:
            raise RowError(f"no `completion`, nor both `reasoning` and `answer`, among {fields.names}")
        answer = self._strip_end_tokens(answer).strip()
        if not answer:
            return Tags(), reasoning, Reading(None, EMPTY_ANSWER), ""
        if not isinstance(find_answer(answer), str):  # it is a whole reply
            text = self._join_thinking(reasoning, answer)
            format = self._infer_format(text, instructions)
            return format, text, format.read(text), ""
        format = self.style or self.model_markers or Tags()
        trace = format.trace(reasoning, answer)
        return format, trace.completion, Reading(trace, well_formed=bool(reasoning.strip())), ""

    def _infer_thinking(self, completion: str, reasoning: str) -> str | None:
        """Return `reasoning` if it is the thinking that preceded `completion`, which has no markers."""
        trace = Plain().read(completion).trace
        if trace and trace.reasoning.strip() == reasoning.strip():  # it was parsed from this completion
            return None
        if trace and trace.reasoning.strip():
            raise RowError(
                "`reasoning` could be the model's thinking, or a reference beside a completion with reasoning of its "
                'own. Say which: columns={"reasoning_content": "reasoning"} or columns={"reasoning": ""}'
            )
        return reasoning

    def _join_thinking(self, thinking: str, reply: str) -> str:
        """Concatenate the two as a chat template would."""
        markers = self.style if isinstance(self.style, Thinking) else self.model_markers or Thinking()
        return markers.opening + thinking.strip() + markers.closing + reply.lstrip()

    def _strip_end_tokens(self, text: str) -> str:
        for token in reversed(list(self.end_token.finditer(text))):
            if text[token.end() :].strip():
                break
            text = text[: token.start()]
        return text

    def _find_markers(self, text: str) -> Thinking | None:
        requested = self.style if isinstance(self.style, Thinking) else None
        for markers in (requested, self.model_markers, *KNOWN_MARKERS):
            if markers and (markers.closing.strip() in text or text.lstrip().startswith(markers.opening.strip())):
                return markers
        return find_opening_markers(text)

    def _infer_format(self, completion: str, instructions: str) -> Format:
        if self.style and not isinstance(self.style, Thinking):
            return self.style
        opened = next((known for known in KNOWN_MARKERS if known.is_opened_by(instructions)), None)
        markers = self._find_markers(completion) or opened or self.expected_markers
        if markers is None:
            return Plain(examples=())
        if self.model_markers and markers.closing.strip() != self.model_markers.closing.strip():
            expected, actual = self.model_markers.closing.strip(), markers.closing.strip()
            raise RowError(f"this trace ends with {actual}, and the model's own traces end with {expected}")
        reply = completion.partition(END_THINK)[2]
        omits_answer_tag = ANSWER in instructions and not BOX.search(reply)
        if self.style is None and END_THINK in markers.closing and (ANSWER in reply or omits_answer_tag):
            return Tags()
        return markers

    def _build_prompt(
        self,
        fields: Fields,
        question: str | None,
        messages: list[Message],
        text: str | None,
        format: Format,
        completion: str,
    ) -> tuple[str, str | None]:
        """Return the text up to the start of the trace, and the prompt question if the row shows it."""
        system = fields.get_text("system")
        turns, prefill = [message.turn for message in messages], ""
        if text:
            turns, prefill = _parse_dump(text)
            if not turns and fields.get_text("prompt") and (self.tokenizer or question or self._is_templated(text)):
                return self._use_verbatim(text, format, completion, question), question
            if not turns and not question and (fields.get_text("prompt") or self.tokenizer is None):
                question = text
            elif not turns and not question:
                raise RowError("`input` is not a verl dump with a user and an assistant turn; a question is `question`")
        if not turns and question:
            turns = [{"role": "user", "content": question}] if system else format.build_turns(question)
        if not turns:
            raise RowError(f"no `question`, `prompt` or `messages` among {fields.names}")
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]

        questions = [turn["content"] for turn in turns if turn["role"] == "user"]
        if self.tokenizer is None:
            return "\n\n".join(turn["content"] for turn in turns), questions[-1] if questions else None
        try:
            prompt = format.prompt(self.tokenizer, turns)
        except TemplateError as error:
            raise RowError(f"the model's chat template refuses these turns: {error}") from None
        if prefill.strip() and prompt.rstrip().endswith(prefill.strip()):  # the dump has the exact whitespace after it
            prompt = prompt.rstrip() + prefill[len(prefill.rstrip()) :]
        elif prefill.strip():
            prompt = Plain().prompt(self.tokenizer, turns) + prefill
        return prompt, questions[-1] if questions else None

    def _is_templated(self, text: str) -> bool:
        return "<|" in text or text.rstrip().endswith(THINK) or any(token in text for token in self.special_tokens)

    def _use_verbatim(self, prompt: str, format: Format, completion: str, question: str | None) -> str:
        continues_text = self.tokenizer is None or not self.tokenizer.chat_template
        if not (continues_text or self._is_templated(prompt) or (question and question != prompt)):
            raise RowError(
                "`prompt` could be the whole text that the model continued, or a question for its chat template. "
                'Say which: add a `question` beside it, or pass columns={"question": "prompt"}'
            )
        if isinstance(format, Thinking | Tags) and not prompt.rstrip().endswith(_get_opening(format)):
            return prompt + _get_opening(format)
        return prompt


def _get_opening(format: Thinking | Tags) -> str:
    return THINK if isinstance(format, Tags) else format.opening.strip()


def _split_conversation(fields: Fields) -> tuple[list[Message], Message | None]:
    """Return the turns before the model's reply, if the row has any, and that reply."""
    turns = fields.get_messages("messages") or fields.get_messages("prompt") or []
    replies = fields.get_messages("completion")
    if replies and len(replies) > 1:
        raise RowError("the completion has several turns")
    if replies:
        return turns, replies[0]
    if turns and turns[-1].role == "assistant":
        return turns[:-1], turns[-1]
    text = fields.get_text("completion")
    return turns, None if text is None else Message("assistant", text)


def _parse_dump(text: str) -> tuple[list[Turn], str]:
    """Return the turns of a prompt that was decoded without its special tokens, and its prefill."""
    pattern = DUMPED_LLAMA_ROLE if DUMPED_LLAMA_ROLE.match(text) else DUMPED_ROLE
    matches: list[re.Match[str]] = []
    for match in pattern.finditer(text):
        # A role counts only in a valid order, because a question may contain the word too.
        last_role = ROLES.get(matches[-1][1], matches[-1][1]) if matches else ""
        next_roles = {
            "": ("system", "user"),
            "system": ("user",),
            "user": ("assistant", "model"),
            "assistant": ("user",),
        }
        if match[1] in next_roles[last_role]:
            matches.append(match)
    if not matches or matches[0].start() > 0 or matches[-1][1] not in ("assistant", "model"):
        return [], ""
    turns = []
    for match, next_match in pairwise(matches):
        turns.append({"role": ROLES.get(match[1], match[1]), "content": text[match.end() : next_match.start()]})
    if turns[0]["role"] == "system":  # Llama's template writes this again
        turns[0]["content"] = re.sub(r"\ACutting Knowledge Date: .*\nToday Date: .*\n\n", "", turns[0]["content"])
    return turns, text[matches[-1].end() :]
