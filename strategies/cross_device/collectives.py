"""Combines one parcel from every replica: first within this worker, then between workers."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster import collective_start
from strategies.cross_device.choices import Algorithm
from strategies.cross_device.device_ring import DeviceRing
from strategies.cross_device.mailroom import Mailroom
from strategies.cross_device.packing import DEFAULT_BYTES_PER_PACK
from strategies.cross_device.parcel import Parcel
from strategies.cross_device.rules import SAME_SHAPES, SUM, Rule
from strategies.cross_device.workers import Workers


class Collectives:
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
        self.mailroom = Mailroom(self.devices, self.first_replica, workers)
        self._ring = None
        if algorithm.hint is not None and self.num_replicas > 1:
            self._ring = DeviceRing(
                devices, [name for names in members for name in names], algorithm
            )
            self._sum_eagerly = tf.function(
                self._sum_on_all, autograph=False, reduce_retracing=True
            )
            if workers.link is not None:
                workers.link.monitor.on_failure.append(collective_start.abort)

    def in_replica(self, replica: int, parcel: Parcel, options: Any = None) -> list[tf.Tensor]:
        """Adds one replica's side of a collective to its graph, which may be a branch or a loop."""
        if self.num_replicas == 1 or not parcel.tensors:
            return parcel.tensors
        if len(self.devices) == 1 and self._ring is None:
            return self._combine(parcel, parcel.rules, options, [parcel.tensors])
        signature = parcel.signature()

        def meeting() -> list[tf.Tensor]:
            tensors, rules, on_ring = self._for_the_host(parcel)
            combine = functools.partial(self._combine, parcel, rules, options)
            combined = self.mailroom.exchange(replica, signature, tensors, combine)
            return self._sum_on_ring(replica, parcel, on_ring, combined)

        results = self.mailroom.attend(replica, signature, meeting)
        for result, tensor, rule in zip(results, parcel.tensors, parcel.rules, strict=True):
            result.set_shape(rule.result_shape(tensor.shape))
        return results

    def across_replicas(
        self, parcels: Sequence[Parcel], options: Any = None
    ) -> list[list[tf.Tensor]]:
        """Runs a collective given every local replica's parcel. Returns each one's results."""
        first = parcels[0]
        for replica, parcel in enumerate(parcels[1:], self.first_replica + 1):
            _check_alike(self.first_replica, first, replica, parcel)
        if self.num_replicas == 1 or not first.tensors:
            return [parcel.tensors for parcel in parcels]
        tensors, rules, on_ring = zip(*map(self._for_the_host, parcels), strict=True)
        with tf.device(self.devices[0]):
            combined = self._combine(first, rules[0], options, tensors)
        if not on_ring[0]:
            return [combined] * len(parcels)
        parts = [[parcel.tensors[position] for position in on_ring[0]] for parcel in parcels]
        sum_on_all = self._sum_eagerly if tf.executing_eagerly() else self._sum_on_all
        with tf.control_dependencies(combined):
            totals = sum_on_all(parts)
        return [_merged(combined[:-1], on_ring[0], total) for total in totals]

    def _combine(
        self, parcel: Parcel, rules: Sequence[Rule], options: Any, parts: Sequence[list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        local = parts[0] if len(parts) == 1 else self._combine_locally(rules, parts)
        bytes_per_pack = getattr(options, "bytes_per_pack", 0) or self.bytes_per_pack
        return self.workers.combine(parcel.name, local, rules, parcel.is_gradient, bytes_per_pack)

    def _combine_locally(
        self, rules: Sequence[Rule], parts: Sequence[list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        choice = self.algorithm.one_device
        add = choice.accumulation_fn or SUM.on_tensors
        with tf.device(choice.reduce_to_device or self.devices[0]):
            return [
                add(versions) if rule == SUM else rule.on_tensors(versions)
                for rule, *versions in zip(rules, *parts, strict=True)
            ]

    def _for_the_host(self, parcel: Parcel) -> tuple[list[tf.Tensor], list[Rule], list[int]]:
        """Replaces what the ring will carry with its shapes. Also returns their positions."""
        pairs = list(enumerate(zip(parcel.tensors, parcel.rules, strict=True)))
        on_ring = [i for i, pair in pairs if self._ring and self._ring.carries(*pair)]
        if not on_ring:
            return parcel.tensors, parcel.rules, on_ring
        rest = [pair for _, pair in pairs if not DeviceRing.carries(*pair)]
        shapes = self._shapes_as_text([parcel.tensors[i] for i in on_ring])
        return [t for t, _ in rest] + [shapes], [r for _, r in rest] + [SAME_SHAPES], on_ring

    def _shapes_as_text(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        shapes = [tf.shape(tensor) for tensor in tensors]
        with tf.device(self.workers.host):
            texts = [tf.strings.reduce_join(tf.as_string(s), separator=", ") for s in shapes]
            return tf.strings.join(["(", tf.strings.join(texts, "), ("), ")"])

    def _sum_on_ring(
        self, replica: int, parcel: Parcel, on_ring: list[int], combined: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        if not on_ring or self._ring is None:
            return combined
        with tf.control_dependencies(combined):
            totals = self._ring.sum(replica, [parcel.tensors[position] for position in on_ring])
        return _merged(combined[:-1], on_ring, totals)

    def _sum_on_all(self, parts: Sequence[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
        assert self._ring is not None
        return [
            self.mailroom.attend(r, "all_reduce SUM", functools.partial(self._ring.sum, r, part))
            for r, part in enumerate(parts)
        ]


def _merged(
    rest: Sequence[tf.Tensor], positions: Sequence[int], totals: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    merged = list(rest)
    for position, total in zip(positions, totals, strict=True):
        merged.insert(position, total)
    return merged


def _check_alike(replica: int, parcel: Parcel, other_replica: int, other: Parcel) -> None:
    alike = parcel.name == other.name and parcel.rules == other.rules
    if alike and all(
        a.dtype == b.dtype
        and rule.result_shape(a.shape).is_compatible_with(rule.result_shape(b.shape))
        for a, b, rule in zip(parcel.tensors, other.tensors, parcel.rules, strict=True)
    ):
        return
    sides = "".join(
        f"\n  replica {index}: {side.name} of "
        + ", ".join(f"{tensor.dtype.name} {tensor.shape}" for tensor in side.tensors)
        for index, side in ((replica, parcel), (other_replica, other))
    )
    raise ValueError(
        f"The replicas are in different collectives:{sides}\nEvery replica must run the same "
        "collectives, with the same shapes and dtypes, in the same order."
    )
