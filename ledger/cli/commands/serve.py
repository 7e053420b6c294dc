import sys

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, warn
from ledger.cli.support import with_ledger

_FILE = click.Path(exists=True, dir_okay=False)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=4318, show_default=True, help="0 takes a free one.")
@click.option(
    "--allow-host", "allow_hosts", multiple=True, metavar="NAME", help="A host name that the site answers to."
)
@click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, help="Its private key, if that is in another file.")
@click.option("--max-body", type=click.IntRange(1), default=64, show_default=True, metavar="MIB", help="Unzipped.")
@click.option("--max-requests", type=click.IntRange(2), default=256, show_default=True, metavar="N", help="At once.")
def command(max_body: int, max_requests: int, **options: object) -> None:
    """Serve the audit site, the HTTP API and OTLP ingest. The first start prints an admin token."""
    from ledger.server import Limits  # Before the ledger is made, in case the extra is missing.

    _serve(limits=Limits(body=max_body * 2**20, requests=max_requests), **options)


@with_ledger(create=True)
async def _serve(led: Ledger, **options: object) -> None:
    from ledger.server import Server

    async with Server(led, **options) as server:  # type: ignore[arg-type]
        say(f"Serving {led.storage.store.location} at {server.url}")
        say(f"  Site       {server.url}/")
        say(f"  OTLP/HTTP  {server.url}/v1/traces\n  OpenAPI    {server.url}/openapi.json")
        if first := server.first_token:
            kept = "shown only once" if first.token.role == "admin" else "for this run, as the ledger is read-only here"
            say(f"First token ({first.token.role}, {kept}):\n  {first.secret}")
        else:
            say("Use a token that you have, or make one: nodeledger tokens create NAME --role admin")
        sys.stdout.flush()
        if server.is_exposed:
            warn("warning: tokens will cross the network in the clear. Use --tls-cert, or put a TLS proxy in front.")
        await server.until_signalled()
