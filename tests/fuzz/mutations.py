"""Seeded damage: to bytes, and to the structure of JSON and MessagePack, which gets past a parser's first check."""

import json

from msgspec import msgpack

_NUMBERS = [0, 1, -1, 2, 255, 65536, 2**31, 2**40, -(2**40), 2**63 - 1, -(2**63), 2**64 - 1]
_TEXTS = ["", " ", "0", "-1", "root", "\0", "é" * 700, "9" * 5000, "1e999999999", "[masked:", "[masked:char:ff]", "²"]
_TEXTS += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", '{"a":', "[" * 3000, "\x1b[2J", "NaN"]
_COMMON = [None, True, False, 0.5, -1.5, 1e308, [], {}, [[]], [None], {"": {}}, *_NUMBERS, *_TEXTS]
JSON_ODDITIES = [*_COMMON, 10**400, float("nan"), float("inf"), "\ud800"]
PACKED_ODDITIES = [*_COMMON, b"", b"\xff", bytes(16), bytes(32), bytes(33)]
_SPLINTERS = [
    b"\0",
    b"\xff",
    b"\n",
    b"\n\n",
    b"\r",
    b'"',
    b"\\",
    b"\\ud800",
    b"\xef\xbb\xbf",
    b"\xed\xa0\x80",
    b"9" * 30,
]
_SPLINTERS += [b"[" * 5000, b'{"a":' * 5000, b"\x91" * 5000, b"\xdd\x7f\xff\xff\xff", b"\xc6\xff\xff\xff\xff"]


def mutate_bytes(generator, data):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 1, 2, 5))):
        at, length = generator.randrange(len(data) + 1), generator.choice((1, 1, 2, 8, 64))
        match generator.randrange(7):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << generator.randrange(8)
            case 2:
                data[at : at + length] = generator.randbytes(length)
            case 3:
                del data[at : at + length]
            case 4:
                del data[at:]
            case 5:
                data[at:at] = data[generator.randrange(at + 1) : at]
            case _:
                data[at:at] = generator.choice(_SPLINTERS)
    return bytes(data)


def _slots(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _slots(container[key])


def mutate_tree(generator, value, oddities):
    """Replace, remove, repeat or swap a few parts. `value` is changed."""
    holder = [value]
    slots = list(_slots(holder))
    for container, key in generator.sample(slots, min(len(slots), generator.choice((1, 1, 2, 4)))):
        if key not in (container if isinstance(container, dict) else range(len(container))):
            continue
        old = container[key]
        # Only plain values move, so that nothing comes to hold itself.
        others = [v for c, k in slots if (v := _at(c, k)) is not None and type(v) is type(old) and not _nests(v)]
        match generator.randrange(8):
            case 0 if container is not holder:
                del container[key]
            case 1 if isinstance(container, list):
                container.insert(key, old)
            case 2 | 3 if others:
                container[key] = generator.choice(others)
            case 4 if type(old) is int:
                container[key] = generator.choice([old ^ 1, old // 2, *_NUMBERS])
            case 4 if type(old) is str:
                container[key] = generator.choice(_TEXTS)
            case 5:
                container[key] = generator.choice(([old], {"value": old}))
            case _:
                container[key] = generator.choice(oddities)
    return holder[0]


def _at(container, key):
    return container.get(key) if isinstance(container, dict) else next(iter(container[key : key + 1]), None)


def _nests(value):
    return isinstance(value, dict | list)


def mutate_json(generator, data):
    """`data` is one JSON value, or one on each line."""
    if generator.random() < 0.2:
        return mutate_bytes(generator, data)
    try:
        return json.dumps(mutate_tree(generator, json.loads(data), JSON_ODDITIES)).encode()
    except json.JSONDecodeError:
        records = [json.loads(line) for line in data.splitlines() if line.strip()]
    mutated = mutate_tree(generator, records, JSON_ODDITIES)
    return "\n".join(map(json.dumps, mutated if isinstance(mutated, list) else [mutated])).encode()


def mutate_packed(generator, data):
    if generator.random() < 0.25:
        return mutate_bytes(generator, data)
    return msgpack.encode(mutate_tree(generator, msgpack.decode(data), PACKED_ODDITIES))
