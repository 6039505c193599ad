import os

import pytest

from perdure import SettingsError
from perdure.proxies import proxy_for

PROXY = "http://proxy.test:3128"


@pytest.fixture
def given(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(*each) for each in variables.items()]


def test_only_the_variable_that_applies_counts_and_this_machine_needs_none(given):
    given(ALL_PROXY="socks://proxy.test:1080/", https_proxy=" proxy.test:3128", HTTP_PROXY="")
    assert proxy_for("https://model.test/v1") == PROXY
    for host in ("localhost", "127.0.0.2", "[::1]", "app.localhost", "0.0.0.0"):
        assert proxy_for(f"http://{host}:8000") is None
    with pytest.raises(SettingsError, match=r"ALL_PROXY names a SOCKS proxy.*add model\.test to no_proxy"):
        proxy_for("http://model.test")


@pytest.mark.parametrize("value", ["http://ann:secret@proxy.test:port", "http://[", "ftp://proxy.test", "a b"])
def test_a_value_that_is_no_url_is_named_and_not_shown(given, value):
    given(https_proxy=value)
    with pytest.raises(SettingsError, match="HTTPS_PROXY is not a URL") as refusal:
        proxy_for("https://model.test")
    assert value not in str(refusal.value)


def test_no_proxy_takes_what_real_machines_have(given):
    given(https_proxy=PROXY, no_proxy="192.0.2.0/24, *.corp.test;.lab.test [2001:db8::1],one.test:8443,<local>,,")
    for host in ("192.0.2.7", "a.corp.test", "lab.test", "[2001:db8::1]", "ONE.test:8443"):
        assert proxy_for(f"https://{host}") is None
    for host in ("198.51.100.1", "notcorp.test", "one.test"):
        assert proxy_for(f"https://{host}") == PROXY
    given(no_proxy="*")
    assert proxy_for("https://model.test") is None
