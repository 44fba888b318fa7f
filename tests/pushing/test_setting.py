"""The URL as people type it."""

import traceback
from base64 import b64decode

import httpx
import pytest

from trainmon import Recorder
from trainmon.loop.settings import read_settings
from trainmon.pushing.setting import parse_address


@pytest.mark.parametrize("value", ["", "  ", "off", " OFF\n", "False", "none", "null", "0", False])
def test_it_can_be_turned_off_over_the_variable(value, monkeypatch):
    monkeypatch.setenv("TRAINMON_PUSH", "http://host/write")
    assert read_settings().push
    assert read_settings(push=value).push is None


@pytest.mark.parametrize(
    ("typed", "url", "credentials"),
    [
        (" http://host:9090/api/v1/write\n", "http://host:9090/api/v1/write", None),
        ("HTTPS://Host.Example/Push?Tenant=A", "https://host.example/Push?Tenant=A", None),
        ("http://[::1]:9090/w", "http://[::1]:9090/w", None),
        ("http://my_service:9090", "http://my_service:9090", None),
        ("http://bücher.example/ä%20b", "http://xn--bcher-kva.example/%C3%A4%20b", None),
        ("https://ann:secret@host/w", "https://host/w", "ann:secret"),
        ("https://a%40b.org:p%2F%23%20%C3%A4@host/w", "https://host/w", "a@b.org:p/# ä"),
        ("https://a@b.org:p@s:[s]+100%=ä@host/w", "https://host/w", "a@b.org:p@s:[s]+100%=ä"),
        ("https://token@host/w", "https://host/w", "token:"),
        (httpx.URL("https://ann:secret@host/w"), "https://host/w", "ann:secret"),
    ],
)
def test_what_is_meant_is_understood(typed, url, credentials):
    address = parse_address(read_settings(push=typed).push)
    assert address.url == url
    assert (address.basic_auth and b64decode(address.basic_auth).decode()) == credentials
    assert "host" not in repr(address)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("hunter2:9090/api/v1/write", "starts with http"),
        ("ftp://hunter2/", "starts with http"),
        ("http:/hunter2/", "starts with http"),
        (True, "starts with http"),
        (["http://hunter2/"], "starts with http"),
        ("http://a/hunter2 http://b/", "no spaces"),
        ("http://host/hunter2\r\nHeader:1", "no spaces"),
        ("http://ann:hunter2\udcff@host/", "no spaces"),
        ("http://ann:12/hunter2@host/", "%2F"),
        ("http://ann:12?hunter2@host/", "%3F"),
        ("http://ann:12#hunter2@host/", "%23"),
        ("http://ann:hunter2@/write", "valid host"),
        ("http://ann:hunter2", "valid host"),
        ("http://[hunter2]/", "valid host"),
        ("http://hunter2..org/", "valid host"),
        ("http://${hunter2}/", "valid host"),
        ("http://hunter2:0/", "port"),
        ("http://hunter2:65536/", "port"),
    ],
)
def test_a_bad_url_is_an_error_that_names_the_cause_and_not_the_url(typed, cause):
    with pytest.raises(ValueError, match=f"^push: .*{cause}") as raised:
        Recorder(push=typed)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_an_error_names_the_variable_that_it_came_from(monkeypatch):
    monkeypatch.setenv("TRAINMON_PUSH", "host:9090")
    with pytest.raises(ValueError, match=r"^TRAINMON_PUSH: a URL is needed"):
        Recorder()
