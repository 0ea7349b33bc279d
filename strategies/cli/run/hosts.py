"""The addresses that the launcher writes into `TF_CONFIG`."""

import os
import re
from pathlib import Path

from strategies.cluster.addresses import check_addresses, split_address
from strategies.cluster.ports import free_ports

_MPI_ENTRY = re.compile(r"(?P<host>[^\s,]+?)(:|\s+(max[-_])?slots\s*=\s*)(?P<count>\d+)(?![^\s,])")
_MOST_SLOTS = 256  # A number up to this is far likelier a count than a port, which would need root.


def free_loopback_addresses(count: int) -> list[str]:
    """Returns addresses on this host whose ports were free a moment ago."""
    return [f"127.0.0.1:{port}" for port in free_ports(count, "127.0.0.1")]


def worker_addresses(hosts: str, workers_per_host: int) -> list[str]:
    """Returns every worker's address, given the value of --hosts: a list, or a file's path."""
    is_file = os.path.exists(hosts)
    if hosts.strip() and not is_file and ":" not in hosts and "=" not in hosts:
        raise ValueError(
            f"--hosts {hosts!r} is not a file, and has no ports. "
            "Write HOST:PORT,HOST:PORT, or name a file with one HOST:PORT on each line."
        )
    source = f"the host file {hosts}" if is_file else "--hosts"
    addresses: list[str] = []
    for number, line in enumerate((_read(hosts) if is_file else hosts).splitlines(), start=1):
        entries = line.partition("#")[0]
        try:
            _refuse_slots(entries)
            for host, port in map(split_address, re.findall(r"[^\s,]+", entries)):
                addresses += (f"{host}:{port + slot}" for slot in range(workers_per_host))
        except ValueError as error:
            where = f"line {number} of {source}" if is_file else source
            raise ValueError(f"in {where}, {error}") from None
    if not addresses:
        raise ValueError(f"{source} is empty. List every host as HOST:PORT.")
    try:
        check_addresses(addresses)
    except ValueError as error:
        raise ValueError(
            f"in {source}, {error} Each entry takes {workers_per_host} port(s) from its own up."
        ) from None
    return addresses


def _refuse_slots(entries: str) -> None:
    """MPI's host lists count a host's workers, and give no port."""
    for match in _MPI_ENTRY.finditer(entries):
        host, count = match["host"], int(match["count"])
        if "slots" in match[0] or 0 < count <= _MOST_SLOTS:
            raise ValueError(
                f"{match[0]!r} is MPI's way to ask for {count} worker(s), but here each host needs "
                f"a free port above {_MOST_SLOTS}. Write HOST:PORT, as in {host}:2222, and pass "
                f"-n {count} and --node-rank on every host. Or give this list to mpiexec."
            )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot read the host file {path} ({error}). It must be UTF-8 text."
        ) from None
