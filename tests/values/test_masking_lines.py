import pytest

from ledger.values import Masker, encode
from ledger.values.masking import unmask_bytes

BODY = ["i0VpEBOWfbZAVaBSo63bbH6xnAbnBEoonCrbZINl91huSS6AZPsK20FKcpXzkIRP", "xBFWGyEbcR8KykF8VH1oF7JCqH7aWY2T"]
KEY = ["-----BEGIN RSA PRIVATE KEY-----", *BODY, "-----END RSA PRIVATE KEY-----"]


def stored(value):
    originals = {}
    data = bytes(encode(value, Masker(b"k" * 32), originals).blob.data)
    return data.decode(), unmask_bytes(data, originals).decode()


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "+{}", "  7→{}"])
def test_a_private_key_is_masked_in_a_list_of_lines(form):
    masked, restored = stored({"lines": ["é (before)", *map(form.format, KEY), "(after)"]})
    assert not any(line[:8] in masked or line[-8:] in masked for line in BODY)
    assert "(before)" in masked and "(after)" in masked and all(line in restored for line in KEY)


@pytest.mark.parametrize(
    "header",
    ["│ user │ password │\n│ varchar │ varchar │\n├──────┼──────────┤", "┃ user ┃ password ┃\n┡━━━━━━╇━━━━━━━━━━┩"],
)
def test_a_password_column_is_masked_in_a_table_drawn_with_boxes(header):
    masked, _ = stored(f"┌──────┬──────────┐\n{header}\n│ bob  │ marmalade │\n│ zoë  │ quince │\n└──────┴──────────┘")
    assert "marmalade" not in masked and "quince" not in masked and masked.count("[masked:") == 2 and "zoë" in masked
