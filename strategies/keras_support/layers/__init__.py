"""The hooks that Keras's layers and losses need while replicas run.

Read `row_wise.py` first, which sees every call of a layer.
"""
