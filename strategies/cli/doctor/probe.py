"""The script that `tfdist doctor` runs. Its argument is `devices`, or a transport to try."""

import sys

import tensorflow as tf

import strategies


def list_devices() -> None:
    """Prints the devices that TensorFlow sees."""
    devices = tf.config.list_physical_devices()
    print(", ".join(device.name.removeprefix("/physical_device:") for device in devices))


def try_all_reduce(transport: str) -> None:
    """Sums a number from each replica of two workers, and raises if the sum is wrong."""
    strategy = strategies.MultiWorkerMirroredStrategy(transport=transport)
    if strategy.num_workers != 2:
        raise RuntimeError(f"The strategy found {strategy.num_workers} worker(s), not 2.")

    def own_number() -> tf.Tensor:
        return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group + 1, tf.float32)

    total = float(strategy.reduce("SUM", strategy.run(own_number), axis=None))
    expected = sum(range(1, strategy.num_replicas_in_sync + 1))
    if total != expected:
        raise RuntimeError(f"The all-reduce gave {total}, not {expected}.")


if __name__ == "__main__":
    if sys.argv[1] == "devices":
        list_devices()
    else:
        try_all_reduce(sys.argv[1])
