"""The manual's examples run, and its lists match the code."""

import doctest
import importlib
import inspect
import itertools
import re
import subprocess
import sys
from pathlib import Path

import tensorflow as tf
from absl.testing import parameterized

import jobs
import strategies
import tfdist_values
from forkserver import forked
from strategies.keras_support import hooks

ROOT = jobs.TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("strategies/**/*.py")}
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("strategies", "tfdist_values")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((page.stem, page) for page in PAGES if examples(page))
    def test_examples_run(self, page):
        """As a reader would paste them: in order, into a process with none of the tests' set-up."""
        script = Path(self.create_tempfile("pasted.py", "\n".join(examples(page))).full_path)
        result = subprocess.run(
            [sys.executable, *forked(script)],
            cwd=script.parent,
            capture_output=True,
            text=True,
            timeout=240,
        )
        self.assertEqual(result.returncode, 0, result.stderr)

    @parameterized.parameters(*WITH_DOCTESTS)
    def test_docstrings_run(self, name):
        usual = {"tf": tf, "strategies": strategies, "tfdist_values": tfdist_values}
        failed, tried = doctest.testmod(importlib.import_module(name), extraglobs=usual)
        self.assertEqual(failed, 0)
        self.assertGreater(tried, 0)

    @parameterized.named_parameters((page.stem, page) for page in PAGES)
    def test_links_lead_somewhere(self, page):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            self.assertTrue(target.exists(), path)
            if anchor:
                self.assertIn(anchor, anchors(target))

    def test_every_hook_is_listed(self):
        text = (ROOT / "docs/hooks.md").read_text()
        tables = [t for t in vars(hooks).values() if type(t) is tuple and type(t[0]) is hooks.Hook]
        for hook in itertools.chain(*tables):
            class_name = hook.owner.partition(":")[2]
            self.assertIn(f"`{class_name}.{hook.name}`" if class_name else f"`{hook.name}`", text)
        patched = {
            name
            for path, source in SOURCES.items()
            if "check" not in path.parts and path.stem != "checking"
            for pair in re.findall(
                r'Patch\([\w.]+, "(\w+)"|^    \([\w.]+, "(\w+)", "', source, re.M
            )
            for name in filter(None, pair)
        }
        self.assertGreater(len(patched), 25)
        self.assertEmpty([name for name in patched if not re.search(rf"[`.]{name}`", text)])

    def test_every_environment_variable_is_listed(self):
        listed = re.findall(r"`(TFDIST_\w+)`", (ROOT / "docs/settings.md").read_text())
        self.assertEqual(set(re.findall(r"TFDIST_\w+", "".join(SOURCES.values()))), set(listed))

    def test_every_public_name_is_listed_with_its_arguments_and_an_example(self):
        text = (ROOT / "docs/api.md").read_text()
        for package in (strategies, strategies.mpi, tfdist_values):
            for name in set(package.__all__) - {"mpi"}:
                self.assertIn(f"::: {package.__name__}.{name}\n", text)
                if name != "TPUStrategy":  # No example can run without a TPU.
                    self.assertIn(">>> ", getattr(package, name).__doc__, name)
        for name in set(strategies.__all__) - {"mpi"}:
            for argument in inspect.signature(value := getattr(strategies, name)).parameters:
                self.assertIn(f"  {argument}: ", value.__doc__, name)
