"""A second opinion on real trials, worked out from the file alone."""

import json
from itertools import permutations, zip_longest


def _calls(message):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls") or []]


def _label(messages, position):
    """The import makes a node of each message and each tool call, and puts a result on the node of its call."""
    count = sum(1 + len(_calls(message)) for message in messages[:position] if message["role"] != "tool")
    return f"node_{count + (messages[position]['role'] != 'tool'):03}"


def _first(ours, theirs):
    return next((place for place, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), None)


def _tools(messages):
    """Return the label, and the name, arguments and result, of each tool call. A trial makes one at a time."""
    results = [place for place, message in enumerate(messages) if message["role"] == "tool"]
    return [_label(messages, p) for p in results], [(_calls(messages[p - 1]), messages[p]["content"]) for p in results]


def trial_pairs(path):
    """Yield each failed trial of a tau-bench file, a trial that passed the same task, and where they first differ.

    That is the node of the first differing message, and the nodes of the first differing tool call on each side.
    """
    for bad, good in permutations(json.loads(path.read_text()), 2):
        if bad["task_id"] == good["task_id"] and bad["reward"] < good["reward"]:
            sides = bad["traj"], good["traj"]
            said = [[(m["role"], m["content"] or None, _calls(m)) for m in messages] for messages in sides]
            tools = [_tools(messages) for messages in sides]
            place = _first(tools[0][1], tools[1][1])
            calls = None if place is None else tuple(labels[place] if labels[place:] else None for labels, _ in tools)
            names = (f"{path.stem}-{each['task_id']}-{each['trial']}" for each in (bad, good))
            yield *names, _label(sides[0], _first(*said)), calls


def as_named(found):
    """Return what `why` named, in the form of `trial_pairs`."""
    call = found.first_tool_call
    return found.origin.node_id, call and tuple(step and step.node_id for step in (call.node, call.against))
