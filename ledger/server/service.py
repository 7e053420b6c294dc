"""What every request shares, and what each route declares that it needs."""

from typing import Any, Literal

from litestar import Request
from litestar.connection import ASGIConnection

from ledger.api.ledger import Ledger
from ledger.log.notes import Role
from ledger.server.access.scoped import Gate, ScopedView, ScopedWriter
from ledger.server.limits import Limits, Load
from ledger.server.metrics import RequestMetrics

AnyRequest = Request[Any, Any, Any]
Need = Role | Literal["nothing", "session"]
"""A role is checked against the bearer token before the body is read. The site checks a "session" itself."""


def needs(need: Need) -> dict[str, Any]:
    """Return the `opt` of a route. The app does not start if a route lacks it."""
    return {"needs": need}


class Service:
    def __init__(self, led: Ledger, limits: Limits) -> None:
        self.gate = Gate(led)
        self.load = Load(limits)
        self.metrics = RequestMetrics(self.load)


def service_of(connection: ASGIConnection[Any, Any, Any, Any]) -> Service:
    service: Service = connection.app.state.service
    return service


def view(request: AnyRequest) -> ScopedView:
    """Return the ledger as the request's bearer token may read it."""
    return service_of(request).gate.view(request.auth)


def writer(request: AnyRequest) -> ScopedWriter:
    return service_of(request).gate.writer(request.auth)
