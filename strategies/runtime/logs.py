"""The library's logger, and the wording of lists of workers."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("tfdist")


def name_all(kind: str, indices: Iterable[int]) -> str:
    """Returns text such as "worker 1, worker 3"."""
    names = [f"{kind} {index}" for index in sorted(indices)]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more
