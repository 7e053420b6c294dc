"""The server's two parts in witnessing: it cosigns other logs, and sends its own checkpoints to be cosigned."""

import logging
from collections.abc import Awaitable
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
from anyio.abc import TaskGroup
from litestar import MediaType, Response, get, post
from litestar.params import FromPath

from ledger.errors import LedgerError
from ledger.log.log import Log
from ledger.server.service import AnyRequest, needs, service_of
from ledger.verify.witnesses.cosigning import CosigningRefusedError
from ledger.verify.witnesses.http import KEY_CHANGES
from ledger.verify.witnesses.roster import Witness, list_witnesses
from ledger.verify.witnesses.sending import sync_witness

SEND_EVERY = 5.0
_RENEW_AFTER = timedelta(hours=1)
_LAST_SEND_WITHIN = 3.0
logger = logging.getLogger("ledger.server")


async def _answer(work: Awaitable[str]) -> Response[bytes]:
    try:
        return Response((await work).encode(), media_type=MediaType.TEXT, status_code=200)
    except CosigningRefusedError as error:
        if error.status == 422:
            logger.warning("Refused to cosign a signed checkpoint, whose log may have been rewritten: %s", error)
        media_type = "text/x.tlog.size" if error.status == 409 else MediaType.TEXT
        # Given as a header too, or a charset would be added to the type that clients compare.
        headers = {"content-type": media_type} if error.status == 409 else None
        return Response(f"{error}\n".encode(), media_type=media_type, headers=headers, status_code=error.status)


@post("/add-checkpoint", opt=needs("nothing"))
async def add_checkpoint(request: AnyRequest) -> Response[bytes]:
    """C2SP tlog-witness. The checkpoint's signature stands in for a token."""
    body = (await request.body()).decode(errors="surrogateescape")
    return await _answer(service_of(request).cosigner.add_checkpoint(body, request.headers.get(KEY_CHANGES, "")))


@get("/{hashed_origin:str}/checkpoint", opt=needs("nothing"))
async def witnessed_checkpoint(request: AnyRequest, hashed_origin: FromPath[str]) -> Response[bytes]:
    """The newest checkpoint that was cosigned for the log whose origin has this SHA-256."""
    return await _answer(service_of(request).cosigner.newest(hashed_origin))


ROUTES = [add_checkpoint, witnessed_checkpoint]


class CheckpointSender:
    """Sends the checkpoint, whichever process made it, to each witness that has not cosigned it."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._busy: set[str] = set()
        self._errors: dict[str, str | None] = {}

    async def run(self) -> None:
        """Send until cancelled, and then once more."""
        if self._log.database.read_only:
            return
        try:
            async with anyio.create_task_group() as group:
                while True:
                    await self._start_sends(group)
                    await anyio.sleep(SEND_EVERY)
        finally:
            self._busy.clear()
            with anyio.move_on_after(_LAST_SEND_WITHIN, shield=True):
                async with anyio.create_task_group() as group:
                    await self._start_sends(group)

    async def _start_sends(self, group: TaskGroup) -> None:
        try:
            witnesses = await self._log.read(partial(list_witnesses, self._log.state))
        except LedgerError as error:
            self._report("the ledger's witnesses", str(error))
            return
        for witness in witnesses:
            is_fresh = witness.time is not None and datetime.now(UTC) - witness.time < _RENEW_AFTER
            if witness.key not in self._busy and not (is_fresh and witness.events == self._log.state.size):
                self._busy.add(witness.key)
                group.start_soon(self._send, witness)

    async def _send(self, witness: Witness) -> None:
        self._report(witness.url, (await sync_witness(self._log, witness)).error)
        self._busy.discard(witness.key)

    def _report(self, subject: str, error: str | None) -> None:
        if error and error != self._errors.get(subject):
            logger.warning("No cosignature from %s: %s", subject, error)
        self._errors[subject] = error
