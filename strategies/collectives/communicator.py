"""Combines one request from every replica: first within this worker, then between workers."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.bucketing import DEFAULT_BYTES_PER_PACK
from strategies.collectives.cross_device_ops import Algorithm
from strategies.collectives.host import Workers
from strategies.collectives.launch_watch import LaunchWatch
from strategies.collectives.local import LocalCollectives
from strategies.collectives.nccl import DeviceCollectives, Packs
from strategies.collectives.request import Request
from strategies.collectives.rules import CONCAT, SAME_SHAPES, SCATTER, STACK, SUM, Rule
from strategies.collectives.shape_check import SharedCheck
from strategies.runtime import graphs
from strategies.transport import grpc_start
from tfdist_values import _tf


class _Split(NamedTuple):
    """A request in two parts: for the host, and for the ring. The host compares `description`."""

    tensors: list[tf.Tensor]
    rules: list[Rule]
    ring_positions: Sequence[int] = ()
    ring_tensors: Sequence[tf.Tensor] = ()
    packs: Packs = ()
    description: str | tf.Tensor = ""

    def for_host(self, host: str) -> tuple[list[tf.Tensor], list[Rule]]:
        if not self.packs:
            return self.tensors, self.rules
        with tf.device(host):
            description = tf.convert_to_tensor(self.description)
        return [*self.tensors, description], [*self.rules, SAME_SHAPES]

    def merged(self, combined: Sequence[tf.Tensor], totals: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        merged = list(combined[: len(self.tensors)])
        for position, total in zip(self.ring_positions, totals, strict=True):
            merged.insert(position, total)
        return merged


class Communicator:
    """All replicas of one strategy. `members` lists the devices of each worker in turn."""

    def __init__(
        self,
        devices: Sequence[str],
        members: Sequence[Sequence[str]],
        workers: Workers,
        algorithm: Algorithm,
        bytes_per_pack: int = 0,
    ) -> None:
        self.devices, self.workers, self.algorithm = tuple(devices), workers, algorithm
        self.replicas_by_worker = tuple(len(names) for names in members)
        self.num_replicas = sum(self.replicas_by_worker)
        self.first_replica = sum(self.replicas_by_worker[: workers.index])
        self.bytes_per_pack = bytes_per_pack or DEFAULT_BYTES_PER_PACK
        self.local = LocalCollectives(self.devices, self.first_replica, workers)
        self._ring_bytes_per_pack = bytes_per_pack
        self._adds_on_gpu = is_gpu(algorithm.one_device.reduce_to_device or self.devices[0])
        self._ring, self._launch_watch = None, None
        everyone = [name for names in members for name in names]
        one_kind = len(set(map(is_gpu, everyone))) == 1  # A collective group cannot mix them.
        if algorithm.hint is not None and self.num_replicas > 1 and one_kind:
            self._ring = DeviceCollectives(devices, everyone, algorithm)
            self._launch_eagerly = tf.function(
                self._launch_in_place, autograph=False, reduce_retracing=True
            )
            if (group := workers.process_group) is not None:
                group.uses_device_collectives = True
                self._launch_watch = LaunchWatch(
                    len(devices), group.monitor, workers.host, workers.timeout
                )
            with grpc_start.exiting_in_place_of_abort():
                self._ring.start(self._launch)

    @property
    def has_device_collectives(self) -> bool:
        return self._ring is not None

    def in_replica(
        self, replica: int, request: Request, options: Any = None, check: SharedCheck | None = None
    ) -> list[tf.Tensor]:
        """Adds one replica's side of a collective to its graph, which may be a branch or a loop.

        Pass a `check` only where every replica's trace knows the same sizes.
        """
        if self.num_replicas == 1 or not request.tensors:
            return request.tensors
        if max(self.replicas_by_worker) > 1 and not request.is_gradient:
            request = dataclasses.replace(request, tensors=list(map(_detached, request.tensors)))
        if len(self.devices) == 1 and self._ring is None:
            combined = self._combine(request, request.rules, options, [request.tensors])
            return self._own(replica, request, combined)
        split, host = self._split(replica, request, options), self.workers.host

        def on_host(split: _Split) -> list[tf.Tensor]:
            tensors, rules = split.for_host(host)
            combine = functools.partial(self._combine, request, rules, options)
            with contextlib.nullcontext() if self._ring is None else tf.device(host):
                return self.local.exchange(replica, request.signature(), tensors, combine)

        if not split.packs:
            return self._own(replica, request, on_host(split))
        if check is None or split.tensors or not isinstance(split.description, str):
            combined = on_host(split)
        else:
            with tf.device(host):
                text = check.add(f"{request.signature()} {split.description}")
            combined = check.passed = check.passed or on_host(split._replace(description=text))
        with tf.control_dependencies(combined[-1:]):
            totals = self._launch(replica, split.ring_tensors, split.packs)
        return self._own(replica, request, split.merged(combined, totals))

    def _own(self, replica: int, request: Request, results: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns a replica's results, given those of its worker, with what shapes are known."""
        if SCATTER in request.rules and self._ring is None:
            with tf.device(self.devices[replica]):
                results = [result[replica : replica + 1] for result in results]
        for result, tensor, rule in zip(results, request.tensors, request.rules, strict=True):
            rows = {SCATTER: [1], STACK: [self.num_replicas]}.get(rule)
            result.set_shape(rows + tensor.shape[1:] if rows else rule.result_shape(tensor.shape))
        return results

    def across_replicas(
        self, requests: Sequence[Request], options: Any = None
    ) -> list[list[tf.Tensor]]:
        """Runs a collective given every local replica's request. Returns each one's results."""
        first = requests[0]
        for replica, request in enumerate(requests[1:], self.first_replica + 1):
            _check_alike(self.first_replica, first, replica, request)
        if self.num_replicas == 1 or not first.tensors:
            return [request.tensors for request in requests]
        splits = [
            self._split(replica, request, options) for replica, request in enumerate(requests)
        ]
        tensors, rules = zip(*(split.for_host(self.workers.host) for split in splits), strict=True)
        with tf.device(self.devices[0]):
            combined = self._combine(first, rules[0], options, tensors)
        if not splits[0].packs:
            return [self._own(r, first, combined) for r in range(len(requests))]
        parts = [split.ring_tensors for split in splits]
        launch = self._launch_eagerly if tf.executing_eagerly() else self._launch_on_all
        with tf.control_dependencies(combined), _tf.record.stop_recording():
            totals = launch(parts, splits[0].packs)
        if self.workers.size == 1 and all(pack.rule == SUM for pack in splits[0].packs):
            _record_sums(parts, totals)
        return [splits[0].merged(combined, total) for total in totals]

    def _combine(
        self,
        request: Request,
        rules: Sequence[Rule],
        options: Any,
        parts: Sequence[list[tf.Tensor]],
    ) -> list[tf.Tensor]:
        local = parts[0] if len(parts) == 1 else self._combine_locally(rules, parts)
        bytes_per_pack = getattr(options, "bytes_per_pack", 0) or self.bytes_per_pack
        combine = functools.partial(self.workers.combine, request.name, local)
        is_compressed = request.is_gradient and self.workers.compression is not None
        if len(set(self.replicas_by_worker)) == 1 and not is_compressed:
            return combine(rules, request.is_gradient, bytes_per_pack)
        # The transports only scatter and stack equal parts, uncompressed.
        general = [{SCATTER: SUM, STACK: CONCAT}.get(rule, rule) for rule in rules]
        totals = combine(general, request.is_gradient, bytes_per_pack)
        own = slice(self.first_replica, self.first_replica + len(self.devices))
        return [t[own] if rule == SCATTER else t for t, rule in zip(totals, rules, strict=True)]

    def _combine_locally(
        self, rules: Sequence[Rule], parts: Sequence[list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        choice = self.algorithm.one_device
        add = choice.accumulation_fn or SUM.on_tensors
        device = choice.reduce_to_device or self.devices[0]

        def combine(rule: Rule, *versions: tf.Tensor) -> tf.Tensor:
            return add(list(versions)) if rule == SUM else rule.on_tensors(versions)

        if self._ring is None and not self._adds_on_gpu:
            with tf.device(device):
                return list(map(combine, rules, *parts))
        results = []
        for rule, *versions in zip(rules, *parts, strict=True):
            # A GPU lacks kernels for strings and many integers. What the ring leaves behind is
            # on its way to the host in any case.
            on_device = self._ring is None and versions[0].dtype.is_floating
            with tf.device(device if on_device else self.workers.host):
                results.append(combine(rule, *versions))
        return results

    def _split(self, replica: int, request: Request, options: Any) -> _Split:
        if self._ring is None:
            return _Split(request.tensors, request.rules)
        carried = [
            self._ring.carries(tensor, rule, request.is_for_replicas)
            for tensor, rule in zip(request.tensors, request.rules, strict=True)
        ]
        positions = [i for i, on_ring in enumerate(carried) if on_ring]
        if not positions:
            return _Split(request.tensors, request.rules)
        tensors = [request.tensors[i] for i in positions]
        limit = getattr(options, "bytes_per_pack", 0) or self._ring_bytes_per_pack
        compression = self.workers.compression if request.is_gradient else None
        packs = self._ring.packs(tensors, [request.rules[i] for i in positions], limit, compression)
        description = self._ring.describe(replica, tensors, packs, self.workers.host)
        rest = [i for i, on_ring in enumerate(carried) if not on_ring]
        return _Split(
            [request.tensors[i] for i in rest],
            [request.rules[i] for i in rest],
            positions,
            tensors,
            packs,
            description,
        )

    def _launch(self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs) -> list[tf.Tensor]:
        assert self._ring is not None
        graphs.require([self.local])
        launch = functools.partial(self._ring.launch, replica, tensors, packs)
        if self._launch_watch is None:  # One process's replicas all come, or one raises.
            return launch()
        with tf.device(self.devices[replica]):
            return self._launch_watch.track(replica, list(tensors), launch)

    def _launch_on_all(
        self, parts: Sequence[Sequence[tf.Tensor]], packs: Packs
    ) -> list[list[tf.Tensor]]:
        return [self._launch(replica, part, packs) for replica, part in enumerate(parts)]

    def _launch_in_place(
        self, parts: Sequence[Sequence[tf.Tensor]], packs: Packs
    ) -> list[list[tf.Tensor]]:
        totals = self._launch_on_all(parts, packs)
        # The copy that `tf.function` makes of each result would go to the first device and back.
        tf.compat.v1.get_default_graph()._add_device_to_stack(
            lambda op: op.inputs[0].device if op.inputs else op.device
        )
        return totals


def _detached(tensor: tf.Tensor) -> tf.Tensor:
    """Hides the way from a collective's input to its result, which differs between replicas.

    A graph's gradients are traced breadth first, even through `tf.stop_gradient`, so the replicas
    would put the collectives of the backward pass in different orders. Integers end that search.
    """
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor
    bits = tf.as_dtype(f"uint{min(8 * tensor.dtype.size, 64)}")
    return tf.bitcast(tf.bitcast(tensor, bits), tensor.dtype)


def _record_sums(
    parts: Sequence[Sequence[tf.Tensor]], totals: Sequence[Sequence[tf.Tensor]]
) -> None:
    """Gives a tape the gradient of a plain sum. `tf.custom_gradient` would join the devices."""

    def backward(*upstream: Any) -> list[tf.Tensor]:
        total = tf.add_n([tf.convert_to_tensor(grad) for grad in upstream if grad is not None])
        return [total] * len(parts)

    for inputs, outputs in zip(zip(*parts, strict=True), zip(*totals, strict=True), strict=True):
        _tf.record.record_operation("tfdist_all_reduce", list(outputs), list(inputs), backward)


def _check_alike(replica: int, request: Request, other_replica: int, other: Request) -> None:
    alike = request.name == other.name and request.rules == other.rules
    if alike and all(
        a.dtype == b.dtype
        and rule.result_shape(a.shape).is_compatible_with(rule.result_shape(b.shape))
        for a, b, rule in zip(request.tensors, other.tensors, request.rules, strict=True)
    ):
        return
    sides = "".join(
        f"\n  replica {index}: {side.name} of "
        + ", ".join(f"{tensor.dtype.name} {tensor.shape}" for tensor in side.tensors)
        for index, side in ((replica, request), (other_replica, other))
    )
    raise ValueError(
        f"The replicas are in different collectives:{sides}\nEvery replica must run the same "
        "collectives, with the same shapes and dtypes, in the same order."
    )
