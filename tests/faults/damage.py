"""Changing one stored byte: `verify` notices, or no reader does."""

import asyncio
import os
import random
from contextlib import suppress

import ledger
from tests.faults.child import one_thread, run_child
from tests.faults.disk import read_files, write_files
from tests.faults.operations import Operation, contents

TARGETS = {"database": "ledger.db", "wal": "ledger.db-wal", "pack": "*.pack"}


class Damage:
    """A ledger whose writer died, so that its newest commits are only in the WAL."""

    def __init__(self, folder, seed):
        self.root, self._seed = folder / "disk", seed
        self.root.mkdir(parents=True)
        os.environ["NODELEDGER_HOME"] = str(self.root / "home")
        self._operation = Operation(self.root)
        asyncio.run(self._operation.prepare())
        self._checkpoint = run_child(self._write_and_die).reports[-1][1]
        self._sound = read_files(self.root)
        self._expected = asyncio.run(self._read_everything())

    def change(self, target, count):
        """Change `count` bytes, one at a time. Most of a page is zeros, so few of the changes go there."""
        generator = random.Random(self._seed)
        places = [
            (path, at)
            for path, data in self._sound.items()
            if path.match(TARGETS[target])
            for at, byte in enumerate(data)
            if byte or generator.random() < 0.05
        ]
        for path, at in generator.sample(places, min(count, len(places))):
            data, mask = bytearray(self._sound[path]), generator.choice((1, 2, 4, 8, 16, 32, 64, 128, 255))
            data[at] ^= mask
            write_files(self.root, self._sound | {path: data})
            yield f"byte {at} of {path.name} xor {mask}"

    def judge(self):
        """Say what came of the change, or raise."""
        with one_thread():
            return asyncio.run(self._judge())

    async def _judge(self):
        if not await self._verifies():
            # Reads may fail, with our errors, or show an earlier state. They may not show what was never written.
            with suppress(ledger.LedgerError):
                async with ledger.open(self._operation.url, create=False) as led:
                    written = {value for nodes in self._expected[0].values() for value in nodes.values()}
                    for nodes in (await contents(led)).values():
                        assert written.issuperset(nodes.values()), "a reader was given a value that was never written"
            return "detected"
        assert await self._verifies(checkpoint=self._checkpoint), "only a kept checkpoint shows it"
        assert await self._read_everything() == self._expected, "it verifies, but a reader sees something else"
        return "harmless"

    async def _verifies(self, **options):
        with suppress(ledger.LedgerError):
            async with ledger.open(self._operation.url, create=False) as led:
                return (await led.verify(**options)).ok
        return False

    async def _read_everything(self):
        async with ledger.open(self._operation.url, create=False) as led:
            searches = [{}, {"name": "mail"}, {"task": "kept"}, {"baggage": {"user": "kept"}}, {"status": "completed"}]
            found = [await led.search(limit=0, **filters) for filters in searches]
            events = [event async for event in led.events()]
            return await contents(led), await led.tasks(), found, events, await led.prove("kept:001")

    async def _write_and_die(self, report):
        led = await ledger.open(self._operation.url)
        for value in ("one", "two", "three"):
            await self._operation.add(led, report, "kept", value)
        report("checkpoint", await led.checkpoint())
        os._exit(0)
