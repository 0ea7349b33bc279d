"""Runs a step that was written for one device on all replicas, with that device's result.

Read `step.py` first, which traces and runs such a step. `view.py` holds the state of one trace,
`tracer.py` decides how each operation runs, and `rules/` says which can stay on a replica's rows.
"""
