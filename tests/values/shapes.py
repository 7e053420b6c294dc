"""Model-written shapes that the rules were tuned on. In a secret's shape, `§` stands for the secret."""

from pathlib import PurePosixPath
from random import Random
from string import ascii_letters, digits


def made_up(length, alphabet=ascii_letters + digits):
    """Secrets are made at run time, so that no scanner takes this repository for a leak."""
    return "".join(Random(length).choices(alphabet, k=length - 2)) + "7a"


def filled(shape, secret):
    if isinstance(shape, str):
        return shape.replace("§", secret)
    if isinstance(shape, dict):
        return {key: filled(item, secret) for key, item in shape.items()}
    return type(shape)(filled(item, secret) for item in shape) if isinstance(shape, list | tuple) else shape


KEY, CHOSEN, PLAIN = made_up(32), "Tr0ub" + "4dor!x", "sword" + "fish"
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))

# These give away any password, even a plain word.
ANY_PASSWORD = [
    ["mysql", "-u", "root", "--password", "§"],
    ("mysql", "-u", "root", "-p§", "shop"),
    [PurePosixPath("/usr/bin/curl"), "-u", "bob:§", "https://example.com"],
    ["sshpass", "-p", "§", "ssh", "host"],
    ["é", "a b", "--password", "my § here", 3],
    {"args": ["docker", "login", "-u", "bob", "-p", "§"]},
    'subprocess.run(["mysql", "-u", "root", "--password", "§"])',
    '["curl", "-u", "bob:§", "https://example.com"]',
    "docker login -u bob -p § example.com",
    "docker login \\\n  -u bob \\\n  -p '§'",
    "echo § | docker login -u bob --password-stdin",
    "echo 'bob:§' | sudo chpasswd",
    "redis-cli -h db -a § ping",
    "mongosh --host db -u app -p §",
    "sqlcmd -S db -U sa -P '§'",
    "ldapsearch -x -D cn=admin -w §",
    "unzip -P § a.zip",
    "openssl rsa -in k.pem -passin pass:§",
    "keytool -list -storepass §",
    "htpasswd -bc .htpasswd bob §",
    "smbclient //host/share -U bob%§",
    "wget --user=bob --password=§ https://example.com",
    "gh secret set DEPLOY --body §",
    "rabbitmqctl add_user bob §",
    "ConvertTo-SecureString '§' -AsPlainText",
    "requirepass §",
    "host=db user=u password=§ dbname=x",
    "password=§ host=db",
    "Server=db;User Id=sa;Password=§;",
    "jdbc:postgresql://db/shop?password=§",
    "app:§@tcp(db:3306)/shop",
    "sqlplus scott/§@orcl",
    "CREATE USER app WITH PASSWORD '§';",
    "alter role app encrypted password '§'",
    "CREATE USER 'a'@'%' IDENTIFIED WITH mysql_native_password BY '§';",
    "CREATE USER app IDENTIFIED BY §;",
    "INSERT INTO users (name, password, at)\nVALUES ('a, b', 'other', now()), ('o''b', '§', now());",
    "machine example.com login bob password §",
    "     1→machine example.com\n     2→  login bob\n     3→  password §\n",
    "# mine\ndb.example.com:5432:shop:app:§\n",
    "echo '*:*:*:postgres:§' > ~/.pgpass",
    "user,password\nann,other\nbob,§\n",
    '"url","password","note"\r\n"a,b","§","c"',
    '{"content": "user,password\\nbob,§\\n"}',
    "     1\tuser,password,role\n     2\tbob,§,admin",
    "User name,Access key ID,Secret access key\nbob,x,§",
    "user, password, note,\r\rann, other, x,\rbob, §, y,",
    'user,password,note\nann,other,"two\nlines"\nbob,§,x',
    "user\tpassword\nbob\t§",
    "| user | password |\n| --- | --- |\n| bob | § |",
    " id | db_password\n----+-----------\n  1 | §\n(1 row)",
    "+----+----------+\n| id | password |\n+----+----------+\n| 1  | § |\n+----+----------+",
    "  user   password\n0  bob  §\n",
    "requests.get(url, auth=('bob', '§'))",
    'HTTPBasicAuth(user, "§")',
    'smtp.login("bob@example.com", "§")',
    'DriverManager.getConnection(url, "app", "§");',
    'user.set_password("§")',
    'the password is "§"',
    "kubectl create secret generic db --from-literal=password=§",
    "mount -t cifs //nas/share /mnt -o username=ann,password=§,vers=3.0",
    "lftp -u deploy,§ sftp://files.example.com",
    "net use Z: \\\\nas\\share /user:ann §",
    "[client]\nuser = root\npassword = §\n",
    '<add key="SmtpPassword" value="§" />',
    "ALTER LOGIN sa WITH PASSWORD = N'§';",
    {"auth": ("bob", "§")},
    {"smtp_pass": "§"},
    {"Name": "DB_PASSWORD", "Value": "§"},
    {"columns": ["user", "password"], "rows": [["bob", "§"]]},
    {"columns": [{"name": "password"}, {"name": "id"}], "data": (("§", 1),)},
    [("id", "user", "password"), (1, "bob", "§")],
    [["password", "user"], ["§", "bob"]],
]
# These could as well hold a word or a name, so the value must look like a password.
CHOSEN_PASSWORD = [
    "the password for the staging db is §.",
    "log in with password § please",
    "I changed the password to `§`",
    "VPN_PASS=§",
    'page.fill("#password", "§")',
    ["password", "§"],
    {"vpn_pass": "§"},
    {"basic_auth": ["bob", "§"]},
]
RANDOM_KEY = [
    "my api key is §",
    "Here is the token for staging: §",
    "our new Acme key is: `§`",
    "acme_key = '§'",
    "wandb login §",
    "https://api.example.com/weather?q=Oslo&appid=§",
    ["tool", "--api-key", "§"],
    ["aws", "configure", "set", "aws_secret_access_key", "§"],
    {"acme_key": "§"},
    "name,token\nci,§",
    f"1→{BEGIN}\n2→§§\n3→{END}",
    f"     1\t{BEGIN}\n     2\tProc-Type: 4,ENCRYPTED\n     3\tDEK-Info: AES\n     4\t\n     5\t§§\n",
    f"keys/id_rsa:1:{BEGIN}\nkeys/id_rsa-2-§§\nkeys/id_rsa-3-§==\n",
    f"+{BEGIN}\n+§§\n+{END}",
    f'# {BEGIN}\\n# §§\\n# {END}"',
    f'key = ("{BEGIN}\\n" +\n  "§§\\n" +\n  "{END}")',
]
SECRETS = [
    *((shape, secret) for shape in ANY_PASSWORD for secret in (PLAIN, CHOSEN)),
    *((shape, CHOSEN) for shape in CHOSEN_PASSWORD),
    *((shape, KEY) for shape in RANDOM_KEY),
]
ORDINARY = [
    {"s3_key": "Reports/2024/Q1.pdf", "report_key": "Sales/2024-03-01/EU.csv", "ticket_key": "PLATFORM-12345"},
    {"cache_key": KEY, "idempotency_key": KEY, "next_page_token": KEY, "public_key": KEY},
    {"first_pass": "draft text here", "second_pass": "done", "render_pass": 2, "pass": True},
    {"auth": ["basic", "oauth"], "sort_key": ("name", "age")},
    'first_pass = "draft text here"; FIRST_PASS=true; S3_KEY=Reports/2024/Q1.pdf',
    f'{{"nextPageToken": "{KEY}", "cache_key": "{KEY}"}}',
    *("row: 200 404 5000", "12 312 455 7821 9", "312 455 7821 44", "sizes: 640 480 1200"),
    *("a@b.shape", "out = weights@inputs.transpose(0, 1)", "q@k.softmax"),
    ["mkdir", "-p", "build/out"],
    ["docker", "run", "-p", "8080:80", "-u", "1000:1000", "nginx"],
    ["user", "password", "email"],
    [("password", "required"), ("user", "optional")],
    {"fields": ["user", "password"], "required": ["user", "password"]},
    "mysql -u root -p shop; ssh -p 2222 host; docker login -u bob -p $PASSWORD; docker login && mkdir -p build",
    "Use the --password option, or --password PASSWORD.",
    "connect(host=host, password=secret_value, port=port)",
    "def login(\n    user, password, host,\n    port, timeout, retries,\n):",
    "INSERT INTO users (name, password) VALUES (?, ?), (%s, :password), (name, hashed)",
    "The password is incorrect. The key is missing, and the token is expired. Reset the password to continue.",
    "psql --no-password warehouse; usage: tool [--password PASS]",
    "CREATE TABLE users (id serial, password varchar(255) NOT NULL);",
    {"thumbnail_key": "avatars/9f8c1e2ab47d/128.png"},
    "machine learning password strength meters",
    "| Token | Meaning |\n| --- | --- |\n| IDENT | a name |",
    "2001:4860:abcd:ef01:2345:6789:abcd:ef01",
    f'if text.startswith("{BEGIN}"):\n    return parse(text)\n',
]
