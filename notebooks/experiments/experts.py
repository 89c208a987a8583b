"""Traces to fine-tune on: an expert's, kept only if they reach the right answer, and vague ones as a control."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from cotlab.chat import Chat, Reply, extract_answer, get_prompt_template
from cotlab.chat_api import get_chat_version, load_chat
from cotlab.storage.files import get_workspace, read_json, write_json
from cotlab.tasks import POCKET_TASKS, SMALL_TASKS, Problem, Task, grade
from cotlab.traces import ANSWER, END_ANSWER, END_THINK, TAGS, Trace
from cotlab.training.spec import SFTExample
from cotlab.utils import compute_hash, derive_seed

from experiments import solutions
from experiments.pocket import habits
from experiments.pocket.solvers import SOLVER

TERSE_SOLVER = "terse_solver"  # bare steps, without the opening lines that the pocket model expects
SOLVER_NAMES = (SOLVER, TERSE_SOLVER)
ATTEMPTS_PER_TRACE = 4
MIN_ATTEMPTS = 32
INSTRUCTIONS = (
    "Teach a student to solve the problem below. Work it in small steps, and write out every intermediate result, "
    "so that each step can be checked. Write plain text. "
    f"After the explanation, give the final answer alone between {ANSWER} and {END_ANSWER}.\n\n"
)

Example = tuple[str, str]  # a question and a trace


def get_expert_traces(
    expert: str | Chat, task: Task, n: int, seed: int, prompts: Mapping[str, str] | None = None
) -> list[Example]:
    """Return `n` correct traces on training questions. For one seed, a shorter list is a prefix of a longer one."""
    if expert in SOLVER_NAMES or not isinstance(expert, str):
        return _collect_traces(expert, task, n, seed, [], 0)[0]
    # The list is stored, because a call that failed once and later succeeded would change it, and with it
    # every run that starts from it.
    name = compute_hash(
        expert, get_chat_version(expert), (prompts or {}).get("expert", INSTRUCTIONS), task.get_config(), seed
    )
    path = get_workspace() / "runs" / "experts" / f"{task.generator}-{name}.json"
    stored: dict[str, Any] = read_json(path) if path.exists() else {"examples": [], "tried": 0}
    examples = [(question, reasoning) for question, reasoning in stored["examples"]]
    if len(examples) < n:
        chat = load_chat(expert, prefill="", max_tokens=1024, prompts=prompts)
        examples, attempt_count = _collect_traces(chat, task, n, seed, examples, stored["tried"])
        write_json(path, {"expert": expert, "tried": attempt_count, "examples": examples})
    return examples[:n]


def add_answers(task: Task, examples: Sequence[Example], seed: int) -> list[tuple[str, str, str]]:
    """Return each of `get_expert_traces`' examples with its gold answer, so that SFT supervises the terminator."""
    golds = {problem.question: str(problem.gold) for problem in _draw_problems(task, len(examples), seed)}
    return [(question, reasoning, golds[question]) for question, reasoning in examples]


def _draw_problems(task: Task, n: int, seed: int) -> list[Problem]:
    return task.train(max(ATTEMPTS_PER_TRACE * n, MIN_ATTEMPTS), derive_seed("sft", seed))


def create_vague_traces(task: Task, examples: Sequence[SFTExample]) -> list[Any]:
    """Return the same questions, each with a plan that computes nothing."""
    rng, generator = Random(0), task.generator if task in POCKET_TASKS.values() else None
    return [(question, habits.write_vague_trace(generator, rng), *answer) for question, _, *answer in examples]


def _collect_traces(
    expert: str | Chat, task: Task, n: int, seed: int, examples: list[Example], attempt_count: int
) -> tuple[list[Example], int]:
    problems, failure = _draw_problems(task, n, seed), ""
    while len(examples) < n:
        batch = problems[attempt_count : attempt_count + n - len(examples)]  # never more calls than could be needed
        if not batch:
            solved = f"The expert solved {len(examples)} of {attempt_count} {task.name} problems"
            raise ValueError(f"{solved}, and {n} are needed.{failure}")
        attempts = _solve_by_rule(batch, expert) if isinstance(expert, str) else _ask_expert(expert, batch)
        traces = [attempt if isinstance(attempt, Trace) else None for attempt in attempts]
        verdicts = grade(batch, [trace.answer if trace else None for trace in traces])
        for problem, attempt, is_correct in zip(batch, attempts, verdicts):
            if isinstance(attempt, str):
                failure = f" One attempt failed because {attempt}."
            elif is_correct:
                examples.append((problem.question, attempt.reasoning))
        attempt_count += len(batch)
    return examples, attempt_count


def _solve_by_rule(problems: Sequence[Problem], solver: str) -> list[Trace | str]:
    for task in [replace(problem.task, max_gold_fraction=1.0) for problem in problems]:
        if task not in (*POCKET_TASKS.values(), *SMALL_TASKS.values()) or not solutions.has_solver(task.generator):
            raise ValueError(f"There is no solver for {task.name} at these settings. Name a model as the expert.")
    return [solutions.solve_problem(problem, is_terse=solver == TERSE_SOLVER) for problem in problems]


def _ask_expert(expert: Chat, problems: Sequence[Problem]) -> list[Trace | str]:
    instructions = get_prompt_template(expert, "expert", INSTRUCTIONS).rstrip()
    replies = expert.ask([f"{instructions}\n\n{problem.question}" for problem in problems])
    return [_parse_explanation(reply) for reply in replies]


def _parse_explanation(reply: Reply) -> Trace | str:
    """Return the explanation with its answer, or why there is none."""
    answer = extract_answer(reply)
    if reply.text is None or answer.text is None:
        return answer.failure
    # Exclude a thinking model's own trace.
    explanation = reply.text.rpartition(ANSWER)[0].rpartition(END_THINK)[2].strip()
    if not explanation or any(tag in explanation for tag in TAGS):
        return "its explanation is empty or holds a tag"
    return Trace(explanation, answer.text)
