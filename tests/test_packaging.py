"""The wheel holds what users need, and Bazel's targets leave no file out."""

import collections
import email
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from absl.testing import absltest, parameterized
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("strategies", "tfdist_values")


def matching(*patterns):
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return {path.relative_to(ROOT).as_posix() for path in paths}


def bazel_targets():
    """Evaluates BUILD, whose Starlark is also Python, and returns its targets by rule."""
    targets = collections.defaultdict(list)

    def rule(kind):
        return lambda *_, **attributes: targets[kind].append(attributes)

    def glob(include, exclude=(), allow_empty=False):
        files = matching(*include) - matching(*exclude)
        assert files or allow_empty, f"Bazel refuses the empty glob {include}"
        return sorted(files)

    kinds = ("load", "package", "licenses", "exports_files", "py_library", "py_binary", "py_test")
    exec((ROOT / "BUILD").read_text(), {"glob": glob, **{kind: rule(kind) for kind in kinds}})
    return targets


class BazelTest(parameterized.TestCase):
    @parameterized.parameters("py_library", "py_test")
    def test_every_file_is_in_a_target(self, kind):
        folders = (*PACKAGES, "tests", "examples", "benchmarks")
        everything = matching(*(f"{folder}/**/*.py" for folder in folders))
        tests = matching("tests/**/test_*.py")
        wanted = tests if kind == "py_test" else everything - tests
        covered = {file for target in bazel_targets()[kind] for file in target["srcs"]}
        self.assertNotEmpty(wanted)
        self.assertEmpty(wanted - covered)

    def test_names_are_unique_and_references_exist(self):
        by_kind = bazel_targets()
        targets = by_kind["py_library"] + by_kind["py_binary"] + by_kind["py_test"]
        labels = [f":{target['name']}" for target in targets]
        self.assertLen(set(labels), len(labels))
        for target in targets:
            self.assertContainsSubset(target.get("deps", []), labels)
            files = target["srcs"] + target.get("data", [])
            self.assertEmpty([file for file in files if not (ROOT / file).exists()])


class WheelTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = Path(cls.enter_context(tempfile.TemporaryDirectory()))
        source, cls.unpacked = folder / "source", folder / "unpacked"
        for package in PACKAGES:
            shutil.copytree(ROOT / package, source / package)
        for name in matching("pyproject.toml", "setup.py", "LICENSE", "README.md"):
            shutil.copy(ROOT / name, source)
        # With no flag, `build` makes the wheel from the sdist, which tests both.
        command = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, source]
        subprocess.run(command, check=True, timeout=120)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            cls.files = set(wheel.namelist())
            wheel.extractall(cls.unpacked)
        cls.info = next(cls.unpacked.glob("*.dist-info"))

    def test_holds_both_typed_packages_and_nothing_else(self):
        wanted = matching(*(f"{package}/**/*.py" for package in PACKAGES))
        wanted |= {f"{package}/py.typed" for package in PACKAGES}
        self.assertEqual({file for file in self.files if ".dist-info/" not in file}, wanted)

    def test_requirements(self):
        metadata = email.message_from_string((self.info / "METADATA").read_text())
        requirements = map(Requirement, metadata.get_all("Requires-Dist"))
        always = [requirement.name for requirement in requirements if not requirement.marker]
        plumbing = ["cloudpickle", "filelock", "nvidia-ml-py", "psutil", "wrapt"]
        self.assertCountEqual(always, ["tensorflow", "numpy", "absl-py", *plumbing])
        extras = metadata.get_all("Provides-Extra")
        self.assertCountEqual(extras, ["mpi", "mpich", "examples", "dev"])

    def test_command_launches_workers_without_importing_tensorflow(self):
        script = (
            "import sys; from importlib.metadata import entry_points; "
            "sys.modules['tensorflow'] = sys.modules['numpy'] = None; "
            "sys.exit(entry_points(group='console_scripts')['tfdist'].load()())"
        )
        (self.unpacked / "hello.py").write_text("print('hello')")
        result = subprocess.run(
            [sys.executable, "-c", script, "run", "-n", "2", "hello.py"],
            cwd=self.unpacked,
            env={**os.environ, "PYTHONPATH": ""},
            capture_output=True,
            text=True,
            timeout=60,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertCountEqual(result.stdout.splitlines(), ["hello", "[worker 1] hello"])
