from dataclasses import asdict
from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.api.tokens import ROLES, Token
from ledger.cli.output import local_time, say, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger
from ledger.log.notes import Role


def _described(token: Token) -> dict[str, Any]:
    return asdict(token) | {"state": token.state}


@click.group("tokens")
def command() -> None:
    """Create, list and revoke the tokens that open the server."""


@command.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), required=True)
@click.option("--agent", "agents", multiple=True, help="Only this agent's tasks. A writer writes as it.")
@click.option("--task", "tasks", multiple=True, help="Only this task or, as in 'team-*', those with this prefix.")
@click.option("--expires", metavar="TIME", help="Such as 30d, 12h or 2027-03-01. [default: never]")
@json_option
@with_ledger(create=True)
async def create(
    led: Ledger,
    name: str,
    role: Role,
    agents: tuple[str, ...],
    tasks: tuple[str, ...],
    expires: str | None,
    as_json: bool,
) -> None:
    """Print a new token. It cannot be shown again. Without --agent, a writer writes as the agent NAME."""
    issued = await led.create_token(name, role, agents=agents, tasks=tasks, expires=expires)
    if as_json:
        say_json(_described(issued.token) | {"secret": issued.secret})
    else:
        warn(f"Token {issued.token.id}: {role} of {issued.token.scope}. Keep it now; only its hash is stored.")
        say(issued.secret)


@command.command("list")
@json_option
@with_ledger()
async def list_(led: Ledger, as_json: bool) -> None:
    """List the tokens, oldest first."""
    tokens = await led.tokens()
    if as_json:
        say_json([_described(token) for token in tokens])
    elif not tokens:
        say("No tokens yet. Make one with `nodeledger tokens create`.")
    else:
        say_table(
            ("ID", "NAME", "ROLE", "STATE", "EXPIRES", "SCOPE"),
            (
                (t.id, t.name, t.role, t.state, local_time(t.expires_at) if t.expires_at else "never", t.scope)
                for t in tokens
            ),
        )


@command.command()
@click.argument("token")
@json_option
@with_ledger()
async def revoke(led: Ledger, token: str, as_json: bool) -> None:
    """Revoke a token, given its id, its name or the token itself. It holds at once on every server."""
    revoked = await led.revoke_token(token)
    say_json(_described(revoked)) if as_json else say(f"Revoked {revoked.id} ({revoked.name}).")


@command.command()
@json_option
@with_ledger()
async def reveals(led: Ledger, as_json: bool) -> None:
    """List each time that an admin had the server show a masked value."""
    found = await led.reveals()
    if as_json:
        say_json(found)
    elif not found:
        say("Nothing has been revealed.")
    else:
        rows = ((local_time(each.time), each.token_id, each.token_name, each.task, each.mask) for each in found)
        say_table(("TIME", "TOKEN", "NAME", "TASK", "MASK"), rows)
