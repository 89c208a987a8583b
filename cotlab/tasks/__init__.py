"""Tasks: generating questions, holding some out, and grading answers."""

from cotlab.tasks.catalog import CROS_TASKS, PAPER_TASKS, POCKET_TASKS, SMALL_TASKS, get_task
from cotlab.tasks.listed import ListedTask
from cotlab.tasks.task import Mixture, Problem, Task, grade

__all__ = [
    "CROS_TASKS",
    "PAPER_TASKS",
    "POCKET_TASKS",
    "SMALL_TASKS",
    "ListedTask",
    "Mixture",
    "Problem",
    "Task",
    "get_task",
    "grade",
]
