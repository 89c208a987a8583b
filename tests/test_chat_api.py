"""The OpenAI back end, through the real SDK, against a scripted server on loopback."""

import re
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import KEY, ROW, create_error, create_response, create_run, train_runs, verify_last_step

import cotlab
from cotlab import chat
from cotlab.chat import Reply
from cotlab.chat_api import EndpointError, OpenAIChat, load_chat
from cotlab.rewards import OUTCOME, SRReward
from cotlab.spending import get_total_spent
from cotlab.storage.files import FORMAT_VERSION, CorruptFileError
from cotlab.tasks import POCKET_TASKS

from experiments.experts import get_expert_traces


def test_replies_are_ordered_and_cached(server, home):
    assert OpenAIChat("m").ask(["a", "b", "a"]) == [Reply("A"), Reply("B"), Reply("A")]
    assert OpenAIChat("m").ask(["b", "a"]) == [Reply("B"), Reply("A")]
    assert len(server.requests) == 2
    OpenAIChat("another").ask(["a"])
    assert len(server.requests) == 3
    (cache,) = home.rglob("*.sqlite")
    with closing(sqlite3.connect(cache)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
    assert KEY.encode() not in cache.read_bytes()


def test_concurrency_is_bounded(server):
    barrier, active, active_counts = threading.Barrier(3, timeout=20), [], []

    def script(request):
        active.append(None)
        barrier.wait()
        time.sleep(0.02)
        active_counts.append(len(active))
        active.pop()
        return create_response("ok")

    server.script = script
    OpenAIChat("m", concurrency=3).ask(list("abcdefghi"))
    assert max(active_counts) == 3


def test_rate_limit_and_server_error_are_retried(server):
    replies = [create_error(429, "slow down"), create_error(500, "oops"), create_response("ok")]
    server.script = lambda request: replies.pop(0)
    assert OpenAIChat("m").ask(["a"]) == [Reply("ok")]


def test_rate_limit_is_retried_until_retry_timeout(server):
    replies = [create_error(429, "slow down")] * 2 + [create_response("ok")]
    server.script = lambda request: replies.pop(0)
    assert OpenAIChat("m", retries=0).ask(["a"]) == [Reply("ok")]
    server.script = lambda request: create_error(429, "slow down")
    with pytest.raises(EndpointError, match="still rate-limited"):
        OpenAIChat("m", retries=0, retry_timeout=0.1).ask(["b"])


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (create_response("The answer i", finish="length"), "cut off"),
        (create_response(None, refusal="No."), "refused"),
        (create_response(None), "empty"),
        (create_error(500, f"cannot use {KEY}"), "HTTP 500"),
        (create_error(400, "too long", "context_length_exceeded"), "too long"),
    ],
)
def test_failure_is_reported_and_not_cached(server, response, cause):
    server.script = lambda request: response
    (reply,) = OpenAIChat("m", retries=1).ask(["a"])
    assert reply.text is None
    assert cause in reply.failure
    assert KEY not in reply.failure
    server.script = lambda request: create_response("ok")
    assert OpenAIChat("m").ask(["a"]) == [Reply("ok")]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (create_error(401, f"Incorrect key {KEY[:12]}"), "rejected the key"),
        (create_error(404, "The model was retired"), "retired"),
        (create_error(429, "You exceeded your quota", "insufficient_quota"), "quota"),
    ],
)
def test_fatal_error_raises_and_keeps_cached_replies(server, response, cause):
    server.script = lambda request: create_response("ok") if request["messages"][0]["content"] == "first" else response
    with pytest.raises(EndpointError, match=cause) as caught:
        OpenAIChat("m", retries=0, concurrency=1).ask(["first", *map(str, range(200))])
    assert KEY[:12] not in str(caught.value)
    assert len(server.requests) < 50
    server.script = lambda request: response
    assert OpenAIChat("m").ask(["first"]) == [Reply("ok")]


def test_timeout_is_failure(server):
    server.script = lambda request: time.sleep(0.5) or create_response("late")
    assert OpenAIChat("m", retries=0, timeout=0.05).ask(["a"]) == [Reply(None, "the endpoint timed out")]


def test_rejected_temperature_is_dropped(server):
    server.script = lambda request: (
        create_error(400, "Unsupported: 'temperature'") if "temperature" in request else create_response("ok")
    )
    assert OpenAIChat("m", concurrency=1).ask(["a", "b"]) == [Reply("ok")] * 2
    assert [request.get("temperature") for request in server.requests] == [0, None, None]


def test_long_error_keeps_its_start_and_is_searched_in_full(server):
    server.script = lambda request: (400, b'{"error":"overloaded' + b"x" * 2000 + b'"}')
    (reply,) = OpenAIChat("m").ask(["a"])
    assert "overloaded" in reply.failure and len(reply.failure) < 500
    refusal = create_error(400, "Bad request. " * 100 + "Unsupported: 'temperature'")
    server.script = lambda request: refusal if "temperature" in request else create_response("ok")
    assert OpenAIChat("m").ask(["a"]) == [Reply("ok")]


def test_lowest_accepted_reasoning_effort_is_used(server):
    refusal = create_error(400, "Unsupported value for 'reasoning_effort'")
    server.script = lambda request: create_response("ok") if request["reasoning_effort"] == "low" else refusal
    assert OpenAIChat("m", concurrency=1).ask(["a", "b"]) == [Reply("ok")] * 2
    assert [request["reasoning_effort"] for request in server.requests] == ["none", "minimal", "low", "low"]


def test_explicit_base_url_does_not_receive_openai_key(server):
    OpenAIChat("m", base_url=server.url).ask(["a"])
    OpenAIChat("m", base_url=server.url, key_variable="OPENAI_API_KEY").ask(["b"])
    assert [KEY in request["key"] for request in server.requests] == [False, True]


def test_missing_key_raises():
    with pytest.raises(EndpointError, match="OPENAI_API_KEY"):
        OpenAIChat("m")


def test_call_count_is_logged_before_first_call(server, capsys):
    OpenAIChat("m").ask(["a"])
    capsys.readouterr()
    logged = []
    server.script = lambda request: logged.append(capsys.readouterr().err) or create_response("ok")
    OpenAIChat("m", concurrency=1).ask(["a", "b" * 300, "c" * 300, "c" * 300])
    assert "openai:m: 2 calls, with prompts of about 200 tokens" in logged[0]


def test_expert_traces_are_stable_after_transient_failure(server):
    def script(request, flaky=True):
        number = int(request["messages"][0]["content"].split()[-1].rstrip("?"))
        return (
            create_response(None)
            if flaky and number % 2
            else create_response(f"Count them.<answer>{number.bit_count()}</answer>")
        )

    server.script, task = script, POCKET_TASKS["count_bits"]
    first, calls = get_expert_traces("openai:m", task, 8, seed=0), len(server.requests)
    server.script = lambda request: script(request, flaky=False)
    assert get_expert_traces("openai:m", task, 8, seed=0) == first
    assert len(server.requests) == calls > 8
    assert get_expert_traces("openai:m", task, 12, seed=0)[:8] == first


def test_local_model_replies_are_cached(monkeypatch):
    monkeypatch.setattr(chat, "MIN_PARAMETERS_TO_CACHE", 0)
    replies = load_chat("pocket-verifier-a").ask(["Reasoning:"])
    assert replies[0].text
    monkeypatch.setattr(chat, "sample_tokens", None)
    assert load_chat("pocket-verifier-a").ask(["Reasoning:"]) == replies
    with pytest.raises(TypeError):
        load_chat("pocket-verifier-a", prefill="").ask(["Reasoning:"])


def create_verifier_response(request):
    return create_response(verify_last_step(request["messages"][0]["content"]))


def test_content_parts_are_parsed(server):
    server.script = lambda request: create_response(
        [{"type": "thinking", "thinking": []}, {"type": "text", "text": "4"}]
    )
    assert OpenAIChat("m").ask(["a"]) == [Reply("4")]


def test_corrupt_cache_raises_before_any_call(server, home):
    OpenAIChat("m").ask(["a"])
    next(home.rglob("*.sqlite")).write_text("not a database, though it is long enough to have a header" * 9)
    with pytest.raises(CorruptFileError, match=r"replies\.sqlite"):
        OpenAIChat("m").ask(["a"])
    assert len(server.requests) == 1


def test_unwritable_cache_raises_before_any_call(server, home):
    (home / "runs").touch()
    with pytest.raises(OSError, match="Cannot write to"):
        OpenAIChat("m").ask(["a"])
    assert not server.requests


def test_score_calls_endpoint_only_when_named(server):
    server.script = create_verifier_response
    cotlab.score([ROW], "pocket", ["cir", "sr"])
    assert not server.requests
    assert cotlab.score([ROW], metrics="sr", verifier="openai:m").sr_strict.tolist() == [1]


@pytest.mark.parametrize(
    "response",
    [create_response(None, refusal="No."), create_response("<answer>4", finish="length"), create_error(503, "busy")],
)
def test_api_failure_is_nan(server, response):
    server.script = lambda request: response if "twos" in str(request) else create_verifier_response(request)
    rows, client = [{"question": "2 + 2", "reasoning": "two twos", "answer": "4"}], OpenAIChat("m", retries=1)
    scores = cotlab.score(rows, "pocket", "sr,sr_minus", verifier=client, editor=client)
    assert scores[["sr", "sr_strict", "sr_minus"]].isna().all(axis=None)
    assert scores.sr_reason[0].startswith("verifier: ") and scores.sr_minus_reason[0].startswith("editor: ")


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (create_error(429, f"{KEY} is used up", "insufficient_quota"), "HTTP 429"),
        (create_error(200, "upstream is down"), "upstream is down"),
    ],
)
@pytest.mark.parametrize("bonus", [(), ((SRReward(), 1.0),)], ids=["in evaluation", "in a reward"])
def test_transient_failure_stops_run_and_resume_has_no_missing_values(server, home, capfd, failure, cause, bonus):
    run = replace(create_run(verifier="openai:m"), rewards=(*OUTCOME, *bonus), condition="own")
    answered = []

    def script(request, quota=45):
        if len(answered) >= quota:
            return failure
        answered.append(request["messages"][0]["content"])
        return create_verifier_response(request)

    server.script = script
    with pytest.raises(RuntimeError, match=cause) as caught:
        train_runs([run])
    server.script = lambda request: script(request, quota=1000)
    results = train_runs([run])
    assert results.traces.query("readable == 1").sr.notna().all()
    assert (results.log.filter(like="scored/") == 1).all(axis=None)

    printed = "".join(capfd.readouterr())
    max_calls = int(re.search(r"openai:m: at most (\d+) calls", printed)[1])
    assert 45 < len(set(answered)) <= len(answered) <= max_calls
    assert len(answered) - len(set(answered)) <= 80  # only the verifier's check is repeated
    assert KEY not in printed + str(caught.value)
    assert not any(KEY.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def score_row(**options):
    return cotlab.score([ROW], metrics="sr", verifier=OpenAIChat("m", **options), quiet=True).iloc[0]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (create_response("<answer>14", finish="error"), "finish_reason=error"),
        (create_response("<answer>14", finish="abort"), "finish_reason=abort"),
        ((200, {"error": {"message": "upstream is down"}}), "upstream is down"),
        ((200, b"<html>Sign in</html>"), "Sign in"),
    ],
)
def test_incomplete_reply_is_retried_and_never_cached(server, response, cause):
    server.script = lambda request: response
    (reply,) = OpenAIChat("m", retries=1).ask(["a"])
    assert reply.text is None and cause in reply.failure and len(server.requests) == 2
    reason = score_row(retries=0).sr_reason
    assert cause in reason and "stronger" not in reason
    server.script = lambda request: create_response("ok")
    assert OpenAIChat("m").ask(["a"]) == [Reply("ok")]


def test_draft_in_thinking_block_is_not_the_answer():
    replies = ["<think>Perhaps <answer>100</answer>? No.</think>\n144", "<think>So <answer>100</answer>"]
    assert [chat.extract_answer(Reply(text)).text for text in replies] == ["144", None]


def test_small_context_and_rejected_limit_are_accommodated(server):
    def script(request):
        if "max_completion_tokens" in request:
            return 422, {"message": {"detail": [{"loc": ["body", "max_completion_tokens"], "msg": "unknown field"}]}}
        if request["max_tokens"] > 2000:
            return create_error(400, "This model's maximum context length is 2048 tokens.")
        return create_verifier_response(request)

    server.script = script
    assert score_row().sr == 1


def test_truncated_prompt_is_failure(server):
    usage = {"usage": {"prompt_tokens": 2048, "completion_tokens": 1}}
    server.script = lambda request: (200, create_response("ok")[1] | usage)
    short, long = OpenAIChat("m").ask(["word " * 2000, "word " * 3000])
    assert short == Reply("ok") and "truncated the prompt to 2048" in long.failure


def test_verifier_check_detects_replaced_model(server):
    server.script = create_verifier_response
    assert score_row().sr == 1
    server.script = lambda request: create_response("<answer>42</answer>")
    assert "failed its check" in score_row().sr_reason


def test_cap_counts_every_attempt_and_the_larger_usage(server, monkeypatch):
    monkeypatch.setattr("cotlab.chat_api.is_paid_url", lambda url: True)
    for name, value in {"MAX_DOLLARS": "1e9", "INPUT_PRICE": "0", "OUTPUT_PRICE": "1e6"}.items():  # a dollar a token
        monkeypatch.setenv(f"COTLAB_{name}", value)
    for prompt, output_tokens, total_tokens in (("a", 20000, 20010), ("b", 5, 3010)):
        usage = {"prompt_tokens": 10, "completion_tokens": output_tokens, "total_tokens": total_tokens}
        server.script = lambda request, usage=usage: (200, create_response("ok")[1] | {"usage": usage})
        OpenAIChat("m").ask([prompt])
    assert get_total_spent() == 23000
    server.script = lambda request: time.sleep(0.3) or create_response("late")
    OpenAIChat("m", retries=2, timeout=0.05, max_tokens=100).ask(["c"])
    assert get_total_spent() == 23300
