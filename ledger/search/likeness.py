"""Recognising a value inside stored ones, whatever the order and spacing of its JSON."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import DecodeError, json

from blobstore import Digest, digest_of
from ledger.search.text_index import Term
from ledger.search.words import fold, normal, query_terms
from ledger.values.encoding import TAG

Match = Literal["exact", "loose", "within"]
LARGEST_LOOSE_FILE = 2**20
FILE_MARK = b"\x01"
"""Begins the term of a file, and no word."""
_SHORTEST_QUOTE = 16
_SAMPLE = 20_000
_TOKENS = re.compile(r"\w+|\S")
# JSON that is stored as text spells some characters with backslashes, which changes the words next to them.
_STEADY_WORD = re.compile(r"(?<=[ -/:-@\[\]-`{-~])[A-Za-z0-9]+(?=[\x00-/:-@\[-`{-~])")
_canonical = json.Encoder(order="sorted").encode


def parsed(text: str) -> Any:
    """Return the object or array that a text spells, or else the text."""
    if text.lstrip("\ufeff \t\r\n")[:1] in ("{", "["):
        with suppress(DecodeError, RecursionError):
            return json.decode(text.lstrip("\ufeff"))
    return text


def normalised_file(content: bytes) -> bytes:
    """Return a file without what saving it may change: a BOM, line ends, and the order and spacing of JSON."""
    if len(content) > LARGEST_LOOSE_FILE:
        return content
    content = content.removeprefix(BOM_UTF8)
    if content.lstrip()[:1] in (b"{", b"["):
        with suppress(DecodeError, RecursionError, UnicodeDecodeError):
            return _canonical(json.decode(content))
    return content.replace(b"\r\n", b"\n").rstrip(b"\n")


def file_term(content: bytes) -> Term:
    """Return one term for all files that are equal once normalised, apart from case and white space."""
    if len(content) > LARGEST_LOOSE_FILE:
        return large_file_term(digest_of(content))
    text = fold(normal(normalised_file(content).decode(errors="surrogateescape")))
    return large_file_term(digest_of(text.encode(errors="surrogateescape").translate(None, b" \t\r\n")))


def large_file_term(digest: Digest) -> Term:
    return Term(FILE_MARK + digest[:8])


def _simplified(plain: Any) -> Any:
    """Read JSON text as JSON, and a tuple or an object as the list or mapping that it holds."""
    if type(plain) is str and (plain := parsed(plain)) and type(plain) is str:
        return plain
    if type(plain) is list:
        return [_simplified(item) for item in plain]
    if type(plain) is not dict:
        return plain
    if TAG in plain and type(plain.get("value")) in (list, dict) and plain[TAG] != "dict":
        return _simplified(plain["value"])
    return {key: _simplified(item) for key, item in plain.items()}


def _loosened(plain: Any) -> Any:
    if type(plain) is str:
        return " ".join(_TOKENS.findall(fold(normal(plain))))
    if type(plain) is list:
        return [_loosened(item) for item in plain]
    return {_loosened(key): _loosened(item) for key, item in plain.items()} if type(plain) is dict else plain


def _texts(plain: Any) -> Iterator[str]:
    if type(plain) is dict:
        yield from plain
    if type(plain) is str:
        yield plain
    elif type(plain) in (list, dict):
        for item in plain.values() if type(plain) is dict else plain:
            yield from _texts(item)


class ValueMatcher:
    """Finds one value, given as masked JSON data, inside stored values."""

    def __init__(self, plain: Any, *, loose: bool) -> None:
        self._value, self._loose = _simplified(plain), loose
        self._exact, self._loosely = _canonical(self._value), _canonical(_loosened(self._value)) if loose else b""
        quotable = type(self._value) is str and len(self._value.strip()) >= _SHORTEST_QUOTE
        self._quote = self._value.strip() if quotable else None
        self._loose_quote = _loosened(self._quote) if loose else None

    @property
    def terms(self) -> list[Term]:
        """Terms that each holder of the value has."""
        sample = ""
        for text in _texts(self._value):
            # The first and last words of a quotation may run into the text around it.
            sample += text[:_SAMPLE] if self._quote else f" {text[:_SAMPLE]}{' ' * (len(text) <= _SAMPLE)}é"
            if len(sample) > _SAMPLE:
                break
        words = " ".join(_STEADY_WORD.findall(sample.strip() if self._quote else sample))
        return list(query_terms(words, open_ended=False)) or list(self._unspaced_terms())

    def _unspaced_terms(self) -> Iterator[Term]:
        if type(self._value) is str:
            terms = list(query_terms(self._value[:_SAMPLE], open_ended=False))
            yield from terms[1:-1] if self._quote else terms

    def places(self, stored: bytes) -> list[tuple[str, Match]]:
        """Return the paths at which a stored value holds this one."""
        try:
            return list(self._within(_simplified(json.decode(stored)), ""))
        except RecursionError:
            return []

    def _within(self, plain: Any, path: str) -> Iterator[tuple[str, Match]]:
        kind = type(plain)
        if kind is type(self._value) and (kind not in (list, dict) or len(plain) == len(self._value)):
            if plain == self._value and _canonical(plain) == self._exact:
                yield path, "exact"
                return
            if self._loose and _canonical(_loosened(plain)) == self._loosely:
                yield path, "loose"
                return
        if kind is list:
            for position, item in enumerate(plain):
                yield from self._within(item, f"{path}[{position}]")
        elif kind is dict:
            for key, item in plain.items():
                yield from self._within(item, f"{path}.{key}")
        elif (
            kind is str
            and self._quote
            and (self._quote in plain or (self._loose and self._loose_quote in _loosened(plain)))
        ):
            yield path, "within"
