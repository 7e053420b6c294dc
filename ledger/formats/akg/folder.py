"""Reads and checks a whole task folder, before anything is stored."""

import os
import re
import stat
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ledger.errors import InvalidInputError
from ledger.files.paths import is_safe_name
from ledger.formats import akg
from ledger.formats.drafts import Json
from ledger.formats.fields import mapping, text
from ledger.formats.readers.base import objects
from ledger.formats.records import read_records
from ledger.log.ids import number_of
from ledger.tasks.models import ActionRecord, Model, NodeState, PendingToolsState, ThinkingState
from ledger.tasks.state import LOG, PENDING_TOOLS, PROMPT, STATE, THINKING

_PROMPT_FILE = re.compile(r"turn_(\d{1,9})\.txt")
_STATE_FILES = (
    (STATE, akg.STATE_FILE, NodeState),
    (THINKING, akg.THINKING_FILE, ThinkingState),
    (PENDING_TOOLS, akg.PENDING_FILE, PendingToolsState),
)


@dataclass
class FolderNode:
    label: str
    fields: Json
    """Its entry in `trace.json`."""
    attachments: dict[str, Any]
    actions: list[ActionRecord]
    code: Path | None


@dataclass
class TaskFolder:
    name: str
    created: Any
    current: str
    nodes: list[FolderNode]
    """The root first, and each node after its parent."""


def read_folder(folder: Path) -> TaskFolder:
    document = _document(folder, akg.TRACE_FILE)
    tree = mapping(document.get("tree"))
    if "root" not in tree:
        raise InvalidInputError(f"{akg.TRACE_FILE} has no `tree` with a node `root`")
    nodes = [_node(folder, label, tree[label]) for label in _in_order(tree)]
    nodes[0].attachments = _logs(folder / "logs") | nodes[0].attachments
    pointer = folder / akg.CURRENT_FILE
    current = _text(pointer).strip() if pointer.is_file() else ""
    current = current or text(document.get("current_node")) or "root"
    if current not in tree:
        raise InvalidInputError(f"the current node, {current!r}, is not in {akg.TRACE_FILE}")
    name = text(document.get("task_id")) or folder.resolve().name
    return TaskFolder(name, document.get("created_at"), current, nodes)


def code_files(code: Path) -> dict[bytes, tuple[bytes, int]]:
    """The content and mode of each file. Links are kept as links, never followed."""
    files = {}
    for folder, folders, names in os.walk(code):
        folders[:] = [name for name in folders if is_safe_name(os.fsencode(name))]
        for path in (Path(folder, name) for name in (*names, *folders) if is_safe_name(os.fsencode(name))):
            mode, name = path.lstat().st_mode, os.fsencode(path.relative_to(code))
            if stat.S_ISLNK(mode):
                files[name] = os.fsencode(os.readlink(path)), stat.S_IFLNK | 0o777
            elif stat.S_ISREG(mode):
                files[name] = path.read_bytes(), stat.S_IFREG | mode & 0o777
    return files


def _in_order(tree: Json) -> list[str]:
    """Return the labels, parents first. They are in numerical order if possible, so that nodes keep their labels."""
    parents = {}
    for label, node in tree.items():
        parent = text(mapping(node).get("parent_id"))
        if not is_safe_name(os.fsencode(label)) or not isinstance(node, dict):
            raise InvalidInputError(f"{akg.TRACE_FILE}: {label!r} is not a node")
        if label != "root" and parent not in tree:
            raise InvalidInputError(f"{akg.TRACE_FILE}: the parent of {label}, {parent!r}, is not in the tree")
        parents[label] = [parent] if parent and label != "root" else []
    numbered = sorted(tree, key=lambda label: (label != "root", number_of(label) or len(tree)))
    place = {label: position for position, label in enumerate(numbered)}
    if all(place[parent] < place[label] for label in numbered for parent in parents[label]):
        return numbered
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        raise InvalidInputError(f"{akg.TRACE_FILE}: {error.args[1][0]} is its own ancestor") from error


def _node(folder: Path, label: str, fields: Json) -> FolderNode:
    own = folder / "nodes" / label
    attachments: dict[str, Any] = {
        name: _state(folder, f"nodes/{label}/{file}", model)
        for name, file, model in _STATE_FILES
        if (own / file).is_file()
    }
    for prompt in _plain_files(own / "system_prompts"):
        if turn := _PROMPT_FILE.fullmatch(prompt.name):
            attachments[f"{PROMPT}{int(turn[1])}"] = _text(prompt)
    history = _document(folder, f"nodes/{label}/{akg.HISTORY_FILE}") if (own / akg.HISTORY_FILE).is_file() else {}
    actions = [ActionRecord.from_dict(action) for action in objects(history.get("actions"), f"actions of {label}")]
    code = own / "code"
    has_code = code.is_dir() and not code.is_symlink()
    return FolderNode(label, fields, attachments | _logs(own / "logs"), actions, code if has_code else None)


def _state(folder: Path, name: str, model: type[Model]) -> Model:
    document = _document(folder, name)
    try:
        return model.from_dict(document)
    except TypeError as error:
        raise InvalidInputError(f"{name}: a field has the wrong type ({error})") from error


def _logs(folder: Path) -> dict[str, str]:
    return {LOG + unquote(str(path.relative_to(folder))): _text(path) for path in _plain_files(folder)}


def _plain_files(folder: Path) -> list[Path]:
    found = [] if folder.is_symlink() else [Path(inner, name) for inner, _, names in os.walk(folder) for name in names]
    return sorted(path for path in found if path.is_file() and not path.is_symlink())


def _text(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig", "surrogateescape")


def _document(folder: Path, name: str) -> Json:
    try:
        with (folder / name).open("rb") as file:
            record = next(read_records(file))
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from error
    if not isinstance(record.value, dict):
        raise InvalidInputError(f"{name}: {record.damage or 'it is not a JSON object'}")
    return record.value
