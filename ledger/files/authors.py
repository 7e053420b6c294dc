"""Who wrote each line of a node's files, and how a file got there."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ledger.errors import InvalidInputError, LimitError
from ledger.files.blame import Blamer
from ledger.files.contents import find_file
from ledger.files.lines import MAX_TEXT_BYTES, split_lines
from ledger.files.revisions import Revisions, cache_of, revealer
from ledger.files.tree import Trees
from ledger.log.events import Kind
from ledger.tasks.base import PathName
from ledger.tasks.task import Task
from ledger.tasks.tree import NodeRef, TaskTree, callers_of
from ledger.values import token_ids, unmask_bytes


@dataclass(slots=True)
class BlameLine:
    """One line, without its ending, and the node that introduced it."""

    line: int
    text: str
    node_id: str
    action: str
    agent: str | None
    model: str | None
    kind: Kind
    overlapped: bool
    """Other calls were running when the node's snapshot was taken, so one of them may have written the line."""


@dataclass(slots=True)
class FileVersion:
    """One change to a file, under the path that it had then."""

    path: str
    change: Literal["added", "modified", "renamed", "deleted"]
    node_id: str
    action: str
    agent: str | None
    model: str | None
    kind: Kind
    overlapped: bool


class _Author(NamedTuple):
    node_id: str
    action: str
    agent: str | None
    model: str | None
    kind: Kind
    overlapped: bool


class Authorship:
    """Blame and history for one node's files, with each revision traced to the node, agent and model behind it."""

    def __init__(self, task: Task, tree: TaskTree, reference: NodeRef) -> None:
        node = tree.find(reference)
        self._task, self._tree, self._label, self._root = task, tree, node.label, node.snapshot
        self._trees, self._revisions = Trees(task.storage.blobs), Revisions.of(tree)
        self._revision = self._revisions.latest[node.id]
        self._blamer = Blamer(self._trees, self._revisions.history, cache_of(task))
        self._reveal = revealer(task)
        self._authors: dict[int, _Author] = {}

    async def blame(self, name: PathName) -> list[BlameLine]:
        path, entry = await find_file(self._task, self._trees, self._root, name)
        if entry is None:
            raise InvalidInputError(f"{self._label} has no file {name!r}")
        if entry.size > MAX_TEXT_BYTES:
            raise LimitError(f"{name!r} is too large to blame: the limit is {MAX_TEXT_BYTES >> 20} MiB")
        if (lines := await self._lines(path)) is None:
            raise InvalidInputError(f"{name!r} is binary and has no lines; file_history lists its changes")
        return lines

    async def blame_all(self) -> dict[str, list[BlameLine]]:
        await self._blamer.expect_many_files(self._revision)
        return {
            os.fsdecode(await self._reveal(path)): lines
            for path, entry in (await self._trees.files(self._root)).items()
            if entry.size <= MAX_TEXT_BYTES and (lines := await self._lines(path)) is not None
        }

    async def _lines(self, path: bytes) -> list[BlameLine] | None:
        if (blamed := await self._blamer.blame(self._revision, path)) is None:
            return None
        await self._learn_authors(revision for _, revision in blamed)
        lines: list[BlameLine] = []
        for stored, revision in blamed:
            for line in await self._unmasked_lines(stored) if b"[masked:" in stored else (stored,):
                text = line.removesuffix(b"\n").removesuffix(b"\r").decode(errors="replace")
                lines.append(BlameLine(len(lines) + 1, text, *self._authors[revision]))
        return lines

    async def versions(self, name: PathName) -> list[FileVersion]:
        path, _ = await find_file(self._task, self._trees, self._root, name)
        last, deletion = await self._blamer.last_seen(self._revision, path)
        changes = [] if last is None else await self._blamer.changes(last, path)
        await self._learn_authors([*(version.revision for version in changes), *filter(None, [deletion])])
        found = []
        for revision, then, _, sources in changes:
            is_in_place = any(before == then for _, before in sources)
            change: Literal["added", "modified", "renamed"] = (
                "modified" if is_in_place else "renamed" if sources else "added"
            )
            found.append(FileVersion(os.fsdecode(await self._reveal(then)), change, *self._authors[revision]))
        if deletion:
            found.append(FileVersion(os.fsdecode(await self._reveal(path)), "deleted", *self._authors[deletion]))
        return found

    async def _unmasked_lines(self, stored: bytes) -> list[bytes]:
        """One token can stand for many lines, as a private key's does. A masked view keeps their count."""
        shown, originals = split_lines(await self._reveal(stored)), await self._task.originals()
        if not token_ids(stored) <= originals.keys():
            return shown
        return shown + shown[-1:] * (len(split_lines(unmask_bytes(stored, originals))) - len(shown))

    async def _learn_authors(self, revisions: Iterable[int]) -> None:
        nodes = {number: self._revisions.nodes[number] for number in set(revisions) - self._authors.keys()}
        # A tool that names no model takes the model of the nearest call around it.
        around = {number: [node, *callers_of(node, self._tree.by_id)] for number, node in nodes.items()}
        contexts = {node.blobs["context"] for chain in around.values() for node in chain if "context" in node.blobs}
        labels = {label for node in nodes.values() for label in (node.call.name, node.call.agent) if label}
        values = await self._task.values(contexts, labels=labels)
        texts = {label: values.text(label) for label in labels}
        models = {
            digest: str(context["model"])
            for digest in contexts
            if isinstance(context := values.get(digest), Mapping) and context.get("model")
        }
        for number, node in nodes.items():
            call = node.call
            named = [models[digest] for outer in around[number] if (digest := outer.blobs.get("context")) in models]
            agent, model = texts[call.agent] if call.agent else None, named[0] if named else None
            self._authors[number] = _Author(node.label, texts[call.name], agent, model, call.kind, bool(call.in_flight))
