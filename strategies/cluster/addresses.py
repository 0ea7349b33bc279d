"""Checks on workers' `host:port` addresses."""

import ipaddress
import re
import reprlib
from collections.abc import Sequence

MOST_WORKERS = 16384
MOST_TEXT_BYTES = 1 << 20  # Of a TF_CONFIG or a host file.
_LONGEST_HOST = 253  # The limit of DNS.
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+(?:%[\w.-]+)?\]|[\w.-]+):([0-9]{1,5})", re.ASCII)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 2


def brief(value: object) -> str:
    """Returns the repr of a user's value, cut to a length that suits a message."""
    return _SHORT.repr(value)


def check_worker_count(count: int, source: str) -> None:
    """Raises ValueError, before anything of that size is built, if a job cannot be so large."""
    if count > MOST_WORKERS:
        raise ValueError(f"{source} describes more than {MOST_WORKERS} workers, the most in a job.")


def split_address(address: object) -> tuple[str, int]:
    """Returns the host and the port, or raises ValueError."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if match is None:
        raise ValueError(
            f"the address {brief(address)} is malformed. Write HOST:PORT with no scheme or spaces, "
            "as in node1:2222, 192.0.2.1:2222 or [::1]:2222."
        )
    host, port = match[1], int(match[2])
    if len(host) > _LONGEST_HOST:
        raise ValueError(f"the host {brief(host)} is longer than {_LONGEST_HOST} characters.")
    if not 0 < port < 65536:
        raise ValueError(f"the address {address!r} has port {port}. Use a port from 1 to 65535.")
    return host, port


def check_addresses(addresses: Sequence[str]) -> None:
    """Raises ValueError unless the addresses are well formed and all different."""
    check_worker_count(len(addresses), "it")
    seen: dict[str, str] = {}
    for address in addresses:
        endpoint = canonical(address)
        if endpoint in seen:
            alias = "" if seen[endpoint] == address else f" (it is also {seen[endpoint]!r})"
            raise ValueError(
                f"the address {address!r} is repeated{alias}. "
                "Give each worker on a host its own port."
            )
        seen[endpoint] = address


def canonical(address: str) -> str:
    """Returns the same text for two spellings of one address."""
    return f"{_machine(address)}:{split_address(address)[1]}"


def is_loopback(address: str) -> bool:
    return _machine(address) == "localhost"


def _machine(address: str) -> str:
    """Names the host with every spelling of loopback alike. No look-up: one could stall."""
    host = split_address(address)[0].lower()
    try:
        return "localhost" if ipaddress.ip_address(host.strip("[]")).is_loopback else host
    except ValueError:
        return host
