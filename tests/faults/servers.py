"""The campaign on PostgreSQL and a bucket with versioning. A fault comes at the Nth request to one of them."""

import asyncio
import multiprocessing
import os
import signal
import time
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from tests.faults.campaign import judge, some
from tests.faults.child import run_child
from tests.faults.disk import read_files
from tests.relay import Relay
from tests.services import Minio, Postgres

SERVER_OPERATIONS = ("append", "erase", "compact")
SERVER_FAULTS = ("lost-request", "lost-answer", "kill")


@contextmanager
def running_servers():
    with Postgres("fsync=off") as postgres, Minio() as minio:
        minio.client.put_bucket_versioning(Bucket=minio.bucket, VersioningConfiguration={"Status": "Enabled"})
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(minio.environment, NODELEDGER_KEY=os.urandom(32).hex())
        yield postgres, minio


class ServerCampaign:
    """One operation. Each trial has a schema, a prefix and a home of its own."""

    def __init__(self, kind, folder, servers, seed, limit):
        self._kind, self._folder, self._seed, self._limit = kind, folder, seed, limit
        self._postgres, self._minio = servers
        self._numbers = count()
        self._requests = self._trial(None, None, 0)

    def trials(self, server, fault):
        for number in some(range(1, self._requests[server] + 1), self._limit, f"{self._seed} {server} {fault}"):
            yield f"{fault} at request {number} to {server}", partial(self._judged, server, fault, number)

    def _judged(self, server, fault, number):
        return None if self._trial(server, fault, number)[server] >= number else "not reached"

    def _trial(self, server, fault, number):
        """Prepare, run with the fault, and judge. Return how many requests each server was sent."""
        root, url, packs = self._folder / str(next(self._numbers)), self._postgres.new_url(), self._minio.new_url()
        root.mkdir(parents=True)
        os.environ.update(NODELEDGER_HOME=str(root / "home"), NODELEDGER_BLOBS=packs)
        operation = self._kind(root, url, partial(self._stored, root, url, packs))
        asyncio.run(operation.prepare())
        pid = multiprocessing.RawValue("i")
        with closing(Relay(self._postgres.port)) as postgres, closing(Relay(self._minio.port)) as s3:
            relays = {"postgres": postgres, "s3": s3}

            def through_relays():
                pid.value = os.getpid()
                operation.url = url.replace(f":{self._postgres.port}/", f":{postgres.port}/") + "&sslmode=disable"
                os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{s3.port}"

            def strike(requests):
                if next(requests) != number:
                    return None
                if fault == "kill":
                    os.kill(pid.value, signal.SIGKILL)
                return fault != "lost-request"

            if server:
                relays[server].on_request = partial(strike, count(1))
            reports = run_child(operation.run, prepare=through_relays).reports
        assert server or reports[-1] == ["finished"], reports[-1]
        self._wait_for_the_childs_sessions()
        judge(operation, reports)
        self._postgres.sql(f"DROP SCHEMA {url.rpartition('=')[2]} CASCADE")
        return {name: len(relay.requests) for name, relay in relays.items()}

    def _wait_for_the_childs_sessions(self):
        others = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        deadline = time.monotonic() + 10
        while self._postgres.sql(others) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _stored(self, root, url, packs):
        """The home, the files of the schema's tables, indexes and TOAST, and every version of every object."""
        postgres, s3, bucket = self._postgres, self._minio.client, self._minio.bucket
        postgres.sql("CHECKPOINT")
        paths = postgres.sql(
            "SELECT pg_relation_filepath(unnest(ARRAY[oid, reltoastrelid])) FROM pg_class "
            "WHERE relnamespace = %s::regnamespace",
            url.rpartition("=")[2],
        )
        stored = {Path(path): (postgres.folder / "data" / path).read_bytes() for (path,) in paths if path}
        for each in s3.list_object_versions(Bucket=bucket, Prefix=f"{packs.rpartition('/')[2]}/").get("Versions", ()):
            body = s3.get_object(Bucket=bucket, Key=each["Key"], VersionId=each["VersionId"])["Body"]
            stored[Path(each["VersionId"], each["Key"])] = body.read()
        return read_files(root) | stored
