"""Training. One run passes through these modules, in this order.

api.py           `cotlab.train`, and its result
spec.py          the settings of a run; options.py covers TRL's
checkpoints.py   one run from start to end: SFT, GRPO, saving and evaluation
grpo.py, sft.py  the trainers, on TRL's; fast_loss.py has their prefix-tree losses

Beside that path, preflight.py checks what a run requires, reuse.py decides whether a stored run can be reused,
and runs.py opens and lists stored runs.
"""
