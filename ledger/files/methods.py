"""A node's files: saving and loading them, and snapshots, restores, diffs, merges and blame.

Every command imports this file, so each method imports the part that it needs.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from ledger.bridge import blocking
from ledger.errors import InvalidInputError
from ledger.tasks.base import BlockingTraceBase, PathName, TraceBase
from ledger.tasks.change import Change
from ledger.tasks.models import NodeState
from ledger.tasks.state import STATE, THINKING, StateMethods
from ledger.tasks.tree import NodeRef

if TYPE_CHECKING:
    from ledger.files.authors import BlameLine, FileVersion
    from ledger.files.snapshots import RestoreReport


class FileMethods(TraceBase):
    """The methods of a trace that deal with files."""

    async def save_code_file(self, id: NodeRef, name: PathName, content: str | bytes | None) -> None:
        """Write a file on a node, or delete it with None. The node's existing children keep what they had."""
        from ledger.files.contents import save_file

        await save_file(self.task, id, name, content)

    async def load_file_bytes(self, id: NodeRef, name: PathName) -> bytes | None:
        """Return a file's bytes, a link's target, or None if the node has no such file."""
        from ledger.files.contents import load_bytes

        return await load_bytes(self.task, id, name)

    async def load_code_file(self, id: NodeRef, name: PathName) -> str | None:
        """Return a UTF-8 file as text, with its line endings as they are, or None if the node has no such file."""
        from ledger.files.contents import load_bytes

        content = await load_bytes(self.task, id, name)
        try:
            return None if content is None else content.decode()
        except UnicodeDecodeError as error:
            raise InvalidInputError(f"{name!r} is not UTF-8 text; read it with load_file_bytes") from error

    async def list_code_files(self, id: NodeRef) -> list[str]:
        """Return the paths of a node's files and links, sorted."""
        from ledger.files.contents import list_files

        return await list_files(self.task, id)

    async def copy_node_state(self, from_id: NodeRef, to_id: NodeRef) -> None:
        """Give one node the state, thinking and files of another."""
        source, target = await self.task.node(from_id), await self.task.node(to_id)
        exact, change = StateMethods(self.task.revealing()), Change(self.task)
        state = await exact._state(source, exact=True)
        change.attach(target.id, STATE, replace(state, node_id=target.label) if isinstance(state, NodeState) else state)
        if thinking := source.attachments.get(THINKING) or source.inherited.get(THINKING):
            change.attach_stored(target.id, THINKING, thinking)
        copied = {role: digest for role, digest in source.blobs.items() if role in ("state", "snapshot")}
        if target.snapshot and not source.snapshot:
            from ledger.files.tree import folder_blob

            change.blobs.append(folder_blob(b"", {}))
            copied["snapshot"] = change.blobs[-1].digest
        if copied:
            change.update(target.id, blobs=copied)
        await change.commit()

    async def snapshot(self, directory: PathName, *, parent: NodeRef | None = None, message: str | None = None) -> str:
        """Add a node whose files are those of `directory`, and move there. Its result lists what was skipped."""
        from ledger.files.snapshots import snapshot_directory

        return await snapshot_directory(self.task, directory, parent, message)

    async def restore(self, id: NodeRef, directory: PathName, *, preview: bool = False) -> "RestoreReport":
        """Give `directory` a node's files. The current node does not move.

        Unknown and ignored files stay, and edits are saved in a node before they are replaced or deleted.
        If the call is cancelled or killed part of the way, repeating it finishes the work.
        """
        from ledger.files.snapshots import restore_node

        return await restore_node(self.task, await self.task.node(id), directory, preview=preview)

    async def diff_nodes(self, a: NodeRef, b: NodeRef | None = None) -> str:
        """Return the patch that `git apply` needs to turn the files of `a` into those of `b`.

        With `a` alone, it is the changes that `a` made.
        """
        from ledger.files.comparing import diff_sections

        old, new = (None, a) if b is None else (a, b)
        return "".join([section async for section in diff_sections(self.task, old, new)])

    async def merge_nodes(
        self, target: NodeRef, source: NodeRef, *, strategy: Literal["ours", "theirs"] | None = None
    ) -> str:
        """Add a child of `target` that also has the file changes of `source`, and move there.

        Its result lists the `conflicts`, and if there are any its status is `conflict`. The strategy "ours"
        settles each one for `target`, and "theirs" for `source`.
        """
        from ledger.files.comparing import merge

        return await merge(self.task, target, source, strategy)

    async def blame_file(self, id: NodeRef, name: PathName) -> "list[BlameLine]":
        """Return each line of a text file with the node that first wrote it, and the model that produced it."""
        from ledger.files.authors import Authorship

        return await Authorship(self.task, await self.task.tree(), id).blame(name)

    async def blame_all_files(self, id: NodeRef) -> "dict[str, list[BlameLine]]":
        """Blame every text file of a node."""
        from ledger.files.authors import Authorship

        return await Authorship(self.task, await self.task.tree(), id).blame_all()

    async def file_history(self, id: NodeRef, name: PathName) -> "list[FileVersion]":
        """Return the changes that led to a file or to its deletion, oldest first, through merges and renames."""
        from ledger.files.authors import Authorship

        return await Authorship(self.task, await self.task.tree(), id).versions(name)


class BlockingFileMethods(BlockingTraceBase):
    save_code_file = blocking(FileMethods.save_code_file)
    load_file_bytes = blocking(FileMethods.load_file_bytes)
    load_code_file = blocking(FileMethods.load_code_file)
    list_code_files = blocking(FileMethods.list_code_files)
    copy_node_state = blocking(FileMethods.copy_node_state)
    snapshot = blocking(FileMethods.snapshot)
    restore = blocking(FileMethods.restore)
    diff_nodes = blocking(FileMethods.diff_nodes)
    merge_nodes = blocking(FileMethods.merge_nodes)
    blame_file = blocking(FileMethods.blame_file)
    blame_all_files = blocking(FileMethods.blame_all_files)
    file_history = blocking(FileMethods.file_history)
