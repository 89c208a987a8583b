"""Measuring a user's own model or traces.

api.py             `evaluate` and `score`; request.py validates their arguments
fields.py, rows.py converting a user's rows to rollouts
summary.py         the text that ends a call
viewer.py          `view` and the HTML report, from templates/
compare.py         `compare`
trl_adapters.py    `as_trl` and `EvaluationCallback`, for a user's own GRPOTrainer
"""
