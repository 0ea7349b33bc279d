"""What the workers tell each other about a pipeline before they start to read it."""

import dataclasses
import os
import secrets
from collections.abc import Sequence
from typing import Any

from strategies.collectives.host import Workers
from strategies.inputs import stages
from strategies.runtime import cores


@dataclasses.dataclass(frozen=True)
class Agreement:
    """What makes every worker read the records in the chief's order.

    Attributes:
        file_order: The places in this worker's list of the chief's files. Empty to keep the list.
        cycle_length: For an `interleave` that would count the cores, or 0 if all count alike.
        seeds: The chief's two seeds for each shuffle, by the stage's position.
        filled: The positions of the file caches that every worker finds complete.
    """

    file_order: tuple[int, ...]
    cycle_length: int
    seeds: dict[int, list[int]]
    filled: frozenset[int]


def agree(chain: Sequence[Any], names: Sequence[bytes], workers: Workers) -> Agreement:
    """Exchanges the settings of a chain of stages that reads the files `names`."""
    keys = file_keys(names)
    mine = {
        "keys": keys if workers.index == 0 else [],
        "cores": len(cores.usable()),
        "seeds": [[i, _seeds(s)] for i, s in enumerate(chain) if stages.kind(s) == "Shuffle"],
        "filled": [i for i, s in enumerate(chain) if stages.is_filled(stages.cache_file(s))],
    }
    # Workers with unlike stages then stop with both lists of them.
    kinds = ", ".join(map(stages.kind, chain))
    everyone = workers.gather_json(f"the start of a dataset of {kinds}", mine)
    chief, places = everyone[0], {key: place for place, key in enumerate(keys)}
    reordered = keys != chief["keys"] and sorted(keys) == sorted(chief["keys"])
    return Agreement(
        file_order=tuple(places[key] for key in chief["keys"]) if reordered else (),
        cycle_length=chief["cores"] if len({each["cores"] for each in everyone}) > 1 else 0,
        seeds=dict(chief["seeds"]),
        filled=frozenset(set.intersection(*(set(each["filled"]) for each in everyone))),
    )


def file_keys(names: Sequence[bytes]) -> list[str]:
    """Returns the shortest ends of the paths that tell them apart, as each root may differ."""
    paths = [os.path.normpath(os.fsdecode(name)).split(os.sep) for name in names]
    distinct, depth = len(set(map(tuple, paths))), 1
    while len({tuple(path[-depth:]) for path in paths}) < distinct:
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def is_seeded(shuffle: Any) -> bool:
    return bool(int(shuffle._seed) or int(shuffle._seed2))


def _seeds(shuffle: Any) -> list[int]:
    if is_seeded(shuffle):
        return [int(shuffle._seed), int(shuffle._seed2)]
    return [secrets.randbits(62) + 1, secrets.randbits(62)]
