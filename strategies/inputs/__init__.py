"""Distributed datasets and iterators: they give each replica its rows of one device's batches.

Read `dataset.py` first, and then `shard_policy.py`, which picks each worker's route to its input.

- `division.py` is the default route, on which each row is loaded by one worker. `rewriting/`
  changes the user's pipeline for it.
- `feeds/` turns a pipeline's elements into steps.
- `stages.py` and `inspection.py` look at a pipeline without running it.
"""
