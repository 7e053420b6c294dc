import os
from random import Random

import pytest

from ledger.files.directory import Workspace
from ledger.files.tree import Trees
from ledger.values import Masker
from tests.files.support import write_files, write_folder

PIECES = [
    "a",
    "b",
    "ab",
    "*",
    "**",
    "?",
    "*.log",
    "a*",
    "[ab]",
    "[!a]",
    "[a-c]*",
    "[[:digit:]]",
    "é",
    "\\#a",
    "[",
    "[]a]",
]
NAMES = [b"a", b"b", b"ab", b"c.log", b"7", b"#a", "é".encode(), b"\xe9", b"a b", b"]"]


async def taken(store, folder):
    scan = await Workspace(folder, store).scan(Masker(None))
    await store.put_many(scan.blobs)
    return {os.fsdecode(path) for path in await Trees(store).files(scan.root)}


def random_rules(random):
    lines = [
        random.choice(["", "", "!"])
        + random.choice(["", "", "/"])
        + "/".join(random.choices(PIECES, k=random.choice([1, 1, 2, 3])))
        + random.choice(["", "", "/", " "])
        for _ in range(random.randint(1, 5))
    ]
    return "file", random.choice(["\n", "\r\n"]).join(lines).encode()


async def test_gitignore_files_agree_with_git(store, git):
    random = Random(4)
    paths = {b"/".join(random.choices(NAMES, k=random.randint(1, 4))) for _ in range(120)} | {b"a/b/a", b"b/b"}
    leaves = {path: ("file", b"") for path in paths if not any(other.startswith(path + b"/") for other in paths)}
    write_folder(git.folder, leaves)
    for _ in range(120):
        rules = {name: random_rules(random)[1] for name in (".gitignore", "a/.gitignore", "a/b/.gitignore")}
        for name, text in rules.items():
            (git.folder / name).write_bytes(text)
        listed = git("ls-files", "-z", "--others", "--exclude-standard").stdout
        assert await taken(store, git.folder) == set(os.fsdecode(listed).split("\0")[:-1]), rules


EVERYTHING = {"main.py", "notes.txt", "code/kernel.py", "code/kernel.pyc"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", EVERYTHING),
        ("!*.pyc\n!notes.txt", {"main.py", "code/kernel.py"}),
        ("# only code\ncode/\n\n!*.pyc\n", {"code/kernel.py"}),
        ("\ufeffcode/\r\n\r\n!*.pyc \r\n", {"code/kernel.py"}),
        ("  ./code/\t\n!./code/*.pyc", {"code/kernel.py"}),
        ("*.py", {"main.py", "code/kernel.py"}),
        ("*.py\nnotes.txt\n!code/", {"main.py", "notes.txt"}),
        ("*", EVERYTHING),
        ("local.py", EVERYTHING | {"local.py"}),
        ("build/keep.bin", EVERYTHING | {"build/keep.bin"}),
        ("node_modules", EVERYTHING | {"node_modules/left/pad.js"}),
    ],
)
async def test_traceconfig(store, tmp_path, config, expected):
    hidden = ["local.py", "build/keep.bin", "build/other.bin", "node_modules/left/pad.js"]
    write_files(tmp_path, dict.fromkeys([*EVERYTHING, *hidden], "x"))
    write_files(tmp_path, {".gitignore": "\ufefflocal.py\r\nbuild/\r\n", ".traceconfig": config})
    assert await taken(store, tmp_path) - {".gitignore", ".traceconfig"} == expected


async def test_a_pattern_cannot_stall_a_snapshot(store, tmp_path):
    write_files(tmp_path, {".gitignore": "*a" * 40 + "b", "a" * 200: ""})
    assert "a" * 200 in await taken(store, tmp_path)


async def test_a_gitignore_written_by_powershell(store, tmp_path):
    write_files(tmp_path, {".env": ""})
    (tmp_path / ".gitignore").write_text(".env\r\n", "utf-16")
    assert await taken(store, tmp_path) == {".gitignore"}
