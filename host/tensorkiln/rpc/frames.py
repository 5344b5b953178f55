"""Encodes messages as frames for the serial line, and parses the bytes that come back."""

import enum
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from cobs import cobs

PROTOCOL_VERSION = 1
_HEADER = struct.Struct("<BIBB")
_MAX_FRAME_BYTES = 4096  # with no zero byte by then, it is not a frame
_NOT_TEXT = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f\x7f\ufffd]")


class Kind(enum.IntEnum):
    OPEN = 0x01
    CALL = 0x02
    REPLY = 0x81
    BUSY = 0x82
    DAMAGED = 0x83
    NO_SESSION = 0x84
    BOOT = 0x85
    FAULT = 0x86


@dataclass(frozen=True)
class Message:
    kind: int
    sequence: int = 0
    code: int = 0
    words: tuple[int, ...] = ()
    data: bytes = b""

    def encode(self) -> bytes:
        header = _HEADER.pack(self.kind, self.sequence, self.code, len(self.words))
        body = header + struct.pack(f"<{len(self.words)}I", *self.words) + self.data
        return b"\0%b\0" % cobs.encode(body + struct.pack("<I", zlib.crc32(body)))


class Garbage(bytes):
    """Bytes that are neither a message nor text."""


class Parser:
    """Splits a stream at its zero bytes into messages, console text and garbage."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> Iterator[Message | str | Garbage]:
        *pieces, self._pending = (self._pending + data).split(b"\0")
        yield from map(_classify, filter(None, pieces))
        if len(self._pending) > _MAX_FRAME_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[Message | str | Garbage]:
        """What has come since the last zero byte, when no more is expected."""
        piece, self._pending = self._pending, b""
        if piece:
            yield _classify(piece)


def _classify(piece: bytes) -> Message | str | Garbage:
    try:
        frame = cobs.decode(piece)
        body, (crc,) = frame[:-4], struct.unpack("<I", frame[-4:])
        kind, sequence, code, count = _HEADER.unpack_from(body)
        if crc == zlib.crc32(body):
            words = struct.unpack_from(f"<{count}I", body, _HEADER.size)
            return Message(kind, sequence, code, words, body[_HEADER.size + 4 * count :])
    except (cobs.DecodeError, struct.error):
        pass
    text = piece.decode(errors="replace")
    return Garbage(piece) if _NOT_TEXT.search(text) else text
