"""`TF_CONFIG` as people and cluster managers write it, and cluster resolvers."""

import json
import os
import time
from pathlib import Path

import tensorflow as tf
import yaml
from absl.testing import parameterized

from strategies.cluster.discovery import discover
from strategies.cluster.membership import Membership

resolvers = tf.distribute.cluster_resolver
PAIR = {"worker": ["a:1", "b:1"]}


def config(cluster=PAIR, kind="worker", index=0, **more):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}, **more})


def read(text):
    return discover(environ={"TF_CONFIG": text})


FAULTS = (
    (config().replace('"', "'"), "double quotes, not single"),
    (config().replace('"', ""), "shell removed them"),
    (config()[:-1], "not valid JSON"),
    (json.dumps(config()), "must be a JSON object"),
    (config().replace("cluster", "clusters"), 'unknown key "clusters". Did you mean "cluster"'),
    (config().replace("index", "Index"), 'Did you mean "index"'),
    (config({"workers": ["a:1"]}), 'Did you mean "worker"'),
    (config(kind="wroker"), 'Did you mean "worker"'),
    (config(kind="chief"), "lists no such task"),
    (json.dumps({"cluster": PAIR}), '"task" is missing'),
    (json.dumps({"task": {"type": "worker", "index": 1}}), '"cluster" is missing'),
    (json.dumps({"cluster": PAIR, "task": {"type": "worker"}}), 'has no "index"'),
    (json.dumps({"cluster": PAIR, "task": {"index": 0}}), 'has no "type"'),
    (config(index=2), "2 is out of range.* 0 to 1"),
    (config(index=-1), "out of range"),
    (config(index="$RANK"), "whole number"),
    (config(index=True), "whole number"),
    (config(index=0.5), "whole number"),
    (config({"worker": "a:1,b:1"}), "must be a list"),
    (config({"chief": ["a:1"], "worker": ["A:1"]}), "repeated"),
    (config({"worker": ["localhost:1", "127.0.0.1:1"]}), "repeated"),
    (config({"worker": ["a", "b"]}), "'a' is malformed"),
    (config({"worker": ["grpc://a:1"]}), "no scheme"),
    (config({"worker": ["a:0"]}), "port from 1"),
    (config({**PAIR, "ps": ["c:1"]}), "parameter servers"),
    (config({"chief": ["c:1"], "master": ["d:1"], **PAIR}), "Keep one"),
    (config(rpc_layer="http"), 'only "grpc"'),
    (config().replace("cluster", "sparseCluster"), "enableDynamicWorker"),
    ('{"cluster": {"worker": ["a:1"], "worker": ["b:1"]}}', '"worker" is repeated'),
)


class TfConfigTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("deep", lambda: "[" * 100_000, "nested too deeply"),
        ("deep_task", lambda: config(kind=0).replace("0", "[" * 400 + "]" * 400, 1), "is unknown"),
        ("long", lambda: config(job="a" * 2**20), "longer than 1 MiB"),
        ("long_key", lambda: config(**{"a" * 500_000: 1}), "unknown key"),
        ("many_keys", lambda: config(**{str(n): 1 for n in range(50_000)}), "unknown key"),
        ("long_name", lambda: config({"worker": ["a" * 50_000 + ":1"]}), "longer than 253"),
        ("many_workers", lambda: config({"worker": ["a:1"] * 20_000}), "more than 16384 workers"),
    )
    def test_an_oversized_one_is_refused_at_once(self, make, message):
        text, start = make(), time.process_time()
        with self.assertRaisesRegex(ValueError, f"^Cannot use TF_CONFIG: .*{message}") as caught:
            read(text)
        self.assertLess(time.process_time() - start, 1)
        self.assertLess(len(str(caught.exception)), 600)

    @parameterized.parameters("", " \n", "{}", '{"environment": "cloud"}')
    def test_no_cluster(self, text):
        self.assertEqual(read(text), Membership())

    @parameterized.parameters(1, "1", " 1")
    def test_workers_only_as_ray_writes_it(self, index):
        found = read(config({"worker": ["[::1]:1", "127.0.0.1:2"]}, index=index))
        self.assertEqual((found.index, found.size, found.transport), (1, 2, "either"))

    @parameterized.parameters("chief", "master")
    def test_kubeflow_job(self, leader):
        cluster = {"evaluator": ["e:1"], **PAIR, leader: ["b:2"], "ps": []}
        found = read(config(cluster, index=1, environment="cloud", rpc_layer="grpc"))
        expected = Membership(
            index=2,
            size=3,
            transport="either",
            addresses=("b:2", "a:1", "b:1"),
            source="TF_CONFIG",
            jobs={"evaluator": ("e:1",), "worker": ("a:1", "b:1"), leader: ("b:2",)},
            task_type="worker",
            task_id=1,
        )
        self.assertEqual(found, expected)
        self.assertEqual(read(config(cluster, leader)).index, 0)

    def test_example_manifest_describes_a_usable_cluster(self):
        manifest = Path(__file__).resolve().parents[2] / "examples" / "tfjob.yaml"
        job, policy = yaml.safe_load_all(manifest.read_text())
        cluster = {}
        for kind, spec in job["spec"]["tfReplicaSpecs"].items():
            cluster[kind.lower()] = [f"{kind}-{i}.svc:2222" for i in range(spec["replicas"])]
            labels = spec["template"]["metadata"]["labels"]
            self.assertEqual(labels, policy["spec"]["podSelector"]["matchLabels"])
        found = read(config(cluster, index=1, environment="cloud"))
        self.assertEqual((found.index, found.size), (2, 3))

    @parameterized.parameters([PAIR], [{**PAIR, "evaluator": ["e:1"]}])
    def test_evaluator_is_alone_whether_listed_or_not(self, cluster):
        found = read(config(cluster, "evaluator"))
        self.assertEqual((found.size, found.transport, found.task_type), (1, "local", "evaluator"))

    @parameterized.parameters(*FAULTS)
    def test_fault(self, text, message):
        with self.assertRaisesRegex(ValueError, f"TF_CONFIG.*{message}"):
            read(text)


class ResolverTest(parameterized.TestCase):
    def set_tf_config(self, text):
        os.environ["TF_CONFIG"] = text
        self.addCleanup(os.environ.pop, "TF_CONFIG")

    def test_resolver_comes_before_tf_config(self):
        self.set_tf_config("not even JSON")
        spec = tf.train.ClusterSpec(PAIR)
        found = discover(resolvers.SimpleClusterResolver(spec, task_type="worker", task_id=1))
        self.assertEqual((found.index, found.addresses), (1, ("a:1", "b:1")))
        self.assertEqual(found.source, "the cluster resolver")

    def test_resolver_without_a_task(self):
        with self.assertRaisesRegex(ValueError, "cluster resolver.*task_type and task_id"):
            discover(resolvers.SimpleClusterResolver(tf.train.ClusterSpec(PAIR)))

    def test_not_a_resolver(self):
        with self.assertRaisesRegex(TypeError, "must be a .*ClusterResolver"):
            discover(["CPU:0"])

    @parameterized.parameters(*FAULTS)
    def test_tf_config_resolver_gets_the_same_checks(self, text, message):
        self.set_tf_config(text)
        with self.assertRaisesRegex(ValueError, f"TF_CONFIG.*{message}"):
            discover(resolvers.TFConfigClusterResolver())

    def test_tf_config_resolver_may_supply_the_task(self):
        self.set_tf_config(json.dumps({"cluster": PAIR}))
        self.assertEqual(discover(resolvers.TFConfigClusterResolver("worker", 1)).index, 1)

    def test_tf_config_resolver_with_blank_text(self):
        self.set_tf_config(" ")
        self.assertEqual(discover(resolvers.TFConfigClusterResolver()), Membership())
