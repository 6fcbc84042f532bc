"""Selection of the network interface on which a rank listens for its peers."""

import fcntl
import ipaddress
import os
import socket
from contextlib import suppress

from ..errors import UserError
from .rendezvous import LOOPBACK_ADDRESS, Rendezvous

_LOOPBACK_INTERFACE = "lo"
_DISCARD_PORT = 9
# The ioctl that reads an interface's IPv4 address, and the layout of its `struct ifreq`.
_SIOCGIFADDR = 0x8915
_IFREQ_BYTES = 40
_IFREQ_ADDRESS_SLICE = slice(20, 24)


def choose_interface(rendezvous: Rendezvous) -> None:
    """Set `GLOO_SOCKET_IFNAME` where Gloo's default is unsuitable, unless the user has set it.

    By default, Gloo listens on the address that the hostname resolves to. On Debian that is a
    loopback address, which other hosts cannot reach. A single-host job listens only on loopback.
    """
    if rendezvous.local_size == rendezvous.size:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
        return

    local_address = _get_source_address(os.environ["MASTER_ADDR"])
    rendezvous.store.set(f"address/{rendezvous.rank}", local_address)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if not _is_loopback(_get_source_address(socket.gethostname())):
        return

    if _is_loopback(local_address):
        # MASTER_ADDR is this host, so use the route to another host.
        local_address = _get_source_address(_find_remote_address(rendezvous) or local_address)
    if _is_loopback(local_address):
        os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = _find_interface(local_address)


def _find_remote_address(rendezvous: Rendezvous) -> str | None:
    """Return the first address that a rank has published and that is not a loopback address."""
    for rank in range(rendezvous.size):
        address = rendezvous.store.get(f"address/{rank}").decode()
        if not _is_loopback(address):
            return address
    return None


def _get_source_address(host: str) -> str:
    """Return this host's address on the route to `host`, or the loopback address without one."""
    with suppress(OSError):
        address_infos = socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM)
        family, socket_type, _, _, destination = address_infos[0]
        with socket.socket(family, socket_type) as udp_socket:
            udp_socket.connect(destination)  # This selects a route, and sends no packet.
            return udp_socket.getsockname()[0]
    return LOOPBACK_ADDRESS


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _find_interface(address: str) -> str:
    """Return the name of the interface that has the IPv4 `address`."""
    with socket.socket() as ioctl_socket:
        for _, name in socket.if_nameindex():
            request = name.encode().ljust(_IFREQ_BYTES, b"\0")
            with suppress(OSError):  # The interface has no IPv4 address.
                response = fcntl.ioctl(ioctl_socket, _SIOCGIFADDR, request)
                if socket.inet_ntoa(response[_IFREQ_ADDRESS_SLICE]) == address:
                    return name
    raise UserError(
        f"The hostname {socket.gethostname()} resolves to a loopback address, which other hosts "
        f"cannot reach. Set GLOO_SOCKET_IFNAME to the interface that has the address {address}."
    )
