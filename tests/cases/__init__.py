"""Programs that must give the same result under every strategy as on one device.

A case is a function `case_NAME(strategy)` that returns a dict of arrays. One with no one-device
meaning asserts for itself and returns {}. `tests/jobs.py` runs them.
"""

import unittest


def needs_workers(strategy):
    if strategy.num_workers == 1:
        raise unittest.SkipTest("It needs several workers.")
