"""Finding the address and the interface by which the other machines of a job reach this one."""

import os
import socket
from ipaddress import ip_address

import psutil

from vacetune.distributed import launcher
from vacetune.errors import UserError


def own_address() -> str:
    """Returns the IP address at which the other ranks can reach this one. Every rank must call it.

    It is a loopback address only if all ranks are on this machine.
    """
    own, store = _address_towards(os.environ["MASTER_ADDR"]), launcher.store()
    store.set(f"address/{launcher.rank()}", own)
    if not ip_address(own).is_loopback:
        return own
    # On Debian, a machine's own name stands for 127.0.1.1. So the first machine looks for its way to another.
    others = store.multi_get([f"address/{rank}" for rank in range(launcher.world_size())])
    remote = next((each for each in map(bytes.decode, others) if not ip_address(each).is_loopback), None)
    return _address_towards(remote) if remote else own


def name_interface(address: str) -> None:
    """Points gloo at the network interface that has `address`, unless the user has named one.

    Otherwise gloo listens on whatever the machine's name resolves to.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    """Returns the local address from which this machine reaches `host`.

    It connects a UDP socket, which sends nothing but has the system choose the route.
    """
    try:
        # IPv4 comes first, as it does for gloo.
        family, *_, destination = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda each: each[0])
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(destination)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"{host} can't be reached ({error.strerror}). Check MASTER_ADDR and the network.") from None
