"""A slip in the settings is an error that names it, and never leaves the default in force."""

import pytest

from lumen_etl.config.settings import Settings, load_settings
from lumen_etl.errors import ConfigError
from lumen_etl.testing import contract

ONE, TWO = contract("one"), contract("two")
SECRET = "SB3KUXHMQWZLT7YV2ONDE5RJFAGCIP46SB3KUXHMQWZLT7YV2ONDE5RJ"
OTHER_PROGRAMS = """
    UPGRADE_WATCH BALANCE_KEY_DURABILITY KEY_TEMPLATES REORG_OVERLAP_LEDGERS RATE_LIMIT_BACKEND REDIS_URL RUST_LOG
    TRUSTED_PROXY_HOPS MAX_BODY_SIZE_BYTES DATABASE_MAX_CONNECTIONS CALL_CACHE_MAX_ENTRIES
    AWS_REGION AWS_ENDPOINT_URL DAGSTER_HOST PGDATABASE PGHOST PAGER POSTGRES_PASSWORD LUMEN_TOKEN HOME API_KEY
    DATABASE_USER DATABASE_HOST OLD_DATABASE_URL DATABASE_URL_STAGING GRPC_URL RPC_API_KEY WEBHOOK_SECRET NETWORK_ID
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_file(text):
        (tmp_path / ".env").write_bytes(text.encode())
        return load_settings()

    return with_file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("REQUIRE_APIKEY=true", "line 1: REQUIRE_APIKEY is not a setting; did you mean REQUIRE_API_KEY?"),
        ("require-api-key=true", "did you mean REQUIRE_API_KEY?"),
        ("API_KEY_REQUIRED=true", "did you mean REQUIRE_API_KEY?"),
        ("LUMEN_REQUIRE_API_KEY=true", "did you mean REQUIRE_API_KEY?"),
        ("ANON_RATE_LIMIT=5", "did you mean ANON_RATE_LIMIT_PER_MIN?"),
        (f"CONTRACT_ID={ONE}", "did you mean CONTRACT_IDS?"),
        (f"CONTRACT_IDS={ONE}\nCONTRACT_IDS_2={TWO}", "did you mean CONTRACT_IDS?"),
        (f"DATABASE_URI=postgresql://me:{SECRET}@db/lumen", "did you mean DATABASE_URL?"),
        ("# Keys\r\n\r\n\r\nREQUIRE_API_KEY: true", "line 4: write it as REQUIRE_API_KEY=value"),
        ("REQUIRE_API_KEY", "write it as REQUIRE_API_KEY=value"),
        ("REQUIRE_API_KEY:=true", "write it as REQUIRE_API_KEY=value"),
        ('REQUIRE_API_KEY="true', "a quote in the value of REQUIRE_API_KEY is not closed"),
        (
            f'FEED_SIGNING_KEY="{SECRET}\nREQUIRE_API_KEY=true\nX="1"',
            "line 1: a quote in the value of FEED_SIGNING_KEY",
        ),
        (f'TOKEN="{SECRET}\nREQUIRE_API_KEY=true\nX=1"', "REQUIRE_API_KEY is inside the value of TOKEN"),
        ("OTHER=1 REQUIRE_API_KEY=true", "REQUIRE_API_KEY is inside the value of OTHER"),
        ("REQUIRE_API_KEY=${NOT_SET_ANYWHERE}", "REQUIRE_API_KEY refers to a variable that is not set"),
        (f"FEED_SIGNING_KEY=\n{SECRET}", "line 2: expected NAME=value"),
        (f'CONTRACT_IDS="{ONE}","{TWO}"', "a quote in the value of CONTRACT_IDS"),
        (f"CONTRACT_IDS={ONE},\n  {TWO}", "line 2: expected NAME=value"),
        (f"CONTRACT_IDS={ONE}\ncontract_ids={TWO}", "line 2: CONTRACT_IDS has another value"),
        ("CONTRACT_IDS=,", "CONTRACT_IDS: the list has separators but no items"),
        (f"CONTRACT_IDS={ONE},{SECRET}", "CONTRACT_IDS: item 2 is not a contract address"),
        (f"RPC_URL=https://a.example/{SECRET};https://b.example", "RPC_URL: URL 1 is not like"),
        ('API_ALLOWED_HOSTS=["a.example","b.example"]', "API_ALLOWED_HOSTS: item 1 is not like"),
        ("CORS_ALLOWED_ORIGINS=https://a.example,b.example", "CORS_ALLOWED_ORIGINS: item 2 is not like"),
        ("RETENTION_LEDGERS=100.000", "RETENTION_LEDGERS: 100.000 is ambiguous; write 100000 or 100"),
        ("RETENTION_GRACE_SECS=172.800", "write 172800 or 172.8"),
        ("RPC_TIMEOUT_SECS=inf", "RPC_TIMEOUT_SECS: Input should be a finite number"),
        ("ANON_RATE_LIMIT_PER_MIN=-5", "ANON_RATE_LIMIT_PER_MIN: Input should be greater than or equal to 0"),
        ("RPC_ROUTE_RATE_LIMIT_PER_MIN=-5", "RPC_ROUTE_RATE_LIMIT_PER_MIN: Input should be greater"),
    ],
    ids=lambda text: text[:24],
)
def test_a_slip_in_the_file_is_named_without_its_value(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text + "\n")
    assert message in str(raised.value)
    assert SECRET not in str(raised.value)


def test_a_dropped_or_swapped_letter_in_any_name_is_caught(load):
    for name in map(str.upper, Settings.model_fields):
        for slip in (name[:-1], name[:2] + name[3:], name[:-2] + name[-1] + name[-2]):
            if slip != name:
                with pytest.raises(ConfigError, match=f"did you mean {name}"):
                    load(f"{slip}=1\n")


def test_other_programs_names_are_ignored(load, monkeypatch, caplog):
    expected = load("")
    for name in OTHER_PROGRAMS.split():
        monkeypatch.setenv(name, "1")
    assert load("".join(f"{name}=1\n" for name in OTHER_PROGRAMS.split())) == expected
    assert not caplog.records


def test_an_untidy_file_is_read_like_a_clean_one(load):
    clean = load(f"REQUIRE_API_KEY=true\nCONTRACT_IDS={ONE},{TWO}\nPOLL_INTERVAL_SECS=0.25\n")
    untidy = (
        f"\ufeff# Ours\r\n\r\n  export require_api_key = TRUE  # Public\r\nCONTRACT_IDS=\r\nCONTRACT_ID={ONE}\r\n"
        f"CONTRACT_IDS=\"${{CONTRACT_ID}},\r\n  {TWO}\"\r\n\tPoll_Interval_Secs='0.250' "
    )
    assert load(untidy) == clean
    assert (clean.require_api_key, clean.contract_ids) == (True, {ONE, TWO})


def test_in_the_environment_only_a_slip_that_opens_the_api_is_an_error(load, monkeypatch, caplog):
    monkeypatch.setenv("CONTRACT_ID", ONE)
    assert not load("").contract_ids
    assert "CONTRACT_ID is not a setting; did you mean CONTRACT_IDS?" in caplog.text
    monkeypatch.setenv("REQUIRE_APIKEY", "true")
    with pytest.raises(ConfigError, match="REQUIRE_APIKEY is not a setting; did you mean REQUIRE_API_KEY"):
        load("")


def test_the_server_does_not_start_after_a_slip(site):
    (site.folder / ".env").write_text("REQUIRE_API_KEY: true\n")
    assert site.command("serve", status=1) == "error: .env, line 1: write it as REQUIRE_API_KEY=value\n"
