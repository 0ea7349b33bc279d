"""Gives a step the random numbers that one device draws.

Read `slices.py` first: it lets a replica draw only its own rows. `stateful.py` turns the draws of
`tf.random` into stateless ones, and `state.py` keeps their counters between steps and in backups.
`catching_up.py` serves the two operations that have no stateless equivalent.
"""
