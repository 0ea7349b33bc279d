"""One process of a benchmark: times the named jobs under one system, and prints JSON.

`compare.py` starts it. It also runs on the TensorFlow 2.15 that Horovod needs.
"""

import argparse
import contextlib
import json
import resource
import tempfile
import threading
import time

from timing import MIB, RANK, ROWS, median_ms, timed  # isort: skip  It must pin the process first.

import numpy as np
import tensorflow as tf

keras = tf.keras


class NoExchange:
    """The baseline: each process trains alone."""

    replicas, jit_compile = 1, None

    def scope(self):
        return contextlib.nullcontext()

    def run(self, step, *args):
        return step(*args)

    def spread(self, value):
        return value

    def gradients(self, tape, loss, variables):
        return tape.gradient(loss, variables)


class Horovod(NoExchange):
    def __init__(self):
        import horovod.tensorflow as hvd

        hvd.init()
        self.hvd = hvd

    def gradients(self, tape, loss, variables):
        return self.hvd.DistributedGradientTape(tape).gradient(loss, variables)

    def all_reduce(self, value):
        return self.hvd.allreduce(value, op=self.hvd.Sum)


class Strategy(NoExchange):
    def __init__(self, strategy):
        self.strategy, self.scope = strategy, strategy.scope
        self.replicas = strategy.num_replicas_in_sync

    def run(self, step, *args):
        return self.strategy.run(step, args)

    def spread(self, value):
        return self.strategy.run(lambda: tf.identity(value))

    def all_reduce(self, value):
        # Stock finds its destination from the tensor's device, which an argument lacks.
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(value))


def make_system(args):
    if args.devices > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * args.devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    if args.system == "horovod":
        return Horovod()
    if args.system in ("alone", "xla"):
        system = NoExchange()
        system.jit_compile = args.system == "xla" or None
        return system
    library, extra = tf.distribute, {}
    if args.system != "stock":
        import strategies

        library, extra = strategies, {"shard_optimizer": args.system == "sharded"}
        extra["shard_weights"] = args.system == "weights"
    if args.devices > 1:
        devices = [f"CPU:{i}" for i in range(args.devices)]
        return Strategy(library.MirroredStrategy(devices, **extra))
    if args.compression:
        extra["compression"] = args.compression
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=args.bytes_per_pack)
    return Strategy(library.MultiWorkerMirroredStrategy(communication_options=options, **extra))


def transformer_block(x):
    layers = keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
    return layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "relu")(x)))


def make_model(name):
    """Returns a model, its optimizer, and one replica's input. NAME*N has N times the size."""
    kind, _, factor = name.partition("*")
    rng = np.random.default_rng(RANK)
    if kind == "embed":
        ids = 100_000 * int(factor or 1)
        stack = [keras.layers.Embedding(ids, 64), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((32,), dtype="int32"), *stack, keras.layers.Dense(1)])
        return model, keras.optimizers.SGD(0.01), rng.integers(0, ids, (ROWS, 32), "int32")
    if kind == "attention":
        inputs = outputs = keras.Input((32, 128))
        for _ in range(4):
            outputs = transformer_block(outputs)
        x = rng.normal(size=(ROWS, 32, 128)).astype("float32")
        return keras.Model(inputs, outputs), keras.optimizers.Adam(1e-4), x
    depth, width = {"mlp": (4, 1024), "deep": (60, 64), "tiny": (1, 8)}[kind]
    stack = [keras.layers.Dense(width, "tanh") for _ in range(depth * int(factor or 1))]
    model = keras.Sequential([keras.Input((width,)), *stack])
    return model, keras.optimizers.Adam(1e-4), rng.normal(size=(ROWS, width)).astype("float32")


def training_step(system, name, eager=False):
    with system.scope():
        model, optimizer, x = make_model(name)
    return step_of(system, model, optimizer, x, eager)


def step_of(system, model, optimizer, x, eager=False):
    x = system.spread(tf.constant(x))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - 0.5))
        variables = model.trainable_variables
        gradients = system.gradients(tape, loss, variables)
        optimizer.apply_gradients(zip(gradients, variables))  # noqa: B905, for Python 3.9
        return loss

    def run(x):
        return system.run(step, x)

    function = run if eager else tf.function(run, jit_compile=system.jit_compile)
    return lambda: function(x)


def one_device_step(system, name):
    """Returns a step under `strategy.function`, as sharded weights need."""
    with system.scope():
        model, optimizer, x = make_model(name)
    rows = system.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(x))

    @system.strategy.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - 0.5))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return lambda: step(rows)


def all_reduce(system, size, eager=False):
    if type(system) is NoExchange:
        from mpi4py import MPI

        sent, received = np.ones((2, size // 4), "float32")
        return lambda: MPI.COMM_WORLD.Allreduce(sent, received)
    value = system.spread(tf.ones(size // 4))

    def run(x):
        return system.run(system.all_reduce, x)

    function = run if eager else tf.function(run)
    return lambda: function(value)


def compiled_model(system, name):
    """Returns a model, one replica's input, and a dataset of global batches."""
    with system.scope():
        model, optimizer, x = make_model(name)
        model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
    rows = np.random.default_rng(0).normal(size=(ROWS * system.replicas, x.shape[1]))
    rows = rows.astype("float32")
    return model, x, tf.data.Dataset.from_tensors((rows, np.full_like(rows, 0.5))).repeat()


def loop_and_fit_ms(system, name, epochs, steps=10):
    """Times both on one model, alternately: speed drifts, and differs between like models."""
    model, x, dataset = compiled_model(system, name)
    step, loop, ends = step_of(system, model, model.optimizer, x), [], []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()),
        on_epoch_end=lambda *_: loop.append([timed(step) for _ in range(steps)]),
    )
    model.fit(
        dataset, epochs=epochs, steps_per_epoch=steps, callbacks=[clock], shuffle=False, verbose=0
    )
    fit = np.diff(np.reshape(ends, (epochs, steps))) * 1e3
    return [float(np.median(np.array(loop)[:, 1:])), float(np.median(fit))]


def backup_cost(system, name, pairs):
    """Returns a step's time in `fit`, and what `BackupAndRestore` adds: low, median and high.

    The machine's speed drifts, so one step of each pair in one fit goes without the backup's
    callbacks. The bounds are the median's 95% interval, by bootstrap.
    """
    model, _, dataset = compiled_model(system, name)
    rng, starts = np.random.default_rng(0), []
    backs_up = rng.permuted(np.tile([False, True], (pairs, 1)), axis=1)
    plan = [True, *backs_up.flat, True]

    class Alternating(keras.callbacks.CallbackList):
        def on_train_batch_begin(self, batch, logs=None):
            starts.append(time.perf_counter())
            if batch == 0:
                self.everything = self.callbacks
            # The last keeps the workers on one model, with or without a backup.
            self.callbacks = self.everything if plan[batch] else self.everything[-1:]
            super().on_train_batch_begin(batch, logs)

    with tempfile.TemporaryDirectory() as folder:
        backup = keras.callbacks.BackupAndRestore(f"{folder}/backup")
        callbacks = Alternating([backup], add_history=True, model=model)
        model.fit(dataset, steps_per_epoch=len(plan), callbacks=callbacks, shuffle=False, verbose=0)
    times = np.diff(starts[1:]).reshape(pairs, 2) * 1e3
    resampled = rng.choice(times[backs_up] / times[~backs_up] - 1, (2000, pairs))
    added = np.quantile(np.median(resampled, axis=1), [0.025, 0.5, 0.975])
    return [float(np.median(times[~backs_up])), *added.tolist()]


def fault_checks_ms(system, name, count):
    """Returns a step's time, and what the fault checks take of it.

    Switching them off would be lost in the noise, so time them alone: as many exchanges as a step
    makes, with no data, and the CPU time of the watchdog and the event log while the steps run.
    """
    workers, step = system.strategy._workers, training_step(system, name)
    step()
    before = workers.process_group.monitor.exchanges
    step()
    exchanges = workers.process_group.monitor.exchanges - before

    def empty_step():
        with workers.step():
            for _ in range(exchanges):
                with workers.exchange("nothing"):
                    pass

    def background_ms():
        threads = [t for t in threading.enumerate() if t.name.startswith("tfdist-")]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads) * 1e3

    start = background_ms()
    step_ms = median_ms(step, count)
    return [step_ms, (background_ms() - start) / count + median_ms(empty_step, 1000)]


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(system, job):
    """A job is MODE:WHAT:COUNT, where WHAT is a model or a size in MiB."""
    mode, what, count = job.split(":")
    if mode == "fit":
        return loop_and_fit_ms(system, what, int(count))
    if mode == "backup":
        return backup_cost(system, what, int(count))
    if mode == "checks":
        return fault_checks_ms(system, what, int(count))
    if mode == "function":
        return median_ms(one_device_step(system, what), int(count))
    if mode == "first":
        return timed(training_step(system, what))
    if mode == "memory":
        before = peak_mib()
        median_ms(training_step(system, what), int(count))
        return peak_mib() - before
    eager = mode == "eager"
    if what[0].isdigit():
        return median_ms(all_reduce(system, max(4, int(float(what) * MIB)), eager), int(count))
    return median_ms(training_step(system, what, eager), int(count))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "system", choices=["ours", "sharded", "weights", "stock", "horovod", "alone", "xla"]
    )
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--compression")
    parser.add_argument("--bytes-per-pack", type=int, default=0)
    args = parser.parse_args()
    system = make_system(args)
    results = {}
    for job in args.jobs:
        if type(system) is not NoExchange and not job.startswith("memory"):
            results[job.rpartition(":")[0]] = measure(system, job)
            continue
        from mpi4py import MPI

        # Lone processes share the machine as workers do, so the worst of them counts.
        MPI.COMM_WORLD.Barrier()
        results[job.rpartition(":")[0]] = max(MPI.COMM_WORLD.allgather(measure(system, job)))
    if RANK == 0:
        print("RESULT", json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
