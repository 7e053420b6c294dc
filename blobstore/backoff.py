"""How long to wait between the attempts of an operation that keeps failing."""

from collections.abc import Iterator


def backoff(pause: float, longest: float) -> Iterator[float]:
    """Yield seconds to wait, without end: `pause` first, then twice as long each time, up to `longest`."""
    while True:
        yield pause
        pause = min(pause * 2, longest)
