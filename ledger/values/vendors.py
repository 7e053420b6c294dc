"""The prefixes that vendors give their keys, and what follows each. All are RE2 patterns."""

from typing import NamedTuple


class KeyFormat(NamedTuple):
    vendor: str
    prefix: str
    body: str
    is_ambiguous: bool = False
    """The prefix also occurs in words and names, so it must start a word, and words must not follow it."""


# Few bodies are shared by many rows, which keeps the compiled pattern small. Lengths are minimums.
_ALNUM_16, _ALNUM_24, _ALNUM_30 = (f"[A-Za-z0-9]{{{length},}}" for length in (16, 24, 30))
_URL_SAFE = "[A-Za-z0-9_-]{20,}"
_DOTTED = rf"{_URL_SAFE}(?:\.[A-Za-z0-9_-]+)*"
_BASE64 = "[A-Za-z0-9+/]{24,}=*"
_HEX = "[a-fA-F0-9]{32,}"

KEY_FORMATS = (
    KeyFormat("1Password", "ops_eyJ", _BASE64),
    KeyFormat("age", "AGE-SECRET-KEY-1", _ALNUM_24),
    KeyFormat("Alibaba Cloud", "LTAI", _ALNUM_16, True),
    KeyFormat("Anthropic", "sk-ant-[a-z]+[0-9]{2}-", "[A-Za-z0-9_-]{16,}"),
    KeyFormat("Apify", "apify_api_", _ALNUM_24),
    KeyFormat("Artifactory", "AKCp|cmVmdGtu", _ALNUM_30, True),
    KeyFormat("Atlassian", "AT[AC]TT3", "[A-Za-z0-9_=-]{20,}"),
    KeyFormat("AWS", "AKIA|ASIA|ABIA|ACCA", "[A-Z0-9]{16}", True),
    KeyFormat("AWS Bedrock", "ABSKQmVkcm9ja0FQSUtleS|bedrock-api-key-YmVk", _BASE64),
    KeyFormat("Brevo", "xkeysib-", _URL_SAFE),
    KeyFormat("Buildkite", "bkua_", _HEX),
    KeyFormat("Cerebras", "csk-", _ALNUM_30, True),
    KeyFormat("CircleCI", "CCIPAT_", _URL_SAFE),
    KeyFormat("Databricks", "dapi", _HEX),
    KeyFormat("DigitalOcean", "do[opr]_v1_", _HEX),
    KeyFormat("Discord", r"discord(?:app)?\.com/api/webhooks/[0-9]+/", _URL_SAFE),
    KeyFormat("Docker", "dckr_[op]at_", _URL_SAFE),
    KeyFormat("Doppler", r"dp\.(?:pt|ct|sa|st(?:\.[a-z0-9_-]+)?)\.", _ALNUM_30),
    KeyFormat("Figma", "figd_", _URL_SAFE),
    KeyFormat("Firecrawl", "fc-", _HEX, True),
    KeyFormat("Fly.io", "fm2_", _BASE64, True),
    KeyFormat("GitHub", "gh[pousr]_", _ALNUM_30),
    KeyFormat("GitHub", "github_pat_", _URL_SAFE),
    KeyFormat("GitLab", "gl(?:pat|dt|rt|ptt|cbt|oas|agent)-", _DOTTED),
    KeyFormat("Google", "AIza", "[A-Za-z0-9_-]{35}"),
    KeyFormat("Google", r"ya29\.|GOCSPX-", _URL_SAFE),
    KeyFormat("Grafana", "glsa_", _URL_SAFE),
    KeyFormat("Grafana", "glc_eyJ", _BASE64),
    KeyFormat("Groq", "gsk_", _ALNUM_30, True),
    KeyFormat("HashiCorp Vault", r"hv[sbr]\.", _URL_SAFE, True),
    KeyFormat("Heroku", "HRKU-", _URL_SAFE),
    KeyFormat("Hugging Face", "hf_|api_org_", _ALNUM_30, True),
    KeyFormat("JSON Web Tokens", "eyJ", r"[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{4,}\.[A-Za-z0-9_-]*"),
    KeyFormat("LangSmith", "lsv2_(?:pt|sk)_", _URL_SAFE),
    KeyFormat("Linear", "lin_api_", _ALNUM_30),
    KeyFormat("Netlify", "nfp_", _ALNUM_30, True),
    KeyFormat("New Relic", "NRAK-", _ALNUM_24),
    KeyFormat("nodeledger", "nl[ts]_", _ALNUM_30, True),
    KeyFormat("Notion", "ntn_|secret_", "[A-Za-z0-9]{43,}", True),
    KeyFormat("npm", "npm_", _ALNUM_30, True),
    KeyFormat("NVIDIA", "nvapi-", _URL_SAFE, True),
    KeyFormat("OpenAI", "sk-(?:proj|svcacct)-", _URL_SAFE),
    KeyFormat("OpenAI, for a Realtime session", "ek_", _HEX, True),
    KeyFormat("OpenAI, and many that copy it", "sk-", _URL_SAFE, True),
    KeyFormat("Perplexity", "pplx-", _ALNUM_24, True),
    KeyFormat("Pinecone", "pcsk_", _URL_SAFE),
    KeyFormat("PlanetScale", "pscale_(?:pw|tkn|oauth)_", _DOTTED),
    KeyFormat("Postman", "PMAK-", _URL_SAFE),
    KeyFormat("Pulumi", "pul-", _HEX),
    KeyFormat("PyPI", "pypi-AgE", _URL_SAFE),
    KeyFormat("Replicate", "r8_", _ALNUM_30, True),
    KeyFormat("RubyGems", "rubygems_", _HEX),
    KeyFormat("SendGrid", r"SG\.", rf"{_URL_SAFE}\.{_URL_SAFE}"),
    KeyFormat("Sentry", "sntry[su]_", "[A-Za-z0-9+/=_]{24,}"),
    KeyFormat("Shopify", "shp(?:at|ss|ca|pa)_", _HEX),
    KeyFormat("Slack", "xox[abceprs]-", "[A-Za-z0-9-]{10,}"),
    KeyFormat("Slack", "xapp-[0-9]-", _URL_SAFE),
    KeyFormat("Slack", r"hooks\.slack\.com/(?:services|workflows|triggers)/", "[A-Za-z0-9/]{20,}"),
    KeyFormat("SonarQube", "sq[upa]_", _HEX),
    KeyFormat("Square", "sq0(?:atp|csp)-", _URL_SAFE),
    KeyFormat("Stripe", "[sr]k_live_", _ALNUM_24),
    KeyFormat("Stripe", "[sr]k_(?:live|test)_", _ALNUM_16, True),
    KeyFormat("Stripe, Svix", "whsec_", _BASE64),
    KeyFormat("Supabase", "sbp_", _HEX),
    KeyFormat("Supabase", "sb_secret_", _URL_SAFE),
    KeyFormat("Tailscale", "tskey-[a-z]+-", _URL_SAFE),
    KeyFormat("Tavily", "tvly-(?:dev-|prod-)?", _ALNUM_24, True),
    KeyFormat("Telegram", "[0-9]{8,10}:AA", "[A-Za-z0-9_-]{30,}"),
    KeyFormat("xAI", "xai-", _ALNUM_24, True),
)


def key_pattern(*, ambiguous: bool) -> str:
    """Return one pattern, with one group, for the formats of either sort."""
    prefixes: dict[str, list[str]] = {}
    for each in KEY_FORMATS:
        if each.is_ambiguous == ambiguous:
            prefixes.setdefault(each.body, []).append(each.prefix)
    return "(" + "|".join(f"(?:{'|'.join(starts)}){body}" for body, starts in prefixes.items()) + ")"


def key_hint() -> str:
    """Return a short pattern that every key of an unambiguous format matches."""
    prefixes = sorted(each.prefix for each in KEY_FORMATS if not each.is_ambiguous)  # RE2 joins neighbours' starts.
    return f"(?:{'|'.join(prefixes)})[A-Za-z0-9+/=_-]{{8}}"
