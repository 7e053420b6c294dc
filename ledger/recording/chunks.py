"""Masking text that a stream cut into pieces, none of which is recognisable alone."""

from base64 import b64encode
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from ledger.values import Masker, Originals, Premasked, StoredObject

_Path = tuple[Any, ...]
_Visitor = Callable[[_Path, str | bytes], Any]


def _map_texts(value: Any, path: _Path, visit: _Visitor) -> Any:
    kind = type(value)
    if kind is str or kind is bytes:
        return visit((*path, kind), value)
    if kind is list or kind is tuple:
        return kind(_map_texts(item, (*path, position), visit) for position, item in enumerate(value))
    if kind is dict:
        # Models interleave the pieces of several texts, and tell them apart by `index`.
        index = value.get("index") if type(value.get("index")) is int else None
        return {key: _map_texts(item, (*path, index, key), visit) for key, item in value.items()}
    if kind is StoredObject and value.form != "opaque":
        inner, state = _map_texts(value.value, path, visit), _map_texts(value.state, path, visit)
        return StoredObject(value.class_name, inner, value.form, state)
    return value


def mask_chunks(chunks: list[Any], masker: Masker, originals: Originals) -> list[Any]:
    """Join the text at each place in the captured chunks, and mask what spans two or more of them."""
    runs: dict[_Path, list[Any]] = {}
    for chunk in chunks:
        _map_texts(chunk, (), lambda path, text: runs.setdefault(path, []).append(text))
    masked = {path: iter(found) for path, texts in runs.items() if (found := _mask_run(texts, masker, originals))}
    if not masked:
        return chunks
    return [
        _map_texts(chunk, (), lambda path, text: next(masked[path]) if path in masked else text) for chunk in chunks
    ]


def _mask_run(texts: list[Any], masker: Masker, originals: Originals) -> list[Any] | None:
    if len(set(texts)) == 1:
        return None
    is_text = type(texts[0]) is str
    pieces = [text.encode("utf-8", "surrogatepass") for text in texts] if is_text else texts
    whole, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    cuts: dict[int, list[tuple[int, int, str]]] = {}
    for start, stop, kind in masker.spans(whole):
        first, last = bisect_right(ends, start), bisect_right(ends, stop - 1)
        if first == last or kind == "lookalike":
            continue
        for number in range(first, last + 1):
            begins, end = max(start, ends[number] - len(pieces[number])), min(stop, ends[number])
            # Named after the whole and the place, or equal letters would get equal tokens and spell the secret.
            named: Originals = {}
            token = masker.token(kind, b"%d %d\0%b" % (begins - start, end - start, whole[start:stop]), named)
            originals.update(dict.fromkeys(named, whole[begins:end]))
            cuts.setdefault(number, []).append((begins, end, token))

    def rest(data: bytes) -> bytes:
        if is_text:
            return masker.text(data.decode("utf-8", "surrogatepass"), originals).encode()
        return masker.data(data, originals)

    result = list(texts)
    for number, tokens in cuts.items():
        position, data = ends[number] - len(pieces[number]), b""
        for start, stop, token in tokens:
            data += rest(whole[position:start]) + token.encode()
            position = stop
        data += rest(whole[position : ends[number]])
        # Bytes are given in their stored form, or the encoder would escape the tokens.
        result[number] = (
            Premasked(data.decode())
            if is_text
            else StoredObject("builtins.bytes", Premasked(b64encode(data).decode()), "bytes")
        )
    return result if cuts else None
