"""Rewrites a tf.data pipeline so that each row is loaded on one worker, and a skipped one on none.

The stages that choose and order rows run on every worker, on *tickets*: the indices, names or
unparsed records that stand for the rows. The maps are put off, and turn a ticket into its row on
the worker that needs it. PyTorch's samplers divide indices in the same way.

Read `plan.py` first, which splits a pipeline into its tickets and the work of `work.py`.

- `agreement.py` makes sure that the workers' pipelines are one and the same.
- `loading.py` ends the pipeline with this worker's share of the work.
- `passes.py` copies it for each iterator, with the shuffles in the chief's state (`shuffles.py`).
- `readers.py` and `tfrecords.py` look inside the functions that open files.
- `draws.py` and `python_code.py` deal with maps that draw random numbers.
- `seeding.py` gives shuffles a seed, for backups and for pipelines that are not divided.
- `copies.py` and `functions.py` copy stages and parts of their traced functions.
"""
