"""In a fork with another prompt, a replayed change must not bring the old prompt back with it."""

from dataclasses import replace
from enum import Enum
from typing import Any

from ledger.replay.arguments import State
from ledger.values import StoredObject


def rebased(after: Any, then: Any, now: Any) -> Any:
    """A recorded call made `after` of `then`. Return what the same change makes of `now`. It may alter `after`."""
    before = State(then)
    if before.describes(now):
        return after
    if before.describes(after):
        return now
    if all(isinstance(each, dict) for each in (after, then, now)):
        after.update(rebased_parts(after, then, now) | {name: now[name] for name in now if name not in then})
        return after
    if all(type(each) is list for each in (after, then, now)):
        if len(then) == len(now):
            return [*map(rebased, after, then, now), *after[len(then) :]]
        return now + after[len(then) :] if before.describes(after[: len(then)]) else after
    if type(after) is type(then) is type(now) is StoredObject:
        return replace(after, value=rebased(after.value, then.value, now.value))
    if type(after) is type(then) is type(now) and hasattr(after, "__dict__") and not isinstance(after, Enum | type):
        vars(after).update(rebased_parts(vars(after), vars(then), vars(now)))
    return after


def rebased_parts(after: dict[Any, Any], then: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: rebased(value, then[name], now[name]) if name in then and name in now else value
        for name, value in after.items()
    }
