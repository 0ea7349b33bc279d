"""Runs a function on each replica, as `strategy.run` does.

Read `run.py` first, and then `context.py`, which has the collectives that a replica can call.
"""
