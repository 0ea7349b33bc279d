"""Checks on workers' `host:port` addresses."""

import ipaddress
import re
from collections.abc import Sequence

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+(?:%[\w.-]+)?\]|[\w.-]+):([0-9]{1,5})", re.ASCII)


def split_address(address: object) -> tuple[str, int]:
    """Returns the host and the port, or raises ValueError."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if match is None:
        raise ValueError(
            f"the address {address!r} is malformed. Write HOST:PORT with no scheme or spaces, "
            "as in node1:2222, 192.0.2.1:2222 or [::1]:2222."
        )
    host, port = match[1], int(match[2])
    if not 0 < port < 65536:
        raise ValueError(f"the address {address!r} has port {port}. Use a port from 1 to 65535.")
    return host, port


def check_addresses(addresses: Sequence[str]) -> None:
    """Raises ValueError unless the addresses are well formed and all different."""
    seen: dict[tuple[str, int], str] = {}
    for address in addresses:
        endpoint = _machine(address), split_address(address)[1]
        if endpoint in seen:
            alias = "" if seen[endpoint] == address else f" (it is also {seen[endpoint]!r})"
            raise ValueError(
                f"the address {address!r} is repeated{alias}. "
                "Give each worker on a host its own port."
            )
        seen[endpoint] = address


def on_one_host(addresses: Sequence[str]) -> bool:
    return len(set(map(_machine, addresses))) == 1


def is_loopback(address: str) -> bool:
    return _machine(address) == "localhost"


def _machine(address: str) -> str:
    """Names the host with every spelling of loopback alike. No look-up: one could stall."""
    host = split_address(address)[0].lower()
    try:
        return "localhost" if ipaddress.ip_address(host.strip("[]")).is_loopback else host
    except ValueError:
        return host
