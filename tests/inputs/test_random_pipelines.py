"""Random tf.data pipelines give one device's batches, also after a resume on other workers.

TFDIST_TEST_PIPELINES sets how many are built.
"""

import json
import os

import pytest
import random_pipelines
from absl.testing import absltest

import jobs

COUNT = int(os.environ.get("TFDIST_TEST_PIPELINES", "8"))


class RandomPipelinesTest(absltest.TestCase):
    @pytest.mark.timeout(jobs.DEADLINE)
    def test_two_workers_start_and_three_resume(self):
        folder = self.create_tempdir().full_path
        random_pipelines.write_files(folder)
        for action, workers in (("start", 2), ("resume", 3)):
            job = jobs.launch(
                ["run", "-n", workers, random_pipelines.__file__, action, folder, 0, COUNT]
            )
            self.assertEqual(job.returncode, 0, job.stderr[-6000:])
            are_divided = json.loads(job.stdout.splitlines()[-1])
            self.assertGreater(sum(are_divided), COUNT // 4)
