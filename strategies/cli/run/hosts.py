"""The addresses that the launcher writes into `TF_CONFIG`."""

import json
import os
import re

from strategies.cluster.addresses import (
    MOST_TEXT_BYTES,
    brief,
    check_addresses,
    check_worker_count,
    split_address,
)

_MPI_ENTRY = re.compile(
    r"(?<![^ ,])(?P<host>[^ ,]{1,300}?)(:| (max[-_])?slots ?= ?)(?P<count>\d{1,9})(?![^ ,])"
)
# Linux's limit for one variable, less room for the rest of TF_CONFIG.
_MOST_ADDRESS_BYTES = (128 << 10) - 200
_MOST_SLOTS = 256  # A number up to this is far likelier a count than a port, which would need root.


def worker_addresses(hosts: str, workers_per_host: int) -> list[str]:
    """Returns every worker's address, given the value of --hosts: a list, or a file's path."""
    is_file = os.path.exists(hosts)
    if hosts.strip() and not is_file and ":" not in hosts and "=" not in hosts:
        raise ValueError(
            f"--hosts {brief(hosts)} is not a file, and has no ports. "
            "Write HOST:PORT,HOST:PORT, or name a file with one HOST:PORT on each line."
        )
    source = f"the host file {hosts}" if is_file else "--hosts"
    addresses: list[str] = []
    for number, line in enumerate((_read(hosts) if is_file else hosts).splitlines(), start=1):
        entries = " ".join(line.partition("#")[0].split())
        try:
            _refuse_slots(entries)
            for host, port in map(split_address, re.findall(r"[^\s,]+", entries)):
                check_worker_count(len(addresses) + workers_per_host, "the list")
                addresses += (f"{host}:{port + slot}" for slot in range(workers_per_host))
        except ValueError as error:
            where = f"line {number} of {source}" if is_file else source
            raise ValueError(f"in {where}, {error}") from None
    if not addresses:
        raise ValueError(f"{source} is empty. List every host as HOST:PORT.")
    if len(json.dumps(addresses)) > _MOST_ADDRESS_BYTES:
        raise ValueError(
            f"the addresses of these {len(addresses)} workers do not fit in TF_CONFIG, which Linux "
            "limits to 128 KiB. Use shorter names or IP addresses, or start the job with mpiexec."
        )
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
        with open(path, "rb") as file:
            data = file.read(MOST_TEXT_BYTES + 1)
        if len(data) > MOST_TEXT_BYTES:
            raise ValueError(
                f"the host file {path} is larger than {MOST_TEXT_BYTES >> 20} MiB. "
                "It should have one HOST:PORT on each line."
            )
        return data.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot read the host file {path} ({error}). It must be UTF-8 text."
        ) from None
