"""The manual's examples run, and its lists match the code."""

import re
import signal

from absl.testing import parameterized

import jobs
import strategies
import tfdist_values
from strategies.keras_support import hooks

ROOT = jobs.TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((page.stem, page) for page in PAGES if examples(page))
    def test_examples_run(self, page):
        # `stop_requested` keeps the signal for good.
        self.addCleanup(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        script = self.create_tempfile("examples.py", "\n".join(examples(page))).full_path
        exec(compile("\n".join(examples(page)), script, "exec"), {"__name__": "examples"})

    @parameterized.named_parameters((page.stem, page) for page in PAGES)
    def test_links_lead_somewhere(self, page):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            self.assertTrue(target.exists(), path)
            if anchor:
                self.assertIn(anchor, anchors(target))

    def test_every_hook_is_listed(self):
        text = (ROOT / "docs/keras.md").read_text()
        for hook in hooks.HOOKS:
            class_name = hook.owner.partition(":")[2]
            self.assertIn(f"`{class_name}.{hook.name}`" if class_name else f"`{hook.name}`", text)

    def test_every_public_name_is_listed(self):
        text = (ROOT / "docs/api.md").read_text()
        for package in (strategies, strategies.mpi, tfdist_values):
            for name in package.__all__:
                self.assertRegex(text, rf"`(strategies\.)?{name}\b")
