"""`strategies.launch`, from a script and from a notebook's kernel."""

import signal
import sys
import textwrap
import threading
from pathlib import Path

import nbclient
import nbformat
from absl.testing import parameterized
from launcher_harness import DEADLINE, LauncherTestCase

import strategies

NOTEBOOK = Path(__file__).resolve().parents[2] / "examples/notebook.ipynb"
PRELUDE = """\
import os, signal, time
from pathlib import Path
import strategies
from strategies.cluster.discovery import discover
"""


class LaunchTest(LauncherTestCase):
    def start_script(self, script):
        (self.folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        return self.start([sys.executable, "script.py"])

    def test_results_and_first_causes(self):
        script = """
            class Picky(Exception):
                def __init__(self, a, b):
                    super().__init__(a + b)

            def make(offset):
                def add(x, *, y):
                    print("in", discover().index)
                    return discover().index + offset + x + y
                return add

            def fail(how):
                if discover().index == 1:
                    how()
                time.sleep(0.5)
                raise OSError("a consequence")

            def throw(error):
                raise error

            for transport in ("mpi", "collective"):
                print(strategies.launch(make(100), 3, [10], {"y": 20}, transport=transport))
            for how in (
                lambda: throw(KeyError("first")),
                lambda: throw(Picky("a", "b")),
                lambda: os.kill(os.getpid(), signal.SIGKILL),
                lambda: strategies.launch(print, 2),
            ):
                try:
                    strategies.launch(fail, 2, [how], transport="collective")
                except Exception as error:
                    print(repr(error), error.__cause__)
        """
        result = self.finish(self.start_script(script))
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        lines = result.stdout.splitlines()
        for line in ("in 0", "[worker 2] in 2", "[130, 131, 132]"):
            self.assertEqual(lines.count(line), 2, line)
        self.assertRegex(result.stdout, r"KeyError\('first'\) worker 1\nTraceback(.|\n)*in throw")
        self.assertIn("RuntimeError('Picky: ab')", result.stdout)
        self.assertIn("RuntimeError('worker 1 was killed by SIGKILL", result.stdout)
        self.assertIn("is a worker already", result.stdout)
        self.assertNotIn("a consequence", result.stdout)
        self.assertEmpty(self.survivors())

    @parameterized.parameters(signal.SIGINT, signal.SIGKILL)
    def test_nothing_outlives_the_caller(self, number):
        script = """
            def wait():
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                Path(f"ready-{discover().index}").touch()
                time.sleep(600)

            strategies.launch(wait, 2)
        """
        (scratch := self.folder / "scratch").mkdir()
        self.environment["TMPDIR"] = str(scratch)
        process = self.start_script(script)
        self.wait_for_workers()
        process.send_signal(number)
        self.assertEqual(process.wait(DEADLINE), -number)
        if number == signal.SIGKILL:
            self.wait_until(lambda: not self.survivors())
        else:
            self.assertEmpty(self.survivors())
            self.assertEmpty(list(scratch.iterdir()))

    @parameterized.parameters(
        ((2, print), "fn must be a function"),
        ((print, 0), "from 1 up"),
        ((print, 100_000), "at most 1024"),
        ((print, 2, "ab"), "a list or a tuple"),
        ((print, 2, [threading.Lock()]), "cannot be sent to the workers"),
    )
    def test_bad_arguments(self, arguments, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            strategies.launch(*arguments)

    def test_the_example_notebook_in_a_kernel(self):
        notebook = nbformat.read(NOTEBOOK, as_version=4)
        client = nbclient.NotebookClient(notebook, timeout=2 * DEADLINE)
        client.execute(cwd=str(self.folder), env=self.environment)
        *_, launched, compared = [
            "".join(output.get("text", "") for output in cell.outputs)
            for cell in notebook.cells
            if cell.cell_type == "code"
        ]
        self.assertIn("Epoch 3/3", launched)
        self.assertNotIn("AutoGraph", launched)
        self.assertLess(float(compared.split()[-1]), 1e-5)
        self.assertEmpty(self.survivors())
