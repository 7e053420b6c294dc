"""Inputs on which a fuzzer once found an error that was not ours."""

import pytest
from msgspec import msgpack

import blobstore
import ledger
from blobstore.frames import Copy, Recipe, build_frame, recipe_record
from ledger.files.tree import FILE_MODE, decode_folder
from ledger.formats import akg
from ledger.log.keys import Secret
from ledger.log.signed_notes import Signer, VerifierKey, open_note
from ledger.values import decode
from tests.fuzz.stored import plant
from tests.support import sql


def test_a_note_or_key_that_was_not_utf8_is_refused():
    signer = Signer("origin", bytes(32))
    with pytest.raises(ledger.IntegrityError, match="not a signed note"):
        open_note("\udcff" + signer.note("text\n"), [signer.key])
    with pytest.raises(ledger.InvalidInputError, match="verifier key"):
        VerifierKey.parse(f"\udcff{signer.key}")
    with pytest.raises(ledger.InvalidInputError, match="random characters"):
        Secret.parse("\udcff" * 40)


@pytest.mark.parametrize(
    "entry", [(-1, bytes(32), 0), (2**40, bytes(32), 0), (FILE_MODE, b"", 0), (FILE_MODE, bytes(32), -1)]
)
def test_a_folder_with_an_impossible_entry_is_refused(entry):
    with pytest.raises(ledger.IntegrityError, match="not a snapshot folder"):
        decode_folder(bytes(32), msgpack.encode({b"name": entry}))


@pytest.mark.parametrize(("offset", "length"), [(0, 2**28), (0, -4), (8, 3)])
async def test_a_recipe_with_an_impossible_range_is_refused_before_it_is_assembled(tmp_path, offset, length):
    async with blobstore.open(tmp_path / "store") as store:
        record = recipe_record(bytes(32), Recipe(1, [Copy(await store.put(b"0123456789"), offset, length)]))
        await plant(store, build_frame([record], 1))
        with pytest.raises(blobstore.BlobCorruptError, match=r"past the end|recipe is damaged"):
            await store.get(record.digest)


@pytest.mark.timeout(30)
async def test_a_recipe_that_copies_itself_is_refused_at_once(tmp_path):
    digest = bytes(32)
    pieces = [Copy(digest, at, 1) for at in range(500)]
    async with blobstore.open(tmp_path / "store") as store:
        await plant(store, build_frame([recipe_record(digest, Recipe(1, pieces))], 1))
        with pytest.raises(blobstore.BlobCorruptError, match="never ends"):
            await store.get(digest)


def test_a_float_that_is_too_large_is_refused():
    with pytest.raises(ledger.IntegrityError, match="malformed"):
        decode(b'{"$type":"float","value":1%s}' % (b"0" * 400), None)


@pytest.mark.parametrize("name", ["indexed", "frames_indexed"])
def test_a_watermark_that_is_too_large_is_reported(sqlite_url, name):
    with ledger.open(sqlite_url) as led:
        led.trace("task", "input")
    sql(sqlite_url, "UPDATE settings SET value = ? WHERE name = ?", str(2**70), name)
    with ledger.open(sqlite_url) as led:
        assert not led.verify().ok


@pytest.mark.parametrize("checks", ["text", 7])
def test_a_log_row_whose_checks_have_another_type_is_reported(sqlite_url, checks):
    with ledger.open(sqlite_url) as led:
        led.trace("task")
    sql(sqlite_url, "UPDATE segments SET checks = ? WHERE stop = 2", checks)
    with ledger.open(sqlite_url) as led:
        assert led.verify().found("event")


def test_the_spare_bits_of_a_signature_cannot_be_changed():
    signer = Signer("origin", bytes(32))
    note = signer.note("text\n")
    with pytest.raises(ledger.IntegrityError, match="not base64"):
        open_note(f"{note[:-3]}{chr(ord(note[-3]) + 1)}=\n", [signer.key])


@pytest.mark.parametrize("damage", ["UPDATE frames SET id = ?", "UPDATE tasks SET tokens = ?"])
def test_a_number_that_cannot_grow_is_damage(sqlite_url, damage):
    with ledger.open(sqlite_url) as led:
        led.trace("task").add_node({"type": "one"})
        led.tasks()
    sql(sqlite_url, damage, 2**63 - 1)
    with ledger.open(sqlite_url) as led, pytest.raises(ledger.IntegrityError, match="damaged"):
        led.trace("task").add_node({"type": "two"}, metrics={"tokens": 1})


def test_a_task_folder_with_a_field_of_the_wrong_type_is_refused(sqlite_url, tmp_path):
    (pending := tmp_path / "task/nodes/root" / akg.PENDING_FILE).parent.mkdir(parents=True)
    (tmp_path / "task" / akg.TRACE_FILE).write_text('{"tree": {"root": {}}}')
    pending.write_text('{"pending_tools": true}')
    with ledger.open(sqlite_url) as led, pytest.raises(ledger.LedgerError, match="wrong type"):
        led.import_files(tmp_path / "task")
