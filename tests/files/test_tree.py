import pytest

from blobstore import Blob
from ledger.errors import IntegrityError, InvalidInputError
from ledger.files.paths import parse_path
from ledger.files.tree import EMPTY, FILE_MODE, Entry, Trees, folder_blob, reachable


async def edit_tree(store, root, changes):
    trees = Trees(store)
    edited = await trees.write_files(root, {parse_path(path): content for path, content in changes.items()})
    return edited, trees.new_blobs


async def saved(store, root, changes):
    root, blobs = await edit_tree(store, root, changes)
    await store.put_many(blobs)
    return root


async def test_the_digest_depends_only_on_the_files(store):
    direct = await saved(store, None, {"b/c": b"1", "a": b"2"})
    detour = await saved(store, None, {"./a": b"2", "b": b"file", "x/y/z": b"3"})
    assert await saved(store, detour, {"b": None, "b//c": b"1", "x/y/z": None, "never/was": None}) == direct
    assert await saved(store, direct, {"a": None, "b/c": None}) == EMPTY


async def test_an_edit_makes_only_the_folders_above_it(store):
    root = await saved(store, None, {f"{folder}/{name}": name.encode() for folder in "abcd" for name in "xyz"})
    assert len((await edit_tree(store, root, {"a/x": b"new"}))[1]) == 3


@pytest.mark.parametrize(
    "path", ["", ".", "/etc/x", "../x", "a/../../x", ".git/config", "a/.GIT/x", "a\0b", "x" * 256, 7]
)
async def test_unsafe_paths_are_refused(store, path):
    with pytest.raises(InvalidInputError):
        await edit_tree(store, None, {path: b""})


@pytest.mark.parametrize("changes", [{"file/x": b""}, {"folder": b""}, {"new": b"", "new/x": b""}])
async def test_a_file_does_not_silently_replace_a_folder(store, changes):
    root = await saved(store, None, {"file": b"1", "folder/x": b"2"})
    with pytest.raises(InvalidInputError, match="both a file and a folder"):
        await edit_tree(store, root, changes)


@pytest.mark.parametrize("name", [b"..", b"../x", b".git"])
async def test_a_stored_folder_with_an_unsafe_name_is_refused(store, name):
    content = Blob.of(b"x")
    folder = folder_blob(b"", {name: Entry(FILE_MODE, content.digest, 1)})
    await store.put_many([content, folder])
    with pytest.raises(IntegrityError, match="unsafe"):
        await Trees(store).leaves(folder.digest)


async def test_reachable_finds_every_blob_and_skips_seen_folders(store):
    first, blobs = await edit_tree(store, None, {"a/b/c": b"1", "d/e": b"2"})
    await store.put_many(blobs)
    second, added = await edit_tree(store, first, {"d/e": b"3"})
    await store.put_many(added)
    seen = set()
    for root, expected in ((first, blobs), (second, added), (first, [])):
        found = {digest async for batch in reachable(store, root, seen) for digest in batch}
        assert found == {blob.digest for blob in expected}
