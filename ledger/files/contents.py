"""Writing and reading a node's files by name."""

import os
from collections.abc import Mapping
from typing import TypeVar

from blobstore import Digest
from ledger.errors import InvalidInputError
from ledger.files.paths import parse_path
from ledger.files.revisions import commit_unless_outdated, revealer
from ledger.files.secrets import FileMasker
from ledger.files.tree import Entry, Trees
from ledger.log.events import CallEvent
from ledger.tasks.base import PathName
from ledger.tasks.change import Change
from ledger.tasks.task import Task
from ledger.tasks.tree import NodeRef

Name = TypeVar("Name", bound=PathName)


def mask_files(change: Change, files: Mapping[Name, str | bytes | None]) -> dict[bytes, bytes | None]:
    """Check and mask files for `Trees.write_files`, leaving the originals for `change` to seal."""
    masker = FileMasker(change.task.storage.masker)
    stored = {
        masker.mask_path(parse_path(name)): None if content is None else masker.mask(_as_bytes(name, content))
        for name, content in files.items()
    }
    change.originals.update(masker.originals)
    return stored


def _as_bytes(name: PathName, content: object) -> bytes:
    if isinstance(content, bytes | bytearray):
        return bytes(content)
    if not isinstance(content, str):
        raise InvalidInputError(f"the content of {name!r} must be text, bytes or None, not {type(content).__name__}")
    try:
        return content.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"the content of {name!r} is not valid text: {error}") from error


async def commit_with_files(
    change: Change, files: Mapping[str, str | bytes | None], parent: NodeRef | None, *, once: bool
) -> None:
    """Commit `change`, whose last event adds a node, with the parent's files edited by `files`."""
    task, event, values = change.task, change.events[-1], change.blobs
    assert isinstance(event.body, CallEvent)
    contents = mask_files(change, files)
    async with task.ordering.take():
        while True:
            tree, node, trees = await task.tree(), await task.node(parent), Trees(task.storage.blobs)
            seen = tree.last
            event.body.parent = None if parent is None else node.id
            event.blobs["snapshot"] = await trees.write_files(node.snapshot, contents)
            change.blobs = [*values, *trees.new_blobs]
            if await commit_unless_outdated(change, seen, [node], once=once):
                return


async def save_file(task: Task, reference: NodeRef, name: PathName, content: str | bytes | None) -> None:
    async with task.ordering.take():
        while True:
            change, trees, tree = Change(task), Trees(task.storage.blobs), await task.tree()
            seen, before = tree.last, (node := tree.find(reference)).snapshot
            root = await trees.write_files(before, mask_files(change, {name: content}))
            change.blobs += trees.new_blobs
            change.update(node.id, snapshot=root)
            if root == before or await commit_unless_outdated(change, seen, [node]):
                return


async def find_file(task: Task, trees: Trees, root: Digest | None, name: PathName) -> tuple[bytes, Entry | None]:
    """The stored path and its file. A name that is masked already, as in a listing, finds its file too."""
    given = parse_path(name)
    path = FileMasker(task.storage.masker).mask_path(given)
    entry = await trees.find(root, path)
    if entry is None and path != given and (entry := await trees.find(root, given)):
        path = given
    return path, None if entry is None or entry.is_folder else entry


async def load_bytes(task: Task, reference: NodeRef, name: PathName) -> bytes | None:
    _, entry = await find_file(task, Trees(task.storage.blobs), (await task.node(reference)).snapshot, name)
    return await revealer(task)(await task.storage.blobs.get(entry.digest)) if entry else None


async def load_text(task: Task, reference: NodeRef, name: PathName) -> str | None:
    content = await load_bytes(task, reference, name)
    try:
        return None if content is None else content.decode()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name!r} is not UTF-8 text; read it with load_file_bytes") from error


async def list_files(task: Task, reference: NodeRef) -> list[str]:
    paths, reveal = await Trees(task.storage.blobs).files((await task.node(reference)).snapshot), revealer(task)
    return [os.fsdecode(await reveal(path)) for path in paths]
