import base64
import dataclasses
import json
import re

import pytest

import ledger
from ledger import InvalidInputError, MaskingRules, MissingKeyError
from ledger.values import Masker, decode, encode, unmask_bytes, unmask_text
from tests.support import everything_stored

# Built from parts, so that secret scanners do not take this file for a leak.
KEY = "sk-" + "proj-Zx81kQ0pLm42Vb7nR5tY9wEa"
BODY = "Zx81kQ0pLm42Vb7nR5tY9wEaZx81kQ0pLm42"
HIDDEN = [
    (KEY, "{}"),
    ("sk-" + BODY, "key:\\n{} next"),
    ("sk-" + BODY, "\x1b[1m{}\x1b[0m"),
    ("sk-" + BODY, "?q=a%20{}"),
    ("sk-" + BODY, "密钥{}。"),
    ("ghp" + "_" + BODY, "https://{}@github.com/x"),
    ("AKIA" + "IOSFODNN7EXAMPLE", "id = {}"),
    ("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "aws_secret_access_key = {}"),
    ("xoxb" + "-123456789012-abcdefABCDEF", "{}"),
    ("eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0.c2lnbmF0dXJl", "{}"),
    ("MIIEvQIBADANBgkqhkiG9w0BAQEFAASC", "-----BEGIN " + "PRIVATE KEY-----\nabc\n{}\n-----END PRIVATE KEY-----"),
    ("MIIEvQIBADANBgkqhkiG9w0BAQEFAASC", "-----BEGIN RSA " + "PRIVATE KEY-----\\n{}"),
    (BODY, "curl -H 'Authorization: Bearer {}'"),
    ("dXNlcjpwYXNz", '{{"Authorization": "Basic {}"}}'),
    ("hunter2", "postgresql://app:{}@db/main"),
    ("p@ss2word", "redis://:{}@db"),
    ("correct horse", 'password = "{}"'),
    ("hunter2", '{{\\"db_password\\": \\"{}\\"}}'),
    ("swordfish", "export DB_PASSWORD={}"),
    (BODY, "api_key: {}"),
    *(
        (BODY, template)
        for template in (
            *('os.environ["API_KEY"] = "{}"', "config['password'] = '{}'", 'api_key: str = "{}"', "password=b'{}'"),
            *('os.getenv("API_KEY", "{}")', "SECRET_KEY = 'django-insecure-#$!{}'", 'password = "$e{}"'),
            *(
                "--password {}",
                "--api-key {}",
                "curl -u admin:{} x",
                "mysql -u root -p{}",
                "ENV API_KEY {}",
                "login a password {}",
            ),
            *("Cookie: a=b; sessionid={}", "Set-Cookie: session={}", "Authorization: {}", "Authorization: Bot {}"),
            *(
                "API Key: {}",
                "**Password:** {}",
                "api_key=`{}`",
                "<password>{}</password>",
                "DB_PASS={}",
                "a=b;Pwd={};",
            ),
            *(
                "OPENAI_KEY={}",
                "SECRET_KEY_BASE={}",
                "?key={}",
                "&X-Amz-Signature={}",
                '"auth": "{}"',
                "postgres://u:a/{}@h",
            ),
            *('"password": "it\'s{}"', r"\\\"password\\\": \\\"{}\\\"", "bot123456789:AA{}"),
        )
    ),
    *(
        (number, "x {}, y")
        for number in (
            "06 12 34 56 78",
            "138-1234-5678",
            "415\u2011555\u20110132",
            "Bob@Example.Com",
            "иван@example.com",
        )
    ),
    *(
        ("swordfish", template)
        for template in ("password={}", "db:\n  password: {}\n", "- name: DB_PASSWORD\n  value: {}")
    ),
    *(("ab1&p4ss(" + BODY, template) for template in ("password={}", "my password is {}.")),
    *((BODY, template) for template in ("pwd={}", "client-key-data: {}", "Ocp-Apim-Subscription-Key: {}", "密码：{}")),
    ("4155550132", '{{"phone": "{}"}}'),
    ("415-555-0132", "{}x12"),
    ("415-555-0133", "415-555-0132/{}"),
    ("+14155550132", "{} 14155550133"),
    ("+49 30 901820", "Tel.{}"),
    ("bob%40example.com", "?to={}"),
    ("jane.doe+tag@mail.example.co.uk", "write to <{}>."),
    ("josé@example.com", "{}"),
    ("bob@example.com", "line\\n{}"),
    ("+1 415 555 2671", "call {} now"),
    ("(415) 555-2671", "{}"),
    ("415-555-2671", "tel {}."),
    ("+442079460958", "{}"),
    ("020 7946 0958", "{}"),
    ("13812345678", "电话{}。"),
]
READABLE = [
    'max_tokens=4096, "max_tokens": 100000, total_tokens: 123456789012',
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
    "2026-03-01T12:00:00+00:00 1767225600 1767225600123 +2026-03-01 12:00:00.123456",
    "107505301260286111 550e8400-e29b-41d4-a716-446655440000 0.13812345678 +3.14159265358",
    "a_very_long_identifier_that_goes_on_and_on_1234567890",
    "@decorator\n@pytest.mark.parametrize('x')\n+@app.route('/')\n-@functools.cache",
    json.dumps("import x\n@pytest.fixture\n+@pytest.mark.skip\n\t@app.get"),
    "task-scheduler-configuration-manager disk-usage-by-directory-report sk-learn-style-estimator-names",
    "def login(password: str, token=None):\n    token = self.next_token()\n    password=password",
    'api_key = os.environ["OPENAI_API_KEY"]; TOKEN=$GITHUB_TOKEN; eos_token = "<|endoftext|>"',
    "task-ant-colony-optimization-algorithm disk-or-memory-cache-backend network_test_connectionTimeout1",
    "size=17179869184 shape 256 512 1024 MAX_TOKEN=4096 y=W@x.reshape(3)",
    '\x1b[32m@app.route getpass("Password: ") or die("x")',
    'password = "$DB_PASSWORD"; the token 9fceb02d; --password-stdin; the secret administration_interface',
    "-rw-r--r-- 1 501 200 4096 Jan; sizes: 512 768 1024; mem 16106127360 bytes; user@host.local:~$ font@2x.woff",
    "class User:\n    password: SecretStr\nlogin(\n    password=hashed,\n    password=read(x),\n)",
    "the password is incorrect.",
    "git@github.com:a/b.git left-pad@1.3.0 logo@2x.png 192.168.100.1000 http://localhost:8080/a@b",
]


def masker(**rules):
    return Masker(b"k" * 32, MaskingRules(**rules))


@pytest.mark.parametrize(("secret", "template"), HIDDEN)
def test_sensitive_text_is_replaced_and_comes_back(secret, template):
    text, originals = template.format(secret), {}
    masked = masker().text(text, originals)
    assert secret not in masked and secret[-6:] not in masked
    assert unmask_text(masked, originals) == text


@pytest.mark.parametrize("text", READABLE)
def test_ordinary_text_stays_readable(text):
    assert masker().text(text, {}) == text


def test_tokens_are_stable_under_one_key_and_differ_under_another():
    assert masker().text(f"a {KEY}", {})[2:] == masker().text(f"{KEY} b", {})[:-2]
    assert masker().text(KEY, {}) != Masker(b"j" * 32).text(KEY, {})


def test_neighbouring_secrets_are_all_masked():
    masked = masker().text("415-555-2671,415-555-2672 415-555-2673 a@b.co,c@d.co", {})
    assert re.sub(r"\[masked:\w+:\w+\]", "X", masked) == "X,X X X,X"


def test_field_names_mask_whole_values_but_not_schemas():
    value = {"X-Api-Key": "abc", "dbPassword": 1234, "phone": "5551234", "schema": {"password": {"type": "string"}}}
    originals = {}
    data = encode(value | {"max_tokens": 5, "token": "the"}, masker(), originals).blob.data
    shown = decode(data, None)
    assert all(shown[name].startswith("[masked:") for name in ("X-Api-Key", "dbPassword", "phone"))
    assert (shown["schema"], shown["max_tokens"], shown["token"]) == (value["schema"], 5, "the")
    assert decode(data, originals) == value | {"max_tokens": 5, "token": "the"}


NAMES = (
    "token slack_token NPM_TOKEN private-token authtoken pwd DB_PWD PGPASSWORD OpenAIAPIKey password1 NODELEDGER_KEY"
)


@pytest.mark.parametrize(
    "value",
    [
        *({name: BODY} for name in NAMES.split()),
        *(
            {"cookies": {"sid": BODY}},
            {"api_keys": [BODY]},
            {b"password": BODY},
            {"name": "DB_PASSWORD", "value": BODY},
        ),
        *([("Authorization", BODY)], [(b"x-api-key", BODY.encode())]),
    ],
)
def test_a_secret_under_a_telling_name_is_masked_in_any_shape(value):
    originals = {}
    data = encode(value, masker(), originals).blob.data
    assert BODY not in repr(decode(data, None))
    assert decode(data, originals) == value


def test_a_key_in_utf_16_is_masked():
    data, originals = f"KEY={KEY}".encode("utf-16"), {}
    masked = masker().data(data, originals)
    assert KEY.encode("utf-16-le") not in masked and unmask_bytes(masked, originals) == data


def test_harmless_values_under_such_names_stay_readable():
    value = {
        "PWD": "/home/u1/project22",
        "required": ["password", "username"],
        "sort_key": "created_at_desc2",
        "pass": 2,
    }
    assert decode(encode(value, masker(), {}).blob.data, None) == value


def test_users_can_add_patterns_and_fields():
    mine = masker(
        patterns={"ssn": r"\b(\d{3})-(\d\d)-(\d{4})\b", "badge": r"badge (?P<secret>\w+)"}, fields=["home address"]
    )
    value, originals = {"note": "é 078-05-1120, badge Q77", "homeAddress": {"street": "1 Elm"}}, {}
    data = encode(value, mine, originals).blob.data
    assert re.fullmatch(r"é \[masked:ssn:\w+\], badge \[masked:badge:\w+\]", decode(data, None)["note"])
    assert b"Elm" not in data
    assert decode(data, originals) == value


def test_a_rule_that_raises_leaks_nothing():
    def broken(text):
        raise RuntimeError(text)

    value, originals = {"note": "private words", "raw": b"private words"}, {}
    data = encode(value, masker(patterns={"broken": broken}), originals).blob.data
    assert b"private" not in data and base64.b64encode(b"private words") not in data
    assert decode(data, originals) == value


@pytest.mark.parametrize(
    "rules",
    [
        {"patterns": {"x": "("}},
        {"patterns": {"Bad Name": "x"}},
        {"fields": "ssn"},
        {"patterns": {"lookalike": "x"}},
        {"patterns": {"surrogate": "x"}},
    ],
)
def test_a_bad_rule_is_refused(rules):
    with pytest.raises(InvalidInputError, match="masking"):
        MaskingRules(**rules)


@ledger.register
@dataclasses.dataclass
class Settings:
    endpoint: str


class Client:
    def __repr__(self):
        return f"Client({'x' * 480} {KEY})"


async def test_a_key_is_stored_nowhere_and_the_python_api_is_exact(sqlite_url):
    values = {KEY: 1, "model": Settings(KEY), "escaped": json.dumps(f"a\n{KEY}"), "raw": KEY.encode()}
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace(f"task {KEY}", KEY, agent=KEY, metadata={"k": KEY}, baggage={"k": KEY})
        node = await trace.add_node({"type": KEY}, values, {KEY: 1}, KEY, baggage={KEY: KEY}, version=KEY)
        await trace.mark_node_failed(node, RuntimeError(f"bad key {KEY}"))
        await trace.save_log(node, KEY, KEY)
        await trace.add_node({"type": "opaque"}, Client())
        assert [found.node_id for found in await led.search(name=KEY, baggage={KEY: KEY})] == [node]
        stored = everything_stored(sqlite_url)
    assert b"[masked:key:" in stored
    assert KEY[8:18].encode() not in stored + everything_stored(sqlite_url)
    assert base64.b64encode(KEY.encode())[:24] not in stored
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace(f"task {KEY}")
        back = await trace.get_node(node)
        assert (back.result, back.name, back.agent, back.version) == (values, KEY, KEY, KEY)
        assert (back.task_id, str(back.error), await trace.load_log(node, KEY)) == (
            f"task {KEY}",
            f"bad key {KEY}",
            KEY,
        )
        assert KEY not in repr(await led.masked().get_node(back.id))


async def test_without_the_secret_a_ledger_reads_masked_and_refuses_to_resume_or_append(
    sqlite_url, monkeypatch, tmp_path
):
    async with ledger.open(sqlite_url) as led:
        await (await led.trace("task")).add_node({"type": "mail"}, "to bob@example.com")
        secret = await led.export_key()
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path))
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        assert (await trace.get_node("001")).result.startswith("to [masked:email:")
        assert (await led.verify()).ok
        with pytest.raises(MissingKeyError):
            await trace.get_resume_info()
        for attempt in (trace.add_node({"type": "more"}), led.trace("another")):
            with pytest.raises(MissingKeyError, match="NODELEDGER_KEY"):
                await attempt
    monkeypatch.setenv("NODELEDGER_KEY", secret)
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        assert (await trace.get_resume_info())["action_history"][0].result == "to bob@example.com"
        assert await trace.add_node({"type": "more"}) == "node_002"


async def test_a_change_of_rules_does_not_hide_a_task(url):
    async with ledger.open(url, masking=MaskingRules({"case": r"case-\d+"})) as led:
        await (await led.trace("case-17")).add_node({"type": "a"}, "about case-17")
        assert (await led.tasks())[0].task_id.startswith("[masked:case:")
    async with ledger.open(url) as led:
        assert (await (await led.trace("case-17")).get_node("001")).result == "about case-17"
