"""Makes a Keras optimizer sum the replicas' gradients, and update each variable once.

Read `applying.py` first, which wraps `Optimizer.apply`.
"""
