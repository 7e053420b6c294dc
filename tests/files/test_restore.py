import asyncio
import os
import shutil
import stat
from random import Random

import pytest

import ledger
from ledger.files.apply import RestoreWriter
from tests.files.support import KEY, mutate, read_files, read_folder, settle, write_files, write_folder


async def snapshot_of(trace, work, files):
    write_folder(work, {})
    write_files(work, files)
    return await trace.snapshot(work)


def permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_unknown_and_ignored_files_stay_under_an_older_gitignore(trace, work):
    old = await snapshot_of(trace, work, {".gitignore": "", "code": "1"})
    await snapshot_of(trace, work, {".gitignore": ".env\nout/", "code": "2", "src/new": "", ".env": "x", "out/o": "y"})
    write_files(work, {"src/notes": "mine"})
    for _ in range(2):
        await trace.restore(old, work)
        assert read_files(work) == {".gitignore": "", "code": "1", ".env": "x", "out/o": "y", "src/notes": "mine"}


async def test_an_ignored_file_is_not_overwritten_by_its_older_self(trace, work, caplog):
    old = await snapshot_of(trace, work, {"settings": "old", "code": "1"})
    await snapshot_of(trace, work, {".gitignore": "settings", "settings": "mine", "code": "2"})
    report = await trace.restore(old, work)
    assert report.blocked == {"settings": "ignored"}
    assert read_files(work) == {"settings": "mine", "code": "1"}
    assert "settings" in caplog.text
    await trace.restore(report.undo, work)
    assert read_files(work) == {".gitignore": "settings", "settings": "mine", "code": "2"}


async def test_a_preview_writes_nothing_and_unsaved_edits_can_be_undone(trace, work):
    old = await snapshot_of(trace, work, {"edited": "1", "gone": "1", "same": "1"})
    new = await snapshot_of(trace, work, {"edited": "2", "added": "2", "same": "1"})
    write_files(work, {"edited": "unsaved", "added": "unsaved", "notes": "mine"})
    before = read_files(work)
    preview = await trace.restore(old, work, preview=True)
    assert (preview.added, preview.changed, preview.deleted) == (["gone"], ["edited"], ["added"])
    assert preview.unsaved == ["added", "edited"]
    assert (read_files(work), await trace.get_all_leaf_nodes()) == (before, [new])
    report = await trace.restore(old, work)
    assert read_files(work) == {"edited": "1", "gone": "1", "same": "1", "notes": "mine"}
    assert await trace.get_current_node() == new
    assert (await trace.get_node(report.undo)).kind == "external"
    assert "notes" not in await trace.list_code_files(report.undo)
    await trace.restore(report.undo, work)
    assert read_files(work) == before


async def test_a_clean_directory_needs_no_new_node_to_undo(trace, work):
    old, new = [await snapshot_of(trace, work, {"a": text}) for text in "12"]
    assert (await trace.restore(old, work)).undo == new
    assert await trace.get_all_leaf_nodes() == [new]


async def test_whatever_the_user_did_no_file_is_lost(local_trace, work):
    trace = local_trace
    random, leaves, states = Random(6), {}, {}
    for _ in range(8):
        write_folder(work, leaves := mutate(random, leaves, 5))
        states[await trace.snapshot(work)] = leaves
    for _ in range(60):
        write_folder(work, before := mutate(random, states[await restore_afresh(trace, work, random, states)]))
        report = await trace.restore(node := random.choice(list(states)), work)
        after = read_folder(work)
        assert all(
            after.get(path) == leaf or os.fsdecode(path) in report.blocked for path, leaf in states[node].items()
        )
        if report.undo:
            await trace.restore(report.undo, work)
            assert read_folder(work) == before
        else:
            assert before.items() <= after.items()


async def restore_afresh(trace, work, random, states):
    shutil.rmtree(work)
    await trace.restore(node := random.choice(list(states)), work)
    return node


async def test_an_unrelated_directory_keeps_its_files(trace, work, tmp_path):
    old = await snapshot_of(trace, work, {"a": "1"})
    await snapshot_of(trace, work, {"a": "2", "b": "2"})
    write_files(other := tmp_path / "other", {"a": "mine", "b": "mine"})
    report = await trace.restore(old, other)
    assert read_files(other) == {"a": "1", "b": "mine"}
    assert await trace.load_code_file(report.undo, "a") == "mine"


async def test_without_the_cache_the_current_nodes_files_are_still_known(url, work, home):
    async with ledger.open(url) as led:
        trace = await led.trace("task")
        old = await snapshot_of(trace, work, {"a": "1"})
        await snapshot_of(trace, work, {"a": "2", "sub/b": "2"})
    shutil.rmtree(home / "cache")
    async with ledger.open(url) as led:
        await (await led.trace("task")).restore(old, work)
    assert read_folder(work) == {b"a": ("file", b"1")}


async def test_nested_git_folders_are_untouched(trace, work):
    as_file = await snapshot_of(trace, work, {"lib": "a file"})
    await snapshot_of(trace, work, {"lib/code": "1", "lib/.git/HEAD": "ref"})
    assert list((await trace.restore(as_file, work)).blocked) == ["lib"]
    await trace.restore("root", work)
    assert (work / "lib/.git/HEAD").read_text() == "ref"


@pytest.mark.parametrize("link", ["src", "src/code"])
async def test_links_are_replaced_and_never_followed(trace, work, tmp_path, link):
    node = await snapshot_of(trace, work, {"src/code": "ours"})
    await snapshot_of(trace, work, {"src/code": "ours", "src/extra": "theirs"})
    write_files(outside := tmp_path / "outside", {"src/code": "theirs", "src/extra": "theirs"})
    write_folder(work, {link.encode(): ("link", os.fsencode(outside / link))})
    report = await trace.restore(node, work)
    assert read_folder(work) == {b"src/code": ("file", b"ours")}
    assert read_files(outside) == {"src/code": "theirs", "src/extra": "theirs"}
    assert await trace.load_code_file(report.undo, link) == str(outside / link)


async def test_a_hard_link_outside_keeps_its_content(trace, work, tmp_path):
    old, _ = [await snapshot_of(trace, work, {"a": text}) for text in "12"]
    os.link(work / "a", tmp_path / "twin")
    await trace.restore(old, work)
    assert (tmp_path / "twin").read_text() == "2"


async def test_modes_do_not_widen(trace, work, tmp_path):
    write_files(work, {"private/key": "1", "shared": "1", "tool": "1"})
    for name, mode in {"private": 0o700, "private/key": 0o600, "shared": 0o644, "tool": 0o4755}.items():
        (work / name).chmod(mode)
    node = await trace.snapshot(work)
    await trace.restore(node, copy := tmp_path / "copy")
    assert [permissions(copy / name) for name in ("private", "private/key")] == [0o700, 0o600]
    assert permissions(copy / "tool") & 0o7700 == 0o700
    for name in ("shared", "tool"):
        (work / name).write_text("2")
        (work / name).chmod(0o600)
    await trace.restore(node, work)
    assert [permissions(work / name) for name in ("shared", "tool")] == [0o600, 0o700]


async def test_a_file_becomes_a_directory_and_back(trace, work):
    as_file = await snapshot_of(trace, work, {"a": "file"})
    as_folder = await snapshot_of(trace, work, {"a/b/c": "deep"})
    for node, expected in [(as_file, {"a": "file"}), (as_folder, {"a/b/c": "deep"})]:
        await trace.restore(node, work)
        assert read_files(work) == expected
    write_files(work, {"a/notes": "mine"})
    assert list((await trace.restore(as_file, work)).blocked) == ["a"]
    assert read_files(work)["a/notes"] == "mine"


async def test_pipes_and_the_ledger_are_never_replaced(work):
    os.mkfifo(work / "pipe")
    async with ledger.open(work / "records") as led:
        trace = await led.trace("task")
        node = await trace.add_node({"type": "write"}, files={"pipe": "x", "records/new": "x", "fine": "x"})
        assert (await trace.restore(node, work)).blocked == {"pipe": "special", "records/new": "ledger"}
    assert (work / "pipe").is_fifo()
    assert (work / "fine").exists()


async def test_an_edit_made_during_the_restore_stays(trace, work, monkeypatch):
    old = await snapshot_of(trace, work, {"a": "1"})
    await snapshot_of(trace, work, {"a": "2", "b": "2"})
    commit = RestoreWriter.commit
    monkeypatch.setattr(
        RestoreWriter, "commit", lambda self: (write_files(work, {"a": "late", "b": "late"}), commit(self))
    )
    assert set((await trace.restore(old, work)).blocked) == {"a", "b"}
    assert read_files(work) == {"a": "late", "b": "late"}


async def test_a_full_disk_changes_nothing(trace, work, monkeypatch):
    old = await snapshot_of(trace, work, {"a": "1", "b": "1"})
    await snapshot_of(trace, work, {"a": "2", "b": "2", "c": "2"})
    create = RestoreWriter.create

    def fail_on_second(self, path):
        if path == b"b":
            raise OSError(28, "No space left on device")
        return create(self, path)

    monkeypatch.setattr(RestoreWriter, "create", fail_on_second)
    with pytest.raises(ledger.FileSystemStateError, match="No space"):
        await trace.restore(old, work)
    assert read_files(work) == {"a": "2", "b": "2", "c": "2"}


async def test_two_names_of_one_file_are_both_restored(trace, work):
    old = await snapshot_of(trace, work, {"a": "1", "b": "2"})
    await snapshot_of(trace, work, {"a": "3"})
    os.link(work / "a", work / "b")
    settle()
    assert not (await trace.restore(old, work)).blocked
    assert read_files(work) == {"a": "1", "b": "2"}


async def test_a_cancelled_restore_leaves_no_litter_and_can_be_repeated(trace, work, monkeypatch):
    old, _ = [await snapshot_of(trace, work, {"a": text, "b": text}) for text in "12"]
    create, loop = RestoreWriter.create, asyncio.get_running_loop()

    def cancel_midway(self, path):
        loop.call_soon_threadsafe(restoring.cancel)
        settle()
        return create(self, path)

    with monkeypatch.context() as patch:
        patch.setattr(RestoreWriter, "create", cancel_midway)
        with pytest.raises(asyncio.CancelledError):
            await (restoring := asyncio.create_task(trace.restore(old, work)))
    assert read_files(work) == {"a": "2", "b": "2"}
    await trace.restore(old, work)
    assert read_files(work) == {"a": "1", "b": "1"}


async def test_without_the_key_only_files_with_credentials_are_refused(url, work, tmp_path, monkeypatch):
    async with ledger.open(url) as led:
        trace = await led.trace("task")
        plain, secret = [await snapshot_of(trace, work, {"a": text, "z": last}) for text, last in ["12", ("3", KEY)]]
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "another machine"))
    monkeypatch.delenv("NODELEDGER_KEY", raising=False)
    async with ledger.open(url) as led:
        trace = await led.find_trace("task")
        await trace.restore(plain, copy := tmp_path / "copy")
        with pytest.raises(ledger.MissingKeyError):
            await trace.restore(secret, copy)
        assert "[masked:" in await trace.load_code_file(secret, "z")
    assert read_files(copy) == {"a": "1", "z": "2"}
