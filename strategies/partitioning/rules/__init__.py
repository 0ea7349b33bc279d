"""For each operation, how it can run on a replica's own rows and still give the whole result.

Read `query.py` first. Each other file has the rules for one family of operations.

An operation with no rule runs on the gathered batch, so a missing rule only costs time. A wrong
rule changes results, so tests/partitioning/test_rules.py compares each with one device.
"""

from strategies.partitioning.rules import (  # noqa: F401  Importing them registers their rules.
    along_axes,
    axes,
    elementwise,
    images,
    indexing,
    products,
    reductions,
    reshape,
)
from strategies.partitioning.rules.elementwise import is_elementwise
from strategies.partitioning.rules.query import RULES, Query, Split, find

__all__ = ["RULES", "Query", "Split", "find", "is_elementwise"]
