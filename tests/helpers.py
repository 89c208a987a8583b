"""Shared test utilities."""

import json
import re
import time
from html.parser import HTMLParser
from pathlib import Path
from random import Random
from types import SimpleNamespace

import nbformat
import torch
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cotlab.chat import Reply
from cotlab.metrics.context import ModelContext
from cotlab.models import LM, load
from cotlab.presets import SMOKE
from cotlab.rewards import Group
from cotlab.rollouts import Completion, Rollout, build_rollouts
from cotlab.storage.files import get_workspace
from cotlab.storage.records import Store
from cotlab.study.runner import Runner
from cotlab.tasks import POCKET_TASKS
from cotlab.traces import Trace
from cotlab.training.grpo import GRPO
from cotlab.training.runs import RunRecord, list_run_directories
from cotlab.training.spec import Run

from experiments.pocket import habits

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
KEY = "sk-test-0123456789"
QUESTION = "State the final answer to the following arithmetic problem: 4 + 3 - 2 ="
REASONING = "Let me work it out.\nAdd and subtract from the left.\nstart with 4\nthen 4 + 3 = 7\nso 7 - 2 = 5"
ROW = {"question": QUESTION, "completion": f"{REASONING}</think>\n<answer>5</answer>"}

SIZE = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.3,  # large, so that a wrong mask or position shows
}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAST = {
    "llama": ("llama", SIZE),
    "qwen2": ("qwen2", SIZE),
    "qwen2-sliding": ("qwen2", SIZE | SLIDING | {"use_sliding_window": True}),
    "qwen3": ("qwen3", SIZE),
    "gemma3": ("gemma3_text", SIZE | SLIDING),
    "gemma3-multimodal": ("gemma3", {"text_config": SIZE | SLIDING, "vision_config": VISION}),
}


def create_tiny_model(kind, settings, attention=None):
    """A real architecture with a few random weights."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    return LM(AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval(), None)


def load_tokenizer_with_template(name):
    """SmolLM2's tokenizer, with another model's chat template as TRL ships it."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    return tokenizer


def read_cases(name):
    return [json.loads(line) for line in (DATA / name).read_text("utf-8").splitlines()]


def create_run(task="chain_sum", seed=0, **changes):
    return Run(POCKET_TASKS[task], seed, SMOKE.settings.but(**changes))


def create_grpo(run, directory, lm=None):
    """In this process, with no checkpoints."""
    return GRPO(run, lm or load("pocket", run.settings.bf16), run.settings.create_context(), directory)


def train_grpo(run, directory, lm=None):
    grpo = create_grpo(run, directory, lm)
    grpo.trainer.train()
    return grpo


def train_runs(runs, workers=1):
    """What `study.train` does, without published records. With one worker, it runs in this process."""
    return Runner(Store.open(), workers).train(runs)


def get_run_directory(results, index=0):
    return get_workspace() / "runs" / results.runs.run[index]


def read_python_blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S)


def assert_links_resolve(directory):
    """An anchor must be spelt as JupyterLab spells it. GitHub ignores its case, but drops any punctuation."""
    texts = {page: page.read_text("utf-8") for page in [*directory.glob("*.md"), *directory.glob("docs/*.md")]}
    for page in directory.glob("notebooks/*.ipynb"):
        texts[page] = "\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")
    for page, text in texts.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ ([\w -]+)$", path.read_text("utf-8"), re.M)
                assert anchor in [heading.replace(" ", "-") for heading in headings], f"{page.name} links to #{anchor}"


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_records():
    return [RunRecord(directory) for directory in list_run_directories()]


def create_rollout(reasoning, answer, question="q", prompt="", correct=None):
    trace = Trace(reasoning, answer)
    return Rollout(question, prompt, trace.completion, trace, correct=correct)


def create_group(lm, styles=("worked", "vague", "restating"), task="count_bits", index=1, **models):
    """The solver's traces in these styles. Any other text is a completion with no answer."""
    problem, rng = POCKET_TASKS[task].eval(index + 1)[index], Random(0)
    texts = [
        habits.write_trace(problem, style, rng).completion if style in habits.STYLES else style for style in styles
    ]
    rollouts = build_rollouts(lm.tokenizer, lm.format, [problem] * len(texts), [Completion(text) for text in texts])
    return Group(problem, rollouts, ModelContext(policy=lm, **models))


class ScriptedChat:
    """An auxiliary model that replies by a function of the prompt."""

    def __init__(self, script):
        self.script, self.prompts_sent = script, []

    def ask(self, prompts):
        self.prompts_sent += prompts
        replies = map(self.script, prompts)
        return [reply if isinstance(reply, Reply) else Reply(reply) for reply in replies]


def create_answering_chat(*answers):
    """An auxiliary model that gives these answers in turn. None is a call that fails."""
    left = iter(answers)
    return ScriptedChat(
        lambda _: Reply(f"<answer>{text}</answer>") if (text := next(left)) else Reply(None, "timed out")
    )


def verify_last_step(prompt):
    """What a good verifier says about a sum whose last result was removed."""
    step = re.search(r"(-?\d+) ([-+]) (\d+) = \[\.\.\.\]\Z", prompt)
    return f"<answer>{int(step[1]) + int(step[2] + step[3]) if step else 'CANNOT TELL'}</answer>"


def create_response(content, finish="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}


def create_error(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}


def load_definitions(number):
    """What a notebook imports, and what its cells that are tagged `definitions` define."""
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    first, *rest = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    names = {}
    for cell in [first, *(cell for cell in rest if "definitions" in cell.metadata.get("tags", []))]:
        exec(cell.source, names)  # noqa: S102  (our own notebook)
    return SimpleNamespace(**names)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.tooltips, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.tooltips += [value for name, value in attributes if tag == "span" and name == "title" and value]

    def handle_data(self, data):
        self.text += data
