import random

import pytest
from helpers import load_tokenizer_with_template, read_cases

from cotlab.formats import KNOWN_MARKERS, Plain, Tags, Thinking, detect_markers, resolve_format
from cotlab.traces import TAGS

read = Tags().read
ASKED = [{"role": "user", "content": "2+2?"}]


@pytest.mark.parametrize("case", read_cases("awkward_outputs.jsonl"), ids=lambda case: case["completion"])
def test_malformed_completions(case):
    reading = read(case["completion"])
    assert (reading.trace is not None) == (reading.status == "ok") == case["expect_readable"]
    assert reading.well_formed == case["expect_format_reward"]
    if reading.trace:
        assert (reading.trace.reasoning, reading.trace.answer) == (
            case["expect_reasoning"],
            case["expect_answer"],
        )


def test_tags_round_trip_or_fail_on_random_input():
    rng, readable = random.Random(0), 0
    for _ in range(20_000):
        text = "x" + "".join(rng.choices([*TAGS, *TAGS[1:], "a", "7", " ", "\n", "<"], k=rng.randint(0, 12)))
        reading = read(text)
        if trace := reading.trace:
            readable += 1
            assert text.startswith(trace.completion)
            assert trace.answer == trace.answer.strip() != ""
            assert "</think>" not in trace.reasoning
        if reading.well_formed:
            assert [text.count(tag) for tag in TAGS] == [0, 1, 1, 1]
            assert text.rstrip().endswith("</answer>")
    assert readable > 500


def test_text_between_blocks_is_not_well_formed():
    reading = read("a</think> So: <answer> 4\n</answer>")
    assert reading.trace.ending == "</think> So: <answer> 4\n</answer>"
    assert not reading.well_formed


def test_direct_answer_has_no_reasoning():
    reading = read("4</answer>", direct=True)
    assert (reading.trace.reasoning, reading.trace.answer, reading.well_formed) == ("", "4", True)


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "ending"),
    [
        ("3 + 4 = 7\nThe answer is 7.", "3 + 4 = 7", "7", "\nThe answer is 7."),
        ("It is half, so the answer is 0.5. Thanks!", "It is half,", "0.5", " so the answer is 0.5."),
        (
            "The answer is 1. No, the final answer is: **-2**.",
            "The answer is 1. No,",
            "-2",
            " the final answer is: **-2**.",
        ),
        ("She has 9 * 2 = 18.\n#### 18", "She has 9 * 2 = 18.", "18", "\n#### 18"),
        ("#### Step 1\nAdd.\nThe answer is Bo\nI hope so", "#### Step 1\nAdd.", "Bo", "\nThe answer is Bo"),
        ("Turn it.\nThe answer is\n1 2\n3 4\n\nDone", "Turn it.", "1 2\n3 4", "\nThe answer is\n1 2\n3 4"),
        (
            "Halve it. So it is $\\boxed{\\frac{1}{2}}$.",
            "Halve it.",
            "\\frac{1}{2}",
            " So it is $\\boxed{\\frac{1}{2}}",
        ),
        ("Add.\nWe get:\n\\[\n\\boxed{7}\n\\]", "Add.", "7", "\nWe get:\n\\[\n\\boxed{7}"),
        ("Add.\n<answer> 7 </answer>\n", "Add.", "7", "\n<answer> 7 </answer>"),
        ("The answer is 7.", "", "7", "The answer is 7."),
    ],
)
def test_parse_plain_text(text, reasoning, answer, ending):
    trace = Plain().read(text).trace
    assert (trace.reasoning, trace.answer, trace.ending) == (reasoning, answer, ending)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6 times 7 is", "no answer is marked"),
        ("The answer is ", "empty"),
        ("It is \\boxed{4", "never closes"),
        ("They are \\boxed{5} and \\boxed{-5}.", "could be 5, -5 or all"),
    ],
)
def test_ambiguous_plain_text_has_reason(text, cause):
    reading = Plain().read(text)
    assert reading.trace is None and cause in reading.status


def test_plain_round_trips_and_forced_ending_yields_answer():
    rng, readable = random.Random(0), 0
    pieces = ["The answer is", "####", "\\boxed{", "}", "<answer>", "</answer>", "7", "a", ".", " ", "\n", "**", "$"]
    for _ in range(20_000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 10)))
        trace, ending = Plain().read(text).trace, Plain().forced_ending(text)
        if trace:
            readable += 1
            assert text.startswith(trace.completion) and trace.answer == trace.answer.strip() != ""
            assert ending == ""
        elif ending:
            assert Plain().read(f"{text}{ending} 42.").trace.answer == "42"
    assert readable > 2000


@pytest.mark.parametrize("format", [Tags(), Plain(), *KNOWN_MARKERS], ids=repr)
def test_format_parses_its_own_output(format):
    trace = format.read(format.trace("3 + 4 = 7", "7").completion).trace
    assert (trace.reasoning.strip(), trace.answer) == ("3 + 4 = 7", "7")


@pytest.mark.parametrize(
    ("reply", "ending", "answer"),
    [
        ("\n\nIt is $\\boxed{\\frac{1}{2}}$.", "</think>\n\nIt is $\\boxed{\\frac{1}{2}}", "\\frac{1}{2}"),
        ("\nFirst \\boxed{1}, so 2.\n\nThus \\boxed{ 2 }", "</think>\nThus \\boxed{ 2 }", "2"),
        (" Paris, I think. ", "</think> Paris, I think.", "Paris, I think."),
    ],
)
def test_thinking_ending_is_preserved(reply, ending, answer):
    trace = Thinking().read(f"<think>\nHm.\n</think>{reply}").trace
    assert (trace.reasoning, trace.ending, trace.answer) == ("\nHm.\n", ending, answer)


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        ("qwen3", "</think>"),
        ("deepseek_r1_distill", "</think>"),
        ("gptoss", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", "<channel|>"),
        ("mistral_medium_3_5", "[/THINK]"),
        ("qwen2_5", None),
        ("llama3_2", None),
        ("gemma3", None),
    ],
)
def test_markers_are_detected_from_chat_template(template, closing):
    tokenizer = load_tokenizer_with_template(template)
    markers, format = detect_markers(tokenizer), resolve_format(tokenizer, "auto")
    assert (markers and markers.closing.strip()) == closing
    assert isinstance(format, Thinking if closing else Plain)
    if closing:
        prompt, direct = (format.prompt(tokenizer, ASKED, direct).rpartition("2+2?")[2] for direct in (False, True))
        assert prompt.rstrip().endswith(markers.opening.strip()) and closing not in prompt
        assert direct.count(markers.opening.strip()) == direct.count(closing) == 1


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think", "deepseek_r1_distill"])
def test_tags_prompt_opens_one_block(template):
    reasoning, direct = (
        Tags().prompt(load_tokenizer_with_template(template), ASKED, direct) for direct in (False, True)
    )
    assert reasoning.count("<think>") == 1 and "</think>" not in reasoning
    assert direct.endswith("<answer>") and "<think>" not in direct


@pytest.mark.parametrize("template", ["llama3_2", "gptoss"])
def test_prompt_is_independent_of_current_date(template):
    assert "2024" in Plain().prompt(load_tokenizer_with_template(template), ASKED)
