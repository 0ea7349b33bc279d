"""Runs Keras's `fit`, `evaluate` and `predict` on all workers.

Read `calls.py` first, which surrounds those calls. `epochs.py` gives them their batches, and
`steps.py` runs each batch through `partitioning.step.Step`.
"""
