"""Questions about this host's network, and the settings that confine MPI and NCCL."""

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

import psutil

PORT_RANGE = "TFDIST_PORT_RANGE"
LOOPBACK = "lo"


def network_id() -> str:
    """Returns text that is equal in two processes only if they share a loopback interface."""
    return _identity("/proc/self/ns/net")


def memory_id() -> str:
    """Returns text that is equal in two processes only if MPI can join them in shared memory."""
    spaces = (f"/proc/self/ns/{kind}" for kind in ("net", "ipc", "pid"))
    return f"{_identity(*spaces, '/dev/shm')} {os.geteuid()}"


def _identity(*paths: str) -> str:
    try:
        parts = [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    except OSError:
        parts = [socket.gethostname()]
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            parts.append(f"{status.st_dev}:{status.st_ino}")
    return " ".join(parts)


def interface_of(ip: str) -> str | None:
    """Returns the name of the interface that has this IP address, or None if this host has none."""
    wanted = parse_ip(ip)
    if wanted.is_loopback:
        return LOOPBACK
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and parse_ip(entry.address) == wanted:
                return name.partition(":")[0]  # The rest labels a second address.
    return None


def parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Reads an IP address as sockets report it, with a zone or as IPv4 inside IPv6."""
    address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def is_this_host(name: str) -> bool:
    """Whether a host's name or IP address leads to one of this host's interfaces."""
    try:
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return any(interface_of(str(entry[4][0])) for entry in found)


def port_range() -> tuple[int, int] | None:
    """Returns the first and the last port that the user allows MPI, or None for any."""
    if not (text := os.environ.get(PORT_RANGE, "").strip()):
        return None
    match = re.fullmatch(r"([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError(
            f"{PORT_RANGE} is {text[:80]!r}. Write FIRST-LAST, as in 40000-40015, with a port from "
            "1 to 65535 for each worker of a host."
        )
    return int(match[1]), int(match[2])


def mpich_settings(interface: str | None) -> dict[str, str]:
    """Returns the variables that keep MPICH on an interface, or with None in shared memory.

    MPICH is built on UCX, as the `mpich` extra's is, or on libfabric. The user's own settings win.
    """
    if interface is None:
        settings = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": LOOPBACK, "FI_SOCKETS_IFACE": LOOPBACK}
    else:
        settings = {
            # MPICH itself shares memory within a host. UCX would also try to between containers.
            "UCX_TLS": "^sm",
            "UCX_NET_DEVICES": interface,
            "UCX_TCP_BRIDGE_ENABLE": "y",
            # The default of 8 KiB costs a system call for each such piece of a large array.
            "UCX_TCP_TX_SEG_SIZE": "256K",
            "UCX_TCP_RX_SEG_SIZE": "256K",
            "FI_TCP_IFACE": interface,
            "FI_SOCKETS_IFACE": interface,
        }
        if ports := port_range():
            settings["UCX_TCP_PORT_RANGE"] = "{}-{}".format(*ports)
            settings["FI_TCP_PORT_LOW_RANGE"], settings["FI_TCP_PORT_HIGH_RANGE"] = map(str, ports)
    return {name: value for name, value in settings.items() if name not in os.environ}


def keep_nccl_on(interface: str) -> None:
    """Makes NCCL listen on one interface, unless the user or the site has chosen for it."""
    name = "NCCL_SOCKET_IFNAME"
    files = [os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"]
    for path in files if interface != LOOPBACK else ():
        with contextlib.suppress(OSError):
            text = Path(os.path.expanduser(path)).read_text(errors="replace")
            if re.search(f"^{name}=", text, re.MULTILINE):
                return
    os.environ.setdefault(name, f"={interface}")  # Without "=", it would be a prefix.
