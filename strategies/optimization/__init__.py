"""Turns the replicas' gradients into the same update on each.

Read `plan.py` first, which decides how an update goes, and then `execution.py`, which carries that
out. `fused.py`, `rows.py` and `sharded.py` apply the optimizer's rule to dense, sparse and sharded
gradients, and `windows.py` and `phases.py` order the work.
"""
