"""Proof checks and file patches for the audit site. Nothing here checks a scope: `ScopedView` has done that."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from blobstore import Digest
from ledger.errors import IntegrityError
from ledger.files.patch import file_changes, patch
from ledger.files.tree import Trees
from ledger.log.events import decode_event
from ledger.log.log import Log
from ledger.log.signed_notes import open_proof
from ledger.store.storage import Storage
from ledger.tasks.tree import Node
from ledger.values import unmask_bytes

_PROVED_EVENTS = 16
_LARGEST_DIFFED = 2**20


@dataclass(frozen=True)
class ProofCheck:
    checked: int
    """How many of the node's events were checked: the one that added it, and the newest."""
    problem: str | None = None


async def check_proofs(log: Log, node: Node) -> ProofCheck:
    """Prove that the node's events, as they were loaded, are in the log that the ledger's key signed."""
    events = dict([node.added, *node.changes[-_PROVED_EVENTS:]])
    keys = await log.read(lambda _: [declared.key for declared in log.state.keys])
    for index, event in events.items():
        try:
            if decode_event(open_proof(await log.prove(index), keys)) != event:
                return ProofCheck(len(events), f"event {index} is not the one that was signed")
        except IntegrityError:
            return ProofCheck(len(events), f"event {index} cannot be proved to be in the signed log")
    return ProofCheck(len(events))


class FilePatch(NamedTuple):
    change: str
    path: str
    old_path: str
    text: str | None
    """Its section of a git patch. None for a file that is too large to show."""


async def file_patches(
    storage: Storage, old: Digest | None, new: Digest | None, start: int, count: int
) -> tuple[list[FilePatch], int]:
    """Return some of the masked changes between two snapshots, which may be of two tasks, and how many there are."""

    async def as_stored(content: bytes) -> bytes:
        return unmask_bytes(content, None)

    def name(path: bytes) -> str:
        return os.fsdecode(unmask_bytes(path, None))

    trees = Trees(storage.blobs)
    changes = await file_changes(trees, old, new)
    shown = changes[start : start + count]
    small = [each for each in shown if all(side.size <= _LARGEST_DIFFED for side in (each.old, each.new) if side)]
    texts = dict(zip(small, [section async for section in patch(trees, small, as_stored)], strict=True))
    patches = [FilePatch(each.kind, name(each.new_path), name(each.old_path), texts.get(each)) for each in shown]
    return patches, len(changes)
