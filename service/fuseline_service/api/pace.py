"""The deadline for a client that sends or reads too slowly."""

_MIB = 1 << 20


class Pace:
    """A client has `seconds` for each `step` bytes. Call `note` once in an `interval`, or more."""

    def __init__(self, seconds: float, step: int = _MIB) -> None:
        self.interval = seconds / 40
        self._seconds, self._step = seconds, step
        self._moved, self._waited = 0, 0.0

    def note(self, moved: int, waited: float) -> None:
        # Any longer wait means that the event loop was busy, which is not the client's fault.
        self._waited += min(waited, self.interval)
        self._moved += moved
        if self._moved >= self._step:
            self._moved, self._waited = 0, 0.0

    @property
    def too_slow(self) -> bool:
        return self._waited >= self._seconds
