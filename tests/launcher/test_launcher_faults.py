"""How a job ends: its first cause, its exit code, restarts, signals and clean-up."""

import os
import signal
import time

import psutil
from absl.testing import parameterized
from launcher_harness import LAUNCHES, LauncherTestCase

from strategies.cli.run import root_cause
from strategies.cli.run.evidence import Evidence, Exit, Report

START_A_DAEMON = """
    daemon = "import os, time; os.setsid(); os.fork() or time.sleep(120)"
    subprocess.run([sys.executable, "-c", daemon])
"""


def last_words(result):
    return result.stderr[result.stderr.rindex("tfdist: ") :]


class FailureTest(LauncherTestCase):
    @parameterized.parameters(*LAUNCHES)
    def test_names_a_killed_worker_and_lets_the_others_speak(self, launch):
        script = """
            if me.transport == "mpi":
                from mpi4py import MPI
            barrier()
            if index == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.5)
            print("lost a peer")
            report(None, "a socket closed")
            os._exit(1)
        """
        result = self.launch(script, launch=launch, exit_code=137)
        self.assertStartsWith(last_words(result), "tfdist: worker 1 was killed by SIGKILL")
        self.assertEqual(result.stdout, "lost a peer\n")

    def test_quotes_the_first_exception_and_not_what_followed(self):
        script = """
            barrier()
            if index == 1:
                raise KeyError("first")
            time.sleep(0.5)
            sys.exit(9)
        """
        words = last_words(self.launch(script, exit_code=1))
        self.assertStartsWith(words, "tfdist: worker 1 exited with code 1.")
        self.assertEndsWith(words, "KeyError: 'first'\n")
        self.assertNotIn("script_runner", words)

    def test_a_rank_stuck_in_finalize_still_gives_its_code(self):
        script = """
            from mpi4py import MPI
            sys.exit(3) if index == 1 else MPI.COMM_WORLD.recv(source=1)
        """
        result = self.launch(script, launch="mpi", exit_code=3)
        self.assertIn("worker 1 exited with code 3", last_words(result))

    @parameterized.product(
        [
            {"action": "MPI.COMM_WORLD.Abort(7)", "code": 7, "words": "worker 1"},
            {"action": "report(1, 'oh'); MPI.COMM_WORLD.Abort(7)", "code": 7, "words": ": oh"},
            {"action": "os._exit(0)", "code": 1, "words": "worker 1 left without finalizing"},
        ],
        launch=["mpi", "openmpi"],
    )
    def test_a_rank_that_aborts_or_leaves_ends_the_job(self, launch, action, code, words):
        script = f"""
            from mpi4py import MPI
            barrier()
            if index == 1:
                {action}
            time.sleep(120)
        """
        self.assertIn(words, last_words(self.launch(script, launch=launch, exit_code=code)))

    def test_a_frozen_worker_that_ignores_sigterm_is_blamed_and_killed(self):
        script = """
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            barrier()
            if index == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(120)
            report(1, "worker 1 never reached the all-reduce")
            sys.exit(4)
        """
        result = self.launch(script, exit_code=4)
        self.assertEqual(
            last_words(result), "tfdist: worker 1 failed: worker 1 never reached the all-reduce\n"
        )
        self.assertLess(time.time() - (self.folder / "ready-0").stat().st_mtime, 10)

    def test_a_worker_that_never_joins_fails_the_job(self):
        script = """
            if index == 0:
                (reports / "joined-0").touch()
                time.sleep(1)
                sys.exit(5)
        """
        words = last_words(self.launch(script, exit_code=1))
        self.assertIn("worker 1 ended without joining", words)

    @parameterized.parameters(("collective", 1, 6), ("mpi", 2, 0))
    def test_restarts(self, launch, allowed, code):
        script = """
            restart = int(os.environ["TFDIST_RESTART"])
            if index == 0:
                print(restart, reports.stat().st_mode & 0o777 == 0o700, reports)
            sys.exit(6 if index == 1 and restart < 2 else 0)
        """
        options = ["--max-restarts", str(allowed)]
        result = self.launch(script, launch=launch, options=options, exit_code=code)
        restarts, private, folders = zip(*map(str.split, result.stdout.splitlines()), strict=True)
        self.assertEqual(restarts, tuple(map(str, range(allowed + 1))))
        self.assertEqual(set(private), {"True"})
        self.assertLen(set(folders), allowed + 1)
        self.assertFalse(any(map(os.path.exists, folders)))


class SignalTest(LauncherTestCase):
    @parameterized.product(launch=["collective", "mpi"], number=[signal.SIGINT, signal.SIGTERM])
    def test_each_worker_gets_the_signal_once(self, launch, number):
        script = f"""
            seen = []
            signal.signal({int(number)}, lambda *_: seen.append(1))
            barrier()
            while not seen:
                time.sleep(0.01)
            time.sleep(0.3)
            print(len(seen))
            sys.exit(1)
        """
        command = self.command(script, launch=launch, options=["--max-restarts", "3"])
        process = self.start(command, start_new_session=True)
        self.wait_for_workers()
        os.killpg(process.pid, number)  # As a terminal does.
        time.sleep(0.05)
        process.send_signal(number)
        result = self.finish(process)
        self.assertEqual(result.returncode, 128 + number)
        self.assertCountEqual(result.stdout.splitlines(), ["1", "[worker 1] 1"])
        self.assertEqual(result.stderr, f"tfdist: stopped by {number.name}.\n")

    def test_a_second_ctrl_c_kills(self):
        script = "signal.signal(signal.SIGINT, signal.SIG_IGN); barrier(); time.sleep(120)"
        process = self.start(self.command(script))
        self.wait_for_workers()
        process.send_signal(signal.SIGINT)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(10), 130)
        self.assertEmpty(self.survivors())

    def test_ctrl_z_suspends_and_resumes_the_workers(self):
        process = self.start(self.command("barrier(); wait_for('go')"))
        self.wait_for_workers()
        process.send_signal(signal.SIGTSTP)
        stopped = psutil.STATUS_STOPPED
        self.wait_until(lambda: [p.status() for p in self.survivors()].count(stopped) == 3)
        (self.folder / "go").touch()
        process.send_signal(signal.SIGCONT)
        self.assertEqual(self.finish(process).returncode, 0)

    @parameterized.parameters("collective", "mpi")
    def test_daemons_end_with_the_job(self, launch):
        self.launch(START_A_DAEMON, launch=launch)
        self.assertEmpty(self.survivors())

    @parameterized.parameters(*LAUNCHES)
    def test_nothing_outlives_a_killed_launcher(self, launch):
        script = f"""{START_A_DAEMON}
    Path("folder").write_text(str(reports))
    barrier()
    time.sleep(120)
"""
        process = self.start(self.command(script, launch=launch))
        self.wait_for_workers()
        self.assertGreaterEqual(len(self.survivors()), 7)
        process.kill()
        self.wait_until(lambda: not self.survivors())
        self.assertFalse(os.path.exists((self.folder / "folder").read_text()))


class RootCauseTest(parameterized.TestCase):
    """Orders of events that real processes produce only now and then."""

    @parameterized.named_parameters(
        (
            "a_death_that_a_peer_saw_first",
            Evidence(reports={0: Report(9.9, None, "closed")}, exits={1: Exit(10, -9)}),
            "worker 1 was killed by SIGKILL",
            137,
        ),
        (
            "a_slow_crash_that_a_peer_blames",
            Evidence(reports={0: Report(7, 1, "closed")}, exits={1: Exit(10, -11)}),
            "worker 1 was killed by SIGSEGV",
            139,
        ),
        (
            "an_abort_that_follows_a_report",
            Evidence(reports={1: Report(9, 1, "bad")}, exits={0: Exit(10, -6), 1: Exit(11, 3)}),
            "worker 1 exited with code 3: bad",
            3,
        ),
        (
            "a_crash_on_the_way_out",
            Evidence(leaving={0: Exit(9, 5)}, exits={0: Exit(10, -11)}),
            "worker 0 exited with code 5",
            5,
        ),
        (
            "nobody_at_fault",
            Evidence(reports={0: Report(2, 1, "later"), 1: Report(1, None, "different shapes")}),
            "the job failed: different shapes",
            1,
        ),
    )
    def test_first_cause(self, evidence, message, code):
        failure = root_cause.first_cause(evidence, {0: [], 1: []})
        self.assertStartsWith(failure.message, message)
        self.assertEqual(failure.exit_code, code)
