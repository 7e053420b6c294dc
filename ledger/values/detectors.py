"""What counts as a credential, an e-mail address or a phone number. Patterns are RE2, so scans are linear."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

Span = tuple[int, int, str]
"""Start, stop and the kind of thing between them."""

Refiner = Callable[[bytes, int, int], tuple[int, int] | None]


class Detector(NamedTuple):
    kind: str
    pattern: str
    """Its first group is the sensitive part."""
    refine: Refiner | None = None
    """Narrows a match, or rejects it, with checks that a pattern expresses badly."""


# Text is often itself JSON, a URL or terminal output, where the character before a word is a letter.
_START = r"(?:^|[^A-Za-z0-9_]|\\[nrt]|\\u[0-9a-fA-F]{4}|%[0-9A-F]{2}|\[[0-9;]*m)"
_NUMBER_START = r"(?:^|[^A-Za-z0-9_.+/-]|\\[nrt])"
_IS = r"""\\?["']?[ \t]*(?:=>|:=|[:=])[ \t]*"""
_QUOTE = r"""\\?["']"""
_PASSWORD = r"(?i:pass(?:word|wd|phrase)|[_.-]pwd)"
_SECRET = r"(?i:secret|token|credentials?|(?:api|access|secret|private|account|auth|signing|nodeledger)[_-]?key)"
_LETTER = r"(?:[A-Za-z0-9]|[\xc3-\xc5][\x80-\xbf])"
_PREFIXED_KEYS = (
    r"sk-(?:ant|proj|svcacct|admin|or|lf)-[A-Za-z0-9_-]{16,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"whsec_[A-Za-z0-9+/]{24,}",
    r"gh[pousr]_[A-Za-z0-9]{30,}",
    r"github_pat_[A-Za-z0-9_]{22,}",
    r"glpat-[A-Za-z0-9_-]{20,}",
    r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    r"xapp-[0-9]-[A-Za-z0-9-]{20,}",
    r"hooks\.slack\.com/services/[A-Za-z0-9/]{20,}",
    r"AIza[A-Za-z0-9_-]{35}",
    r"ya29\.[A-Za-z0-9_-]{20,}",
    r"GOCSPX-[A-Za-z0-9_-]{20,}",
    r"pypi-AgE[A-Za-z0-9_-]{30,}",
    r"lsv2_(?:pt|sk)_[A-Za-z0-9_]{30,}",
    r"SG\.[A-Za-z0-9_-]{20,}\.[A-Za-z0-9_-]{20,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{4,}\.[A-Za-z0-9_-]*",
)
_SHORT_PREFIXED_KEYS = (
    r"sk-[A-Za-z0-9_-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?:hf|gsk|npm|r8|nlt|nls)_[A-Za-z0-9]{30,}",
    r"(?:xai|pplx|tvly(?:-dev)?|nvapi)-[A-Za-z0-9]{24,}",
)
_FILE_SUFFIXES = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp", b".js", b".css", b".service")


def _not_words(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    """Reject `sk-learn-style-estimator-names` and `bearer authentication_scheme`."""
    return None if re.fullmatch(rb"[A-Z]?[a-z]{1,14}(?:[-_./][a-z]{1,14})*\.?", data[start:stop]) else (start, stop)


def _not_code(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    is_call = data[stop : stop + 1] in (b"(", b"[")
    is_attribute = re.fullmatch(rb"[a-z_]{1,12}(?:\.[a-z_][a-z_0-9]{0,24})+", data[start:stop])
    return None if is_call or is_attribute or not re.search(rb"[0-9]", data[start:stop]) else (start, stop)


def _email(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    if data[start - 1 : start] == b"\\" and (escape := re.match(rb"(?:[nrt]|u[0-9a-f]{4})[._%+-]*", data[start:stop])):
        start += escape.end()  # Otherwise an escaped newline before a decorator would pass for a mailbox.
    address = data[start:stop]
    if address.startswith((b"@", b"git@")) or address.endswith(_FILE_SUFFIXES) or b"@self." in address:
        return None
    return start, stop


def _phone(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    number = data[start:stop]
    runs_on = re.match(rb"[A-Za-z0-9_]|[.:-][0-9]", data[stop : stop + 2])
    is_date_or_decimal = re.match(rb"\+(?:[0-9]{4}-[01][0-9]-[0-3][0-9]\b|[0-9]+\.[0-9]+$)", number)
    return None if runs_on or is_date_or_decimal or not 9 <= len(re.findall(rb"[0-9]", number)) <= 15 else (start, stop)


CREDENTIALS = (
    Detector("key", f"({'|'.join(_PREFIXED_KEYS)})"),
    Detector("key", f"{_START}({'|'.join(_SHORT_PREFIXED_KEYS)})", _not_words),
    Detector(
        "key",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:[A-Za-z0-9+/=\s\\:,.\x22']|-[A-Za-z0-9]){16,}"
        r"(?:-----END [A-Z ]*-----)?)",
    ),
    Detector("key", r"(?i:bearer)[ \t]+([A-Za-z0-9._~+/=-]{16,})", _not_words),
    Detector("key", rf"(?i:authorization){_IS}(?:{_QUOTE})?(?i:basic|token|bearer)[ \t]+([A-Za-z0-9._~+/=-]{{6,}})"),
    Detector("password", r"[a-z]://[^/\s:@\x22']*:([^/\s\x22'{$<][^/\s\x22']*)@"),
    Detector("password", rf"{_PASSWORD}{_IS}{_QUOTE}([^\s\x22'\\{{$<][^\n\x22'\\]{{3,}}){_QUOTE}"),
    Detector("password", rf"{_PASSWORD}{_IS}([^\s\x22'\\{{$<(\[][^\s\x22'\\,;&()\[\]]{{3,}})", _not_code),
    Detector("key", rf"{_SECRET}{_IS}{_QUOTE}([A-Za-z0-9._~+/=-]{{12,}}){_QUOTE}", _not_words),
    Detector("key", rf"{_SECRET}{_IS}([A-Za-z0-9._~+/=-]{{12,}})", _not_code),
    Detector("key", r"(?:PASSWORD|PASSWD|SECRET|_TOKEN|(?:API|SECRET|ACCESS)_KEY)=([^\s\x22'\\{$<(][^\s\x22'\\]{3,})"),
)
PERSONAL = (
    Detector("email", rf"({_LETTER}(?:{_LETTER}|[._%+-])*@(?:(?:{_LETTER}|-)+\.)+(?:[a-z]{{2,}}|[A-Z]{{2,}}))", _email),
    Detector("phone", rf"{_NUMBER_START}(\+[1-9](?:[ .-]?\(?[0-9]\)?){{8,14}})", _phone),
    Detector(
        "phone",
        rf"{_NUMBER_START}((?:1[ .-])?(?:\([0-9]{{3}}\) ?|[2-9][0-9]{{2}}[ .-])[0-9]{{3}}[ .-][0-9]{{4}})",
        _phone,
    ),
    Detector(
        "phone", rf"{_NUMBER_START}(0[1-9][0-9]{{1,3}}[ -][0-9]{{3,4}}[ -]?[0-9]{{3,4}}|1[3-9][0-9]{{9}})", _phone
    ),
)

# Stored text reserves "[masked:", and has to be UTF-8. These two are escaped, not hidden.
LOOKALIKE = Detector("lookalike", r"\[masked(:)")
SURROGATE = Detector("surrogate", r"(\xed[\xa0-\xbf][\x80-\xbf])")

_SECRET_FIELD = re.compile(
    r"(?:.*_)?(?:password|passwd|passphrase|secret|apikey|authorization|cookie|credentials?"
    r"|(?:api|access|secret|private)_key|(?:access|refresh|id|auth|api|session|bearer|bot|github|hf|csrf)_token)"
)
_PHONE_FIELD = re.compile(r"(?:.*_)?(?:phone|mobile|telephone|tel)(?:_number|_no)?")


def normalise_field(name: str) -> str:
    """Make `X-Api-Key`, `xApiKey` and `x_api_key` the same name."""
    return re.sub(r"[-. ]|(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def field_kind(normalised: str) -> str | None:
    if _SECRET_FIELD.fullmatch(normalised):
        return "key"
    return "phone" if _PHONE_FIELD.fullmatch(normalised) else None


def _options() -> Any:
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # Any bytes can then be scanned.
    options.max_mem = 64 * 2**20
    return options


@cache
def _compiled(pattern: str) -> Any:
    import re2

    return re2.compile(pattern.encode(), _options())


class Scanner:
    """Runs many detectors in one pass."""

    def __init__(self, detectors: tuple[Detector, ...]) -> None:
        import re2

        self._detectors = detectors
        patterns = re2.Set.SearchSet(_options())
        for detector in detectors:
            patterns.Add(detector.pattern.encode())
        patterns.Compile()
        self.candidates: Callable[[bytes], list[int] | None] = patterns.Match

    def spans(self, data: bytes, candidates: list[int]) -> Iterator[Span]:
        for kind, pattern, refine in (self._detectors[number] for number in candidates):
            for match in _compiled(pattern).finditer(data):
                span = refine(data, *match.span(1)) if refine else match.span(1)
                if span:
                    yield span[0], span[1], kind


@cache
def scanner(*, credentials: bool, personal: bool, text: bool) -> Scanner:
    return Scanner((LOOKALIKE,) + (SURROGATE,) * text + CREDENTIALS * credentials + PERSONAL * personal)
