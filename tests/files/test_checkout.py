"""What a snapshot records of git, and blame on a file on disk."""

import json
import shutil
from collections import Counter

import pytest

import ledger
from benchmarks.histories import History
from ledger.errors import InvalidInputError
from ledger.files.checkout import Checkout, read_checkout, remote_name
from tests.files.support import KEY, read_folder, settle, write_files
from tests.files.test_attribution import OTHER, PARSE, RENDER


def commit(git):
    git("add", "-A")
    git("commit", "-qm", "step", "--allow-empty")
    return git("rev-parse", "HEAD").stdout.decode().strip()


async def agent(led, name, folder, files):
    """A task that finds `folder` and then writes these files."""
    trace = await led.trace(name)
    await trace.snapshot(folder)
    write_files(folder, files)
    return await trace.snapshot(folder)


async def tasks(led, path):
    return [line.task_id for line in await led.blame(path)]


def test_a_checkout_is_read_as_git_reads_it(git, tmp_path):
    top = str(git.folder)
    git("checkout", "-qb", "topic/x")
    assert read_checkout(top) == Checkout(top, top, branch="topic/x")
    write_files(git.folder, {"src/a": "1"})
    head = commit(git)
    git("remote", "add", "origin", "https://me:hunter2@Example.com/team/app.git")
    git("pack-refs", "--all")
    assert read_checkout(f"{top}/src") == Checkout(f"{top}/src", top, "src", ("example.com/team/app",), "topic/x", head)
    git("worktree", "add", "-q", "--detach", tmp_path / "other")
    found = read_checkout(str(tmp_path / "other"))
    assert (found.repository, found.folder, found.branch, found.commit) == (top, "", None, head)
    assert read_checkout(str(tmp_path)) == Checkout(str(tmp_path))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("git@example.com:team/app.git", "example.com/team/app"),
        ("ssh://git@example.com:22/team/app/", "example.com/team/app"),
        ("https://hunter2@example.com/team/app", "example.com/team/app"),
        ("https://me:hun/te@r2@example.com/team/app", "example.com/team/app"),
        ("https://example.com/team/app?token=hunter2", "example.com/team/app"),
        ("https://example.com/team/app?token=a@hunter2", None),
        ("ext::sshpass -p hunter2 ssh example.com", None),
        ("../app/.git", "/nowhere/app"),
    ],
)
def test_a_remote_is_named_without_credentials(url, name):
    assert remote_name(url, "/nowhere/clone") == name


async def test_a_line_is_found_after_commits_and_peoples_edits(led, git):
    write_files(git.folder, {"src/a.py": OTHER})
    git("checkout", "-qb", "topic")
    head = commit(git)
    node = await agent(led, "first", git.folder, {"src/a.py": OTHER + PARSE})
    commit(git)
    assert await tasks(led, git.folder / "src/a.py") == [None] * 3 + ["first"] * 2
    await agent(led, "second", git.folder / "src", {"a.py": RENDER + OTHER + PARSE})
    (git.folder / "src/a.py").unlink()
    write_files(git.folder, {"b.py": "# by hand\n" + RENDER + OTHER + PARSE.replace("    ", "\t")})
    before = read_folder(git.folder), read_folder(git.folder / ".git")
    lines = await led.blame(git.folder / "b.py")
    assert [line.task_id for line in lines] == [None, "second", "second", None, None, None, "first", "first"]
    assert (lines[-1].line, lines[-1].node_id, lines[-1].branch, lines[-1].commit) == (8, node, "topic", head)
    assert before == (read_folder(git.folder), read_folder(git.folder / ".git"))


async def test_clones_and_moved_folders_count_and_other_projects_do_not(led, git, tmp_path):
    await agent(led, "task", git.folder, {"a.py": PARSE})
    commit(git)
    git("clone", "-q", ".", tmp_path / "clone")
    write_files(tmp_path, {"unrelated/a.py": PARSE})
    assert await tasks(led, tmp_path / "clone/a.py") == ["task"] * 2
    assert await tasks(led, tmp_path / "unrelated/a.py") == [None] * 2
    git.folder.rename(tmp_path / "moved")
    assert await tasks(led, tmp_path / "moved/a.py") == ["task"] * 2


def test_lines_that_git_brings_in_during_a_call_are_not_the_calls(git, sqlite_url, monkeypatch):
    monkeypatch.setenv("NODELEDGER_URL", sqlite_url)
    first = commit(git)
    write_files(git.folder, {"a.py": OTHER})
    theirs = commit(git)
    git("reset", "-q", "--hard", first)

    @ledger.skill(context={"model": "coder"})
    def pull():
        settle()
        git("merge", theirs)

    @ledger.skill(context={"model": "coder"})
    def write_and_commit():
        git("checkout", "-qb", "topic")
        write_files(git.folder, {"a.py": OTHER + PARSE})
        commit(git)

    with ledger.run("task", workspace=git.folder) as run:
        pull()
        write_and_commit()
    assert [line.model for line in run.trace.blame_file(run.head, "a.py")] == [None] * 3 + ["coder"] * 2
    with ledger.open(sqlite_url) as led:
        assert [line.node_id for line in led.blame(git.folder / "a.py")] == [None] * 3 + [run.head] * 2
        [file] = json.loads(led.export("task", "agent-trace"))["files"]
    assert [each["contributor"] for each in file["conversations"]] == [
        {"type": "unknown"},
        {"type": "ai", "model_id": "coder"},
    ]


async def test_a_task_with_no_workspace_is_found_by_name_and_lines(led, work):
    await (await led.trace("writer")).add_node({"type": "write"}, files={"src/a.py": "import os\n" + PARSE})
    await (await led.trace("namesake")).add_node({"type": "write"}, files={"a.py": "import re\n" + RENDER * 2})
    write_files(work, {"src/a.py": "import os\nimport re\n" + PARSE})
    assert await tasks(led, work / "src/a.py") == ["writer", None, "writer", "writer"]


async def test_erasure_leaves_nothing_in_the_cache_here_or_in_use_elsewhere(led, work, home, tmp_path):
    await agent(led, "kept", work, {"a.py": PARSE})
    await agent(led, "doomed", work, {"a.py": PARSE + RENDER})
    assert await tasks(led, work / "a.py") == ["kept"] * 2 + ["doomed"] * 2
    (cached,) = home.glob("cache/*/writes-*")
    assert not any(word in cached.read_bytes() for word in (b"doomed", b"a.py", b"render", b"work"))
    shutil.copytree(home / "cache", tmp_path / "another machine")
    await led.erase("doomed")
    assert not cached.exists()
    shutil.copytree(tmp_path / "another machine", home / "cache", dirs_exist_ok=True)
    assert await tasks(led, work / "a.py") == ["kept"] * 2 + [None] * 2
    assert (await led.verify()).ok


async def test_the_cache_of_another_ledger_at_the_same_place_is_not_used(work, tmp_path):
    for name in ("old", "new"):
        shutil.rmtree(tmp_path / "ledger", ignore_errors=True)
        write_files(work, {"a.py": ""})
        async with ledger.open(tmp_path / "ledger") as led:
            await agent(led, name, work, {"a.py": PARSE})
            assert await tasks(led, work / "a.py") == [name] * 2


async def test_credentials_match_and_stay_masked(led, work):
    text = f"-----BEGIN PRIVATE KEY-----\n{'QUJD' * 16}\n-----END PRIVATE KEY-----\nkey = '{KEY}'\n"
    await agent(led, f"task {KEY}", work, {"a": text})
    assert [(line.task_id, line.text) for line in await led.blame(work / "a")] == [
        (f"task {KEY}", line) for line in text.splitlines()
    ]
    shown = await led.masked().blame(work / "a")
    assert [line.line for line in shown] == [1, 2, 3, 4]
    assert KEY not in repr(shown) and "QUJD" not in repr(shown)


@pytest.mark.parametrize(("name", "cause"), [("absent", "not a file"), (".", "not a file"), ("image", "binary")])
async def test_what_has_no_lines_is_refused(led, work, name, cause):
    write_files(work, {"image": "\0"})
    with pytest.raises(InvalidInputError, match=cause):
        await led.blame(work / name)


def test_the_command(cli, work):
    cli("snapshot", "task", work)
    write_files(work, {"a.py": PARSE})
    cli("snapshot", "task", work)
    write_files(work, {"a.py": PARSE + "# \x1b[2J\n"})
    assert [
        tuple(line[key] for key in ("line", "task_id", "node_id", "model"))
        for line in json.loads(cli("blame", work / "a.py", "--json").stdout)
    ] == [(1, "task", "node_002", None), (2, "task", "node_002", None), (3, None, None, None)]
    shown = cli("blame", work / "a.py").stdout
    assert shown.startswith("task:node_002 snapshot  1  def parse") and "\x1b" not in shown
    assert cli("blame", work / "a.py", "--history").exit_code == 2
    assert cli("diff", "task", "002", "--names").stdout == "added    a.py\n"


def test_seeded_histories_in_git(git, tmp_path):
    counts = Counter()
    for seed in range(3):
        (folder := tmp_path / str(seed)).mkdir()
        (history := History(folder, seed)).grow(12)
        counts += history.score()
    assert counts["by agents"] > 100
    assert counts["right"] >= 0.99 * counts["lines"]
