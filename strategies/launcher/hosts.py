"""The addresses that the launcher writes into `TF_CONFIG`."""

import os
import re
from pathlib import Path

from strategies.cluster.addresses import check_addresses, split_address
from strategies.cluster.ports import free_ports


def free_loopback_addresses(count: int) -> list[str]:
    """Returns addresses on this host whose ports were free a moment ago."""
    return [f"127.0.0.1:{port}" for port in free_ports(count, "127.0.0.1")]


def worker_addresses(hosts: str, workers_per_host: int) -> list[str]:
    """Returns every worker's address, given the value of --hosts: a list, or a file's path."""
    is_file = os.path.exists(hosts)
    if hosts.strip() and not is_file and ":" not in hosts:
        raise ValueError(
            f"--hosts {hosts!r} is not a file, and has no ports. "
            "Write HOST:PORT,HOST:PORT, or name a file with one HOST:PORT on each line."
        )
    source = f"the host file {hosts}" if is_file else "--hosts"
    addresses: list[str] = []
    for number, line in enumerate((_read(hosts) if is_file else hosts).splitlines(), start=1):
        for entry in re.findall(r"[^\s,]+", line.partition("#")[0]):
            try:
                host, port = split_address(entry)
            except ValueError as error:
                where = f"line {number} of {source}" if is_file else source
                raise ValueError(f"in {where}, {error}") from None
            addresses += (f"{host}:{port + slot}" for slot in range(workers_per_host))
    if not addresses:
        raise ValueError(f"{source} is empty. List every host as HOST:PORT.")
    try:
        check_addresses(addresses)
    except ValueError as error:
        raise ValueError(
            f"in {source}, {error} Each entry takes {workers_per_host} port(s) from its own up."
        ) from None
    return addresses


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot read the host file {path} ({error}). It must be UTF-8 text."
        ) from None
