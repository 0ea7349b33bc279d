"""Feeds: the ways in which a worker's pipeline gives each of its replicas a step's input.

A feed's pipeline never ends. After the data come fillers: empty batches that are marked as such. So
a worker can always take a step's input, and learn from the others whether there is a step at all.

Read `base.py` first. Each other file holds the feeds for one way of dividing the data.
"""
