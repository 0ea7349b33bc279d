"""The examples and `tfdist bench`, as a user starts them."""

import json

from absl.testing import parameterized

import jobs
from forkserver import forked

EXAMPLES = jobs.TESTS.parent / "examples"


class ExamplesTest(parameterized.TestCase):
    def tfdist(self, *arguments):
        result = jobs.launch(arguments, deadline=240, cwd=self.create_tempdir().full_path)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    @parameterized.parameters([()], [("--compression", "fp16")], [("--compression", "bf16")])
    def test_digits(self, options):
        output = self.tfdist(
            "run", "-n", 2, *forked(EXAMPLES / "digits.py"), "--epochs", 8, *options
        )
        self.assertIn("transport mpi", output)
        label, _, accuracy = output.splitlines()[-1].partition(": ")
        self.assertEqual(label, "test accuracy")
        self.assertGreaterEqual(float(accuracy), 0.95)

    def test_custom_loop(self):
        output = self.tfdist(
            "run", "-n", 2, "--transport", "collective", *forked(EXAMPLES / "custom_loop.py")
        )
        self.assertLess(float(output.split()[-1]), 0.02)

    def test_gan(self):
        lines = self.tfdist(
            "run", "-n", 2, *forked(EXAMPLES / "gan.py"), "--steps", 900
        ).splitlines()
        first, last = (float(line.split()[-1]) for line in (lines[0], lines[-1]))
        self.assertLess(last, first / 3)

    def test_ppo(self):
        lines = self.tfdist(
            "run", "-n", 2, *forked(EXAMPLES / "ppo.py"), "--epochs", 5
        ).splitlines()
        first, last = (float(line.split()[-1]) for line in (lines[0], lines[-1]))
        self.assertGreater(last, 2 * first)

    def test_recommender_trains_where_one_process_runs_out_of_memory(self):
        script = EXAMPLES / "recommender.py", "--epochs", 2, "--limit", 900
        first, last = map(float, self.tfdist("run", "-n", 2, *forked(*script)).split()[-2:])
        self.assertLess(last, first)
        alone = jobs.launch(["run", "-n", 1, *forked(*script)], deadline=240)
        self.assertIn("Out of memory", alone.stderr)

    def test_bench(self):
        report = json.loads(
            self.tfdist("bench", "-n", 2, "--sizes", "4,1M", "--seconds", 0.1, "--json")
        )
        self.assertEqual((report["workers"], report["transport"]), (2, "mpi"))
        self.assertEqual([row["bytes"] for row in report["results"]], [4, 1 << 20])
        self.assertGreater(report["results"][1]["bus_gb_per_s"], 0)
