"""How alike two values are in meaning, by a small sentence-embedding model that runs on this machine."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ledger.errors import InvalidInputError, MissingExtraError
from ledger.values.display import jsonable

try:
    import numpy
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation
except ImportError as error:
    raise MissingExtraError("semantic similarity", "similarity") from error

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WINDOW_TOKENS = 256
_WINDOW_CHARACTERS = 800
_MAX_WINDOWS = 32


def _leaves(plain: Any) -> Iterator[str]:
    """Yield the texts in a value. Keys are left out, or any two values of one shape would seem alike."""
    if isinstance(plain, dict | list):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from _leaves(item)
    elif plain is not None:
        yield str(plain)


def _file(model: str, name: str) -> str:
    if Path(model).is_dir():
        return str(Path(model, name))
    try:
        return hf_hub_download(model, name, local_files_only=True)
    except FileNotFoundError:
        return hf_hub_download(model, name)


class _Embedder:
    def __init__(self, model: str) -> None:
        onnxruntime.disable_telemetry_events()
        try:
            tokenizer = Tokenizer.from_file(_file(model, "tokenizer.json"))
            self._session = onnxruntime.InferenceSession(
                _file(model, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # These libraries' errors share no narrower base.
            raise InvalidInputError(
                f"cannot load the embedding model {model}: it must be a folder or a Hugging Face repository "
                f"with tokenizer.json and onnx/model.onnx ({error})"
            ) from error
        tokenizer.padding, tokenizer.truncation = None, Truncation(_WINDOW_TOKENS)
        self._tokenizer = tokenizer.compile()

    def embed(self, text: str) -> Any:
        """Average over the tokens of windows that are spread evenly through the text."""
        total: Any = 0
        for start in range(0, len(text), max(_WINDOW_CHARACTERS, -(-len(text) // _MAX_WINDOWS))):
            window = self._tokenizer.encode(text[start : start + _WINDOW_CHARACTERS].encode(errors="replace").decode())
            given = {
                "input_ids": window.ids,
                "attention_mask": window.attention_mask,
                "token_type_ids": window.type_ids,
            }
            inputs = {each.name: numpy.array([given[each.name]], numpy.int64) for each in self._session.get_inputs()}
            total = total + self._session.run(None, inputs)[0][0].sum(axis=0)
        return total / numpy.linalg.norm(total)


_embedder = lru_cache(maxsize=1)(_Embedder)


def similarities(pairs: Mapping[str, tuple[Any, Any]], model: str | None = None) -> dict[str, float]:
    """Return the cosine similarity of each pair that has text on both sides."""
    embedder = _embedder(model or os.environ.get("NODELEDGER_EMBEDDING_MODEL") or DEFAULT_MODEL)
    texts = {name: ["\n".join(_leaves(jsonable(value))) for value in pair] for name, pair in pairs.items()}
    return {
        name: round(float(embedder.embed(left) @ embedder.embed(right)), 4)
        for name, (left, right) in texts.items()
        if left.strip() and right.strip()
    }
