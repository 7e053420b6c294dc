"""Health, metrics and the description of the API."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import anyio
from litestar import Litestar, Response, get
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.spec import Components, SecurityScheme
from prometheus_client import generate_latest

from ledger.server import api, otlp, usage
from ledger.server.middleware import LIVENESS
from ledger.server.responses import Failure, as_json
from ledger.server.service import AnyRequest, needs, service_of, view

_READY_WITHIN = 5
_PROMETHEUS_TEXT = "text/plain; version=0.0.4"


@dataclass(frozen=True)
class Health:
    status: str = "ok"


@get(LIVENESS, opt=needs("nothing"))
async def alive() -> Health:
    """Answers while the process runs, however busy it is."""
    return Health()


@get(
    "/readyz",
    opt=needs("nothing"),
    responses={503: ResponseSpec(Failure, description="Not ready.", generate_examples=False)},
)
async def ready(request: AnyRequest) -> Health:
    """Answers 200 if the ledger can be read and the server has room for a request."""
    with anyio.move_on_after(_READY_WITHIN):
        await service_of(request).access.ping()
        return Health()
    raise HTTPException(f"the ledger did not answer in {_READY_WITHIN} s", status_code=503)


@get("/metrics", opt=needs("reader"), media_type=_PROMETHEUS_TEXT)
async def metrics(request: AnyRequest) -> Response[bytes]:
    """Prometheus metrics. They count everyone's work, so the token must have no scope."""
    measured = service_of(request).metrics
    measured.events.set(await view(request).log_size())
    return Response(generate_latest(measured.registry), media_type=_PROMETHEUS_TEXT)


@get("/openapi.json", opt=needs("nothing"))
async def openapi() -> Response[dict[str, Any]]:
    """This description."""
    return as_json(_description())


ROUTES = [alive, ready, metrics, openapi]


@cache
def _description() -> dict[str, Any]:
    """Build the OpenAPI document with an app that is never served, since Litestar's pages for it use a CDN."""
    handlers = [*api.ROUTES, *usage.ROUTES, *otlp.ROUTES, *ROUTES]
    config = OpenAPIConfig(
        "nodeledger",
        version("nodeledger"),
        use_handler_docstrings=True,
        components=Components(security_schemes={"token": SecurityScheme("http", scheme="bearer")}),
        operation_id_creator=lambda handler, *_: handler.handler_name,
    )
    app = Litestar(handlers, openapi_config=config, logging_config=None)
    description: dict[str, Any] = app.openapi_schema.to_schema()
    roles = {handler.handler_name: handler.opt["needs"] for handler in handlers}
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}
    for operation in (operation for path in description["paths"].values() for operation in path.values()):
        operation["responses"].pop("400", None)
        operation["responses"]["default"] = {"description": "A refusal or failure.", "content": content}
        if (role := roles[operation["operationId"]]) != "nothing":
            operation["security"] = [{"token": [role]}]
    description["paths"]["/v1/traces"]["post"]["requestBody"] = otlp.REQUEST_BODY
    return description
