"""The routes and middleware, put together."""

from litestar import Litestar
from litestar.datastructures import State
from litestar.exceptions import ImproperlyConfiguredException
from litestar.middleware import DefineMiddleware
from litestar.routes import HTTPRoute

from ledger.api.ledger import Ledger
from ledger.server import api, operations, otlp
from ledger.server.limits import Limits
from ledger.server.middleware import Front, Guard
from ledger.server.responses import failure
from ledger.server.service import Service


def create_app(led: Ledger, limits: Limits | None = None) -> Front:
    """Return the ASGI app for an open ledger, which the caller closes."""
    service = Service(led, limits or Limits())
    router = Litestar(
        [*api.ROUTES, *otlp.ROUTES, *operations.ROUTES],
        middleware=[DefineMiddleware(Guard, service=service)],
        exception_handlers={Exception: failure},
        state=State({"service": service}),
        request_max_body_size=service.load.limits.body,
        openapi_config=None,
        logging_config=None,
    )
    for route in router.routes:
        assert isinstance(route, HTTPRoute)
        for method, (handler, _) in route.route_handler_map.items():
            if method != "OPTIONS" and "needs" not in handler.opt:
                raise ImproperlyConfiguredException(f"{method} {route.path} does not say who may use it")
    return Front(router, service)
