"""Finds out who the workers are, and which devices each one uses.

Read `discovery.py` first, which asks each kind of launcher in turn.
"""
