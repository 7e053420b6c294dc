"""Random texts and directories, and ways to write and read them whole."""

import os
import shutil
import stat
import time
from itertools import count

KEY = "ghp_" + "a1B2c3D4e5" * 4
_serial = count()
NAMES = [b"a", b"b", b"c.py", b"two words", "日本語.txt".encode(), b"caf\xe9", b'q"t\tn\n', b"-x"]


def settle():
    """Let the clock tick, so that the stat cache trusts what was just written."""
    time.sleep(0.04)


def fresh_lines(size):
    """Lines that occur nowhere else, so that a diff has one right answer."""
    return [b"value_%d = compute(%d)\n" % (number := next(_serial), number * 7) for _ in range(size)]


def edit(random, lines, edits=3, new_lines=fresh_lines):
    lines = list(lines)
    for _ in range(random.randint(1, edits)):
        at = random.randint(0, len(lines))
        lines[at : at + random.randint(0, 2)] = new_lines(random.randint(0, 3))
    return lines


def random_leaf(random):
    """A pair of kind and content."""
    text = b"".join(fresh_lines(random.randint(1, 12)))
    return random.choice(
        [
            ("file", text),
            ("file", text),
            ("file", text.replace(b"\n", b"\r\n")),
            ("file", text.rstrip()),
            ("file", b""),
            ("file", b"\0" + random.randbytes(random.randint(0, 300))),
            ("file", b"caf\xe9\n" + text),
            ("file", "\ufeff日本語\x0c\u2028\rend\n".encode()),
            ("executable", text),
            ("link", random.choice([b"a", b"../outside", b"/nowhere"])),
        ]
    )


def mutate(random, leaves, steps=4):
    """Add, edit, delete and rename, also turning files into folders and back."""
    leaves = dict(leaves)
    for _ in range(steps):
        path = b"/".join(random.choices(NAMES, k=random.randint(1, 3)))
        old = random.choice(sorted(leaves)) if leaves else None
        action = random.choice(["add", "add", "edit", "delete", "rename", "replace", "chmod"]) if old else "add"
        leaf = random_leaf(random) if action in ("add", "replace") else leaves.pop(old)
        if action == "delete":
            continue
        if action in ("edit", "rename") and leaf[0] != "link" and random.random() < 0.8:
            leaf = leaf[0], b"".join(edit(random, leaf[1].splitlines(keepends=True), 1))
        if action == "chmod" and leaf[0] != "link":
            leaf = "file" if leaf[0] == "executable" else "executable", leaf[1]
        path = path if action in ("add", "rename") else old
        for other in list(leaves):
            if other.startswith(path + b"/") or path.startswith(other + b"/"):
                del leaves[other]
        leaves[path] = leaf
    return leaves


def write_folder(folder, leaves):
    """Make `folder` hold just these leaves, and its `.git`."""
    folder.mkdir(exist_ok=True)
    for child in folder.iterdir():
        if child.name != ".git":
            shutil.rmtree(child) if child.is_dir() and not child.is_symlink() else child.unlink()
    for name, (kind, content) in leaves.items():
        path = folder / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "link":
            path.symlink_to(os.fsdecode(content))
        elif kind == "folder":
            path.mkdir()
        else:
            path.write_bytes(content)
            path.chmod(0o755 if kind == "executable" else 0o644)


def read_folder(folder, prefix=b""):
    leaves = {}
    for path in folder.iterdir():
        name = prefix + os.fsencode(path.name)
        if path.is_symlink():
            leaves[name] = "link", os.fsencode(os.readlink(path))
        elif path.is_file():
            leaves[name] = "executable" if path.stat().st_mode & stat.S_IXUSR else "file", path.read_bytes()
        elif path.name != ".git":
            leaves |= read_folder(path, name + b"/") or {name: ("folder", b"")}
    return leaves


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def read_files(folder):
    return {os.fsdecode(name): leaf[1].decode() for name, leaf in read_folder(folder).items() if leaf[0] != "folder"}
