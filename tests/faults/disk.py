"""A model of a disk, fed with strace's record of a process, that gives the files as a power cut could leave them.

It promises only what POSIX does. A file's writes are safe once the file is synced, and a name once its directory is.
Until then any of them may be lost, in any order, and a write may be torn between sectors.
"""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

SECTOR = 512
_LINE = re.compile(r"(\w+)\((.*)\) += (-?\d+)(.*)")


class Call(NamedTuple):
    name: str
    arguments: list
    """Strings are bytes, and everything else is text."""
    result: int
    injected: bool


def parse_trace(text):
    """Read the output of `strace -xx`, in which no string holds a comma."""
    calls = []
    for match in filter(None, map(_LINE.fullmatch, text.splitlines())):
        arguments = [
            bytes.fromhex(word.split('"')[1].replace("\\x", "")) if '"' in word else word
            for word in match[2].split(", ")
        ]
        calls.append(Call(match[1], arguments, int(match[3]), "INJECTED" in match[4]))
    return calls


def read_files(root):
    """Map each path under `root` to its bytes, or to None for a directory. Parents come first."""
    return {path: None if path.is_dir() else path.read_bytes() for path in sorted(root.rglob("*"))}


def write_files(root, files):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, data in files.items():
        path.mkdir() if data is None else path.write_bytes(data)


class _File:
    def __init__(self, data=b""):
        self.synced = data
        self.pending = []  # (offset, bytes), or (size, None) for a truncation

    def after(self, survives):
        data = bytearray(self.synced)
        for offset, written in self.pending:
            if written is None:
                if survives():
                    data = data[:offset].ljust(offset, b"\0")
                continue
            end = offset + len(written)
            for sector in range(offset - offset % SECTOR, end, SECTOR):
                if survives():
                    low, high = max(sector, offset), min(sector + SECTOR, end)
                    data.extend(bytes(max(0, low - len(data))))
                    data[low:high] = written[low - offset : high - offset]
        return bytes(data)


class _Directory:
    def __init__(self):
        self.synced = {}
        self.pending = []  # Each is a map from name to file, or to None for a removal, and is atomic.

    def after(self, survives):
        names = dict(self.synced)
        for change in self.pending:
            if survives():
                names.update(change)
        return {name: node for name, node in names.items() if node}


def everything():
    return True


def nothing():
    return False


class Disk:
    def __init__(self, root, files):
        self._root, self._top = root, _Directory()
        self._open = {}
        self._offsets = {}
        for path, data in files.items():
            self._find(path.parent).synced[path.name] = _Directory() if data is None else _File(data)

    def after_power_cut(self, survives):
        """`survives()` decides the fate of each change that was not synced."""

        def walk(path, directory):
            for name, node in sorted(directory.after(survives).items()):
                if isinstance(node, _File):
                    yield path / name, node.after(survives)
                else:
                    yield path / name, None
                    yield from walk(path / name, node)

        return dict(walk(self._root, self._top))

    def is_directory(self, descriptor):
        return isinstance(self._open.get(descriptor), _Directory)

    def apply(self, call):
        if call.result < 0:
            return
        first, node = call.arguments[0], self._open.get(call.arguments[0])
        match call.name:
            case "open" | "openat":
                self._opened(call)
            case "close":
                self._open.pop(first, None)
            case "write" if node:
                node.pending.append((self._offsets[first], call.arguments[1][: call.result]))
                self._offsets[first] += call.result
            case "pwrite64" if node:
                node.pending.append((int(call.arguments[3]), call.arguments[1][: call.result]))
            case "ftruncate" if node:
                node.pending.append((int(call.arguments[1]), None))
            case "fsync" | "fdatasync" if node:
                node.synced, node.pending = node.after(everything), []
            case "mkdir" | "mkdirat":
                self._name(*self._places(call)[0], _Directory())
            case "unlink" | "unlinkat" | "rmdir":
                self._name(*self._places(call)[0], None)
            case "rename" | "renameat" | "renameat2":
                (source, old), (target, new) = self._places(call)
                assert source is target, "a rename between directories is not modelled"
                if source:
                    source.pending.append({old: None, new: source.after(everything)[old]})

    def _opened(self, call):
        ((directory, name),) = self._places(call)
        flags, descriptor = call.arguments[1 if call.name == "open" else 2], str(call.result)
        node = directory.after(everything).get(name) if directory else None
        if directory and not node:
            self._name(directory, name, node := _File())
        if call.arguments[:2].count(bytes(self._root)):
            node = self._top
        if node and "O_TRUNC" in flags:
            node.pending.append((0, None))
        self._open[descriptor], self._offsets[descriptor] = node, 0

    def _name(self, directory, name, node):
        if directory:
            directory.pending.append({name: node})

    def _places(self, call):
        """The directory and name of each path in a call. The directory is None outside the root."""
        places = []
        for before, argument in zip([None, *call.arguments], call.arguments, strict=False):
            if isinstance(argument, bytes):
                path = Path(os.fsdecode(argument))
                places.append((self._find(path.parent) if path.is_absolute() else self._open.get(before), path.name))
        return places

    def _find(self, path):
        if not path.is_relative_to(self._root):
            return None
        node = self._top
        for name in path.relative_to(self._root).parts:
            node = node.after(everything)[name]
        return node
