"""Reads, masks and encodes a large file in a second process, while the first one stores it.

Threads would not help, since both halves are Python code. Only drafts made by this module cross the
pipe: nothing from a file or a ledger is unpickled.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ledger.errors import FileSystemStateError, InvalidInputError
from ledger.formats.drafts import NodeDraft, TaskDraft, capture
from ledger.formats.reading import Reading
from ledger.formats.sources import Source
from ledger.values import Masker, MaskingRules

WORTH_A_PROCESS = 8 * 2**20


def is_worthwhile(source: Source, rules: MaskingRules) -> bool:
    """A rule that is a function cannot be sent to another process."""
    portable = not any(map(callable, rules.patterns.values()))
    return source.size >= WORTH_A_PROCESS and portable and (os.cpu_count() or 1) > 1


class WorkerReading:
    """Like `Reading`, but the nodes come with their values captured. Call `close` when done."""

    def __init__(self, source: Source, shared: dict[Any, Any], masking_key: bytes, rules: MaskingRules) -> None:
        self.format, self.bytes_read = "", 0
        self.warnings: list[str] = []
        self._shared = shared
        plain_rules = MaskingRules(dict(rules.patterns), list(rules.fields), rules.credentials, rules.personal)
        self._job = pickle.dumps((source, shared, masking_key, plain_rules))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # An interrupt is for this process to handle.
        )

    def __iter__(self) -> Iterator[list[NodeDraft]]:
        assert self._process.stdin and self._process.stdout
        with self._process.stdin as pipe:
            pipe.write(self._job)
        known: dict[int, TaskDraft] = {}
        while True:
            try:
                message = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError) as error:
                raise FileSystemStateError(
                    "the process that read the file stopped; import again to carry on"
                ) from error
            if isinstance(message, Exception):
                raise message
            if isinstance(message, dict):
                self._shared.update(message)
                return
            self.format, self.bytes_read, self.warnings, nodes = message
            # A run that goes on from the last batch stays the draft that the store has placed.
            for node in nodes:
                node.task = known.get(node.task.serial, node.task)
            known = {node.task.serial: node.task for node in nodes} or known
            yield nodes

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _messages(source: Source, shared: dict[Any, Any], masking_key: bytes, rules: MaskingRules) -> Iterator[object]:
    masker = Masker(masking_key, rules)
    try:
        reading = Reading(source.records(), source.stem, shared)
        for batch in reading:
            nodes = [replace(n, captured=capture(n, masker), arguments=None, result=None, context={}) for n in batch]
            masker.forget()  # A log seldom repeats its text, so the memory would buy nothing.
            yield reading.format, reading.bytes_read, reading.warnings, nodes
        yield reading.format, reading.bytes_read, reading.warnings, []
        yield shared
    except (InvalidInputError, OSError) as error:
        yield error


if __name__ == "__main__":
    with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb") as output:
        for each in _messages(*pickle.load(sys.stdin.buffer)):
            output.write(pickle.dumps(each))
            output.flush()
