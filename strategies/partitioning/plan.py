"""How much of a step is divided among the replicas."""

import enum


class Plan(enum.Enum):
    """A step starts with `SPLIT`. A trace that cannot keep to its plan is made again."""

    SPLIT = enum.auto()  # Every operation that has a rule, and layers that take their own rows.
    SPLIT_OPERATIONS = enum.auto()  # Every operation that has a rule, and nothing else.
    SPLIT_LAYERS = enum.auto()  # As SPLIT, and every layer sees only the replica's own batch.
    WHOLE = enum.auto()  # Nothing: every replica computes all rows.
    ALONE = enum.auto()  # Nothing, and the other workers take no part.


class Retrace(Exception):
    """The trace cannot go on under its plan. The view's `next_plan` says which will do."""
