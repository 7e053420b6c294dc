"""What counts as a credential, an e-mail address or a phone number. Patterns are RE2, so scans are linear."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

Finding = tuple[int, int, str]
"""Start, stop and the kind of thing between them."""

Refiner = Callable[[bytes, int, int], tuple[int, int] | None]


class Detector(NamedTuple):
    """One pattern for sensitive text. `kind` appears in the tokens that replace what it finds."""

    kind: str
    pattern: str
    """Its first group is the sensitive part."""
    refine: Refiner | None = None
    """Narrows a match, or rejects it, with checks that a pattern expresses badly."""
    before: str = ""
    """What must come just before. The first pass leaves it out, since it would multiply the states of that pass."""


# Text is often itself JSON, a URL or terminal output, where the character before a word is a letter.
_START = r"(?:^|[^A-Za-z0-9_]|\\[nrt]|\\u[0-9a-fA-F]{4}|%[0-9A-F]{2}|\[[0-9;]*m)"
_NUMBER_START = r"(?:^|[^A-Za-z0-9_.+-]|\\[nrt])"
# What stands between a name and its value in code, JSON (escaped or not), YAML, Markdown and Chinese.
_IS = r"""\\*["']?\]?\**(?::[ \t]*(?:str|bytes|string))?[ \t]*(?:=>|:=|[:=]|\xef\xbc\x9a)\**[ \t]*"""
_QUOTE = r"""[bru]?\\*["'`]"""
_BARE = r"[A-Za-z0-9._~+/=-]"
_PASSWORD = r"(?i:pass(?:word|wd|phrase)|[_.;-]pwd|_pass|\bpwd|\xe5\xaf\x86\xe7\xa0\x81)"
_KEY_KINDS = "api|access|secret|private|account|auth|signing|encryption|license|master|subscription|nodeledger"
_SECRET = rf"(?i:secret|token|credentials?|auth|(?:{_KEY_KINDS})[_ -]?key(?:_base)?|key-data)"
_GAP = r"(?:[ .-]|\xc2\xa0|\xe2\x80[\x90-\x93\xaf])"
_LETTER = r"(?:[A-Za-z0-9]|[\xc3-\xc5\xce-\xd1][\x80-\xbf])"
_PREFIXED_KEYS = (
    r"sk-ant-[a-z]+[0-9]{2}-[A-Za-z0-9_-]{16,}",
    r"sk-(?:proj|svcacct)-[A-Za-z0-9_-]{24,}",
    r"[sr]k_live_[A-Za-z0-9]{24,}",
    r"(?:shp(?:at|ss|ca)|do[opr]_v1)_[a-fA-F0-9]{32,}",
    r"[0-9]{8,10}:AA[A-Za-z0-9_-]{30,}",
    r"discord(?:app)?\.com/api/webhooks/[0-9]+/[A-Za-z0-9_-]{20,}",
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
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?:hf|gsk|npm|r8|nlt|nls)_[A-Za-z0-9]{30,}",
    r"(?:xai|pplx|tvly(?:-dev)?|nvapi)-[A-Za-z0-9]{24,}",
)
_IMAGE_SUFFIXES = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp")
_FILE_SUFFIXES = (*_IMAGE_SUFFIXES, b".js", b".css", b".woff", b".service", b".local")


def _unless(pattern: bytes) -> Refiner:
    """Return a refiner that rejects a match if the whole of it fits `pattern`."""
    return lambda data, start, stop: None if re.fullmatch(pattern, data[start:stop]) else (start, stop)


# Rejects `sk-learn-style-estimator-names` and `bearer authentication_scheme`.
_not_words = _unless(rb"[A-Z]?[a-z]{1,14}(?:[-_./][a-z]{1,14})*\.?")
# After `password:`, the rest of a line of settings is the password. In code it is the name of a type or a variable.
_not_a_name = _unless(rb"(?i:.*(?:passw|pwd|secret|str).*|optional.*|bytes|required|boolean)|[\w.]+(?:[,;)]+|\(.*\),?)")
_not_a_variable = _unless(rb"\$(?:[A-Z_]+|[{(].*)")
_not_a_number = _unless(rb"[0-9]+")


def _not_code(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    is_call = data[stop : stop + 1] in (b"(", b"[")
    is_attribute = re.fullmatch(rb"[a-z_]{1,12}(?:\.[a-z_][a-z_0-9]{0,24})+", data[start:stop])
    return None if is_call or is_attribute or not re.search(rb"[0-9]", data[start:stop]) else (start, stop)


def _email(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    # Otherwise an escaped newline or a colour code before a decorator would pass for a mailbox.
    before = data[start - 1 : start]
    escape = (
        rb"(?:[nrt]|u[0-9a-f]{4})[._%+-]*" if before == b"\\" else rb"[0-9]{1,3}m" if before in (b"[", b";") else b""
    )
    start += len(skipped[0]) if (skipped := re.match(escape, data[start:stop])) else 0
    address = data[start:stop]
    is_code = b"@self." in address or (
        data[stop : stop + 1] == b"(" and address.index(b"@" if b"@" in address else b"%") < 3
    )
    return None if is_code or address.startswith((b"@", b"git@")) or address.endswith(_FILE_SUFFIXES) else (start, stop)


def _phone(data: bytes, start: int, stop: int) -> tuple[int, int] | None:
    number = data[start:stop]
    if re.match(rb"[0-9]", data[stop : stop + 1]) and b" " in number:  # It ran into the next number.
        return _phone(data, start, start + number.rindex(b" "))
    runs_on = re.match(rb"(?!x[0-9]|ext)[A-Za-z0-9_]|[.:-][0-9]", data[stop : stop + 3])
    is_date_or_decimal = re.match(rb"\+(?:[0-9]{4}-[01][0-9]-[0-3][0-9]\b|[0-9]+\.[0-9]+$)", number)
    parts = [int(part) for part in re.findall(rb"[0-9]+", number)]
    is_sizes = (
        not number.startswith((b"+", b"("))
        and parts[-1] % (2**20 if len(parts) == 1 else 1024) == 0
        and b"-" not in number
    )
    digits = len(re.findall(rb"[0-9]", number))
    return None if runs_on or is_date_or_decimal or is_sizes or not 9 <= digits <= 15 else (start, stop)


CREDENTIALS = (
    Detector("key", f"({'|'.join(_PREFIXED_KEYS)})"),
    Detector("key", f"({'|'.join(_SHORT_PREFIXED_KEYS)})", _not_words, _START),
    Detector(
        "key",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:[A-Za-z0-9+/=\s\\:,.\x22']|-[A-Za-z0-9]){16,}"
        r"(?:-----END [A-Z ]*-----)?)",
    ),
    # Headers and URLs.
    Detector("key", rf"(?i:bearer)[ \t]+({_BARE}{{16,}})", _not_words),
    Detector("key", rf"(?i:authorization){_IS}(?:{_QUOTE})?(?i:basic|token|bearer)[ \t]+({_BARE}{{6,}})"),
    Detector("key", rf"(?i:authorization){_IS}(?:{_QUOTE})?(?:[A-Za-z-]+ )?({_BARE}{{16,}})", _not_code),
    Detector("key", rf"(?i:cookie){_IS}(?:{_QUOTE})?([A-Za-z0-9_.-]+=[^\s\x22'\\{{$<][^\r\n\x22'\\]{{7,}})"),
    Detector("key", r"[?&](?:key|sig|[A-Za-z-]*[Ss]ignature)=([A-Za-z0-9._~+/=%-]{16,})", _not_words),
    Detector("password", r"[a-z]://[^/\s:@\x22']*:([^/\s\x22'{$<][^/\s\x22']*)@"),
    Detector(
        "password",
        r"(?:postgres(?:ql)?|mysql|mongodb|rediss?|amqps?)[a-z0-9+]*://[^/\s:@]*:([^\s\x22'{$<][^\s\x22']*)@",
    ),
    # Literals in code and settings.
    Detector(
        "password", rf"{_PASSWORD}{_IS}[bru]?\\*\x22([^\s\x22\\{{<)\],][^\n\x22\\]{{3,}})\\*\x22", _not_a_variable
    ),
    Detector("password", rf"{_PASSWORD}{_IS}[bru]?\\*['`]([^\s'`\\{{<)\],][^\n'`\\]{{3,}})\\*['`]", _not_a_variable),
    Detector("password", rf"{_PASSWORD}{_IS}([^\s\x22'`\\{{$<(\[*][^\s\x22'\\,;&()\[\]]{{3,}})", _not_code),
    Detector("key", rf"{_SECRET}{_IS}{_QUOTE}([^\s\x22'`\\{{$<][^\s\x22'`\\{{]{{11,}}){_QUOTE}", _not_words),
    Detector("key", rf"{_SECRET}{_IS}({_BARE}{{12,}})", _not_code),
    Detector("key", rf"(?:{_SECRET}|{_PASSWORD})\\*[\x22'], *{_QUOTE}({_BARE}{{12,}}){_QUOTE}\)", _not_code),
    Detector("key", rf"(?:{_SECRET}|{_PASSWORD})>([^<\s{{$]{{4,}})</", before="<[A-Za-z_-]*"),
    Detector("key", r"(?:PASSWORD|PASSWD|_PASS)=([^\s\x22'\\{$<(][^\s\x22'\\]{3,})"),
    Detector("key", r"(?:SECRET|_TOKEN|(?:API|SECRET|ACCESS)_KEY)=([^\s\x22'\\{$<(][^\s\x22'\\]{3,})", _not_a_number),
    Detector("key", rf"[A-Z]_KEY{_IS}(?:{_QUOTE})?({_BARE}{{16,}})", _not_code),
    Detector(
        "password",
        rf"{_PASSWORD}(?:=|: )([^\s\x22'`\\{{$<(\[*|>/][^\s\\]{{5,}})(?m:\r?$|\\n)",
        _not_a_name,
        r"(?m:^|\\n)[ \t-]*[A-Za-z_.]*",
    ),
    Detector(
        "password",
        rf"name: [A-Za-z_]*(?:{_PASSWORD}|{_SECRET})(?:\s|\\n)+value: (?:{_QUOTE})?"
        r"([^\s\x22'\\{$<][^\s\x22'\\]{3,})",
    ),
    Detector("password", r"(?i:password is):? +([^\s\x22'\\]{5,}[^\s\x22'\\.,])", _not_code),
    # Commands.
    Detector(
        "key",
        rf"--[a-z-]*(?:password|token|secret|api-?key) +(?:{_QUOTE})?([^\s\x22'\\{{$<-][^\s\x22'\\]{{5,}})",
        _not_code,
    ),
    Detector("key", rf"(?:{_SECRET}|{_PASSWORD}) +({_BARE}{{16,}})", _not_code),
    Detector("password", rf"curl [^\n|;]*(?:-u|--user) *(?:{_QUOTE})?[^\s:]+:([^\s\x22'\\{{$<][^\s\x22'\\]{{3,}})"),
    Detector(
        "password", rf"(?:mysql|mysqldump|mariadb) (?:[^\n|;]* )?-p(?:{_QUOTE})?([^\s\x22'\\{{$<][^\s\x22'\\]{{3,}})"
    ),
)
_DOMAIN = rf"(?:(?:{_LETTER}|-)+\.)+(?:[a-z]{{2,}}|[A-Z]{{2,}}|Com|Org|Net|Edu|Gov)"
_NORTH_AMERICAN = rf"(?:1{_GAP})?(?:\([0-9]{{3}}\){_GAP}?|[2-9][0-9]{{2}}{_GAP})[0-9]{{3}}{_GAP}[0-9]{{4}}"
_TRUNK_PREFIXED = r"0[1-9][0-9]{1,3}[ -][0-9]{3,4}[ -]?[0-9]{3,4}|0[1-9](?:[ .][0-9]{2}){4}"
PERSONAL = (
    Detector("email", rf"({_LETTER}(?:{_LETTER}|[._%+-])*(?:@|%40){_DOMAIN})", _email),
    Detector("phone", rf"(?:{_NUMBER_START}|[a-z]\.)(\+[1-9](?:{_GAP}?\(?[0-9]\)?){{8,14}})", _phone),
    Detector("phone", rf"{_NUMBER_START}({_NORTH_AMERICAN})", _phone),
    Detector(
        "phone",
        rf"(?:^|[^A-Za-z0-9_.+/=-]|\\[nrt])({_TRUNK_PREFIXED}|1[3-9][0-9](?:[0-9]{{8}}|[ -][0-9]{{4}}[ -][0-9]{{4}}))",
        _phone,
    ),
    Detector(
        "phone",
        rf"(?i:phone|mobile|\btel|fax)(?i:[_ ]?(?:number|no))?{_IS}(?:{_QUOTE})?(\+?[0-9(][0-9 ().-]{{5,18}}[0-9])",
    ),
)

# Stored text reserves "[masked:", and has to be UTF-8. These two are escaped, not hidden.
LOOKALIKE = Detector("lookalike", r"\[masked(:)")
SURROGATE = Detector("surrogate", r"(\xed[\xa0-\xbf][\x80-\xbf])")

MAYBE_KEY = "maybe"
_SECRET_FIELD = re.compile(
    rf".*(?:pass(?:word|wd|phrase)(?:[0-9]|_confirm[a-z]*)?|(?:{_KEY_KINDS})_?keys?)"
    r"|(?:.*_)?(?:secrets?|authorization|cookies?|credentials?|passwords)|.+_(?:pwd|pass)"
    r"|(?:.*_)?(?:access|refresh|id|auth|api|session|bearer|bot|github|hf|csrf)_?token"
)
_MAYBE_SECRET_FIELD = re.compile(r".*token|pwd|pass|auth|.+_key")
_PHONE_FIELD = re.compile(r"(?:.*_)?(?:phones?|mobile|telephone|tel)(?:_numbers?|_no)?")


def normalise_field(name: str) -> str:
    """Make `X-Api-Key`, `xApiKey` and `x_api_key` the same name."""
    return re.sub(r"[-. ]|(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def field_kind(normalised: str) -> str | None:
    if _SECRET_FIELD.fullmatch(normalised):
        return "key"
    if _MAYBE_SECRET_FIELD.fullmatch(normalised):
        return MAYBE_KEY
    return "phone" if _PHONE_FIELD.fullmatch(normalised) else None


def looks_like_a_key(text: str) -> bool:
    """Judge a value under a name, such as `token`, that as often holds a word, a path or an id."""
    is_opaque = re.fullmatch(r"[^\s/][^\s]{11,}", text) and re.search(r"[0-9]", text) and re.search(r"[A-Za-z]", text)
    return bool(is_opaque) and not re.match(
        r"[a-z]{1,14}[0-9]{0,4}(?:[-_./:][a-z]{0,14}[0-9]{0,4})*+$|[0-9a-f]{8}-[0-9a-f]{4}-", text
    )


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

    def spans(self, data: bytes, candidates: list[int]) -> Iterator[Finding]:
        for kind, pattern, refine, before in (self._detectors[number] for number in candidates):
            for match in _compiled(before + pattern).finditer(data):
                span = refine(data, *match.span(1)) if refine else match.span(1)
                if span:
                    yield span[0], span[1], kind


@cache
def scanner(*, credentials: bool, personal: bool, text: bool) -> Scanner:
    return Scanner((LOOKALIKE,) + (SURROGATE,) * text + CREDENTIALS * credentials + PERSONAL * personal)
