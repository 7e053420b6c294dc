import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_json
from ledger.cli.support import json_option, with_ledger


@click.command("trace")
@click.argument("task")
@click.argument("words", nargs=-1, metavar="[ID | root | show ID | node ID | history [ID] | fork ID]")
@click.option("-n", "--depth", type=click.IntRange(0), metavar="DEPTH", help="Nodes above and below. [default: 4]")
@click.option("--answer", metavar="TEXT", help="For fork: the new answer, instead of asking for it.")
@json_option
@with_ledger()
async def command(
    led: Ledger, task: str, words: tuple[str, ...], depth: int | None, answer: str | None, as_json: bool
) -> None:
    """Draw a task's tree around a node, by default the current one.

    \b
    show ID, node ID  everything about one node
    history [ID]      the actions from the root; -n keeps the last N nodes
    fork ID           ask an ask_user node's question again, on a new branch
    """
    from ledger.display.command import carry_out
    from ledger.display.request import parse_words
    from ledger.display.terminal import ask_user_async, show, terminal_width

    request = parse_words(words, depth)
    if answer is not None and request.form != "fork":
        raise click.UsageError("--answer goes with fork ID")
    ask = ask_user_async if answer is None else lambda _: answer
    view = await carry_out(await led.find_trace(task), request, ask, terminal_width(), whole_history=as_json)
    if as_json:
        say_json(view.data)
    else:
        show(view.text)
