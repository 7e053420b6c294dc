"""How often masking misses a secret, or hides an ordinary value: `python -m benchmarks.masking_accuracy [--list]`.

A model wrote and labelled these shapes after the rules were tuned. Do not tune on them: write new ones instead.
"""

import re
import sys
from collections import Counter
from typing import Any

from benchmarks.masking import SAMPLES, sample_records
from ledger.values import Masker, Originals, decode, encode
from ledger.values.masking import TOKEN_PATTERN
from tests.values.shapes import BEGIN, END, filled, made_up

PASSWORDS = ("Winter" + "2027!", "blue" + "Falcon88", "marsh" + "mallow")
KEYS = (made_up(40), made_up(32, "0123456789abcdef"))

WITH_A_PASSWORD: list[Any] = [
    "MYSQL_PWD=§ mysql -h 10.1.2.3 -u report",
    "mariadb -h db -u wiki --password='§' wiki < dump.sql",
    "docker compose run -e RABBITMQ_DEFAULT_PASS=§ worker",
    "terraform apply -var 'db_password=§'",
    "ansible-playbook site.yml -e ansible_become_password=§",
    "oc login https://api.example.com:6443 -u kubeadmin -p §",
    "cqlsh db -u cassandra -p §",
    "curl -sS --user elastic:§ https://es:9200/_cat/indices",
    "7z x -p§ backup.7z",
    "svn checkout --username ann --password § https://svn.example.com/trunk",
    "xfreerdp /v:10.0.0.9 /u:ann /p:§",
    "java -Djavax.net.ssl.keyStorePassword=§ -jar app.jar",
    "mongodb+srv://app:§@cluster0.example.net/shop?retryWrites=true",
    "Host=pg;Port=5432;Username=app;Password=§;Pooling=true",
    "dbname=shop user=app password=§",
    "[database]\nhost = db\npassword = §\nport = 5432\n",
    "smtp:\n  user: mailer\n  password: §\n  port: 587\n",
    'define("DB_PASSWORD", "§");',
    "CREATE ROLE reporting LOGIN PASSWORD '§' VALID UNTIL '2028-01-01';",
    "GRANT ALL ON shop.* TO 'app'@'localhost' IDENTIFIED BY '§';",
    'insert into "staff" ("email", "password") values (\'a\', \'§\');',
    "machine api.example.com\n\tlogin ann\n\tpassword §\n",
    "localhost:5433:*:postgres:§",
    "User name,Password,Console sign-in URL\nann,§,https://console.example.com\n",
    " username | password | active\n----------+----------+--------\n ann      | § | t\n",
    'imap.login(address, "§")',
    'httpx.Client(base_url=url, auth=("svc", "§"))',
    'req.SetBasicAuth("ann", "§")',
    'ldap.simple_bind_s("cn=admin,dc=example", "§")',
    '$db = new PDO($dsn, "root", "§");',
    "The temporary password for Ann's laptop is §",
    "creds are ann:§, don't share them",
    "pw is §",
    "AUTH default §",
    ["mongodump", "--uri", "mongodb://db", "-u", "backup", "-p", "§"],
    ["sudo", "-u", "app", "sshpass", "-p", "§", "scp", "a", "host:"],
    {"argv": ["wget", "--http-password=§", "https://example.com/a"]},
    {"columns": ["id", "login", "user_password"], "index": [0], "data": [[1, "ann", "§"]]},
    [{"username": "ann", "newPassword": "§"}],
    {"action": "type", "label": "Password", "value": "§"},
]
WITH_A_KEY: list[Any] = [
    "curl -H 'apikey: §' https://db.example.com/rest/v1/todos",
    "http GET example.com/me X-Auth-Token:§",
    "https://api.example.com/v2/items?access_token=§&page=2",
    "https://oauth2:§@git.example.com/acme/app.git",
    "export ALGOLIA_ADMIN_KEY='§'",
    "heroku config:set MAILGUN_KEY=§",
    "sentry-cli --auth-token § releases list",
    "doctl auth init -t §",
    "co = cohere.Client('§')",
    "openai.api_key = '§'",
    'headers.set("Authorization", "Token §");',
    "[pypi]\nusername = __token__\npassword = §\n",
    "The webhook secret is §, add it to the settings",
    "try this one instead: §",
    "API key (read only): §",
    f"deploy/key.pem:{BEGIN}\ndeploy/key.pem:§§\ndeploy/key.pem:{END}",
    f"  12 | {BEGIN}\n  13 | §§\n  14 | §§\n  15 | {END}",
    {"params": {"subscription-key": "§"}},
    {"OPENROUTER_KEY": "§"},
    ["gitlab-runner", "register", "--registration-token", "§"],
]
ORDINARY: list[Any] = [
    {"i18n_key": "settings.profile.addressLine2"},
    {"source_key": "raw/2027/01/02/events-0007.json.gz"},
    {"feature_key": "new-checkout-v2", "experiment_key": "exp_2027_q1_pricing"},
    {"correlation_key": "c1f0e7a94b2d4e6f8a0b"},
    {"music_key": "F# minor", "answer_key": "B, C, A, D"},
    {"review_pass": "second reading", "qa_pass": "yes", "season_pass": "2026/27"},
    {"forward_pass": "12.5ms"},
    {"stop_token": "<|im_end|>", "token_count": 1532},
    {"password_changed_at": "2027-01-02", "password_strength": "weak"},
    {"authorization": "pending", "amount": 1250},
    {"secrets": [], "auth": "none"},
    {"key": "color", "value": "#1a2b3c"},
    {"header": ["key", "count"], "rows": [["alpha", 3]]},
    [["name", "type"], ["password", "text"]],
    ["rsync", "-avP", "src/", "host:/srv/app"],
    ["docker", "login", "--password-stdin", "-u", "ci"],
    ["grep", "-rn", "password", "src"],
    ["mysql", "-u", "root", "-p", "-P", "3307"],
    "unzip -p archive.zip README.md | head",
    "redis-cli -h cache -p 6380 --scan",
    'sshpass -p "$SSH_PASSWORD" ssh deploy@host',
    "  --password TEXT  The password to log in with.  [required]",
    "Enter password: ",
    "error: invalid password (attempt 2 of 3)",
    "Passwords are at least 8 characters. Forgot your password? Click here.",
    "The API key is stored in AWS Secrets Manager under prod/app2.",
    "The password reset link is valid for 24h.",
    "self.password = kwargs.get('password')",
    "if (!user || !bcrypt.compareSync(password, user.hash)) return null;",
    "DB_PASSWORD=${DB_PASSWORD:-}",
    "ALTER TABLE users ADD COLUMN password_hash text;",
    '<input type="password" name="password" value="" autocomplete="off">',
    "| Option | Default |\n| --- | --- |\n| token | none |",
    "sort key: customer_id_2027_partition",
    "dims 384 768 3072",
    "PID 4121 205 330 1872 S",
    "latency p50 p90 p99\napi 212 480 1630",
    "ISBN 978-0-306-40615-7, part 330-1180-22",
    "h = x@W1.weight.T + b; attn@v.contiguous()",
    "uses: actions/checkout@v4.1.1 and lodash@latest",
    "12:30:45.1234:INFO:worker:started",
    "integrity sha512-9Tb4Vn8Kp3Wd5hA1b2C3d4Ef6q7Lm2Zr9Tb4Vn8Kp3Wd5hA1b2C3d4Ef6==",
    "trace_id=4bf92f3577b34da6a3ce929d0e0e4736 span_id=00f067aa0ba902b7",
    "task-management-dashboard-2027 uses risk-assessment-framework-v2",
    "-----BEGIN PUBLIC KEY-----\nMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE\n-----END PUBLIC KEY-----",
]


def _shown(value: Any) -> Any:
    return decode(encode(value, Masker(b"k" * 32), {}).blob.data, None)


def _report(what: str, wrong: list[Any], total: int) -> None:
    print(f"{what}: {len(wrong)} of {total} ({len(wrong) / total:.0%})")
    if "--list" in sys.argv:
        print(*(f"    {each!r}" for each in wrong), sep="\n")


def main() -> None:
    for what, shapes, secrets in (
        ("Passwords with a digit, missed", WITH_A_PASSWORD, PASSWORDS[:2]),
        ("Passwords of plain letters, missed", WITH_A_PASSWORD, PASSWORDS[2:]),
        ("Keys with no known prefix, missed", WITH_A_KEY, KEYS),
    ):
        missed = [shape for shape in shapes if any(each[:8] in repr(_shown(filled(shape, each))) for each in secrets)]
        _report(what, missed, len(shapes))
    _report("Tricky ordinary values, hidden", [value for value in ORDINARY if _shown(value) != value], len(ORDINARY))
    if SAMPLES.is_dir():
        masker, originals, kinds = Masker(b"k" * 32), Originals(), dict[str, str]()
        for record in sample_records():
            stored = encode(record, masker, originals).blob.data.decode()
            kinds |= {token: kind for kind, token in re.findall(TOKEN_PATTERN, stored)}
        texts = len(masker.clean)
        print(f"Public agent logs: {texts:,} distinct texts untouched; masked: {dict(Counter(kinds.values()))}")
        if "--list" in sys.argv:
            print(*(f"    {kind}: {originals[token][:70]!r}" for token, kind in kinds.items()), sep="\n")


if __name__ == "__main__":
    main()
