"""Lets several workers save to one path, so that one whole file results.

Read `atomic_writes.py` first. `saver.py` applies it to `tf.train.Checkpoint`.
"""
