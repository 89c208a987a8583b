"""The metrics. Each is written once, and serves a user's file, every checkpoint and the rewards.

base.py defines `Metric`, registry.py lists the built-in ones, and context.py loads the models that they require.
"""
