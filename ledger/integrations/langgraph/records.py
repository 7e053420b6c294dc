"""The values of one thread, each stored once.

A checkpoint, or the writes of one graph task, is one blob: a *record*. Its `new` holds the values and list elements
that the thread has not stored before, and its `layout.cells` say what each channel holds:

    {channel: value}                     a small scalar
    [channel, "value" | "field", place]  one item. A "field" is `{channel: value}`, which masking needs to see
    [channel, form, base, parts]         a "list", a DeltaChannel's "snapshot", or a "dict" as a list of `{key: value}`

A place is an index into this record's `new`, or `[record, index]`. A part is a place, or `[start, stop]` of the list
that the record `base` has in the same channel. A record is named by the start of its digest.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.types import _DeltaSnapshot
from msgspec import Raw, Struct, json

from blobstore import Blob, Digest
from ledger.bridge import run_blocking
from ledger.errors import IntegrityError
from ledger.integrations.langgraph.codec import Codec, refuse_transcripts
from ledger.integrations.langgraph.stamps import Stamp, can_be_stamped, copy_from, stamp_of, starts_with
from ledger.trace.task import Task
from ledger.values import Encoded, Originals, decode, fingerprint_of_stored

Cell = dict[str, Any] | list[Any]
_SHORT = 64
_MANY_KEYS = 8
_LARGE = 32 * 1024
"""A value of this size gets a blob of its own, so that reading the lists around it does not load it."""
_MOST_LARGE = 64
_READ_AHEAD = (8, 1024)
_MEMORY = 64 * 2**20
_ENTRY_COST = 200


def name_of(digest: Digest) -> str:
    return digest[:12].hex()


def channel_of(cell: Cell) -> str:
    return str(next(iter(cell)))


class Item(Struct, eq=False, gc=False):
    """One value or list element, as it is stored."""

    data: bytes
    home: tuple[str, int] | None = None
    """Set only once it is durable."""
    stamp: Stamp | None = None


class Record(NamedTuple):
    name: str
    new: list[Item]
    layout: dict[str, Any]
    about: bytes


class _Stored(Struct):
    new: list[Raw]
    layout: Raw = Raw(b"{}")
    about: Raw = Raw(b"null")


_parse = json.Decoder(_Stored).decode


class Listing(NamedTuple):
    """A list that later ones can be written as changes to."""

    record: str
    items: list[Item]
    depth: int
    stamps: Sequence[Stamp | None] = ()


class Records:
    """Reads a thread's records as they are needed, and remembers their items. The caller holds the thread's lock."""

    def __init__(self, task: Task, originals: Originals) -> None:
        self.task, self.originals = task, originals
        self._digests: dict[str, Digest] = {}
        self._order: list[str] = []
        self._places: dict[str, int] = {}
        self._window = _READ_AHEAD[0]
        self._limit = _MEMORY
        self._forget()

    def _forget(self) -> None:
        self.size = 0
        self.loaded: dict[str, Record] = {}
        self.by_data: dict[bytes, Item] = {}
        self.by_stamp: dict[Stamp | None, Item] = {}
        self.recent: dict[tuple[str, str], Listing] = {}

    def begin(self) -> None:
        """Call it between operations: it may drop what is in memory."""
        self._window = _READ_AHEAD[0]
        if self.size > self._limit:
            live = {item for listing in self.recent.values() for item in listing.items}
            self._limit = _MEMORY + 8 * sum(len(item.data) for item in live)
            if self.size > self._limit:
                self._forget()

    def announce(self, digest: Digest, *, large: bool = False) -> str:
        name = name_of(digest)
        if name not in self._digests:
            self._digests[name] = digest
            if not large:
                self._places[name] = len(self._order)
                self._order.append(name)
        return name

    def get(self, name: str) -> Record:
        """Readers go back through the thread, so a miss also reads ever more of the records around this one."""
        if name not in self.loaded:
            place = self._places.get(name, 0)
            self.load([name, *self._order[max(place - self._window, 0) : place + 2]])
            self._window = min(self._window * 4, _READ_AHEAD[1])
        return self.loaded[name]

    def load(self, names: Iterable[str]) -> None:
        wanted = set(names).difference(self.loaded)
        if not wanted:
            return
        if not wanted <= self._digests.keys():
            raise IntegrityError(f"a checkpoint of task {self.task.name} refers to a value that the task does not have")
        found = run_blocking(self.task.storage.blobs.get_many([self._digests[name] for name in wanted]))
        for digest, data in found.items():
            stored = _parse(data)
            new = [Item(bytes(item)) for item in stored.new]
            self.keep(Record(name_of(digest), new, decode(bytes(stored.layout), self.originals), bytes(stored.about)))

    def keep(self, record: Record) -> None:
        for index, item in enumerate(record.new):
            item.home = record.name, index
            record.new[index] = self.by_data.setdefault(item.data, item)
            self.size += len(item.data) + _ENTRY_COST
        self.loaded[record.name] = record
        self.size += len(record.about) + 4 * _ENTRY_COST

    def recognise(self, stamp: Stamp, item: Item) -> None:
        self.by_stamp[stamp], item.stamp = item, item.stamp or stamp
        self.size += len(stamp[1]) + 2 * _ENTRY_COST

    def offer(self, namespace: str, channel: str, listing: Listing) -> None:
        if (namespace, channel) not in self.recent:
            self.size += 16 * len(listing.items)
        self.recent[namespace, channel] = listing

    def value(self, record: Record, cell: Cell, codec: Codec, *, continued: bool = False) -> Any:
        """Return a fresh copy of what a cell holds. If `continued`, the next checkpoint will probably follow it."""
        if isinstance(cell, dict):
            return next(iter(cell.values()))
        channel, form = cell[0], cell[1]
        if form in ("value", "field"):
            self._load_places([cell[2]])
            value = self._copy(self._item(record, cell[2]), codec)
            return value if form == "value" else value[channel]
        listing = self._listing(record, cell)
        if continued:
            self.offer(record.layout["ns"], channel, listing)
        values = [self._copy(item, codec) for item in listing.items]
        if form == "dict":
            return {key: value for entry in values for key, value in entry.items()}
        return values if form == "list" else _DeltaSnapshot(values)

    def _copy(self, item: Item, codec: Codec) -> Any:
        if item.stamp is not None:
            return copy_from(item.stamp)
        value = codec.decode(item.data, self.originals)
        if can_be_stamped(item.data) and (stamp := stamp_of(value)):
            self.recognise(stamp, item)
        return value

    def _load_places(self, parts: Iterable[Any]) -> None:
        self.load(part[0] for part in parts if type(part) is list and type(part[0]) is str)

    def _item(self, record: Record, place: Any) -> Item:
        return record.new[place] if type(place) is int else self.loaded[place[0]].new[place[1]]

    def _listing(self, record: Record, cell: list[Any]) -> Listing:
        channel, top = cell[0], record.name
        known = self.recent.get((record.layout["ns"], channel))
        if known is not None and known.record == top:
            return known
        chain = [(record, cell[3])]
        while cell[2] is not None and not (known and known.record == cell[2]):
            record = self.get(cell[2])
            cell = next(each for each in record.layout["cells"] if channel_of(each) == channel)
            chain.append((record, cell[3]))
        items, depth = (known.items.copy(), known.depth) if known and cell[2] else ([], 0)
        self._load_places(part for _, parts in chain for part in parts)
        for record, parts in reversed(chain):
            added: list[Item] = []
            kept = parts[0][1] if parts and type(parts[0]) is list and parts[0][0] == 0 else 0
            for part in parts[bool(kept) :]:
                is_range = type(part) is list and type(part[0]) is int
                added += items[part[0] : part[1]] if is_range else [self._item(record, part)]
            items[kept:] = added
        return Listing(top, items, depth + len(chain))


class Packing:
    """One record while it is made. Nothing of it is remembered until `committed`."""

    def __init__(self, records: Records, codec: Codec, originals: Originals, namespace: str) -> None:
        self._records, self._codec, self._originals, self._namespace = records, codec, originals, namespace
        self._masker = records.task.storage.masker
        self._cells: list[Cell] = []
        self._new: dict[Item, int] = {}
        self._unstored: dict[bytes, Item] = {}
        self._stamped: list[tuple[Stamp, Item]] = []
        self._listings: dict[str, Listing] = {}
        self.large: dict[Item, Blob] = {}

    def add(self, channel: str, value: Any) -> None:
        refuse_transcripts(channel, value)
        kind = type(value)
        if value is None or kind in (bool, int, float) or (kind is str and len(value) <= _SHORT):
            self._cells.append({channel: value})
        elif channel not in self._masker.plain_keys and self._masker.field_kind(channel):
            self._add_whole(channel, "field", {channel: value})
        elif kind is _DeltaSnapshot and type(value.value) is list:
            self._add_list(channel, "snapshot", value.value.copy())
        elif kind is list and not (value and type(value[0]) in (int, float)):
            self._add_list(channel, "list", value.copy())
        elif kind is dict and len(value) >= _MANY_KEYS:
            self._add_list(channel, "dict", [{key: entry} for key, entry in value.copy().items()])
        else:
            self._add_whole(channel, "value", value)

    def finish(self, layout: dict[str, Any], about: object = None) -> Encoded:
        self._layout = {"cells": self._cells, "ns": self._namespace, **layout}
        self._about = b"null" if about is None else self._encode(about, "the checkpoint's metadata")
        new = b",".join([item.data for item in self._new])
        data = b'{"new":[%b],"layout":%b,"about":%b}' % (new, self._encode(self._layout, "a name"), self._about)
        self._blob = Blob.of(data, self._records.task.id)
        return Encoded(self._blob, fingerprint_of_stored(data), True)

    def committed(self, *, continued: bool) -> None:
        records, name = self._records, name_of(self._blob.digest)
        records.keep(Record(name, list(self._new), self._layout, self._about))
        for item, blob in self.large.items():
            records.keep(Record(name_of(blob.digest), [item], {}, b""))
        for stamp, item in self._stamped:
            records.recognise(stamp, item)
        for channel, listing in self._listings.items() if continued else ():
            records.offer(self._namespace, channel, listing._replace(record=listing.record or name))

    def _encode(self, value: object, what: str) -> bytes:
        return self._codec.encode(value, self._masker, self._originals, what)

    def _item(self, channel: str, value: Any, stamp: Stamp | None) -> Item:
        if item := self._records.by_stamp.get(stamp):
            return item
        # The copy is encoded, because the graph may be changing the value on another thread.
        data = self._encode(copy_from(stamp) if stamp else value, f"channel {channel!r}")
        if stamp and not can_be_stamped(data):
            stamp, data = None, self._encode(value, f"channel {channel!r}")
        item = self._records.by_data.get(data) or self._unstored.setdefault(data, Item(data, None, stamp))
        if stamp:
            self._stamped.append((stamp, item))
        return item

    def _place(self, item: Item) -> Any:
        if item in self.large:
            return [name_of(self.large[item].digest), 0]
        return list(item.home) if item.home else self._new.setdefault(item, len(self._new))

    def _add_whole(self, channel: str, form: str, value: Any) -> None:
        item = self._item(channel, value, stamp_of(value))
        if not item.home and len(item.data) >= _LARGE and item not in self._new and len(self.large) < _MOST_LARGE:
            self.large[item] = Blob.of(b'{"new":[%b]}' % item.data, self._records.task.id)
        self._cells.append([channel, form, self._place(item)])

    def _add_list(self, channel: str, form: str, values: list[Any]) -> None:
        recent = self._records.recent
        base = recent.get((self._namespace, channel)) or recent.get(("", channel)) or Listing("", [], 0)
        known = base.stamps if starts_with(values, base.stamps) else ()
        rest = values[len(known) :]
        stamps = list(map(stamp_of, rest))
        added = [self._item(channel, value, stamp) for value, stamp in zip(rest, stamps, strict=True)]
        items = base.items[: len(known)] + added
        # Reading follows each base in turn, so a list that stays short is written in full now and then.
        parts, shares = self._parts(items, base.items if base.depth <= 2 * len(items) + 64 else [])
        self._cells.append([channel, form, base.record if shares else None, parts])
        # The next list is matched by position against these, so each must stand for its item alone.
        trusted = [*known, *stamps] if all(stamps) and all(item.stamp for item in added) else known
        if shares and items == base.items:
            self._listings[channel] = base._replace(stamps=trusted)
        else:
            self._listings[channel] = Listing("", items, base.depth + 1 if shares else 1, trusted)

    def _parts(self, items: list[Item], base: list[Item]) -> tuple[list[Any], bool]:
        if base and items[: len(base)] == base:
            return [[0, len(base)], *map(self._place, items[len(base) :])], True
        places = {item: place for place, item in enumerate(base)} if any(item.home for item in items) else {}
        parts: list[Any] = []
        run: list[int] | None = None
        shares = False
        for item in items:
            if run and run[1] < len(base) and base[run[1]] is item:
                run[1] += 1
            elif item in places:
                parts.append(run := [places[item], places[item] + 1])
                shares = True
            else:
                parts.append(self._place(item))
                run = None
        return parts, shares
