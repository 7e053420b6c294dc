"""Fuzzers that put bad data in a ledger's files, and then use the ledger."""

import shutil
import sqlite3
import stat
from contextlib import closing

from msgspec import msgpack

import blobstore
import ledger
from blobstore import Blob
from blobstore.catalog import FRAMES
from blobstore.compression import DENSE, FAST
from blobstore.frames import Copy, Frame, Recipe, Record, build_frame, recipe_record
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec
from tests.faults.disk import read_files, write_files
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_packed
from tests.fuzz.parsers import mutate_compressed, mutate_frame
from tests.fuzz.specimen import each_of, make_specimen, use_ledger

_CELLS = [None, 0, -1, 3, 2**40, 2**63 - 1, -(2**63), 0.5, "", "text", b"", b"\xff" * 16]


def _fuzzer_of(damage):
    async def fuzzer(folder):
        url = folder / "ledger"
        await make_specimen(url)
        sound = read_files(folder)

        async def case(generator):
            write_files(folder, sound)
            with closing(sqlite3.connect(url / "ledger.db", isolation_level=None)) as database:
                damage(generator, database, url)
            await use_ledger(url)

        return case

    return fuzzer


@_fuzzer_of
def packs(generator, database, url):
    """Frames and their recipes, in the database and in a pack."""
    rows = database.execute("SELECT id, pack, at, length, header, body FROM frames").fetchall()
    identifier, pack, at, length, header, body = generator.choice(rows)
    if pack:
        data = (path := url / "packs" / pack).read_bytes()
        body = data[at : at + length]
    frame = mutate_frame(generator, Frame(header, body))
    if pack:
        path.write_bytes(mutate_bytes(generator, data) if generator.random() < 0.2 else data + frame.body)
    row = (frame.header, None if pack else frame.body, len(data) if pack else None, len(frame.body), identifier)
    database.execute("UPDATE frames SET header = ?, body = ?, at = ?, length = ? WHERE id = ?", row)


@_fuzzer_of
def rows(generator, database, url):
    """Any cell of any table. SQLite lets a column hold any type."""
    tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY 1")]
    table = generator.choice([name for name in tables if database.execute(f"SELECT 1 FROM {name}").fetchall()])
    found = database.execute(f"SELECT * FROM {table}")
    columns, row = [column[0] for column in found.description], generator.choice(found.fetchall())
    column, old = generator.choice(list(zip(columns, row, strict=True)))
    new = generator.choice(_CELLS)
    if (table, column) == ("settings", "value") and generator.random() < 0.8:
        new = mutate_json(generator, old.encode()).decode(errors="replace")
    elif column == "entries" and generator.random() < 0.8:
        new = mutate_compressed(generator, old)
    same_row = " AND ".join(f"{name} IS ?" for name in columns)
    try:
        database.execute(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE {same_row}", (new, *row))
    except sqlite3.IntegrityError:
        database.execute(f"DELETE FROM {table} WHERE {same_row}", row)


async def plant(store, frame):
    """Put a frame in a store, unchecked."""
    row = (1000, None, None, len(frame.body), frame.header, frame.body)
    await store.database.write(lambda session: session.put(FRAMES, [row]))
    store.catalog.invalidate()


async def recipes(folder):
    """A few recipes that copy from one another, in circles too, with ranges that may not exist."""
    text = Blob.of(b"0123456789")
    digests = [bytes([number]) * 32 for number in range(3)]
    numbers = [0, 0, 0, 1, 2, 5, 10, 11, -1, 2**31, 2**40, 2**64 - 1]

    def make_recipe(generator):
        sources = generator.choices([text.digest] * 3 + digests, k=generator.randrange(4))
        copies = [Copy(source, *generator.choices(numbers, k=2)) for source in sources]
        return Recipe(generator.choice(numbers), [b"new"] * generator.randrange(2) + copies)

    async def case(generator):
        records = [Record(text.digest, text.data), *(recipe_record(d, make_recipe(generator)) for d in digests)]
        shutil.rmtree(folder / "store", ignore_errors=True)
        async with blobstore.open(folder / "store") as store:
            await plant(store, build_frame(records, generator.choice((FAST, DENSE))))
            await each_of(store.verify, lambda: store.read_range(digests[1], 1, 5))
            assert await store.get(text.digest) == text.data
            await store.get(digests[0])
            raise AssertionError("a blob with another digest was returned")

    return case


async def folders(folder):
    """Snapshots that another writer could have signed. Restoring one must touch nothing outside its directory."""
    url, outside = folder / "ledger", folder / "outside"
    target = outside / "inner" / "target"
    # Every way out leads somewhere in `outside`, so that a fault harms nothing and is seen.
    names = [b"a", b"A", b"b", b"", b".", b"..", b"../x", b".git", b"a/b", b"\xff\n", b"n" * 300, bytes(outside / "x")]
    names += [b"a", b"b", b"c", b"d", b".gitignore", b"[masked:email:00]", b"[masked:char:2e2e2f78]"] * 2
    leaves = [Blob.of(data) for data in (b"text\n", b"", b"..", b"\0", b"\x80", b"[masked:char:zz]", bytes(outside))]
    kinds = [stat.S_IFREG | 0o644] * 4 + [stat.S_IFLNK | 0o777, stat.S_IFREG | 0o6777, stat.S_IFIFO, 0, -1, 2**40]

    def make_folder(generator, blobs, depth):
        entries = {}
        for name in generator.sample(names, generator.randrange(4)):
            if depth and generator.random() < 0.4:
                entries[name] = [stat.S_IFDIR | 0o755, make_folder(generator, blobs, depth - 1).digest, 0]
            else:
                leaf = generator.choice(leaves)
                size = generator.choice([len(leaf.data)] * 8 + [-1, 2**62])
                entries[name] = [generator.choice(kinds), leaf.digest, size]
        blobs.append(Blob.of(msgpack.encode(entries)))
        return blobs[-1]

    async def case(generator):
        for path in (url, outside):
            shutil.rmtree(path, ignore_errors=True)
        target.mkdir(parents=True)
        blobs, mangled = list(leaves), generator.random() < 0.4
        root = make_folder(generator, blobs, 2)
        if mangled:
            blobs.append(root := Blob.of(mutate_packed(generator, root.data)))
        async with ledger.open(url) as led:
            trace = await led.trace("task")
            change = Change(trace.task)
            change.blobs += blobs
            change.add_node(NodeSpec(name="files", snapshot=root.digest))
            await change.commit()
            await each_of(
                lambda: trace.diff_nodes("root", "001"),
                lambda: trace.load_file_bytes("001", "a"),
                lambda: trace.blame_all_files("001"),
                lambda: trace.restore("001", target, preview=mangled),
                led.verify,
                led.compact,
            )
            beside = [*outside.iterdir(), *target.parent.iterdir(), *target.glob(".git")]
            assert beside == [target.parent, target], f"a restore wrote outside its directory: {beside}"
            await trace.list_code_files("001")

    return case
