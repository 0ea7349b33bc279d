"""Creates variables in a strategy's scope, and keeps them equal on all workers.

Read `creation.py` first.
"""
