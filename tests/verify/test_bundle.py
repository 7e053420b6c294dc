import io
import json
import zipfile
from base64 import b64decode, b64encode
from pathlib import Path

import pytest
import zstandard
from msgspec import msgpack

import ledger
from blobstore import digest_of
from ledger.log import events, sequencing
from ledger.log.events import decode_event, encode_event
from ledger.log.ids import POLICIES
from ledger.log.merkle import leaf_hash
from ledger.log.notes import SamplingSet
from ledger.log.signed_notes import Signer
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec
from ledger.verify.bundle import format, writing
from ledger.verify.bundle.checking import verify_bundle
from tests.support import run_command, sql

SECRET = "sk-ant-api03-" + "Zq8x" * 12


async def fill(led):
    stranger, source, doomed = [await led.trace(name) for name in ("stranger-task", "source-task", "doomed-task")]
    await source.add_node({"type": "unused"}, "source private")
    await source.add_node({"type": "table"}, "the used table", baggage={"user": "source baggage"})
    await doomed.add_node({"type": "gone"}, "doomed text")
    used = [(await source.get_node("002")).id, (await doomed.get_node("001")).id]
    trace = await led.trace("case", "mail ann@example.com")
    await trace.add_node({"type": "edit", "key": SECRET}, {"b": 1, "a": 2}, files={"src/a.py": "print(1)\n"})
    for number in range(20):
        await stranger.add_node({"type": "other"}, f"stranger private {number}")
    await trace.add_node({"type": "answer"}, "the answer", uses=used)
    await led.storage.note(POLICIES, SamplingSet("errors"))
    change = Change(trace.task)
    change.start_call(NodeSpec(name="deploy"))
    await change.commit()
    await led.erase("doomed-task")


class Opened:
    """A bundle's members, to be changed and packed again."""

    def __init__(self, data, key=None):
        self.key = key
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
        self.lines = [json.loads(line) for line in self.members[format.LOG].splitlines()]
        self.blobs = {}
        stream = io.BytesIO(zstandard.ZstdDecompressor().stream_reader(self.members[format.BLOBS]).read())
        while header := stream.read(format.BLOB_HEADER.size):
            self.blobs[header] = stream.read(format.BLOB_HEADER.unpack(header)[2])

    def events(self, *types):
        shown = [(at, b64decode(line["event"])) for at, line in enumerate(self.lines) if "event" in line]
        return [(at, entry) for at, entry in shown if not types or decode_event(entry).type in types]

    def hide(self, at):
        """Put an event's hash in its place, as an erasure does."""
        self.lines[at] = {"level": 0, "hash": b64encode(leaf_hash(b64decode(self.lines[at]["event"]))).decode()}

    def packed(self, replaced=None):
        log = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in self.lines)
        blobs = zstandard.compress(b"".join(header + data for header, data in self.blobs.items()))
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in (self.members | {format.LOG: log, format.BLOBS: blobs} | (replaced or {})).items():
                archive.writestr(name, data)
        return file

    def faults(self, replaced=None):
        report = verify_bundle(self.packed(replaced), key=self.key)
        assert report.ok == (not report.problems)
        return {problem.kind: problem.message for problem in report.problems}


async def bundled(led, task="case", **options):
    await led.bundle(task, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
async def local(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        await fill(led)
        yield led


@pytest.fixture
async def opened(local):
    opened = Opened(await bundled(local), await local.verifier_key())
    assert not opened.faults()
    return opened


async def test_a_stranger_checks_a_bundle_and_learns_of_nothing_else(led, cli, tmp_path, monkeypatch):
    await fill(led)
    key, file = await led.verifier_key(), tmp_path / "case.zip"
    assert json.loads(cli("bundle", "case", "-o", file, "--json").stdout)["lineage_nodes"] == 1
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.delenv("NODELEDGER_KEY", raising=False)
    done = run_command(tmp_path / "no-ledger", "verify", file, "--key", key, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"], report["problems"]) == (0, True, [])
    for expected in ("deploy", "1 email", "policy errors", "erased 1 other task", "uses nodes that are not here"):
        assert expected in " ".join(report["notes"])
    assert not (tmp_path / "no-ledger").exists() and not (tmp_path / "elsewhere").exists()
    assert "Who signed it" in verify_bundle(file).not_proved[0]

    opened = Opened(file.read_bytes())
    shown = b"".join([*opened.members.values(), *opened.blobs.values(), *(entry for _, entry in opened.events())])
    assert b"the used table" in shown and b"print(1)" in shown
    for hidden in ("stranger", "source", "doomed", "ann@example.com", SECRET):
        assert hidden.encode() not in shown
    sealed = {decode_event(entry).blobs.get("sealed") for _, entry in opened.events()} - {None}
    assert sealed and sealed.isdisjoint(map(digest_of, opened.blobs.values()))


async def test_lineage_can_be_left_out_and_tasks_put_together(local):
    assert b"the used table" not in b"".join(Opened(await bundled(local, lineage=False)).blobs.values())
    report = verify_bundle(io.BytesIO(await bundled(local, ["case", "source-task"])))
    assert report.ok and sum("with no gap" in line for line in report.proved) == 2


async def test_any_changed_byte_fails_or_changes_nothing(local):
    data, key = await bundled(local), await local.verifier_key()
    sound = verify_bundle(io.BytesIO(data), key=key)
    for at in range(0, len(data), 3):
        report = verify_bundle(io.BytesIO(data[:at] + bytes([data[at] ^ 0x21]) + data[at + 1 :]), key=key)
        assert not report.ok or report == sound
    assert not verify_bundle(io.BytesIO(data[:-200]), key=key).ok


async def test_a_changed_event_fails(opened):
    at, entry = opened.events("node")[-1]
    opened.lines[at]["event"] = b64encode(entry.replace(b"answer", b"forged")).decode()
    assert "signature" in opened.faults()


@pytest.mark.parametrize(("cut", "kinds"), [(slice(0, 1), {"key", "storage"}), (slice(-1, None), {"signature"})])
async def test_a_cut_head_or_tail_of_the_log_fails(opened, cut, kinds):
    del opened.lines[cut]
    assert kinds & set(opened.faults())


@pytest.mark.parametrize("types", [("task",), ("call",), ("node",), ("task", "node", "call"), ("note",)])
async def test_a_cut_or_removed_task_and_a_forged_erasure_fail_though_the_tree_is_intact(opened, types):
    for at, _ in opened.events(*types):
        opened.hide(at)
    assert "event" in opened.faults() and "signature" not in opened.faults()


async def test_a_statement_that_was_moved_to_fit_fails(opened):
    opened.hide(opened.events("call")[0][0])
    statement = opened.members[format.STATEMENT].replace(b'"events":4', b'"events":3')
    assert statement != opened.members[format.STATEMENT]
    assert "signature" in opened.faults({format.STATEMENT: statement})


async def test_the_key_holder_cannot_leave_a_gap_unnoticed(local, monkeypatch):
    select = writing.select

    async def with_a_gap(*arguments, **options):
        chosen = await select(*arguments, **options)
        del chosen.own[1]
        return chosen

    monkeypatch.setattr(writing, "select", with_a_gap)
    assert "only the first 1" in Opened(await bundled(local)).faults()["event"]


async def test_reordered_events_fail(opened):
    (first, _), (second, _) = opened.events("node")[-2:]
    opened.lines[first], opened.lines[second] = opened.lines[second], opened.lines[first]
    assert "signature" in opened.faults()


async def test_each_missing_or_changed_blob_fails(opened):
    for header, data in list(opened.blobs.items()):
        opened.blobs[header] = data[::-1]
        assert "damaged" in opened.faults()["blob"] or "no event" in opened.faults()["blob"]
        del opened.blobs[header]
        assert "blob" in opened.faults()
        opened.blobs[header] = data


async def test_a_bundle_signed_again_with_another_key_fails(opened, tmp_path):
    async with ledger.open(tmp_path / "forgery") as forger:
        await fill(forger)
        assert set(Opened(await bundled(forger), opened.key).faults()) == {"key"}
    forger = Signer(opened.key.partition("+")[0], bytes(32))
    texts = {
        name: opened.members[name].decode().rpartition("\n\n")[0] for name in (format.CHECKPOINT, format.STATEMENT)
    }
    assert "signature" in opened.faults({name: forger.note(f"{text}\n") for name, text in texts.items()})


@pytest.mark.parametrize("path", ["../../escape", "/etc/escape", "blobs/../../escape"])
async def test_a_bad_path_is_refused(opened, path):
    assert "escape" in opened.faults({path: "x"})["storage"]


async def test_a_huge_expansion_is_refused_unread(opened):
    for name in (format.LOG, format.STATEMENT):
        assert "past the limit" in opened.faults({name: bytes(20 * 2**20)})["storage"]
    zeros = zstandard.compress(bytes(2**24))
    bomb = zstandard.compress(format.BLOB_HEADER.pack(bytes(32), False, 2**34)) + zeros * 2**10
    assert "expands past" in opened.faults({format.BLOBS: bomb})["storage"]


async def test_repetitive_values_are_padded_to_the_limit_that_a_bomb_breaks(local, monkeypatch):
    monkeypatch.setattr(format, "FREE_EXPANSION", 0)
    await (await local.trace("case")).add_node({"type": "zeros"}, "0" * 8 * 2**20)
    data = await bundled(local)
    assert verify_bundle(io.BytesIO(data)).ok
    monkeypatch.setattr(format, "MAX_EXPANSION", 500)
    assert "past the limit" in str(verify_bundle(io.BytesIO(data)).problems)


async def test_a_changed_index_is_not_signed_as_the_end_of_a_task(local, sqlite_url, tmp_path):
    await local._log.settle()
    sql(sqlite_url, "UPDATE tasks SET events = events - 1 WHERE name = 'case'")
    sql(sqlite_url, "DELETE FROM task_events WHERE seq = (SELECT seq FROM nodes WHERE name = 'deploy')")
    with pytest.raises(ledger.IntegrityError, match="leaves out"):
        await local.bundle("case", tmp_path / "case.zip")
    assert not list(tmp_path.iterdir())


async def test_a_bundle_follows_a_rotation_and_extends_a_checkpoint(local):
    first, kept = await local.verifier_key(), await local.checkpoint()
    await (await local.trace("stranger-task")).add_node({"type": "more"})
    await local.rotate_key()
    report = verify_bundle(io.BytesIO(data := await bundled(local, checkpoint=kept)), key=first, checkpoint=kept)
    assert report.ok and "extends the given checkpoint" in " ".join(report.proved) and "rotated" in report.notes[0]
    await (await local.trace("case")).add_node({"type": "later"})
    assert verify_bundle(io.BytesIO(data), checkpoint=await local.checkpoint()).found("checkpoint")


def test_other_files_are_bad_input(tmp_path):
    for content in (b"", b"just text"):
        Path(file := tmp_path / "file").write_bytes(content)
        done = run_command(tmp_path / "none", "verify", file)
        assert done.exit_code == 2 and "not a bundle" in done.stderr


async def test_a_bundle_cannot_replace_the_ledger(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        await led.trace("task")
        with pytest.raises(ledger.LedgerError, match="is not replaced"):
            await led.bundle("task", led._log.database.location)
        assert (await led.verify()).ok


async def test_an_event_of_a_later_release_needs_an_upgrade_if_signed_and_is_damage_if_not(local, monkeypatch):
    trace, key = await local.trace("case"), await local.verifier_key()
    await trace.add_node({"type": "step"})
    await local.bundle("case", file := io.BytesIO())
    opened = Opened(file.getvalue(), key)
    at, entry = opened.events("node")[-1]
    opened.lines[at] = {"event": b64encode(entry.replace(b"completed", b"postponed")).decode()}
    assert "no known type, and is not what was signed" in str(verify_bundle(opened.packed(), key=key).problems[-1])

    with monkeypatch.context() as later_release:
        later_release.setattr(sequencing, "encode_event", lambda e: encode_event(e).replace(b"completed", b"postponed"))
        later_release.setattr(events, "_decode_event", lambda e: read(e.replace(b"postponed", b"completed")))
        read = msgpack.Decoder(events.Event).decode
        await trace.add_node({"type": "step"})
        await local.bundle("case", file := io.BytesIO())
    with pytest.raises(ledger.FormatVersionError, match="upgrade"):
        verify_bundle(file, key=key)
