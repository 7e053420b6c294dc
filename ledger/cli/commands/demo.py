import click

from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, ledger_url


@click.command("demo")
@json_option
def command(as_json: bool) -> None:
    """Watch a small agent crash, resume, fork, merge and be audited, with no network.

    It adds one task to the ledger that --ledger or NODELEDGER_URL names, or else to a temporary one.
    """
    from ledger.cli.demo.story import tell

    scenes = []
    for scene in tell(ledger_url()):
        scenes.append(scene)
        if not as_json:
            say("\n".join([scene.title, *(f"  {line}".rstrip() for line in scene.lines), ""]))
    if as_json:
        say_json(scenes)
    click.get_current_context().exit(0 if all(scene.ok for scene in scenes) else 1)
