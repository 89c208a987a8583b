"""The API path against `transformers serve`, on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMOL, create_rollout

from cotlab.chat import LocalChat
from cotlab.chat_api import OpenAIChat
from cotlab.metrics import sr_minus
from cotlab.metrics.descriptive import score_traits
from cotlab.metrics.verifiers import compute_sr
from cotlab.model_files import locate
from cotlab.rewards import OUTCOME, SRReward
from cotlab.study import Study
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import Trace
from cotlab.training.spec import Run

from experiments.experts import INSTRUCTIONS, get_expert_traces

MAX_TOKENS = 24


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", "--device", "cpu", "--dtype", "float32"]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 300
        while True:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def test_served_model_matches_local_model_in_every_role(url, smol, monkeypatch):
    remote = OpenAIChat(SMOL, base_url=url, max_tokens=MAX_TOKENS, retries=0)
    local = LocalChat(smol, max_tokens=MAX_TOKENS)
    question, trace = "What is 2 + 3?", Trace("We need 2 + 3. That makes 5.", "5")
    monkeypatch.setattr("experiments.experts.MIN_ATTEMPTS", 1)
    monkeypatch.setattr("experiments.experts.ATTEMPTS_PER_TRACE", 1)

    def query_roles(chat):
        try:
            examples = get_expert_traces(chat, POCKET_TASKS["products"], 1, seed=0)
        except ValueError as error:  # a model this small seldom solves it
            examples = str(error)
        judged = score_traits([create_rollout(trace.reasoning, trace.answer, question)], chat)
        return repr(
            [
                compute_sr(chat, [question], [trace]),
                sr_minus.remove_restatements(chat, [question], [trace.reasoning]),
                judged,
                examples,
            ]
        )

    assert query_roles(remote) == query_roles(local)

    prompts = ["What is the capital of France?", INSTRUCTIONS + "What is 123 * 456?"]
    whole, cut = remote.ask(prompts)
    assert [whole, cut] == local.ask(prompts)
    assert "Paris" in whole.text and "cut off" in cut.failure


def test_study_with_local_server_needs_no_key_or_cap(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url)

    def traces(verifier):
        study = Study.of("mine", preset="smoke", verifier=verifier, steps=1)
        run = Run(study.task("chain_sum"), 0, study.settings, rewards=(*OUTCOME, (SRReward(), 1.0)), condition="sr")
        return study.train([run]).traces[["completion", "sr", "sr_strict", "verifier_check"]]

    served = traces(f"openai:{locate('pocket-verifier-a')}")
    assert 0 < served.sr.mean() < 1
    pd.testing.assert_frame_equal(served, traces("pocket-verifier-a"))
