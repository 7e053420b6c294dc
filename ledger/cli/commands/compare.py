import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, say_table
from ledger.cli.support import json_option, with_ledger
from ledger.values.display import one_line

_COLUMN = 48


@click.command("compare")
@click.argument("left", metavar="NODE")
@click.argument("right", metavar="NODE")
@click.option("--similarity", is_flag=True, help="Also score likeness in meaning. Needs the 'similarity' extra.")
@click.option("--model", metavar="NAME", help="The embedding model: a folder or a Hugging Face repository.")
@json_option
@with_ledger()
async def command(led: Ledger, left: str, right: str, similarity: bool, model: str | None, as_json: bool) -> None:
    """Show two nodes side by side. Each is a UUID or TASK:ID."""
    from ledger.lineage.wording import difference_lines

    result = await led.compare(left, right, similarity=similarity, model=model)
    if as_json:
        say_json(result)
        return
    say_table(
        ("FIELD", "", result.left.reference, result.right.reference),
        (
            (f.name, "=" if f.same else "≠", *("" if v is None else one_line(v, _COLUMN) for v in (f.left, f.right)))
            for f in result.fields
        ),
    )
    say("\nDifferences:" if result.differences else "\nThey do not differ.")
    for line in difference_lines(result.differences, "left", "right"):
        say(line)
    for name, score in (result.similarity or {}).items():
        say(f"Similarity of the {name}s: {score:.2f}")
