"""A fuzzer of bundles. Their author is a stranger, so some cases are signed again after the damage."""

import hashlib
import io
import json
import zipfile
from base64 import b64decode, b64encode

import zstandard

import ledger
from ledger.log.signed_notes import Checkpoint
from ledger.verify.bundle import format
from ledger.verify.bundle.reading import read_log
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_packed


def _zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file


def _with_changed_event(generator, log):
    lines = [json.loads(line) for line in log.splitlines()]
    line = generator.choice([line for line in lines if "event" in line])
    line["event"] = b64encode(mutate_packed(generator, b64decode(line["event"]))).decode()
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


async def bundles(folder):
    async with ledger.open(folder / "ledger") as led:
        await (await led.trace("other")).add_node({"type": "hidden"})
        trace = await led.trace("task", "mail ann@example.com")
        await trace.add_node({"type": "one"}, {"b": 1, "a": 2})
        await trace.save_code_file("001", "src/a.py", "a = 1\n")
        await trace.add_node({"type": "two"}, "bob@example.com")
        await trace.save_thinking("002", "hm")
        await trace.mark_node_failed("002", "wrong")
        await trace.switch_node("001")
        await led.bundle("task", file := io.BytesIO())
        signer = led._log.guard.signer()
    with zipfile.ZipFile(file) as archive:
        sound = {name: archive.read(name) for name in archive.namelist()}
    statement = sound[format.STATEMENT].splitlines()[1]
    blobs = zstandard.ZstdDecompressor().stream_reader(sound[format.BLOBS], read_across_frames=True).read()
    expected = ledger.verify_bundle(file)
    assert expected.ok

    def signed(facts):
        return {format.STATEMENT: signer.note(f"{format.HEADING}{facts.decode(errors='replace')}\n")}

    def signed_log(log):
        with zipfile.ZipFile(_zipped({format.LOG: log})) as archive:
            tree = read_log(archive, set()).frontier
        checkpoint = Checkpoint(signer.key.name, tree.size, tree.root).text
        facts = json.loads(statement) | {"checkpoint": checkpoint, "log_sha256": hashlib.sha256(log).hexdigest()}
        return {format.LOG: log, format.CHECKPOINT: signer.note(checkpoint)} | signed(json.dumps(facts).encode())

    async def case(generator):
        name = generator.choice(format.MEMBERS)
        unsigned = [
            lambda: io.BytesIO(mutate_bytes(generator, file.getvalue())),
            lambda: _zipped(sound | {name: mutate_bytes(generator, sound[name])}),
            lambda: _zipped(sound | {format.LOG: mutate_json(generator, sound[format.LOG])}),
            lambda: _zipped(sound | {format.BLOBS: zstandard.compress(mutate_bytes(generator, blobs))}),
        ]
        signed_again = [
            lambda: _zipped(sound | signed(mutate_json(generator, statement))),
            *[lambda: _zipped(sound | signed_log(_with_changed_event(generator, sound[format.LOG])))] * 3,
        ]
        make = generator.choice(unsigned + signed_again)
        report = ledger.verify_bundle(make())
        if not report.ok:
            raise ledger.IntegrityError(str(report.problems[0]))
        assert make in signed_again or report == expected, "a changed bundle verifies, and says something else"

    return case
