"""The grids, gates, claims, experts and plots of the notebooks. Copy or edit them as you would a notebook.

Importing `cotlab.study` makes this package importable from any working directory.
"""
