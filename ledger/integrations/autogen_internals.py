"""Every use of AutoGen's private names. pyproject.toml bounds its version: check these before raising the bound."""

from typing import Any


def held_objects(part: Any) -> list[Any]:
    """Return the values of a part's attributes, private ones included, with lists and tuples flattened."""
    return [each for held in list(vars(part).values()) for each in (held if isinstance(held, list | tuple) else [held])]


def handoff_tools(agent: Any) -> Any:
    return getattr(agent, "_handoff_tools", ())


def participant_names(team: Any) -> list[str]:
    return [participant.name for participant in getattr(team, "_participants", ())]


def default_parameters(client: Any) -> Any:
    """Return what a model client sends with every request, such as the model's name."""
    return getattr(client, "_create_args", {})
