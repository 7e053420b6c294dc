"""Subcommands that find tasks and nodes, draw them, and say how they are connected."""

import sys
from pathlib import Path
from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.cli.filters import filter_options
from ledger.cli.output import local_time, money, say, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger
from ledger.errors import IntegrityError
from ledger.search.nodes import SORTS, NodeSummary, TaskSummary
from ledger.values.display import one_line

_COMPARED_WIDTH = 48


@click.command("tasks")
@click.argument("prefix", default="")
@click.option("--limit", type=int, default=0, metavar="N", help="Only the N newest.")
@json_option
@with_ledger()
async def tasks_command(led: Ledger, prefix: str, limit: int, as_json: bool) -> None:
    """List the tasks, oldest first."""
    tasks = await led.tasks(prefix, limit=limit)
    if as_json:
        say_json(tasks)
    elif not tasks:
        say("No tasks.")
    else:
        say_table(
            ("TASK", "NODES", "CURRENT", "FAULTS", "TOKENS", "COST", "AGENT", "UPDATED", "TITLE"),
            (
                (
                    *(t.task_id, t.nodes, t.current_node, _faults(t), t.tokens or "", money(t.cost_usd)),
                    *(t.agent, local_time(t.updated_at), t.title),
                )
                for t in tasks
            ),
        )


def _faults(task: TaskSummary) -> str:
    return ", ".join([str(task.faults)] * bool(task.faults) + [f"{task.unfinished} unfinished"] * bool(task.unfinished))


def _status(node: NodeSummary) -> str:
    return node.status if node.node_id else "unfinished"


@click.command("search")
@click.argument("words", nargs=-1, metavar="[TEXT]")
@filter_options
@click.option("--sort", type=click.Choice(list(SORTS)), help="The slowest or dearest first, in place of the newest.")
@click.option("--count", is_flag=True, help="Only say how many match.")
@click.option("--limit", type=int, default=50, metavar="N", show_default=True, help="The N newest; 0 is all.")
@click.option("--before", type=int, metavar="CURSOR", help="The page before this one.")
@click.option("--scan", is_flag=True, help="Read every value, with no index, and look inside words too.")
@json_option
@with_ledger()
async def search_command(
    led: Ledger, words: tuple[str, ...], limit: int, count: bool, as_json: bool, **filters: Any
) -> None:
    """Find nodes, oldest first. Each word of TEXT, or '"quoted phrase"', must be in the input, output or error."""
    sort, before = filters.pop("sort"), filters.pop("before")
    if count:
        number = await led.count(" ".join(words), **filters)
        say_json({"count": number}) if as_json else say(str(number))
        return
    nodes = await led.search(" ".join(words), limit=limit, sort=sort, before=before, **filters)
    if as_json:
        say_json(nodes)
    elif not nodes:
        say("No nodes match.")
    elif sort:
        say_table(
            ("NODE", "NAME", "STATUS", "MODEL", "TOKENS", "COST", "MS"),
            (
                (n.reference, n.name, _status(n), n.model, n.tokens or "", money(n.cost_usd), n.duration_ms)
                for n in nodes
            ),
        )
    elif nodes[0].excerpt:
        say_table(("NODE", "NAME", "STATUS", "MATCH"), ((n.reference, n.name, _status(n), n.excerpt) for n in nodes))
    else:
        say_table(
            ("NODE", "NAME", "KIND", "STATUS", "AGENT", "STARTED"),
            ((n.reference, n.name, n.kind, _status(n), n.agent, local_time(n.started_at)) for n in nodes),
        )
    if nodes and len(nodes) == limit and not as_json and not sort:
        warn(f"These are the newest {limit}. For earlier ones add --before {nodes[0].cursor}, or --limit 0 for all.")


@click.command("locate")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--value", metavar="TEXT", help="Text or JSON to find, in place of FILE.")
@click.option("-i", "--loose", is_flag=True, help="Also ignore case and white space.")
@click.option("--task", help="A task's id, or a unique prefix of it.")
@click.option("--limit", type=int, default=50, metavar="N", show_default=True, help="The N newest; 0 is all.")
@json_option
@with_ledger()
async def locate_command(
    led: Ledger, file: str | None, value: str | None, loose: bool, task: str | None, limit: int, as_json: bool
) -> None:
    """Find the nodes that produced or consumed FILE's content, whatever its JSON key order or spacing."""
    if (file is None) == (value is None):
        raise click.UsageError("Give either FILE or --value.")
    given = (value or "").encode(errors="surrogateescape")
    sought = given if file is None else sys.stdin.buffer.read() if file == "-" else Path(file)
    found = await led.locate(sought, loose=loose, task=task, limit=limit)
    if as_json:
        say_json(found)
    elif not found:
        say("No node holds it." + " To ignore case and white space, add --loose." * (not loose))
    else:
        rows = ((each.node.reference, each.node.name, each.role, each.where, each.match) for each in found)
        say_table(("NODE", "NAME", "ROLE", "WHERE", "MATCH"), rows)
        if len(found) == limit:
            warn(f"These are the newest {limit}. For all, add --limit 0.")


@click.command("trace")
@click.argument("task")
@click.argument("words", nargs=-1, metavar="[ID | root | show ID | node ID | history [ID] | fork ID]")
@click.option("-n", "--depth", type=click.IntRange(0), metavar="DEPTH", help="Nodes above and below. [default: 4]")
@click.option("--answer", metavar="TEXT", help="For fork: the new answer, instead of asking for it.")
@json_option
@with_ledger()
async def trace_command(
    led: Ledger, task: str, words: tuple[str, ...], depth: int | None, answer: str | None, as_json: bool
) -> None:
    """Draw a task's tree around a node, by default the current one.

    \b
    show ID, node ID  everything about one node
    history [ID]      the actions from the root; -n keeps the last N nodes
    fork ID           ask a question again, on a new branch
    """
    from ledger.display.command import run_request
    from ledger.display.request import parse_words
    from ledger.display.terminal import ask_user_async, show, terminal_width

    request = parse_words(words, depth)
    if answer is not None and request.form != "fork":
        raise click.UsageError("--answer goes with fork ID")
    ask = ask_user_async if answer is None else lambda _: answer
    view = await run_request(await led.find_trace(task), request, ask, terminal_width(), whole_history=as_json)
    if as_json:
        say_json(view.data)
    else:
        show(view.text)


@click.command("shell")
@click.argument("task")
@with_ledger()
async def shell_command(led: Ledger, task: str) -> int:
    """Explore a task at a prompt, with /trace and completion."""
    from ledger.display.shell import run_shell

    failure = await run_shell(await led.find_trace(task))
    return 0 if failure is None else 1 if isinstance(failure, IntegrityError) else 2


def _reference(node: str, label: str | None) -> str:
    return node if label is None else f"{node}:{label}"


@click.command("lineage")
@click.argument("node")
@click.argument("label", metavar="[ID]", required=False)
@click.option("--down", is_flag=True, help="Show what came of it: callees, and consumers of its output.")
@click.option("-n", "--depth", type=int, metavar="DEPTH", help="Stop this many edges away.")
@click.option("--limit", type=int, default=200, metavar="N", show_default=True, help="The N nearest nodes; 0 is all.")
@json_option
@with_ledger()
async def lineage_command(
    led: Ledger, node: str, label: str | None, down: bool, depth: int | None, limit: int, as_json: bool
) -> None:
    """Show the callers and data behind NODE: a UUID, TASK:ID, or a task and then an ID."""
    from ledger.lineage.wording import lineage_lines

    lineage = await led.lineage(_reference(node, label), down=down, depth=depth, limit=limit)
    if as_json:
        say_json(lineage)
        return
    say("\n".join(lineage_lines(lineage)))
    if lineage.truncated:
        warn("There is more: raise -n or --limit.")


@click.command("why")
@click.argument("node")
@click.argument("label", metavar="[ID]", required=False)
@click.option("--against", metavar="NODE", help="Another run, or a node of it: find where this one left it.")
@json_option
@with_ledger()
async def why_command(led: Ledger, node: str, label: str | None, against: str | None, as_json: bool) -> None:
    """Show where a failure surfaced, and what fed it.

    NODE is a UUID, TASK:ID, a task and then an ID, or a task alone for its current node.
    """
    from ledger.lineage.wording import explanation_lines

    explanation = await led.why(_reference(node, label), against=against)
    say_json(explanation) if as_json else say("\n".join(explanation_lines(explanation)))


def _compared(value: object) -> str:
    return "" if value is None else one_line(value, _COMPARED_WIDTH)


@click.command("compare")
@click.argument("left", metavar="NODE")
@click.argument("right", metavar="NODE")
@click.option("--similarity", is_flag=True, help="Also score likeness in meaning. Needs the 'similarity' extra.")
@click.option("--model", metavar="NAME", help="The embedding model: a folder or a Hugging Face repository.")
@json_option
@with_ledger()
async def compare_command(
    led: Ledger, left: str, right: str, similarity: bool, model: str | None, as_json: bool
) -> None:
    """Show two nodes side by side. Each is a UUID or TASK:ID."""
    from ledger.lineage.wording import difference_lines

    result = await led.compare(left, right, similarity=similarity, model=model)
    if as_json:
        say_json(result)
        return
    say_table(
        ("FIELD", "", result.left.reference, result.right.reference),
        ((f.name, "=" if f.same else "≠", _compared(f.left), _compared(f.right)) for f in result.fields),
    )
    say("\nDifferences:" if result.differences else "\nThey do not differ.")
    for line in difference_lines(result.differences, "left", "right"):
        say(line)
    for name, score in (result.similarity or {}).items():
        say(f"Similarity of the {name}s: {score:.2f}")
