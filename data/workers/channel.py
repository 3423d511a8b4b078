"""Messages and file descriptors between a worker and its parent."""

import os
import socket
import struct

_LENGTH = struct.Struct("Q")


class Channel:
    """One end of a socket pair. `multiprocessing`'s connection would raise SIGPIPE once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says

    def send(self, message: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(message)) + message, socket.MSG_NOSIGNAL)

    def receive(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def send_file(self, descriptor: int) -> None:
        socket.send_fds(self.socket, [b"f"], [descriptor])

    def receive_file(self) -> int:
        marker, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not marker:
            raise EOFError
        if not descriptors:
            raise OSError("This process has too many open files to take a batch from a worker. Raise `ulimit -n`.")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self.socket.recv(size, socket.MSG_WAITALL))
            except ConnectionError as error:
                raise EOFError from error
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)
