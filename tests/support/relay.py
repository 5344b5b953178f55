"""A cable that fails on purpose, between a client and real firmware."""

import contextlib
import os
import random
import select
import socket
import threading
import tty
from urllib.parse import urlparse


def noise(rate, seed):
    """Flips, drops or inserts one byte in every 1/rate."""
    chance = random.Random(seed)

    def damage(data):
        result = bytearray()
        for byte in data:
            if chance.random() >= rate:
                result.append(byte)
            else:
                flipped = [byte ^ 1 << chance.randrange(8)]
                result.extend(chance.choice([flipped, [], [chance.randrange(256), byte]]))
        return bytes(result)

    return damage


def by_frame(change):
    """Applies `change` to each whole frame, with its two zero bytes."""
    pending = b""

    def apply(data):
        nonlocal pending
        *frames, pending = (pending + data).split(b"\0")
        return b"".join(change(b"\0%b\0" % frame) for frame in frames if frame)

    return apply


class Relay:
    """`to_device` and `to_host` rewrite what passes, and may be replaced at any time."""

    def __init__(self, board_port, over):
        self.to_device = self.to_host = bytes
        if (url := urlparse(board_port)).scheme:
            line = socket.create_connection((url.hostname, url.port))
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._board = line.detach()
        else:  # what the board said before is lost
            self._board = os.open(board_port, os.O_RDWR | os.O_NOCTTY)
            tty.setraw(self._board)
        self._listener, self._host, self._open = None, None, []
        if over == "pty":
            self._open = list(os.openpty())
            tty.setraw(self._open[1])
            self._host, self.port = self._open[0], os.ttyname(self._open[1])
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.port = f"socket://127.0.0.1:{self._listener.getsockname()[1]}"
        self._unplugged = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def unplug(self):
        self._unplugged = True

    def wait(self):
        self._thread.join()

    def _serve(self):
        while not self._unplugged:
            ends = [end for end in (self._board, self._listener, self._host) if end is not None]
            for end in select.select(ends, [], [], 0.02)[0]:
                with contextlib.suppress(ConnectionError):
                    self._pass_on(end)
        for descriptor in (self._board, *self._open):
            os.close(descriptor)
        if self._listener:
            self._listener.close()

    def _pass_on(self, end):
        if end is self._listener:
            self._host = self._listener.accept()[0].detach()
            self._open.append(self._host)
        elif end == self._board:
            data = self.to_host(os.read(end, 4096))
            if self._host is not None:
                os.write(self._host, data)
        elif end == self._host:
            self._host = None  # stays so if the client has gone
            if data := os.read(end, 4096):
                self._host = end
                os.write(self._board, self.to_device(data))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unplug()
        self.wait()
