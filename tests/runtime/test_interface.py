import os
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from rpn_cli.runtime.distributed import use_reachable_interface
from rpn_cli.runtime.launch import LaunchInfo

MASTER_ADDRESS = "192.0.2.1"  # reserved for documentation. The socket is a mock, and nothing is sent.


@pytest.mark.parametrize(
    ("resolved_address", "user_interface", "expected"),
    [("127.0.1.1", None, "eth1"), (MASTER_ADDRESS, None, None), ("127.0.1.1", "ib0", "ib0")],
)
def test_the_master_node_gets_its_address_from_the_other_ranks(resolved_address, user_interface, expected, monkeypatch):
    store, routes = dist.HashStore(), []
    store.set("first-machine/1", MASTER_ADDRESS)
    probe = SimpleNamespace(connect=routes.append, getsockname=lambda: (routes[-1][0], 0))
    links = {"lo": "127.0.0.1", "docker0": "192.0.2.200", "eth1": MASTER_ADDRESS}
    monkeypatch.setattr(socket, "socket", lambda *_: nullcontext(probe))
    monkeypatch.setattr(socket, "gethostbyname", lambda _: resolved_address)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {n: [SimpleNamespace(address=a)] for n, a in links.items()})
    for name, value in {"MASTER_ADDR": "first", "MASTER_PORT": "1", "GLOO_SOCKET_IFNAME": user_interface}.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)

    with use_reachable_interface(store, LaunchInfo(rank=0, size=2)):
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    assert os.environ.get("GLOO_SOCKET_IFNAME") == user_interface
