"""Subcommands about cost and quality."""

from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.cli.filters import filter_options
from ledger.cli.output import money, say, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger

_COUNTS = {
    "CALLS": "calls",
    "FAILED": "failures",
    "INPUT": "input_tokens",
    "OUTPUT": "output_tokens",
    "CACHE READ": "cache_read_tokens",
    "CACHE WRITE": "cache_write_tokens",
    "TOKENS": "total_tokens",
}
_SHORT_HASH = 12


def _cells(row: dict[str, Any], by: list[str]) -> list[object]:
    return [
        *("-" if row[key] is None else row[key][:_SHORT_HASH] if key == "prompt" else row[key] for key in by),
        *(f"{row[name]:,}" if row[name] else "" for name in _COUNTS.values()),
        money(row["cost_usd"]) + "+" * bool(row["unpriced_tokens"] and row["cost_usd"] is not None),
        *(None if row[name] is None else f"{row[name]:,.1f}" for name in ("p50_ms", "p95_ms")),
        ", ".join(f"{name} {mean:.3g}" for name, mean in row["scores"].items()),
    ]


@click.command("stats")
@click.argument("words", nargs=-1, metavar="[TEXT]")
@click.option(
    "--by",
    multiple=True,
    metavar="KEY",
    help="task, name, kind, agent, model, prompt, version, status, day (UTC) or baggage.K. Repeat it for more.",
)
@filter_options
@json_option
@with_ledger()
async def stats_command(
    led: Ledger, words: tuple[str, ...], by: tuple[str, ...], as_json: bool, **filters: Any
) -> None:
    """Add up the calls, tokens, cost, time and scores of the nodes that `search` would find."""
    rows, keys = await led.stats(by, text=" ".join(words), **filters), list(dict.fromkeys(by))
    if as_json:
        say_json(rows)
    elif not rows:
        say("No nodes match.")
    else:
        headings = (*map(str.upper, keys), *_COUNTS, "COST", "P50 MS", "P95 MS", "SCORES")
        say_table(headings, (_cells(row, keys) for row in rows))
        if unpriced := sum(row["unpriced_tokens"] for row in rows):
            warn(f"{unpriced:,} tokens have no known price. To give a model one, use `nodeledger price`.")


@click.command("score", context_settings={"ignore_unknown_options": True})  # So that -1 is a value.
@click.argument("node")
@click.argument("name")
@click.argument("value")
@click.option("--by", metavar="NAME", help="Its author. [default: your login name]")
@click.option("--comment", metavar="TEXT")
@json_option
@with_ledger()
async def score_command(
    led: Ledger, node: str, name: str, value: str, by: str | None, comment: str | None, as_json: bool
) -> None:
    """Give NODE, a UUID or TASK:ID, a score. VALUE is a number, true or false."""
    try:
        number = float({"true": "1", "false": "0"}.get(value.lower(), value))
    except ValueError:
        raise click.UsageError(f"VALUE is a number, true or false, not {value!r}.") from None
    await led.score(node, name, number, by=by, comment=comment)
    say_json({"node": node, "name": name, "value": number}) if as_json else say(f"Scored {node}: {name} {number:g}")


@click.command("price")
@click.argument("model")
@click.option("--input", type=float, required=True, metavar="USD")
@click.option("--output", type=float, required=True, metavar="USD")
@click.option("--cache-read", type=float, metavar="USD", help="[default: as --input]")
@click.option("--cache-write", type=float, metavar="USD", help="[default: as --input]")
@json_option
@with_ledger()
async def price_command(led: Ledger, model: str, as_json: bool, **rates: Any) -> None:
    """Set MODEL's price, in dollars for a million tokens, for past calls too. MODEL may end in *."""
    await led.set_price(model, **rates)
    say_json({"model": model, **rates}) if as_json else say(f"Set the price of {model}")
