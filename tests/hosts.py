"""Hosts for tests: network namespaces that are joined to each other and to nothing else."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import unittest
import uuid

_CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 2)"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    ip: str

    @property
    def prefix(self):
        """The start of a command that runs on this host."""
        return ["ip", "netns", "exec", self.name]

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=30)

    def listeners(self):
        """Returns each TCP or UDP listener, as `IP:PORT`, or `IP%DEVICE:PORT` if it has one."""
        return sorted(line.split()[4] for line in self.run("ss", "-Hlntu").stdout.splitlines())

    def can_connect(self, host, port):
        return self.run(sys.executable, "-Sc", _CONNECT, host.ip, str(port)).returncode == 0

    def admit_only(self, ports):
        """Acts as a firewall that drops every packet unless one of its ports is in a range."""
        rules = [[end, span, "table", "main"] for span in ports for end in ("sport", "dport")]
        for priority, rule in enumerate([*rules, ["ipproto", "tcp", "blackhole"]], start=100):
            ip("-n", self.name, "rule", "add", "priority", str(priority), *rule)


@contextlib.contextmanager
def network(count):
    """Yields hosts on one switch. Each also has a second interface, which leads nowhere."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise unittest.SkipTest("Network namespaces need root and iproute2")
    switch, *names = (f"tfdist-{uuid.uuid4().hex[:8]}" for _ in range(count + 1))
    # These addresses are set aside for documentation, and known only inside the namespaces.
    hosts = [Host(name, f"192.0.2.{number}") for number, name in enumerate(names, start=1)]
    with contextlib.ExitStack() as stack:
        try:
            for name in (switch, *names):
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        except subprocess.CalledProcessError as error:
            raise unittest.SkipTest(f"This system allows no namespaces: {error.stderr}") from None
        for number, host in enumerate(hosts):
            ip("-n", host.name, "link", "set", "lo", "up")
            for device, address in (("admin", "198.51.100.1"), ("cluster", host.ip)):
                port = f"{device}{number}"
                pair = ["type", "veth", "peer", port, "netns", switch]
                ip("-n", host.name, "link", "add", device, "up", *pair)
                ip("-n", host.name, "address", "add", f"{address}/24", "dev", device)
                joined = ["master", "switch"] if device == "cluster" else []
                ip("-n", switch, "link", "set", port, "up", *joined)
        yield hosts
