"""How calls and their answers cross the socket between the driver and a process."""

import struct

#: The number of the call, and the size of the pickle that follows.
HEADER = struct.Struct("!QQ")
#: The number of an empty message, by which a process shows that its event loop still runs.
HEARTBEAT = 0


def framed(number: int, pickled: bytes = b"") -> bytes:
    return HEADER.pack(number, len(pickled)) + pickled
