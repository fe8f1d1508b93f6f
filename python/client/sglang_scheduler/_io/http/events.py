"""Splits a stream of server-sent events, in time that grows with its length alone."""


class EventSplitter:
    """Takes one response's bytes in any pieces, and gives each event's data once it is whole.

    Comments and the other fields are passed over. Whoever reads the response owns it.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._ended_in_return = False

    @property
    def held_bytes(self) -> int:
        """The size of the event that is still arriving."""
        return len(self._line) + len(self._data)

    def feed(self, piece: bytes) -> list[bytes]:
        if self._ended_in_return:  # A piece may end between the two bytes of a line's end.
            piece = piece.removeprefix(b"\n")
        self._ended_in_return = piece.endswith(b"\r")
        events = []
        for part in piece.splitlines(keepends=True):
            self._line += part
            if not part.endswith((b"\n", b"\r")):
                break
            line, self._line = self._line.rstrip(b"\r\n"), bytearray()
            if line.startswith(b"data:"):
                self._data += line[6 if line.startswith(b"data: ") else 5 :] + b"\n"
            elif not line and self._data:
                events.append(bytes(self._data[:-1]))
                self._data = bytearray()
        return events
