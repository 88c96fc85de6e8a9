"""A network namespace for third-party programs."""

import ctypes
import fcntl
import socket
import struct
import sys
from contextlib import contextmanager

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@contextmanager
def only_loopback():
    """Cut this thread and all that it starts off the network, if it can. Yield whether it did."""
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            yield True
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0
