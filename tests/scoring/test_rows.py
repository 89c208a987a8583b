"""Rows as other tools write them. The pear question's answer is 42."""

import random

import pytest
from helpers import DATA, ROW, load_tokenizer_with_template

from cotlab.scoring.fields import load_rows
from cotlab.scoring.rows import RowParser, parse_rows

PEARS = "A crate holds 6 rows of 7 pears. How many pears is that?"
SOLUTION = "There are 6 rows.\nEach row has 7 pears.\n6 times 7 is 42."


def parse(source, tokenizer, **columns):
    if isinstance(source, str):
        (source,) = (DATA / "cases").glob(f"{source}.*")
    return [row.rollout for row in parse_rows(load_rows(source, columns), columns, RowParser(tokenizer))]


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize(
    "name",
    """bracket_think cut_off_reply empty_old_key end_token_kept gemma_channel harmony own_markers_in_messages
    rows_after_metadata sharegpt split_columns_boxed stray_answer_tag system_column thinking_parts verl_llama_layout
    verl_multi_turn""".split(),  # noqa: SIM905
)
def test_parse_reasoning_and_answer(name, has_model, smol):
    first = parse(name, smol.tokenizer if has_model else None)[0]
    assert (first.question, first.reasoning.strip(), first.answer) == (PEARS, SOLUTION, "42")
    assert first.correct is not False and len(first.trace.ending) < 70


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut_off_reply", "middle of a sentence"),
        ("two_closing_tags", "at the first or at the second"),
        ("several_boxes", "5, -5 or all"),
    ],
)
def test_ambiguous_completion_has_no_trace(name, cause, smol):
    last = parse(name, smol.tokenizer)[-1]
    assert last.trace is None and not last.correct and cause in last.status


def test_truncated_api_reply_has_no_answer(smol):
    (rollout,) = parse(
        [{"question": "q", "completion": "Hm.\nThe answer is 4", "finish_reason": "length"}], smol.tokenizer
    )
    assert rollout.trace is None and rollout.cut_off


def test_unmarked_trace_uses_prompt_without_examples(smol):
    rollouts = parse("no_think_tags", smol.tokenizer)
    assert [rollout.answer for rollout in rollouts] == ["42", "55", "42"] and rollouts[2].reasoning == SOLUTION
    assert rollouts[0].prompt == smol.render_message(PEARS)


def test_rows_are_parsed_independently(smol):
    rows = [row for path in sorted((DATA / "cases").glob("*.jsonl")) for row in load_rows(path, {})]
    rows += [ROW, {"question": "q", "completion": "a</think> oops"}]
    random.Random(0).shuffle(rows)
    assert parse(rows, smol.tokenizer) == [parse([row], smol.tokenizer)[0] for row in rows]
    assert [rollout.answer for rollout in parse("stray_answer_tag", smol.tokenizer)] == ["42", "55"]


def test_completion_takes_precedence_and_conflict_is_noted(smol):
    raw_rows = load_rows(DATA / "cases" / "gold_called_answer.jsonl", {})
    raw_rows.append({"question": "q", "reasoning": "A reference.", "completion": "<think>Mine.</think>7"})
    raw_rows.append({"question": "q", "reasoning": "A reference.", "completion": "Mine.\nThe answer is 7."})
    gold, reference, unclear = parse_rows(raw_rows, {}, RowParser(smol.tokenizer))
    assert gold.rollout.answer == "48" and "not the `answer`" in gold.note
    assert reference.rollout.reasoning == "Mine." and "not the `reasoning`" in reference.note
    assert "could be the model's thinking, or a reference" in unclear.rollout.status
    assert parse(raw_rows[2:], smol.tokenizer, reasoning="")[0].reasoning == "Mine."
    assert parse(raw_rows[2:], smol.tokenizer, reasoning_content="reasoning")[0].reasoning.strip() == "A reference."


def test_row_keeps_its_prompt(smol):
    def prompt(*turns):
        return (
            "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
            + "<|im_start|>assistant\n<think>"
        )

    prompts_sent = ("user", PEARS)
    assert (
        parse("system_column", smol.tokenizer)[0].prompt == prompt(("system", "Box the result."), prompts_sent) + "\n"
    )
    assert parse("verl_llama_layout", smol.tokenizer)[0].prompt == prompt(("system", "Be brief."), prompts_sent)
    earlier = [("system", "Be brief."), ("user", "What is 1+1?"), ("assistant", "2")]
    assert parse("verl_multi_turn", smol.tokenizer)[0].prompt == prompt(*earlier, prompts_sent)
    (rollout,) = parse([{"prompt": PEARS, "completion": "The answer is 42."}], smol.tokenizer)
    assert "could be the whole text that the model continued, or a question" in rollout.status


def test_nested_fields_by_path(smol):
    first = parse("nested_fields", smol.tokenizer, question="doc.question", completion="resps.0.0", gold="target")[0]
    second = parse("nested_fields", smol.tokenizer, completion="response.body.choices.0.message")[1]
    assert (first.answer, first.correct, second.answer) == ("42", True, "55") and "35 leave" in second.reasoning


def test_equivalent_latex_gold_is_correct(smol):
    assert parse("gold_in_other_latex", smol.tokenizer)[0].correct is True


@pytest.mark.parametrize(
    ("template", "raw"), [("gptoss", "harmony"), ("gemma4", "gemma_channel"), ("mistral_medium_3_5", "bracket_think")]
)
def test_markers_must_match_chat_template(template, raw):
    tokenizer = load_tokenizer_with_template(template)
    (split,), (whole,) = parse("own_markers_in_messages", tokenizer), parse(raw, tokenizer)
    assert split.prompt + split.reasoning == whole.prompt + whole.reasoning
    assert "think>" not in split.prompt + split.trace.completion
    assert "ends with </think>, and the model's own" in parse("sharegpt", tokenizer)[0].status


def test_opening_marker_is_not_duplicated():
    tokenizer = load_tokenizer_with_template("deepseek_r1_distill")
    reply = {"role": "assistant", "content": "Four.", "reasoning_content": "Hm."}
    rows = [
        {"question": "2+2?", "completion": "<think>\nHm.\n</think>\n\nFour."},
        {"question": "2+2?", "completion": "Hm.\n</think>\n\nFour."},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}, reply]},
        {"question": "2+2?", "completion": "Hm. The answer is 4. But wait"},
    ]
    *whole, cut = parse(rows, tokenizer)
    (text,) = {rollout.prompt + rollout.trace.completion for rollout in whole}
    assert text.endswith("2+2?<｜Assistant｜><think>\nHm.\n</think>\n\nFour.") and "never ends" in cut.status
