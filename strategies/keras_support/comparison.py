"""How the workers compare their optimizers and report different weights, in Keras 2 and 3 alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from strategies.runtime.logs import logger


def optimizer_settings(optimizers: Sequence[Any], schedule_class: type) -> dict[str, str]:
    """Returns the optimizers' classes and plain attributes, and those of their schedules."""
    return {
        f"{name} of optimizer {index}" if index else f"optimizer's {name}": value
        for index, optimizer in enumerate(optimizers)
        for name, value in _settings(optimizer, schedule_class).items()
    }


def _settings(owner: Any, schedule_class: type) -> dict[str, str]:
    """`get_config` need not exist."""
    settings = {"class": type(owner).__name__}
    legacy_rate = getattr(owner, "_hyper", {}).get("learning_rate")
    for name, value in {**vars(owner), "_legacy_rate": legacy_rate}.items():
        if isinstance(value, schedule_class):
            inner = _settings(value, schedule_class)
            settings |= {f"learning_rate.{key}": item for key, item in inner.items()}
        elif not name.startswith("_") and name not in ("built", "name") and _is_plain(value):
            settings[name] = repr(value)
    return settings


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def check_settings(by_worker: Sequence[Mapping[str, str]]) -> None:
    """Raises with the name of the first setting in which a worker differs from the chief."""
    chiefs = by_worker[0]
    for worker, theirs in enumerate(by_worker):
        for name in (*chiefs, *theirs):
            if chiefs.get(name) != theirs.get(name):
                raise ValueError(
                    f"The {name} is {chiefs.get(name, 'not set')} on worker 0 and "
                    f"{theirs.get(name, 'not set')} on worker {worker}, so they would train "
                    "different models. Make it the same on every worker."
                )


def warn_of_different_variable(name: str, worker: int) -> None:
    logger.warning(
        "Variable %r differs between worker 0 and worker %d, so all workers take the chief's "
        "values. To do without this warning, load or set them on every worker.",
        name,
        worker,
    )
