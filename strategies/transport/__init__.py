"""Connects the workers, and moves bytes between them over MPI or TensorFlow's collectives.

Read `base.py` first, which says what a transport offers, and then `join.py`, which starts one.
"""
