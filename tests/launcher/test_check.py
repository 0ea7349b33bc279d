"""`tfdist check` on a real script, and its reasoning on records that are written out here."""

import dataclasses
from pathlib import Path

import numpy as np
from absl.testing import parameterized
from launcher_harness import TFDIST, LauncherTestCase

from strategies.cli.check import comparison
from strategies.cli.check.records import Records, Update

SCRIPT = str(Path(__file__).with_name("checked_script.py"))
STEP = Update(["kernel", "bias"], [np.array([3.0, 4.0]), np.array([1.0])], [2.0, 0.0], 0.1)
ALONE = Records([STEP, STEP], rows=8, checksum=5.0)


def step(**changes):
    return dataclasses.replace(STEP, **changes)


class CheckTest(LauncherTestCase):
    def check(self, *arguments):
        process = self.start([*TFDIST, "check", "-n", "2", *arguments], text=True)
        out, err = process.communicate(timeout=240)
        self.assertEmpty(self.survivors())
        return process.returncode, out + err

    def test_fit_with_batch_norm_and_dropout_is_the_same(self):
        code, said = self.check(SCRIPT, "fit", "noise", "scaled_batch")
        self.assertEqual(code, 0, said)
        self.assertIn("SAME: 3 step(s) on 2 replicas", said)
        self.assertRegex(said, r"number of replicas at \S+checked_script.py:\d+, and multiplies")

    def test_a_loop_that_takes_each_replicas_mean(self):
        code, said = self.check(SCRIPT, "mean")
        self.assertEqual(code, 1, said)
        self.assertRegex(said, "in step 1, the gradient of '.*dense/kernel' is off by 100%")
        self.assertRegex(said, "2 times too large.*tf.reduce_mean")

    @parameterized.parameters(("", "no Keras optimizer took a step"), ("1 / 0", "ZeroDivision"))
    def test_a_script_that_does_not_train(self, source, message):
        (self.folder / "script.py").write_text(source)
        code, said = self.check("script.py")
        self.assertEqual(code, 2, said)
        self.assertRegex(said, f"(?s)CANNOT TELL.*{message}")


class ComparisonTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"updates": [step(gradients=[g / 2 for g in STEP.gradients])]}, "50%", "too small"),
        ({"updates": [step(rate=0.2)]}, "learning rate is 0.2", "scales its learning rate"),
        ({"updates": [step(rate=0.2)], "has_local_batch_norm": True}, "rate", "sync_batch_norm"),
        ({"updates": [STEP]}, "ends after 1 step", "the length of the data"),
        ({"updates": [step(gradients=[np.ones(3)], norms=[1])]}, "other variables", "the model"),
        ({"updates": [STEP, step(gradients=[np.zeros(2), np.ones(1)])]}, "step 2", "short batch"),
        ({"updates": [step(gradients=[np.ones(2), np.ones(1)])], "rows": 16}, "kernel", "16 rows"),
        ({"updates": [step(gradients=[np.array([3, 4]), np.array([np.nan])])]}, "bias", "penalty"),
    )
    def test_causes(self, changes, what, why):
        together = dataclasses.replace(ALONE, replicas=2, **changes)
        difference = comparison.first_difference(ALONE, together, 1e-3)
        self.assertIn(what, difference.text)
        cause = comparison.certain_cause(ALONE, together, difference)
        self.assertIn(why, cause or comparison.likely_cause(ALONE, together, difference))

    def test_batches_that_follow_a_converted_count_cannot_be_compared(self):
        together = dataclasses.replace(ALONE, replicas=2, rows=16)
        self.assertIsNone(comparison.batch_follows_count(ALONE, together))
        alone = dataclasses.replace(ALONE, reads_count_at=" at train.py:3")
        self.assertRegex(comparison.batch_follows_count(alone, together), "16 rows.*train.py:3")

    def test_rounding_is_no_difference(self):
        rounded = step(gradients=[g * (1 + 1e-6) for g in STEP.gradients])
        self.assertIsNone(comparison.first_difference(ALONE, Records([rounded] * 2), 1e-3))
