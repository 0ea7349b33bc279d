"""The chief's output arrives untouched, and the others' lines do not break into it."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import tty

from absl.testing import parameterized
from launcher_harness import DEADLINE, LauncherTestCase

# Worker 1 speaks while the chief is half way through a progress bar.
BAR = r"""
    if index == 0:
        print(sys.stdout.isatty() and os.get_terminal_size().columns)
        print("\r1/2", end="")
        wait_for("spoken")
        time.sleep(0.3)
        print("\r2/2")
    else:
        wait_for("seen")
        print("note", file=sys.stderr)
        Path("spoken").touch()
"""


class OutputTest(LauncherTestCase):
    def read_until(self, descriptor, ending):
        data = b""
        while not data.endswith(ending):
            self.assertTrue(select.select([descriptor], [], [], DEADLINE)[0], data)
            chunk = os.read(descriptor, 4096)
            self.assertNotEmpty(chunk, data)
            data += chunk
        return data

    @parameterized.parameters("collective", "mpi")
    def test_chief_is_relayed_byte_for_byte(self, launch):
        script = """
            if index == 0:
                sys.stdout.buffer.write(bytes(range(256)) * 2000)
                sys.stderr.write("no newline")
        """
        result = self.launch(script, launch=launch)
        self.assertEqual(result.stdout.encode(errors="surrogateescape"), bytes(range(256)) * 2000)
        self.assertEqual(result.stderr, "no newline")

    def test_others_get_a_prefix_and_only_the_last_state_of_a_bar(self):
        script = r"""
            if index == 1:
                print("one\r\n\r1/2\b\b\b\r2/2\nunfinished", end="")
                print("warning", file=sys.stderr)
        """
        result = self.launch(script)
        self.assertEqual(result.stdout, "[worker 1] one\n[worker 1] 2/2\n[worker 1] unfinished\n")
        self.assertEqual(result.stderr, "[worker 1] warning\n")

    def test_in_a_log_other_lines_wait_for_the_bar(self):
        process = self.start(self.command(BAR), stderr=subprocess.STDOUT)
        self.assertEqual(self.read_until(process.stdout.fileno(), b"1/2"), b"False\n\r1/2")
        (self.folder / "seen").touch()
        self.assertEqual(self.finish(process).stdout, "\r2/2\n[worker 1] note\n")

    @parameterized.parameters("collective", "mpi")
    def test_on_a_terminal_other_lines_go_above_the_bar(self, launch):
        screen, terminal = os.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        tty.setraw(terminal)
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 123, 0, 0))
        process = self.start(self.command(BAR, launch=launch), stdout=terminal, stderr=terminal)
        self.assertEqual(self.read_until(screen, b"1/2"), b"123\n\r1/2")
        (self.folder / "seen").touch()
        self.assertEqual(
            self.read_until(screen, b"2/2\n"), b"\r\x1b[K[worker 1] note\n\r1/2\r2/2\n"
        )
        self.assertEqual(self.finish(process).returncode, 0)

    @parameterized.parameters("collective", "mpi")
    def test_the_interactive_worker_has_the_terminal_at_a_breakpoint(self, launch):
        screen, terminal = os.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        script = """
            if index == 1:
                breakpoint()
            barrier()
        """
        command = self.command(script, launch=launch, options=["--interactive", "1"])
        process = self.start(command, stdin=terminal, stdout=terminal, stderr=terminal)
        self.assertNotIn(b"[worker 1]", self.read_until(screen, b"(Pdb) "))
        os.write(screen, b"p index + 41, os.environ['TFDIST_TIMEOUT']\n")
        self.assertIn(b"(42, '86400')", self.read_until(screen, b"(Pdb) "))
        os.write(screen, b"continue\n")
        self.assertEqual(process.wait(DEADLINE), 0)

    def test_a_closed_pipe_ends_the_job(self):
        process = self.start(self.command("while True: print('x'); time.sleep(0.01)"))
        self.read_until(process.stdout.fileno(), b"x\n")
        process.stdout.close()
        self.assertEqual(process.wait(DEADLINE), 141)
        self.assertEqual(process.stderr.read(), b"")
        self.assertEmpty(self.survivors())
