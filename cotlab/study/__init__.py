"""What the notebooks share.

study.py       `Study`: one execution of a notebook; parameters.py reads its parameters
runner.py      training and evaluating a grid, with the store as a cache; jobs.py and slurm.py execute the misses
policies.py    the models to evaluate
plan.py        what a study would train, call and cost
output.py      tables, figures and manifests
reproduce.py   `cotlab reproduce`
"""

from cotlab.lab import add_experiments_to_path
from cotlab.study.output import say, show_texts
from cotlab.study.policies import Policy
from cotlab.study.study import Study

__all__ = ["Policy", "Study", "say", "show_texts"]

add_experiments_to_path()
