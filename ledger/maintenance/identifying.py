"""Which of the values that an erased task shares could identify it, and which are boilerplate."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from blobstore import BlobStore, Digest
from ledger.errors import IntegrityError
from ledger.files.tree import EMPTY
from ledger.log.ids import TaskId
from ledger.values import token_ids

MOST_HOLDERS = 10
"""A value that more other tasks have, such as a system prompt, is common. It singles out none of them."""
_EXAMINED = 2**20
_SAYS_NOTHING = re.compile(rb'[\s"\[\]{}]*(null|true|false|[a-zA-Z0-9.]{0,2})[\s"\[\]{}]*')
_CALL_WITHOUT_ARGUMENTS = re.compile(rb'\{"type":"[\w.-]*","arguments":\{\}\}')


class SharedValues:
    """Counts, for each value of the erased tasks, how often each other task refers to it."""

    def __init__(self, blobs: BlobStore, tasks: int) -> None:
        """`tasks` is how many the ledger has."""
        self._blobs = blobs
        # Masked text and baggage name people, and one person can have many tasks.
        self._most_if_personal = max(MOST_HOLDERS, tasks // 2)
        self._limits: dict[Digest, int] = {}
        self._holders: dict[Digest, Counter[TaskId]] = {}
        self.common: list[Digest] = []

    async def add(self, task: TaskId, digest: Digest, role: str) -> None:
        if digest not in self._limits and digest != EMPTY:
            self._limits[digest] = limit = await self._limit(digest, role)
            if limit:
                self._holders[digest] = Counter()
        if (holders := self._holders.get(digest)) is not None:
            holders[task] += 1
            if len(holders) > self._limits[digest]:
                del self._holders[digest]
                self.common.append(digest)

    def identifying(self) -> Iterator[tuple[Digest, TaskId, int]]:
        for digest, holders in self._holders.items():
            yield from ((digest, task, count) for task, count in holders.items())

    async def _limit(self, digest: Digest, role: str) -> int:
        """Return how many tasks may have this value before it is common, or 0 if it says nothing of anyone."""
        with suppress(IntegrityError):  # What cannot be read may be anything.
            content = await self._blobs.read_range(digest, 0, _EXAMINED)
            if len(content) < 200 and (_SAYS_NOTHING.fullmatch(content) or _CALL_WITHOUT_ARGUMENTS.fullmatch(content)):
                return 0
            if role != "baggage" and not token_ids(content):
                return 0 if role == "metrics" else MOST_HOLDERS
        return self._most_if_personal
