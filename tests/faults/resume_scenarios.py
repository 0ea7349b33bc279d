"""What the workers of the tests of backups run: `resume_scenarios.py NAME JSON_ARGUMENTS`."""

import json
import os
import signal
import sys
import time

import tensorflow as tf

sys.path.insert(0, os.path.dirname(__file__))

import resume_programs
from fault_scenarios import ME, join, mark_fault, publish

import strategies


def stops(shared, inputs, at, **options):
    """The last worker gets a SIGTERM in each program."""
    strategy = join()
    for data in inputs:
        try:
            mine = at if strategy.num_workers - 1 == ME else None
            resume_programs.fit(strategy, shared, data, at=mine, **options)
        except SystemExit as error:
            publish(f"{data}-{ME}", error.code)


def finishes(shared, inputs, **options):
    strategy = join()
    for data in inputs:
        publish(f"{data}-{ME}", resume_programs.fit(strategy, shared, data, **options))


def waits_for_sigterm(shared, **options):
    """Has a handler of its own, which would end the process in the middle of a step."""
    strategy = strategies.MultiWorkerMirroredStrategy(shard_optimizer=True)
    worker = os.getpid()

    def handler(number, frame):
        if os.getpid() == worker:  # The pool's processes inherit this.
            publish(f"handled-{ME}", os.path.exists(f"{shared}/processes/latest.weights.h5"))
        sys.exit(143)

    def wait():
        publish(f"ready-{ME}", True)
        while not strategy._workers.flags.signalled:
            time.sleep(0.02)

    signal.signal(signal.SIGTERM, handler)
    resume_programs.fit(strategy, shared, "processes", at=(0, 2), act=wait, **options)


def dies(shared, victim, at, exchange, kind="plain", cpus=1, **options):
    """The victim dies on entering that exchange of that step. A restart runs to the end."""
    if kind == "buckets":
        buckets = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=8)
        strategy = strategies.MultiWorkerMirroredStrategy(communication_options=buckets)
    elif kind == "sharded":
        strategy = strategies.MultiWorkerMirroredStrategy(shard_optimizer=True)
    else:
        strategy = join(cpus=cpus)
    transport = strategy._workers.process_group.transport
    begin, left = transport.begin, iter(range(exchange - 1))

    def begin_or_die(*args):
        if next(left, None) is None:
            mark_fault()
            os.kill(os.getpid(), signal.SIGKILL)
        begin(*args)

    def arm():
        transport.begin = begin_or_die

    is_victim = victim == ME and os.environ.get("TFDIST_RESTART", "0") == "0"
    at = at if is_victim else None
    result = resume_programs.fit(strategy, shared, kind=kind, at=at, act=arm, **options)
    publish(f"result-{ME}", result)


def custom_loops():
    strategy, handled = join(), []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(ME))

    def last_step(batches):
        for step, _ in enumerate(batches):
            if (step, ME) == (2, 1):
                resume_programs.terminate()
            if strategy.stop_requested():
                return step

    dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.range(20).batch(2))
    steps = [last_step(dataset)]
    strategy = strategies.MultiWorkerMirroredStrategy()
    steps.append(last_step(range(10)))
    publish(f"steps-{ME}", [steps, handled])
    try:
        tf.distribute.experimental.PreemptionCheckpointHandler(
            strategy.cluster_resolver, tf.train.Checkpoint(), "checkpoints"
        )
    except NotImplementedError as error:
        publish(f"refusal-{ME}", str(error))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
