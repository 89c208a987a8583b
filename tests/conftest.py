import gc
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import KEY, SMOL, create_response

from cotlab import spending
from cotlab.models import load
from cotlab.study import jobs

jobs.IDLE_TIMEOUT = 3600  # a worker takes longer to start than most tests take, so one serves them all


def pytest_collection_finish():
    """The trainer collects garbage for every run, and need not search the libraries each time."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no core is left waiting for one at the end."""
    longest = ("test_reproduce_executes_every_notebook", "test_documented_commands_run", "test_values_match_reference")
    items.sort(key=lambda item: item.originalname not in longest)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test writes to the checkout, or sees the developer's key."""
    monkeypatch.setenv("COTLAB_HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    for name in spending.VARIABLES.values():
        monkeypatch.setenv(name, "")  # a study sets these
    return tmp_path


@pytest.fixture(scope="session")
def pocket():
    return load("pocket")


@pytest.fixture(scope="session")
def smol():
    return load(SMOL, format="auto")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        status, body = self.server.script(request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """An OpenAI-compatible endpoint on loopback, which answers by its `script`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.script = lambda request: create_response(request["messages"][0]["content"].upper())
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
