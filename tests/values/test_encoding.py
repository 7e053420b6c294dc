import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import threading
import typing
import uuid
import zoneinfo
from functools import reduce

import msgspec
import numpy
import pydantic
import pytest
from blake3 import blake3
from hypothesis import given, strategies as st

from ledger import LimitError, ReplayError, StoredObject
from ledger.values import ClassRegistry, Masker, decode, encode, fingerprint_of_stored
from ledger.values.display import jsonable


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    colour: Colour = Colour.RED


class Reply(pydantic.BaseModel, extra="allow"):
    text: str
    points: list[Point] = []
    score: float | None = None


class Pair(typing.NamedTuple):
    left: int
    right: tuple


class Packet(msgspec.Struct):
    size: int


class Name(str):
    pass


class Refusal(ValueError):
    def __init__(self, code, *, retry):
        super().__init__(f"refused with {code}")
        self.retry = retry


CLASSES = ClassRegistry(list[Reply] | None, Pair, Packet, Name, Refusal)


def stored(value):
    originals = {}
    return encode(value, Masker(b"k" * 32), originals), originals


def round_trip(value, **options):
    encoded, originals = stored(value)
    assert fingerprint_of_stored(encoded.blob.data) == encoded.fingerprint
    return decode(encoded.blob.data, originals, **{"classes": CLASSES, "strict": True} | options)


EXACT = [
    *(2**64, -(2**63) - 1, 2**63, float("nan"), float("inf"), float("-inf"), -0.0, 1.0, 1e300, True, None),
    *("a\x00b", "\ud800", "\ud83d\ude00", {"\udfff\x00": "x"}, b"\xff\xfe", bytearray(b"x"), ""),
    *({1: "a", "1": "b"}, {(1, 2): 3, None: 4, 1.5: b""}, {"b": 1, "a": 2}, (1, (2,), [()]), {1, 2}, frozenset({(1,)})),
    dt.datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=30), "IST")),
    *(
        dt.datetime(2026, 1, 1, 0, 0, 0, 5),
        dt.datetime(2026, 1, 1, tzinfo=dt.UTC),
        dt.date.min,
        dt.time(1, 2),
        dt.timedelta(-1, 2, 3),
    ),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), 1 - 2j, range(1, 9, 2), uuid.UUID(int=5)),
    *(pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/a")),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], 5)),
    collections.defaultdict(list, a=[1]),
    *(Colour.RED, Point(1), Pair(1, (2,)), Packet(3), {Point(1): Colour.RED}),
    *(Reply(text="hi", points=[Point(2)], other=(1,)), KeyError("k"), FileNotFoundError(2, "gone", "a.txt")),
    *(
        numpy.arange(6, dtype="float32").reshape(2, 3),
        numpy.int8(3),
        numpy.float64(0.5),
        numpy.array(["a@example.com"]),
    ),
    *({"$type": "tuple", "value": [1]}, {"$type": "opaque"}, ["$type"]),
    *("[masked:email:0123456789abcdef0123]", "[masked::", "[masked:char:00]", b"[masked:char:00]", "[masked:[masked:"),
]


@pytest.mark.parametrize("value", EXACT, ids=range(len(EXACT)))
def test_a_value_comes_back_exactly(value):
    back = round_trip(value)
    assert (type(back), repr(back)) == (type(value), repr(value))
    assert stored(value)[0].exact


def test_what_repr_does_not_show_comes_back_too():
    assert round_trip(10**5000) == 10**5000
    assert type(round_trip([Name("n")])[0]) is Name
    assert round_trip(Reply(text="x")).model_fields_set == {"text"}
    refusal = round_trip(Refusal(429, retry=True))
    assert (type(refusal), str(refusal), refusal.retry) == (Refusal, "refused with 429", True)


TEXT = st.lists(st.text(st.characters()) | st.sampled_from(["[masked:", ":", "]", "a@b.co", "\ud800", "$type"])).map(
    "".join
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary() | st.decimals(allow_nan=False)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS | st.just("password"), inner),
    max_leaves=12,
)


@given(VALUES)
def test_any_value_comes_back_exactly(value):
    assert repr(round_trip(value)) == repr(value)


def test_the_fingerprint_ignores_key_order_and_nothing_else():
    def fingerprint(value):
        return stored(value)[0].fingerprint

    assert fingerprint({"b": [{"y": 1, "x": 2}], "a": 0}) == blake3(b'{"a":0,"b":[{"x":2,"y":1}]}').digest()
    assert fingerprint({1: "a", "z": 2}) == fingerprint({"z": 2, 1: "a"})
    assert len({fingerprint(value) for value in (1, 1.0, True, "1", [1], (1,), {1})}) == 7


class Hostile:
    def __repr__(self):
        raise RuntimeError("no")


def cycle():
    nodes = [[] for _ in range(60)]
    for node in nodes:
        node.extend(nodes)
    return nodes


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize("make", [cycle, lambda: nested(10_000), Hostile, threading.Lock, lambda: (x for x in "a")])
def test_a_value_with_no_exact_form_is_marked_and_spares_its_neighbours(make):
    value = {"before": (1,), "odd": make(), "after": {2}}
    assert not stored(value)[0].exact
    back = round_trip(value, strict=False)
    assert (back["before"], back["after"]) == ((1,), {2})
    with pytest.raises(ReplayError, match="no exact form"):
        round_trip(value)


def test_repeated_references_are_not_cycles():
    shared = nested(8)
    assert round_trip([shared, shared, [shared]]) == [shared, shared, [shared]]
    assert round_trip(nested(150)) == nested(150)


def test_a_class_comes_back_only_if_the_program_names_it():
    assert round_trip(Point(1), classes=ClassRegistry(), strict=False).value["x"] == 1
    with pytest.raises(ReplayError, match=r"Packet .* renamed"):
        round_trip(Packet(1), classes=ClassRegistry())
    for name in ("os.system", "builtins.eval", "subprocess.Popen"):
        forged = b'{"$type":"enum","class":"%s","value":"1/0"}' % name.encode()
        assert decode(forged, {}) == StoredObject(name, "1/0", "enum")


def test_a_class_whose_fields_changed_is_refused():
    data = stored(Point(1))[0].blob.data.replace(b'"x"', b'"z"')
    with pytest.raises(ReplayError, match="no longer fits"):
        decode(data, {}, classes=CLASSES, strict=True)


def test_a_class_may_gain_a_field_that_has_a_default():
    older = b'{"$type":"fields","class":"%s.Point","value":{"x":4}}' % __name__.encode()
    assert decode(older, {}, classes=CLASSES, strict=True) == Point(4, Colour.RED)


def test_a_stand_in_is_stored_as_what_it_stands_for():
    stand_in = round_trip(Point(1), classes=ClassRegistry(), strict=False)
    assert round_trip(stand_in) == Point(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * (2**29 + 1),
        lambda: ["x" * 2**20] * 600,
        lambda: [[0] * 2**26],
        lambda: reduce(lambda x, _: [x, [x]], range(40), []),
    ],
)
def test_a_value_past_the_limit_is_refused(make):
    with pytest.raises(LimitError, match="512 MiB"):
        stored(make())


def test_a_dataclass_is_shown_without_its_unset_fields():
    @dataclasses.dataclass
    class Job:
        name: str
        result: int = dataclasses.field(init=False)

    assert jsonable(Job("build")) == {"name": "build"}
