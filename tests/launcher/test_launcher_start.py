"""What `tfdist run` starts, what each worker is given, and what it refuses."""

import json
import os
import sys
import time
from unittest import mock

import pynvml
from absl.testing import parameterized
from launcher_harness import LAUNCHES, TFDIST, LauncherTestCase

import hosts as test_hosts
from strategies.cli.run import hosts, resources

ALL_REDUCE = """
    from mpi4py import MPI
    assert (me.transport, index) == ("mpi", MPI.COMM_WORLD.rank)
    print(MPI.COMM_WORLD.allreduce(index + 1), me.size, MPI.get_vendor()[0])
"""


def printed(result):
    """Returns the JSON that each worker printed, the chief's first."""
    lines = sorted(result.stdout.splitlines(), key=lambda line: (line.startswith("[worker"), line))
    return [json.loads(line.split("] ", 1)[1] if "[worker" in line else line) for line in lines]


class StartTest(LauncherTestCase):
    @parameterized.parameters((None, "MPI"), ("openmpi", "Open MPI"))
    def test_ranks_form_one_world_despite_a_stale_tf_config(self, launch, vendor):
        self.environment["TF_CONFIG"] = "left over"
        lines = self.launch(ALL_REDUCE, launch=launch, workers=3).stdout.splitlines()
        self.assertLen(lines, 3)
        for line in lines:
            self.assertRegex(line, f"6 3 .*{vendor}")

    @parameterized.parameters(*LAUNCHES)
    def test_nothing_listens_beyond_loopback(self, launch):
        (host,) = self.enter_context(test_hosts.network(1))
        script = """
            if me.transport == "mpi":
                from mpi4py import MPI
            barrier()
            wait_for("go")
        """
        process = self.start([*host.prefix, *self.command(script, launch=launch)])
        self.wait_for_workers()
        listeners = host.listeners()
        self.assertEqual([text for text in listeners if "%lo:" not in text], [])
        self.assertEqual(bool(listeners), launch == "openmpi")
        (self.folder / "go").touch()
        self.assertEqual(self.finish(process).returncode, 0)

    def test_falls_back_to_tf_config_when_mpi_is_broken(self):
        self.environment["MPI4PY_LIBMPI"] = str(self.folder / "missing.so")
        script = "print(json.dumps([index, me.source, me.addresses]))"
        chief, other = printed(self.launch(script, launch=None))
        self.assertEqual([chief[:2], other[:2]], [[0, "TF_CONFIG"], [1, "TF_CONFIG"]])
        self.assertEqual(chief[2], other[2])
        self.assertStartsWith(chief[2][0], "127.0.0.1:")
        self.assertIn("pip install mpi4py", self.launch(script, launch="mpi", exit_code=2).stderr)

    def test_refuses_another_mpis_mpiexec(self):
        self.use_open_mpi()
        self.environment["PATH"] = os.path.dirname(sys.executable)
        self.assertIn("uses Open MPI", self.launch("", launch="mpi", exit_code=2).stderr)

    @parameterized.parameters(*LAUNCHES)
    def test_script_gets_its_arguments_and_the_chief_gets_stdin(self, launch):
        arguments = ["-n", "--", "--transport", "a b", "$(id)", ":", "", "é'\""]
        script = "print(json.dumps([__name__, sys.argv, sys.path[0], sys.stdin.read()]))"
        process = self.start(self.command(script, launch=launch, arguments=arguments))
        common = ["__main__", ["script.py", *arguments], str(self.folder.resolve())]
        self.assertEqual(printed(self.finish(process, b"hi")), [[*common, "hi"], [*common, ""]])

    def test_a_module_runs_as_under_python(self):
        (package := self.folder / "package").mkdir()
        (package / "__init__.py").write_text("NAME = 'mine'")
        (package / "train.py").write_text(
            "import json, sys; from . import NAME; print(json.dumps([__name__, NAME, *sys.argv]))"
        )
        command = ["-m", "package.train", "-n", "3", "--", "-m", "a b"]
        expected = json.loads(self.finish(self.start([sys.executable, *command])).stdout)
        result = self.finish(self.start([*TFDIST, "run", "-n", "2", *command]))
        self.assertEqual(printed(result), [expected] * 2, result.stderr)

    def test_script_can_spawn_its_own_functions(self):
        script = """
            import multiprocessing
            def square(x):
                return x * x
            if __name__ == "__main__":
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(square, [7]))
        """
        self.assertEqual(self.launch(script, workers=1).stdout, "49\n")

    @parameterized.parameters(*LAUNCHES)
    def test_cores_and_gpus_are_divided(self, launch):
        self.environment.update(CUDA_VISIBLE_DEVICES="4,5,6,7", OMP_NUM_THREADS="9")
        script = """
            names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"
            print(json.dumps([list(os.sched_getaffinity(0)), *map(os.environ.get, names)]))
        """
        chief, other = printed(self.launch(script, launch=launch))
        if len(cores := os.sched_getaffinity(0)) > 1:
            self.assertCountEqual(chief[0] + other[0], cores)
        self.assertEqual(chief[1:], ["4,5", "9", str(len(chief[0]))])
        self.assertEqual(other[1], "6,7")

    def test_too_few_gpus_means_the_cpu(self):
        self.environment["CUDA_VISIBLE_DEVICES"] = "0"
        result = self.launch("print(json.dumps(os.environ['CUDA_VISIBLE_DEVICES']))")
        self.assertEqual(printed(result), ["", ""])
        self.assertIn("Pass -n 1 to train on GPUs", result.stderr)

    def test_hosts_number_workers_across_launchers(self):
        options = ["--hosts", "127.0.0.1:7000,127.0.0.1:7100", "--node-rank", "1"]
        result = self.launch("print(*me.addresses)", launch=None, options=options)
        addresses = "127.0.0.1:7000 127.0.0.1:7001 127.0.0.1:7100 127.0.0.1:7101"
        self.assertCountEqual(
            result.stdout.splitlines(), [f"[worker 2] {addresses}", f"[worker 3] {addresses}"]
        )

    @parameterized.parameters(
        ("run -n 0 s.py", "from 1 up, got '0'"),
        ("run -n 100000 s.py", "at most 1024"),
        ("check -n 100000 s.py", "at most 1024"),
        ("run -n 1 --hosts /dev/zero --node-rank 0 s.py", "/dev/zero is larger than 1 MiB"),
        ("run -n 2", "name the script"),
        ("run -n 2 missing.py", "'missing.py' is not a file"),
        ("run -n 2 python3 s.py", "leave out 'python3'"),
        ("run -n 2 --max-restarts -1 s.py", "from 0 up"),
        ("run -n 1 --hosts localhost:2222 s.py", "go together"),
        ("run -n 1 --hosts localhost:2222 --node-rank 1 s.py", "out of range"),
        ("run -n 2 --hosts localhost:2 s.py", "MPI's way to ask for 2 worker(s)"),
        ("run -n 2 -m", "-m takes a module's name"),
        ("run -n 2 -m s.py", "-m takes a module's name"),
        ("run -n 2 -m missing.train", "no module named 'missing'"),
        ("run -n 2 --transport collective --interactive 2 s.py", "which has 0 to 1"),
        ("run -n 2 --transport collective --profile s.py s.py", "needs a folder"),
        ("check -n 2", "tfdist check -n 2 train.py"),
        ("check -n 2 --tolerance nan s.py", "must be a positive number"),
        ("rnu", "invalid choice"),
    )
    def test_bad_command_line(self, line, message):
        (self.folder / "s.py").touch()
        result = self.finish(self.start([*TFDIST, *line.split()]))
        self.assertEqual(result.returncode, 2)
        self.assertIn(message, result.stderr)


class ResourcesTest(parameterized.TestCase):
    @parameterized.parameters(
        (2, [[0, 1], [2, 3, 4]], ["2", "3"]),
        (6, [[0, 1, 2, 3, 4]] * 6, ["1"] * 6),
        (1, [[0, 1, 2, 3, 4]], [None]),
    )
    def test_five_cores(self, count, cores, threads):
        allocations = resources.allocate(count, range(5), [], {})
        self.assertEqual([each.cores for each in allocations], cores)
        self.assertEqual([each.variables.get("OMP_NUM_THREADS") for each in allocations], threads)

    def test_every_worker_gets_equally_many_gpus(self):
        allocations = resources.allocate(2, [0], list("01234"), {})
        self.assertEqual([s.variables["CUDA_VISIBLE_DEVICES"] for s in allocations], ["0,1", "2,3"])

    @parameterized.parameters(("", []), ("-1", []), ("1, GPU-ab,-1,2", ["1", "GPU-ab"]))
    def test_visible_gpus(self, value, gpus):
        self.assertEqual(resources.visible_gpus({"CUDA_VISIBLE_DEVICES": value}), gpus)

    def test_gpus_that_the_driver_hides_are_left_out(self):
        def handle(index):
            if index == 1:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
            return index

        driver = {"nvmlInit": mock.DEFAULT, "nvmlShutdown": mock.DEFAULT}
        driver |= {"nvmlDeviceGetCount": lambda: 3, "nvmlDeviceGetHandleByIndex": handle}
        with mock.patch.multiple(pynvml, **driver, nvmlDeviceGetUUID="GPU-{}".format):
            self.assertEqual(resources.visible_gpus({}), ["GPU-0", "GPU-2"])


class HostsTest(parameterized.TestCase):
    @parameterized.parameters(
        b"a:1000\n[::1]:2000",
        b"\xef\xbb\xbf# hosts\r\n a:1000  # chief\r\n\r\n[::1]:2000\r\n",
        b"a:1000, [::1]:2000,\n",
    )
    def test_host_file(self, content):
        path = self.create_tempfile(content=content, mode="wb").full_path
        self.assertEqual(
            hosts.worker_addresses(path, 2), ["a:1000", "a:1001", "[::1]:2000", "[::1]:2001"]
        )

    @parameterized.parameters(
        (b"a:1000\nb slots=4\n", "line 2 .*'b slots=4' is MPI's.*b:2222.*-n 4"),
        (b"a:2,b:2\n", "'a:2' is MPI's.*a:2222.*-n 2"),
        (b"a:1000\nb\n", "line 2 .*'b' is malformed.*HOST:PORT"),
        (b"a:1000\na:1001\n", "'a:1001' is repeated.*takes 2 port"),
        (b"a:65535\n", "port 65536"),
        (b"# nothing\n", "is empty"),
        ("a:1000\n".encode("utf-16"), "must be UTF-8"),
    )
    def test_bad_host_file(self, content, message):
        path = self.create_tempfile(content=content, mode="wb").full_path
        with self.assertRaisesRegex(ValueError, message):
            hosts.worker_addresses(path, 2)

    @parameterized.named_parameters(
        ("a_long_word", "a" * 50_000, 1, "is malformed"),
        ("a_long_name", "a" * 50_000 + ":2222", 1, "longer than 253 characters"),
        ("a_long_number", "a:" + "1" * 50_000, 1, "is malformed"),
        ("long_gaps", ("a" * 250 + " " * 5000) * 150, 1, "is malformed"),
        ("a_large_file", "#\n" * 600_000, 1, "larger than 1 MiB"),
        ("many_workers", "a:2222\n" * 100_000, 1000, "line 17 .* more than 16384 workers"),
        ("much_text", "".join(f"{n:0>200}:2222\n" for n in range(900)), 1, "limits to 128 KiB"),
    )
    def test_an_oversized_host_file_is_refused_at_once(self, content, workers, message):
        path, start = self.create_tempfile(content=content).full_path, time.process_time()
        with self.assertRaisesRegex(ValueError, message) as caught:
            hosts.worker_addresses(path, workers)
        self.assertLess(time.process_time() - start, 1)
        self.assertLess(len(str(caught.exception)), 600)

    def test_missing_host_file(self):
        with self.assertRaisesRegex(ValueError, "'hosts.txt' is not a file"):
            hosts.worker_addresses("hosts.txt", 1)
