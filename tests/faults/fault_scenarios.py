"""What the workers of the fault tests run: `fault_scenarios.py NAME JSON_ARGUMENTS`."""

import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import re
import resource
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import strategies
from strategies.cluster.discovery import discover
from strategies.health import timeout
from strategies.transport import mpi_start, sockets

ME = discover().index


def publish(name, value):
    Path(f"{name}.{ME}.draft").write_text(json.dumps(value))
    os.replace(f"{name}.{ME}.draft", name)


def mark_fault():
    publish("fault", time.time())


def wait_for(name, seconds=600):
    deadline = time.monotonic() + seconds
    while not os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.02)


def use_cpus(count):
    cpu = tf.config.list_physical_devices("CPU")[0]
    parts = [tf.config.LogicalDeviceConfiguration()] * count
    tf.config.set_logical_device_configuration(cpu, parts)
    return [f"CPU:{index}" for index in range(count)]


def join(seconds=None, cpus=1):
    """A second strategy has the short timeout, which start-up on a busy machine could miss."""
    devices = use_cpus(cpus)
    strategy = strategies.MultiWorkerMirroredStrategy(devices=devices)
    assert not re.search(r"/dev/shm/mpich\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    if seconds is None:
        return strategy
    strategy.barrier()
    return strategies.MultiWorkerMirroredStrategy(devices=devices, timeout=seconds)


def all_reduce(value):
    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def make_step(strategy, traced):
    """Returns a step that has run once. It raises before its collective if told to."""

    def on_replica(ok):
        with tf.control_dependencies([tf.debugging.Assert(ok, ["bad batch 17"])]):
            return all_reduce(tf.ones(3))

    def step(ok):
        return strategy.experimental_local_results(strategy.run(on_replica, (ok,)))[0]

    call = tf.function(step, autograph=False) if traced else step
    np.testing.assert_array_equal(call(tf.constant(True)), [strategy.num_replicas_in_sync] * 3)
    return lambda ok=True: call(tf.constant(ok))


@contextlib.contextmanager
def must_raise():
    try:
        yield
    except BaseException as error:
        print("RAISED", type(error).__name__)
        publish("released", True)
        raise
    print("UNREACHABLE")


def one_fails(fault, culprit, traced=True, seconds=None, cpus=1, warn_after=60, files=0):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for _ in range(files):
        os.open(os.devnull, os.O_RDONLY)
    timeout.WARN_AFTER_SECONDS = warn_after
    strategy = join(seconds, cpus)
    step = make_step(strategy, traced)
    strategy.barrier()
    if culprit != ME:
        with must_raise():
            step()
        return
    time.sleep(0.2)  # The others finish the barrier.
    mark_fault()
    if fault == "forks and dies":
        if not os.fork():
            wait_for(f"end-{1 - ME}", seconds=15)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), signal.Signals[fault])
    elif fault == "raises":
        raise ValueError("bad batch 17")
    elif fault == "raises odd bytes":

        def read():
            raise ValueError(os.fsdecode(b"bad file \xff"))

        with contextlib.suppress(ValueError):  # It lives on, so only the abort frees the others.
            strategy.run(read)
    elif fault == "raises no text":
        raise type("Mute", (Exception,), {"__str__": None})
    elif fault == "raises in step":
        step(ok=False)
    elif fault.startswith("catches"):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            step(ok=False)
        if fault == "catches and steps":
            with must_raise():
                step()
    elif fault == "hangs up":
        for held in sockets.all_open():
            with contextlib.suppress(OSError):
                if sockets.local_port(held):
                    held.shutdown(socket.SHUT_RDWR)
    elif fault == "leaves":
        return
    time.sleep(600)


def blocked(traced):
    """Worker 0 waits in a step for worker 1, which only comes once the job has failed."""
    strategy = join()
    step = make_step(strategy, traced)
    strategy.barrier()
    if ME == 1:
        wait_for("released")
    with must_raise():
        publish(f"entering-{ME}", True)
        step()
        step()  # Worker 0 had sent its part of the first, which may outrun the news.


def never_starts(culprit):
    if culprit == ME:
        time.sleep(600)
    timeout.WARN_AFTER_SECONDS = 1
    mark_fault()
    with must_raise():
        strategies.MultiWorkerMirroredStrategy(timeout=3)


def different_collectives(kind, traced):
    strategy = join()
    sides = {
        "shape": ([tf.ones((2, 3))], [tf.ones((3, 2))]),
        "size": ([tf.ones(4)], [tf.ones(5)]),
        "dtype": ([tf.ones(4)], [tf.ones(4, tf.int32)]),
        "order": ([tf.ones(4), tf.ones(5)], [tf.ones(5), tf.ones(4)]),
    }[kind]

    def step(values):
        return strategy.run(lambda: [all_reduce(value) for value in values])

    step = tf.function(step, autograph=False) if traced else step
    for side in sides:  # So that the transport has met both signatures before.
        step(side)
    mark_fault()
    with must_raise():
        step(sides[ME % 2])


def make_total(strategy, traced):
    def total(value):
        return strategy.experimental_local_results(strategy.run(all_reduce, (value,)))[0]

    call = tf.function(total, autograph=False) if traced else total
    assert call(tf.constant(1.0)) == strategy.num_replicas_in_sync
    return lambda value: float(call(tf.constant(value)))


def threads_cross(traced, pool, cpus):
    """Each worker runs one thread's sum after the other's, but they start with different ones."""
    total, errors = make_total(join(cpus=cpus), traced), []
    both_started, first_done = threading.Barrier(2 if pool else 1), threading.Event()

    def work(number):
        both_started.wait()
        if number != ME:
            first_done.wait()
        try:
            result = total(100.0**number)
            print("UNREACHABLE", result)
        except tf.errors.OpError as error:
            errors.append(error)
        first_done.set()

    mark_fault()
    if pool:
        with concurrent.futures.ThreadPoolExecutor(2) as executor:
            list(executor.map(work, range(2)))
    else:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
        for thread in threads[::-1] if ME else threads:
            thread.start()
            thread.join()
    raise errors[0]


def threads_alternate(cpus):
    strategy = join(cpus=cpus)
    eager, traced = make_total(strategy, False), make_total(strategy, True)
    inner, count = tf.function(all_reduce), strategy.num_replicas_in_sync
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    finished = []

    def work():
        assert eager(2.0) == traced(2.0) == 2 * count
        totals = strategy.run(lambda: inner(tf.constant(1.0)))
        assert strategy.experimental_local_results(totals)[0] == count
        model.fit(np.ones((16, 1)), np.ones((16, 1)), batch_size=4, verbose=0)
        finished.append(True)

    if ME == 0:  # Python's own names for the later threads then differ between the workers.
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    for _ in range(2):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        work()
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        list(executor.map(time.sleep, [0.05] * 3 * ME))
        for _ in range(3):
            executor.submit(work).result()
    assert len(finished) == 7


def different_models(extra_on=None):
    strategy = join()
    mark_fault()
    with must_raise():
        with strategy.scope():
            tf.Variable(tf.ones(2), name="first")
            tf.Variable(tf.ones((2, 3 + ME * (extra_on is None))), name="kernel")
            if extra_on == ME:
                tf.Variable(tf.ones(7), name="extra")
        strategy.barrier()


def branching_step(strategy):
    def on_replica(limit):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.cond(replica < limit, lambda: all_reduce(tf.ones(3)), lambda: tf.zeros(3))

    step = tf.function(lambda limit: strategy.run(on_replica, (limit,)), autograph=False)
    return lambda limit: strategy.experimental_local_results(step(tf.constant(limit)))


def workers_branch(cpus):
    strategy = join(3, cpus)
    step = branching_step(strategy)
    step(strategy.num_replicas_in_sync)
    mark_fault()
    with must_raise():
        step(strategy.num_replicas_in_sync - 1)
        wait_for("released")
        strategy.barrier()


def replicas_branch():
    step = branching_step(strategies.MirroredStrategy(use_cpus(2)))
    for _ in range(2):
        np.testing.assert_array_equal(step(2), np.full((2, 3), 2))
        try:
            step(1)
        except tf.errors.DeadlineExceededError as error:
            print(error.message)
    np.testing.assert_array_equal(step(2), np.full((2, 3), 2))


def replicas_blocked():
    step = branching_step(strategies.MirroredStrategy(use_cpus(2)))
    step(2)
    publish("entering-0", True)
    with must_raise():
        step(1)


def saves_after_failure():
    strategy = join()
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0])
    step = make_step(strategy, traced=True)
    if ME == 1:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            step(ok=False)
    with contextlib.suppress(tf.errors.AbortedError):
        step()
        print("UNREACHABLE")
    path = tf.train.Checkpoint(weight=weight).write("rescue")
    saved = tf.train.load_variable(path, "weight/.ATTRIBUTES/VARIABLE_VALUE")
    publish(f"values-{ME}", [weight.numpy().tolist(), saved.tolist()])


def saves_after_death(culprit):
    strategy = join()
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0])
    step = make_step(strategy, traced=True)
    if culprit == ME:
        time.sleep(0.2)
        mark_fault()
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        step()
    finally:
        tf.train.Checkpoint(weight=weight).write("rescue")
        print("READ", weight.numpy())


def delays(seconds):
    """Each worker in turn is slow, and then stops until the test wakes it."""
    strategy = join(seconds)
    step = make_step(strategy, traced=True)
    for culprit in range(2):
        if culprit == ME:
            time.sleep(1.3)
        step()
        if culprit == ME:
            time.sleep(0.2)
            publish(f"pause-{ME}", True)
            os.kill(os.getpid(), signal.SIGSTOP)
        np.testing.assert_array_equal(step(), [2, 2, 2])


def slow_save(kind):
    """The chief alone saves something that is not the strategy's."""
    strategy = join(3)

    class State(tf.train.experimental.PythonState):
        def serialize(self):
            time.sleep(4)
            return ""

        def deserialize(self, string_value):
            pass

    class Layer(keras.layers.Layer):
        def save_own_variables(self, store):
            time.sleep(4)

    module = tf.Module()
    module.traced = tf.function(lambda: time.sleep(4), input_signature=[], autograph=False)
    saves = {
        "checkpoint": lambda: tf.train.Checkpoint(slow=State()).write("checkpoint"),
        "saved_model": lambda: tf.saved_model.save(module, "model"),
        "keras": lambda: keras.Sequential([keras.Input((1,)), Layer()]).save("model.keras"),
    }
    if strategy.is_chief:
        saves[kind]()
        time.sleep(1.5)
    strategy.barrier()


def healthy_job_reads_no_stack():
    audited = set()
    sys.addaudithook(lambda event, _: audited.add(event))
    strategy = join(60)
    time.sleep(1.5 * ME)
    strategy.barrier()
    assert "sys._current_frames" not in audited


def shared_save(freezes):
    """Both workers name the file, and the chief gets there first."""
    strategy = join(3)

    class Slow(keras.layers.Layer):
        def save_own_variables(self, store):
            mark_fault()
            if freezes:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(4)

    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), Slow()])
    if not strategy.is_chief:
        wait_for("fault")
    model.save_weights("model.weights.h5")
    assert os.path.exists("model.weights.h5")


def ends_early(early, seconds=3):
    strategy = join()
    with strategy.scope():
        weight = tf.Variable(1.0)
    make_step(strategy, traced=True)
    if early != ME:
        time.sleep(seconds)
        assert tf.function(lambda: weight * 2, autograph=False)() == 2
        tf.train.Checkpoint(weight=weight).write("checkpoint")


def own_threads():
    return sorted(t.name for t in threading.enumerate() if t.name.startswith("tfdist"))


def closes_and_joins_again():
    for _ in range(2):
        strategy = strategies.MultiWorkerMirroredStrategy()
        with strategy.scope():
            weight = tf.Variable(ME + 1.0)
        assert weight.numpy() == 1
        make_step(strategy, traced=True)
        tf.train.Checkpoint(weight=weight).write("checkpoint")
        publish(f"repr-{ME}", repr(strategy))
        group = strategy._workers.process_group
        group.close()
        group.close()
        with np.testing.assert_raises_regex(RuntimeError, "has left the job"):
            strategy.barrier()
        while set(own_threads()) - {"tfdist-start-up"} != {"tfdist-watchdog"}:
            time.sleep(0.02)


def one_replica():
    before = threading.enumerate()
    for strategy in strategies.MirroredStrategy(), strategies.MultiWorkerMirroredStrategy():
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.train_on_batch(np.ones((4, 1)), np.ones((4, 1)))
        make_step(strategy, traced=True)
    assert threading.enumerate() == before
    assert signal.set_wakeup_fd(-1) == -1


def saves_plain_and_distributed():
    strategy = join()
    election = strategy._workers.process_group.election
    plain = tf.Variable(tf.fill([1000], float(ME)))
    for number in range(20):
        strategy.barrier()
        path = tf.train.Checkpoint(plain=plain).write(f"plain-{number % 2}")
        strategy.barrier()
        saved = tf.train.load_variable(path, "plain/.ATTRIBUTES/VARIABLE_VALUE")
        assert set(saved) in ({0}, {1})
    assert not election._progress
    with strategy.scope():
        layer = keras.layers.Dense(1)
        layer.build((1,))
    tf.train.Checkpoint(layer=layer, plain=plain).write("distributed")
    assert election._progress


def terminated(handler):
    if handler:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    strategy = join()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    time.sleep(0.2)
    child.terminate()  # As a pool of data loaders does at its end.
    child.join(5)
    publish(f"child-{ME}", child.exitcode)
    child.kill()
    strategy.barrier()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)


def freezes_at_the_end(culprit, has_left):
    strategy = join(2)
    if has_left:
        mpi_start._session._shutdown.seconds = 2
        strategy._workers.process_group.close()
    if culprit != ME and has_left and "PMI_FD" in os.environ:
        # On a busy machine mpiexec may miss the end of this rank's socket. Here it always does:
        # a child holds it open, until mpiexec closes the other end.
        held = int(os.environ["PMI_FD"])
        holder = [sys.executable, "-Sc", f"import os; os.read(0, 1); os.read({held}, 1)"]
        subprocess.Popen(holder, stdin=os.pipe()[0], pass_fds=[held])
    if culprit == ME:
        time.sleep(0.2)
        mark_fault()
        os.kill(os.getpid(), signal.SIGSTOP)


def ends_its_children():
    """As a pool does that is closed as soon as it is made."""
    assert not join().stop_requested()
    for _ in range(20):
        if not (child := os.fork()):
            time.sleep(5)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def outlasts_the_timeout():
    join(1)
    time.sleep(2.5 * ME)


def gathers_in_parts():
    group = join()._workers.process_group
    sys.modules["strategies.transport.grpc"]._GATHER_BYTES = 1 << 20
    rows = np.random.default_rng(0).integers(0, 256, (3, (2 << 20) + 1001), np.uint8)
    with group.exchange("gather", 60) as transport:
        np.testing.assert_array_equal(transport.gather(rows[ME]), rows)


def moves_large_arrays():
    """Worker 1 waits for worker 0, and must not sleep until a copy could have ended."""
    group = join()._workers.process_group
    rows = np.random.default_rng(0).integers(0, 256, (2, 8 << 20), np.uint8)
    naps = []

    def sleep(seconds):
        naps.append(time.monotonic())
        if ME == 1 and len(naps) == 1:
            publish(f"sleeps-in-{name}", True)
        time.sleep(seconds)

    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=sleep)
    # At 500 MB/s, a gather's segment of 1 MiB takes 2 ms, and a broadcast's 8 MiB take 16.
    calls = (("gather", (), rows, 0.002), ("broadcast", (0,), rows[0], 0.016))
    for name, arguments, expected, seconds in calls:
        with group.exchange(name, 60) as transport:
            if ME == 0:
                wait_for(f"sleeps-in-{name}")
            data, start = rows[ME].copy(), time.monotonic()
            naps.clear()
            with mock.patch("strategies.transport.mpi.time", clock):
                result = getattr(transport, name)(data, *arguments)
        np.testing.assert_array_equal(result, expected)
        assert ME == 0 or naps[0] - start >= seconds


def forks():
    strategy = join()
    to_mpiexec = int(os.environ["PMI_FD"])
    if not (child := os.fork()):
        os._exit(stat.S_ISSOCK(os.fstat(to_mpiexec).st_mode))
    assert os.waitpid(child, 0)[1] == 0
    strategy.barrier()


def misuses_mpi():
    join()
    from mpi4py import MPI

    with np.testing.assert_raises(MPI.Exception):
        MPI.COMM_WORLD.Send(b"", dest=99)


def port_in_use():
    port = int(discover().addresses[ME].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)), must_raise():
        mark_fault()
        strategies.MultiWorkerMirroredStrategy()


def starts_late(after):
    if after == "seed":
        keras.utils.set_random_seed(1)
    else:
        tf.constant(1.0) + 1
    mark_fault()
    make_step(strategies.MultiWorkerMirroredStrategy(), traced=False)


def trains(kills):
    """`kills` gives the place of each attempt's kill. The attempt after those finishes."""
    strategy = join()
    restart = int(os.environ["TFDIST_RESTART"])
    place = kills[restart] if restart < len(kills) else None
    keras.utils.set_random_seed(1)
    with strategy.scope():
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(0.01), "mse")
    epochs = []

    def on_batch_end(batch, logs):
        if place == "epoch" and (ME, epochs[-1], batch) == (1, 1, 1):
            os.kill(os.getpid(), signal.SIGKILL)

    def save_half(path, save=model.save_weights, **options):
        save(path, **options)
        if epochs[-1] == 2:
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_begin(epoch, logs):
        epochs.append(epoch)
        publish(f"epochs-{restart}-{ME}", epochs)

    if place == "save":
        model.save_weights = save_half
    x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
    callbacks = [
        keras.callbacks.BackupAndRestore("backup"),
        keras.callbacks.LambdaCallback(
            on_epoch_begin=on_epoch_begin, on_train_batch_end=on_batch_end
        ),
    ]
    model.fit(x, x[:, :1], batch_size=8, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
    publish(f"weights-{ME}", [weight.tolist() for weight in model.get_weights()])


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
