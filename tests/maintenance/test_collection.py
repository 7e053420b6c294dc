"""Compaction of a blob store with no ledger."""

import asyncio
import random

import pytest

import blobstore
from blobstore import BlobNotFoundError, CollectedError, IntegrityError, marks, repacking
from blobstore.compaction import Roots, compact
from blobstore.frames import Copy
from blobstore.repacking import RepackPolicy
from tests.maintenance.support import prose


@pytest.fixture(params=[("store", 2**20), ("store.db", 2**20), ("store", 2)], ids=["folder", "file", "little memory"])
async def store(request, tmp_path, monkeypatch):
    name, most_held = request.param
    monkeypatch.setattr(marks, "_MAX_ROOTS", most_held)
    async with blobstore.open(tmp_path / name) as opened:
        yield opened


def keeping(roots):
    async def find(_):
        yield Roots(list(roots), recent=True)

    return lambda: find


async def depth_of(store, digest):
    """Return the true depth, after checking that the stated one is no less."""
    record = await store.reader.record(digest)
    if not record.is_recipe:
        return 0
    recipe = record.recipe()
    sources = {piece.source for piece in recipe.pieces if isinstance(piece, Copy)}
    depth = 1 + max([await depth_of(store, source) for source in sources], default=0)
    assert recipe.depth >= depth
    return depth


@pytest.mark.parametrize("seed", range(4))
async def test_any_subset_of_related_blobs_survives_and_the_rest_goes(store, seed, monkeypatch):
    monkeypatch.setattr(repacking, "_BLOBS_PER_SWAP", 3)
    generator, texts, blobs = random.Random(seed), {0: prose(0, 9000), 1: prose(1, 600_000)}, {}
    for step in range(24):
        group = int(step % 6 == 0)
        at = generator.randrange(len(texts[group]))
        texts[group] = texts[group][:at] + prose(f"{seed} {step}", 300) + texts[group][at + 100 :]
        blobs[await store.put(texts[group].encode(), group=group)] = texts[group].encode()
        await store.database.write(store.catalog.settle)
    live = list(blobs)
    for policy in (RepackPolicy(recompress=False), RepackPolicy(recompress=False, move_over=400), RepackPolicy()):
        live = generator.sample(live, len(live) // 2)
        await compact(store, keeping(live), policy)
        assert await store.get_many(live) == {digest: blobs[digest] for digest in live}
        assert await store.missing(blobs) == set(blobs) - set(live)
        assert await store.verify() == []
        for digest in live:
            await depth_of(store, digest)
    await compact(store, keeping([]))
    assert (
        await store.database.read(lambda s: s.execute("SELECT * FROM frames") + s.execute("SELECT * FROM blob_index"))
        == []
    )
    assert [name async for name in store.packs.names()] == []


async def test_without_roots_everything_is_kept_and_a_second_run_does_nothing(store):
    blobs = {await store.put(data): data for data in (prose(n, 3000 if n else 1_200_000).encode() for n in range(40))}
    planned = await compact(store, dry_run=True)
    report = await compact(store)
    assert planned.frames_rewritten and report.bytes_after < report.bytes_before and report.blobs_removed == 0
    generation = await store.current_generation()
    again = await compact(store)
    assert (again.frames_rewritten, again.packs_removed, await store.current_generation()) == (0, 0, generation)
    assert await store.get_many(blobs) == blobs


async def test_a_root_that_appears_just_before_the_swap_is_kept(store):
    late, dead, calls = await store.put(b"late"), await store.put(b"dead"), []

    async def find(through):
        calls.append(through)
        yield Roots([late] if through is not store else [])  # Only under the write lock.

    await compact(store, lambda: find)
    assert await store.missing([late, dead]) == {dead}


async def test_a_blob_written_meanwhile_keeps_its_bytes_and_frees_its_dead_source(store):
    text, roots = prose(0, 20_000), []
    dead = await store.put(f"secret {text}".encode(), group="file")

    async def find(_):
        if not roots:
            roots.append(await store.put(f"public {text}".encode(), group="file"))
            assert (await store.reader.record(roots[0])).is_recipe
        yield Roots(roots)

    await compact(store, lambda: find)
    assert await store.get(roots[0]) == f"public {text}".encode()
    assert await store.missing([dead]) == {dead}


async def test_a_writer_that_relied_on_a_collected_blob_is_refused(store):
    await store.put(b"dead")
    generation = await store.current_generation()
    await compact(store, keeping([]))
    with pytest.raises(CollectedError):
        await store.database.read(lambda session: store.check_generation(session, generation))


async def test_a_read_that_began_before_its_blob_was_stored_again_finishes(store):
    text = prose(0, 20_000)
    await store.put(f"secret {text}".encode(), group="file")
    live = await store.put(f"public {text}".encode(), group="file")
    stale = await store.reader.record(live)
    await compact(store, keeping([live]))
    await store.missing([])
    store.reader.forget()
    assert await store.reader.contents([stale]) == {live: f"public {text}".encode()}


async def test_nothing_is_removed_while_a_root_is_missing(store):
    dead = await store.put(b"dead")
    with pytest.raises(BlobNotFoundError, match="nothing was removed"):
        await compact(store, keeping([await store.put(b"a"), await store.put(b"b"), blobstore.digest_of(b"lost")]))
    assert await store.get(dead) == b"dead"


async def test_a_damaged_frame_stops_collection_only_while_it_is_needed(store):
    digest = await store.put(prose(0, 600_000).encode())
    await store.database.write(lambda session: session.execute("UPDATE frames SET body = x'00' WHERE id > 1"))
    with pytest.raises(IntegrityError):
        await compact(store, keeping([digest]))
    await compact(store, keeping([]))
    assert await store.verify() == []


async def test_stranded_packs_go_but_those_of_other_owners_stay(store):
    for name in (f"{store.catalog.owner}-stranded.pack", "other-store.pack", "notes.txt"):
        await store.packs.write(name, b"bytes")
    assert (await compact(store)).packs_removed == 1
    assert {name async for name in store.packs.names()} == {"other-store.pack", "notes.txt"}


async def test_compactions_at_once_all_finish(store):
    digests = [await store.put(prose(n, 2000).encode()) for n in range(20)]
    await asyncio.gather(*(compact(store, keeping(digests[:10])) for _ in range(4)))
    assert await store.missing(digests) == set(digests[10:])
    assert await store.verify() == []
