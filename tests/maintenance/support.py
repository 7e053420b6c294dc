import random

from blobstore.frames import Frame, read_frame
from ledger.log import segments

MARKER = "zebrafinch7431"


def prose(seed, size):
    generator = random.Random(seed)
    return " ".join(f"w{generator.randrange(5000)}" for _ in range(size // 5 + 1))[:size]


async def stored_bytes(led):
    """Return the events, frames and packs of a ledger on any backend, decompressed."""

    def rows(session):
        entries = [entry for _, found in segments.scan(session, 0) for entry in found]
        return entries, session.execute("SELECT header, body FROM frames WHERE pack IS NULL")

    found, frames = await led._log.database.read(rows)
    packs = led._log.blobs.packs
    async for name in packs.names():
        pack = await packs.read(name)
        at = pack.index(b"\n") + 1
        while at < len(pack):
            header, body = int.from_bytes(pack[at : at + 4]), int.from_bytes(pack[at + 4 : at + 8])
            at += 8 + header + body
            frames.append((pack[at - body - header : at - body], pack[at - body : at]))
    return b"\n".join([*found, *(record.data for frame in frames for record in read_frame(Frame(*frame)))])


async def pack_names(led):
    return {name async for name in led._log.blobs.packs.names()}


async def names(led):
    return [task.task_id for task in await led.tasks()]


async def assert_verifies(led):
    report = await led.verify()
    assert report.problems == []
    assert await led._log.blobs.verify() == []
    return report
