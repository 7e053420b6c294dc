"""Eight writer processes, while a writer is killed, PostgreSQL crashes and S3 goes away."""

import os
import subprocess
import time
from collections import Counter
from random import Random

import ledger
from tests.support import python

WRITER = """
    import asyncio, os, sys, ledger
    from random import Random

    url, name, folder = sys.argv[1:]

    async def write(led, lane, acknowledged):
        trace, number = await led.trace(f"{name}-{lane}"), 0
        while not os.path.exists(f"{folder}/stop"):
            step = f"{name}-{lane}-{number}"
            files = {"large": Random(step).randbytes(1_200_000)} if lane == "large" else None
            await trace.add_node({"type": step}, {}, files=files)
            print(step, file=acknowledged, flush=True)
            number += 1
            await asyncio.sleep(0.3 if files else 0.01)

    async def main():
        async with ledger.open(url) as led:
            with open(f"{folder}/{name}.acknowledged", "a") as acknowledged:
                await asyncio.gather(*(write(led, lane, acknowledged) for lane in ("a", "b", "large")))

    asyncio.run(main())
"""


async def test_no_acknowledged_event_is_lost_or_repeated(postgres, minio, postgres_url, s3_url, tmp_path):
    environment = {**os.environ, "NODELEDGER_BLOBS": s3_url}
    writers = {}
    for name in (f"w{number}" for number in range(8)):
        (tmp_path / f"{name}.acknowledged").touch()
        home = {"NODELEDGER_HOME": str(tmp_path / name)}  # As on eight hosts.
        writers[name] = subprocess.Popen(python(WRITER, postgres_url, name, tmp_path), env=environment | home)
    living = dict(writers)

    def acknowledged(name):
        return (tmp_path / f"{name}.acknowledged").read_text().split()

    def wait_until_all_advance():
        before = {name: len(acknowledged(name)) for name in living}
        while not all(any("large" in step for step in acknowledged(name)[count:]) for name, count in before.items()):
            assert [writer.poll() for writer in living.values()] == [None] * len(living)
            time.sleep(0.05)

    try:
        wait_until_all_advance()
        living.pop("w0").kill()
        for service in (postgres, minio, postgres):
            wait_until_all_advance()
            service.stop()
            time.sleep(0.7)
            service.start()
        wait_until_all_advance()
        (tmp_path / "stop").touch()
        assert [writer.wait(60) for writer in living.values()] == [0] * 7
    finally:
        for writer in writers.values():
            writer.kill()
            writer.wait()

    async with ledger.open(postgres_url) as led:
        logged = Counter([event.data["name"] async for event in led.events() if event.node_id])
        promised = {step for name in writers for step in acknowledged(name)}
        assert set(logged.values()) == {1}
        assert promised <= set(logged)
        assert all(step.startswith("w0-") for step in set(logged) - promised)
        assert (await led.verify()).problems == []
        trace = await led.trace("w7-large")
        node = await trace.get_current_node()
        last = [step for step in acknowledged("w7") if "large" in step][-1]
        assert await trace.load_file_bytes(node, "large") == Random(last).randbytes(1_200_000)
