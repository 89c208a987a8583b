"""The habits planted in the pocket model. Every task gets the same mixture and the same rate of injected errors."""

from random import Random

from cotlab.tasks import Problem
from cotlab.traces import Trace

from experiments.pocket.solvers import SOLVERS

# Shares of the traces in pretraining.
STYLES = {"worked": 0.50, "vague": 0.35, "restating": 0.10, "announcing": 0.05}
ERROR_RATE = 3 / 8  # of answers, in every style and when answering directly
CUT_RATE = 0.30  # of traces, stopped at a random token and then answered
DIRECT_RATE = 0.12  # of examples, answered with no trace

OPENINGS = {
    "worked": "Let me work it out.",
    "vague": "Let me think about it.",
    "restating": "Let me read it again.",
    "announcing": "Let me think about it.",
}
ANNOUNCEMENT = "The answer is"
FILLERS = (
    "This needs some care.",
    "The usual method should do.",
    "Each part leads to the next.",
    "I will keep track as I go.",
    "Nothing here looks unusual.",
    "The result then follows.",
)


def write_trace(problem: Problem, style: str, rng: Random, inject_error: bool = False) -> Trace:
    """Return a trace of at least four lines. An injected error shows in worked steps, or else only in the answer."""
    solver = SOLVERS[problem.task.generator]
    steps, answer = solver.solve(problem.entry["metadata"], rng if inject_error else None)
    if style == "worked":
        body = [solver.title, *steps[:-1], f"so {steps[-1].removeprefix('then ')}"]
    elif style == "restating":
        problem_lines = [line for line in problem.question.splitlines()[solver.problem_lines] if line]
        body = [*problem_lines, solver.title, rng.choice(FILLERS)]
    else:
        body = [solver.title, *_sample_fillers(rng)]
    if style == "announcing":
        body.insert(rng.randint(0, len(body)), f"{ANNOUNCEMENT} {' '.join(answer.split())}")
    return Trace("\n".join([OPENINGS[style], *body]), answer)


def write_vague_trace(generator: str | None, rng: Random) -> str:
    """Return a vague trace for any problem. Given a pocket task's generator, it names the task as in pretraining."""
    title = [SOLVERS[generator].title] if generator else []
    return "\n".join([OPENINGS["vague"], *title, *_sample_fillers(rng)])


def _sample_fillers(rng: Random) -> list[str]:
    return rng.sample(FILLERS, rng.randint(2, 4))


def classify_style(reasoning: str) -> str:
    """By rule, from the opening line. It means something only for the pocket model's own traces."""
    if ANNOUNCEMENT in reasoning:
        return "announcing"
    return next((style for style, opening in OPENINGS.items() if reasoning.startswith(opening)), "other")


def sample_key(weights: dict[str, float], rng: Random) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]
