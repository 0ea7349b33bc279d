"""Reads a cluster from `TF_CONFIG` or a cluster resolver.

Unknown keys are errors: were a misspelt one ignored, every worker would train alone.
"""

import collections
import contextlib
import dataclasses
import difflib
import json
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from strategies.cluster.addresses import MOST_TEXT_BYTES, brief, check_addresses
from strategies.cluster.membership import Membership

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
# Beside "cluster" and "task", these are written by cluster managers or read by TensorFlow.
_TOP_KEYS = ("cluster", "task", "environment", "rpc_layer", "job", "session_master")
_TASK_KEYS = ("type", "index", "trial", "cloud")
_GROUP_JOBS = ("chief", "master", "worker")
_JOBS = (*_GROUP_JOBS, "evaluator", "ps")


def from_tf_config(text: str) -> Membership | None:
    """Returns the membership that the text describes, or None if it describes no cluster."""
    with _blaming("TF_CONFIG"):
        config = _parse(text)
        cluster, task = config.get("cluster", {}), config.get("task", {})
        if not cluster and not task:
            return None
        for key in ("cluster", "task"):
            if key not in config:
                raise ValueError(f'the key "{key}" is missing. It should look like {_EXAMPLE}')
        for key in ("type", "index"):
            if key not in task:
                raise ValueError(f'"task" has no "{key}". It should look like {_EXAMPLE}')
        return _membership(cluster, task["type"], task["index"], "TF_CONFIG")


def from_resolver(resolver: Any) -> Membership | None:
    """Returns the membership that a cluster resolver describes, or None if it has no cluster."""
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(
            "cluster_resolver must be a tf.distribute.cluster_resolver.ClusterResolver, "
            f"got {resolver!r}."
        )
    source = "the cluster resolver"
    # Matched by name, so that this module needs no TensorFlow.
    if any(base.__name__ == "TFConfigClusterResolver" for base in type(resolver).__mro__):
        source, text = "TF_CONFIG", os.environ.get("TF_CONFIG", "")
        with _blaming(source):
            has_cluster = bool(_parse(text).get("cluster"))
        # The resolver's constructor may supply the task that the text leaves out.
        if not has_cluster or resolver.task_type is None or resolver.task_id is None:
            return from_tf_config(text)
    cluster = resolver.cluster_spec().as_dict()
    if not cluster:
        return None
    with _blaming(source):
        _check_cluster(cluster)
        if resolver.task_type is None or resolver.task_id is None:
            raise ValueError("it does not say which task this is. Set its task_type and task_id.")
        return _membership(cluster, resolver.task_type, resolver.task_id, source)


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use {source}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    """Decodes the text and checks each part that is present."""
    if not text.strip():
        return {}
    if len(text) > MOST_TEXT_BYTES:
        raise ValueError(f"it is longer than {MOST_TEXT_BYTES >> 20} MiB. Follow {_EXAMPLE}")
    try:
        config = json.loads(text, object_pairs_hook=_without_repeated_keys)
    except RecursionError:
        raise ValueError(f"it is nested too deeply. It should look like {_EXAMPLE}") from None
    except json.JSONDecodeError as error:
        fix = f"It should look like {_EXAMPLE}"
        if "'" in text:
            fix = "JSON takes double quotes, not single quotes: use json.dumps(...), not str(...)."
        elif '"' not in text and "{" in text:
            fix = "It has no double quotes: if a shell removed them, quote the whole value."
        raise ValueError(f"it is not valid JSON ({error}). {fix}") from None
    if isinstance(config, dict) and "sparseCluster" in config:
        raise ValueError(
            '"sparseCluster" lists only some workers, and all-reduce needs them all. '
            "Remove enableDynamicWorker from the TFJob."
        )
    _check_keys(config, _TOP_KEYS, "the top level")
    _check_cluster(config.get("cluster", {}))
    task = config.get("task", {})
    _check_keys(task, _TASK_KEYS, '"task"')
    _task_index(task.get("index", 0))
    if config.get("rpc_layer") not in (None, "", "grpc"):
        raise ValueError(
            f'"rpc_layer" is {brief(config["rpc_layer"])}, but only "grpc" is supported. Remove it.'
        )
    return config


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'the key "{key[:80]}" is repeated. Merge the two entries.')
    return dict(pairs)


def _check_keys(value: object, known: Sequence[str], where: str) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, got {brief(value)}. Follow {_EXAMPLE}")
    for key in value:
        if key not in known:
            raise ValueError(
                f'{where} has the unknown key "{str(key)[:80]}". {_suggest(key, known)}'
            )


def _suggest(word: object, known: Sequence[str]) -> str:
    text = word[:80].lower() if isinstance(word, str) else ""
    close = difflib.get_close_matches(text, known, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(known)}."


def _check_cluster(cluster: Any) -> None:
    _check_keys(cluster, _JOBS, '"cluster"')
    for job, addresses in cluster.items():
        # ClusterSpec.as_dict() gives {} for a job with no tasks.
        if not isinstance(addresses, list) and addresses != {}:
            raise ValueError(
                f'the job "{job}" must be a list of all its addresses, as in '
                f'["a:2222", "b:2222"], got {brief(addresses)}.'
            )
    if cluster.get("ps"):
        raise ValueError(
            'it lists parameter servers ("ps"), which all-reduce training does not use. '
            'Remove the "ps" job, or make its tasks workers.'
        )
    chiefs = len(cluster.get("chief", ())) + len(cluster.get("master", ()))
    if chiefs > 1:
        raise ValueError(
            f'it lists {chiefs} tasks under "chief" and "master". Keep one, and move the rest '
            'to "worker".'
        )
    check_addresses([address for addresses in cluster.values() for address in addresses])


def _task_index(value: object) -> int:
    if isinstance(value, numbers.Integral | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return int(value)
    raise ValueError(f"the task index must be a whole number such as 0, got {brief(value)}.")


def _membership(
    cluster: Mapping[str, Sequence[str]], task_type: Any, index: object, source: str
) -> Membership:
    jobs = {job: tuple(addresses) for job, addresses in cluster.items() if addresses}
    task_id = _task_index(index)
    if task_type not in _JOBS:
        raise ValueError(
            f"the task type {brief(task_type)} is unknown. {_suggest(task_type, _JOBS)}"
        )
    alone = Membership(source=source, jobs=jobs, task_type=task_type, task_id=task_id)
    if task_type not in jobs:
        # Some Kubeflow releases leave the evaluator out of "cluster".
        if task_type == "evaluator":
            return alone
        raise ValueError(
            f'the task type is "{task_type}", but "cluster" lists no such task '
            f"(it has: {', '.join(jobs) or 'nothing'}). Add its address, or change the type."
        )
    count = len(jobs[task_type])
    if not 0 <= task_id < count:
        raise ValueError(
            f'the task index {task_id} is out of range: "{task_type}" lists {count}, so use an '
            f"index from 0 to {count - 1}."
        )
    if task_type == "evaluator":
        return alone
    addresses = tuple(address for job in _GROUP_JOBS for address in jobs.get(job, ()))
    position = addresses.index(jobs[task_type][task_id])
    return dataclasses.replace(
        alone, index=position, size=len(addresses), transport="either", addresses=addresses
    )
