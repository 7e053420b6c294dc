"""The integrity page: verification, the checkpoint, holds and erasures, and bundles to download."""

from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any

from litestar import MediaType, Response, get, post
from litestar.response import Redirect, Stream

from ledger.errors import InvalidInputError
from ledger.server.service import AnyRequest
from ledger.server.site.visit import SIGNED_IN, Page, saved_as, visit_of

_ERASURES = 50


@get("/integrity", opt=SIGNED_IN)
async def integrity(request: AnyRequest) -> Page:
    visit = visit_of(request)
    view, erasures = visit.view, None
    if view.token.scope.is_everything:
        erasures = (await view.erasures(limit=_ERASURES + 1, before=visit.number("before")))[::-1]
    return visit.page(
        "integrity",
        verification=await view.last_verification(),
        checkpoint=await view.checkpoint(),
        key=await view.verifier_key(),
        holds=await view.holds(),
        erasures=erasures and erasures[:_ERASURES],
        older=visit.link(before=erasures[-2].index) if erasures and len(erasures) > _ERASURES else None,
    )


@post("/integrity/verify", opt=SIGNED_IN)
async def verify(request: AnyRequest) -> Redirect:
    await visit_of(request).view.verify()
    return Redirect("/integrity", status_code=303)


@get("/integrity/checkpoint", opt=SIGNED_IN)
async def checkpoint(request: AnyRequest) -> Response[str]:
    note = await visit_of(request).view.checkpoint()
    return Response(note, media_type=MediaType.TEXT, headers=saved_as("checkpoint.txt"))


def _contents(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while part := file.read(2**20):
            yield part


@get("/bundle", opt=SIGNED_IN)
async def bundle(request: AnyRequest) -> Response[Any]:
    visit = visit_of(request)
    if not visit.text("task"):
        raise InvalidInputError("give the id of the task to bundle")
    task = await visit.view.task(visit.text("task"))
    # The bundle is written in full before it is sent, so that a failure is an error page and never half a file.
    with ExitStack() as unless_sent:
        file = unless_sent.enter_context(TemporaryFile())
        await visit.view.bundle(task.id, file)
        headers = saved_as(f"{task.id}.zip") | {"content-length": str(file.tell())}
        unless_sent.pop_all()
    return Stream(_contents(file), media_type="application/zip", headers=headers)


ROUTES = [integrity, verify, checkpoint, bundle]
