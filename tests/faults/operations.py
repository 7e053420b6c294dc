"""The operations that are interrupted, and what must hold afterwards.

An operation reports each thing that the ledger acknowledged. Running it again finishes it.
"""

import asyncio
import hashlib
import json
import re
import uuid
from contextlib import asynccontextmanager, suppress

import zstandard

import ledger
from tests.faults.disk import read_files
from tests.formats.transcripts import chat, claude_session, lines
from tests.maintenance.support import MARKER, prose

_ZSTD_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_SHARED = prose("shared", 3000)
_PACKED = prose("packed", 2000) * 600  # Too large for the database, and small once compressed.


def fingerprint(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


async def contents(led):
    """What a reader sees of each task, unmasked."""
    found = {}
    for task in await led.tasks():
        trace = await led.find_trace(task.task_id)
        nodes = (await trace.get_tree()).tree
        found[task.task_id] = {label: fingerprint(node.result) for label, node in nodes.items()}
        for name in await trace.list_code_files(last := max(nodes, key=lambda label: (label != "root", label))):
            found[task.task_id][name] = fingerprint(await trace.load_file_bytes(last, name))
    return found


async def attempt(step):
    """Try a step twice, so that a process that met a fault is seen to carry on."""
    with suppress(ledger.LedgerError):
        return await step()
    return await step()


class Operation:
    erases = False

    def __init__(self, root, url=None, stored=None):
        """`stored` returns the contents of all that holds the ledger, by name. By default that is `root`."""
        self.root, self.url, self.copy = root, url or root / "ledger", root / "copy"
        self._stored = stored or (lambda: read_files(root))
        self.kept, self.doomed, self.traces = {}, None, []

    async def prepare(self):
        """Make a ledger with a settled part, a tail, a pack, masked values, files and caches."""
        async with ledger.open(self.url) as led:
            kept, doomed = await led.trace("kept", "mail ann@example.com"), await led.trace(MARKER, MARKER)
            for trace, word in ((kept, "kept"), (doomed, MARKER)):
                await trace.add_node({"type": word}, _SHARED + word, baggage={"user": word})
                await trace.add_node({"type": "mail"}, f"{word} wrote to {word}@example.com")
                await trace.save_code_file("002", f"{word}.py", f"print('{word}')\n")
                await trace.blame_all_files("002")
            await doomed.add_node({"type": "dump"}, MARKER + _PACKED)
            await kept.add_node({"type": "dump"}, _PACKED)
            await led._log.settle()
            await doomed.add_node({"type": "late"}, f"late {MARKER}")
            await kept.add_node({"type": "late"}, f"late {_SHARED}")
            self.kept = await contents(led)
            events = [logged.event async for logged in led._log.events()]
            (task,) = {event.task for event in events if getattr(event.body, "name", None) == MARKER}
        if self.erases:
            self.doomed = self.kept.pop(MARKER)
            ours, others = (
                {
                    trace
                    for event in events
                    if (event.task == task) == side
                    for trace in (event.salt, *event.blobs.values())
                }
                for side in (True, False)
            )
            self.traces = [MARKER.encode(), *(ours - others)]

    async def run(self, report):
        with suppress(ledger.LedgerError):
            await self.finish(report)

    async def finish(self, report):
        async with self.opened() as led:
            await self.steps(led, report)
        report("finished")

    @asynccontextmanager
    async def opened(self):
        led = await attempt(lambda: ledger.open(self.url))
        try:
            yield led
        finally:
            await led.aclose()

    async def add(self, led, report, task, value):
        trace = await attempt(lambda: led.trace(task))
        identifier = uuid.uuid5(uuid.NAMESPACE_OID, value[:100])
        label = await attempt(lambda: trace.add_node({"type": "step"}, value, id=identifier))
        report("node", task, label, fingerprint(value))

    async def check(self, reports):
        """Raise unless the files, as they are now, keep every promise in `reports`."""
        said = {kind: facts for kind, *facts in reports}
        assert "crashed" not in said, f"an error that is not ours: {said['crashed'][0]}"
        if "purged" in said:
            self.check_bytes_are_gone()
        async with ledger.open(self.url) as led:
            found = await self.check_ledger(led, *said.get("checkpoint", ()))
            if "key" in said:
                assert await led.verifier_key() == said["key"][0], "an acknowledged rotation was lost"
        for kind, *facts in reports:
            if kind == "node":
                task, label, value = facts
                assert found.get(task, {}).get(label) == value, f"an acknowledged node was lost: {task} {label}"
        if self.doomed:
            allowed = [None] if "purged" in said else [None, self.doomed]
            assert found.get(MARKER) in allowed, "the erased task can be read, or a part of it"
        await self.check_more(said, found)

    async def check_ledger(self, led, checkpoint=None):
        report = await led.verify(checkpoint=checkpoint)
        assert report.ok, f"it does not verify: {report.problems[0]}"
        found = await contents(led)
        for task, nodes in self.kept.items():
            assert nodes.items() <= found.get(task, {}).items(), f"earlier events of {task} were lost"
        return found

    async def check_more(self, said, found):
        """What is particular to the operation."""

    async def check_can_be_written(self):
        async with ledger.open(self.url) as led:
            await (await led.trace("afterwards")).add_node({"type": "step"}, "bob@example.com")

    def check_bytes_are_gone(self):
        for path, data in self._stored().items():
            for stored in _raw_and_expanded(data or b""):
                assert not any(trace in stored for trace in self.traces), f"erased bytes are in {path.name}"


def _raw_and_expanded(data):
    """Frames are found by their magic number, so those in free pages and stale parts of the WAL are too."""
    yield data
    for match in _ZSTD_FRAME.finditer(data):
        with suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[match.start() :])


class Create(Operation):
    async def prepare(self):
        pass

    async def steps(self, led, report):
        await self.add(led, report, "first", "mail cy@example.com")
        report("checkpoint", await attempt(led.checkpoint))


class Append(Operation):
    async def steps(self, led, report):
        await self.add(led, report, "kept", "mail cy@example.com")
        await self.add(led, report, "new", f"another {_PACKED.upper()}")
        report("checkpoint", await attempt(led.checkpoint))
        together = [self.add(led, report, "kept", f"{number} {_SHARED}") for number in range(4)]
        for outcome in await asyncio.gather(*together, return_exceptions=True):
            if outcome:
                raise outcome
        await attempt(led._log.settle)
        await self.add(led, report, "kept", "the last")

    async def check_more(self, said, found):
        assert len(set(found["kept"].values())) == len(found["kept"]), "a retry added a node twice"


class Import(Operation):
    async def prepare(self):
        await super().prepare()
        self.sources = [self.root / "chat.json", self.root / "session.jsonl"]
        self.sources[0].write_text(json.dumps(chat("Mail di@example.com")))
        self.sources[1].write_bytes(lines(*claude_session()))
        async with ledger.open(self.root.parent / "undisturbed") as led:
            await led.import_files(*self.sources)
            self.imported = await contents(led)

    async def steps(self, led, report):
        await attempt(lambda: led.import_files(*self.sources))
        report("imported")

    async def check_more(self, said, found):
        if "imported" in said:
            assert found == self.kept | self.imported, "the import differs from one that was not interrupted"


class Erase(Operation):
    erases = True

    async def steps(self, led, report):
        assert (await attempt(lambda: led.erase(MARKER, missing_ok=True))).purged
        report("purged")


class Compact(Operation):
    """It finishes a deferred erasure, and moves blobs to packs."""

    erases = True

    async def prepare(self):
        await super().prepare()
        async with ledger.open(self.url) as led:
            await led.erase(MARKER, defer=True)

    async def steps(self, led, report):
        await attempt(lambda: led.compact(move_over=1000))
        report("purged")

    async def check_more(self, said, found):
        if "purged" in said:
            assert not list(self.root.glob("ledger/**/*.tmp")), "compaction left an unfinished pack"


class Rotate(Operation):
    async def steps(self, led, report):
        report("key", await attempt(led.rotate_key))
        await self.add(led, report, "kept", "mail ed@example.com")
        report("checkpoint", await attempt(led.checkpoint))


class HandOver(Operation):
    """A first copy, which then becomes the ledger that is written."""

    async def steps(self, led, report):
        report("copied", (await attempt(lambda: led.copy_to(self.copy, hand_over=True))).checkpoint)

    async def check_more(self, said, found):
        if "copied" in said:
            async with ledger.open(self.copy, create=False) as led:
                await self.check_ledger(led, *said["copied"])
        writers = [url for url in (self.url, self.copy) if await _may_sign(url)]
        assert len(writers) < 2, "both ends can be written"
        assert "copied" not in said or writers == [self.copy], "an acknowledged hand-over was lost"

    async def check_can_be_written(self):
        async with ledger.open(self.copy) as led:
            await led.trace("afterwards")


async def _may_sign(url):
    with suppress(ledger.LedgerError):
        async with ledger.open(url, create=False) as led:
            await led._log.read(led._log.guard.clear_to_sign)
            return True
    return False


class Backup(Operation):
    """An update of a backup, which must carry an erasure over to it."""

    erases = True

    async def prepare(self):
        await super().prepare()
        async with ledger.open(self.url) as led:
            await led.backup(self.copy, include_key=True)
            await led.erase(MARKER)

    async def steps(self, led, report):
        report("copied", (await attempt(lambda: led.backup(self.copy, verify=False))).checkpoint)
        report("purged")

    async def check_more(self, said, found):
        async with ledger.open(self.copy, create=False) as led:
            await self.check_ledger(led, *said.get("copied", ()))


OPERATIONS = {
    "create": Create,
    "append": Append,
    "import": Import,
    "compact": Compact,
    "erase": Erase,
    "rotate": Rotate,
    "copy": HandOver,
    "backup": Backup,
}
