"""The plan, and consent to what it costs."""

import re

import pytest
from helpers import ROOT, create_response

from cotlab import chat_api, spending
from cotlab.chat_api import OpenAIChat
from cotlab.cli import main
from cotlab.spending import Budget, SpendingCapError
from cotlab.study import Study
from cotlab.study.plan import STEP_TIMES
from cotlab.study.reproduce import create_plan
from cotlab.training.spec import Run


def create_notebook_plan(number, **parameters):
    (notebook,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    return create_plan({notebook: parameters})


@pytest.fixture
def offline(home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def paid(server, monkeypatch):
    """The loopback server, taken for one that charges. Each reply reports 100 tokens in and 10 out."""
    monkeypatch.setattr(chat_api, "is_paid_url", lambda _: True)
    status, body = create_response("<answer>4</answer>")
    server.script = lambda _: (status, body | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}})
    return server


def test_paper_plan_needs_no_gpu_key_or_network(offline, home, capsys):
    main(["reproduce", "01", "10", "--preset", "paper", "--plan", "-p", "hint_questions", "4"])
    printed = capsys.readouterr().out
    for text in ("GPU-hours", "calls", "$", "GB kept", "Qwen Research License", "hf auth login", "OPENAI_API_KEY"):
        assert text in printed
    assert not list(home.iterdir())


def test_plan_sums_run_configurations(offline):
    plan = create_notebook_plan(
        "02", preset="paper", tasks="gcd", steps="10", typical_tokens="1024", input_price="2", output_price="0"
    )
    rollouts, timing = 10 * 128 * 8, STEP_TIMES["timings"]["qwen"]
    assert len(plan.runs) == 2
    with_reasoning = rollouts * timing["seconds_per_trace"]["sampling"]
    short = STEP_TIMES["timings"]["qwen-short"]
    direct = rollouts * short["seconds_per_trace"]["sampling"] * 200 / short["tokens"]  # as long as a question
    assert plan.gpu_seconds["sampling"] == pytest.approx(with_reasoning + direct)
    ((_, usage),) = plan.api_usage.items()
    assert usage["calls"] == 2 * (2 * 100 + 5 * 20)  # two checkpoints, and a check for each type of answer
    assert f"${2 * usage['input'] / 1e6:,.0f} at $2 and $0" in str(plan)


def test_time_is_extrapolated_only_for_models_with_published_runs():
    def get_hours(steps):
        text = str(create_notebook_plan("02", preset="small", learning_rate="1e-4", steps=steps))
        return float(re.search(r"takes about (\S+) core-hours", text)[1])

    assert get_hours("300") == pytest.approx(2 * get_hours("150"), rel=0.02)
    text = str(create_notebook_plan("02", preset="smoke", model="someone/model"))
    assert "The time is unknown for someone/model" in text and "core-" not in text


def test_cros_plan_with_authors_policies_has_no_runs_or_calls(offline):
    few = {"preset": "paper", "exam_questions": "4", "scored_questions": "4", "pass_questions": "1"}
    plan = create_notebook_plan("08", **few, policies="authors")
    assert not plan.api_usage and not plan.runs
    assert len([name for name in plan.models if re.search("Gemma-3-4B-IT-", name)]) == 6


@pytest.mark.parametrize("preset", ["pocket", "small", "paper"])
def test_plan_of_all_notebooks_trains_nothing(preset, offline, home, capsys):
    main(["reproduce", "--preset", preset, "--plan"])
    assert "-hours" in capsys.readouterr().out and not list(home.iterdir())


def test_study_respects_exported_budget_and_explicit_values_win(monkeypatch):
    for name, value in {"MAX_DOLLARS": "50", "INPUT_PRICE": "10", "OUTPUT_PRICE": "40"}.items():
        monkeypatch.setenv(f"COTLAB_{name}", value)
    Study.of("mine", preset="smoke")
    assert Budget.from_environment() == Budget(50, 10, 40)
    Study.of("mine", preset="smoke", max_dollars=2)
    assert Budget.from_environment() == Budget(2, 10, 40)


def test_paid_calls_require_cap(paid):
    study = Study.of("mine", preset="smoke", verifier="openai:m")
    with pytest.raises(OSError, match="To consent, set `max_dollars`"):
        study.train([Run(study.task("gcd"), 0, study.settings)])
    with pytest.raises(SpendingCapError):
        OpenAIChat("m").ask(["a"])
    with pytest.raises(SystemExit, match=r"(?s)Nothing was started.*max_dollars"):
        main(["reproduce", "02", "--preset", "smoke", "-p", "verifier", "openai:m"])
    assert not paid.requests


def test_spending_cap_stops_job_and_higher_cap_resumes(paid):
    prompts, cost_per_call = list("abcdefghij"), (100 * 1000 + 10 * 5000) / 1e6
    Budget(1.0, input_price=1000, output_price=5000).export()
    with pytest.raises(SpendingCapError, match="Nothing is lost"):
        OpenAIChat("m", max_tokens=30, concurrency=1).ask(prompts)
    assert (
        0 < spending.get_total_spent() == pytest.approx(cost_per_call * len(paid.requests))
        and spending.get_total_spent() <= 1
    )

    Budget(2.0, input_price=1000, output_price=5000).export()
    assert all(reply.text for reply in OpenAIChat("m", max_tokens=30, concurrency=1).ask(prompts))
    assert len(paid.requests) == 10 and spending.get_total_spent() == pytest.approx(10 * cost_per_call)


@pytest.mark.parametrize(
    ("url", "is_paid"),
    [(None, True), ("https://localhost.example/v1", True), ("http://localhost:80", False), ("http://[::1]/v1", False)],
)
def test_only_loopback_url_is_free(url, is_paid):
    assert spending.is_paid_url(url) == is_paid
