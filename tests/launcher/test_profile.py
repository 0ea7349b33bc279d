"""What shows where a job's time goes, and where a worker is that the others wait for."""

import json
import re

from launcher_harness import LauncherTestCase

from strategies.cli import profile

SLOW_INPUT_THEN_STUCK = """
    import keras, numpy as np, tensorflow as tf
    import strategies

    def batches():
        while True:
            time.sleep(0.1 * index)
            yield np.ones([4, 2], "float32"), np.ones([4, 1], "float32")

    def dataset(context):
        specs = tf.TensorSpec([4, 2]), tf.TensorSpec([4, 1])
        return tf.data.Dataset.from_generator(batches, output_signature=specs)

    def stuck_here():
        time.sleep(600)

    strategy = strategies.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    data = strategy.distribute_datasets_from_function(dataset)
    tf.profiler.experimental.start("traces")
    tf.ones(1) + 1
    tf.profiler.experimental.stop()
    model.fit(data, steps_per_epoch=25, verbose=0)
    impatient = strategies.MultiWorkerMirroredStrategy(timeout=2)
    if index == 1:
        stuck_here()
    impatient.barrier()
"""


class ProfileTest(LauncherTestCase):
    def test_a_straggler_its_traces_and_its_stack(self):
        options = ["--profile", "out"]
        said = self.launch(SLOW_INPUT_THEN_STUCK, launch="mpi", options=options, exit_code=1).stderr
        self.assertRegex(said, "The straggler is worker 1: .* waiting for its input")
        rows = re.findall(r"^ +(\d)((?: +[\d.]+ +\d+%){5})$", said, re.MULTILINE)
        seconds = {worker: list(map(float, cells.split()[::2])) for worker, cells in rows}
        self.assertGreater(seconds["1"][0], 0.5)  # Input.
        self.assertGreater(seconds["0"][3], 0.5)  # Waiting.

        self.assertEqual([path.name for path in (self.folder / "out").iterdir()], ["timeline.json"])
        events = json.loads((self.folder / "out/timeline.json").read_text())["traceEvents"]
        found = {(event["tid"] - 1, event["name"]) for event in events if "tid" in event}
        kinds = ("input", "computing", "exchanging", "thread_name")
        self.assertContainsSubset({(w, kind) for w in (0, 1) for kind in kinds}, found)

        self.assertLen(list(self.folder.glob("traces/plugins/profile/*/*.xplane.pb")), 2)
        self.assertRegex(said, r"The stack of worker 1 .*\n(.+\n)*.*in stuck_here\n +time.sleep")

    def test_the_stack_of_a_worker_that_cannot_answer(self):
        script = """
            import ctypes

            def holds_the_gil():
                while True:
                    ctypes.PyDLL(None).sleep(600)

            barrier()
            if index == 1:
                holds_the_gil()
            report(1, "Timed out after 1 s.")
            sys.exit(1)
        """
        said = self.launch(script, exit_code=1).stderr
        self.assertRegex(said, r"The stack of worker 1 .*\n(.+\n)*.*in holds_the_gil")

    def test_overlapping_spans_are_counted_once(self):
        for worker, arrival in enumerate((1, 7)):
            spans = []
            for start in (0, 10):
                spans.append(["input", start, start + 1, ""])
                spans.append(["exchanging", start + 1 + arrival, start + 9, "sum"])
                spans.append(["computing", start, start + 10, ""])
            path = profile.spans_path(self.folder, worker)
            path.write_text("".join(f"{json.dumps(span)}\n" for span in spans) + '["cut sho')
        lines = profile.report(self.folder, [0, 1]).splitlines()
        self.assertEqual(lines[2].split()[1::2], ["1.000", "2.000", "1.000", "6.000", "0.000"])
        self.assertEqual(lines[3].split()[1::2], ["1.000", "8.000", "1.000", "0.000", "0.000"])
        self.assertRegex(lines[4], "worker 1: .* 6.00 s more than they do computing")
