"""The protocol's rules for sending, against a receiver on loopback and on a fake clock."""

import socket
import ssl
import subprocess
from base64 import b64encode

import pytest

from tests.pushing.support import STALE, Pushed, finish_requests, response
from tests.server.fake_run import FULL
from tests.support import eventually, free_port, program
from trainmon import __version__
from trainmon.pushing.sampler import Sampler

pytestmark = pytest.mark.slow


def beats(run, steps):
    for step in steps:
        run.beat(step=step)
    return run


def test_a_request_has_the_protocols_headers_and_the_credentials(receiver, warnings):
    Pushed(f"HTTP://ann:p%40ss@{receiver.address}/push?tenant=a").beat()
    [post] = receiver.posts
    assert post.path == "/push?tenant=a"
    expected = {
        "Content-Encoding": "snappy",
        "Content-Type": "application/x-protobuf",
        "User-Agent": f"trainmon/{__version__}",
        "X-Prometheus-Remote-Write-Version": "0.1.0",
        "Authorization": "Basic YW5uOnBAc3M=",
        "Host": receiver.address,
    }
    assert {name: post.headers[name] for name in expected} == expected


def test_nothing_is_sent_before_the_first_heartbeat_or_after_the_end(receiver, warnings):
    beats(Pushed(receiver.url, step=0), [1, 2]).end(step=3).end(step=3)
    assert receiver.steps() == [[1], [2], [3, STALE]]
    assert warnings() == []


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (500, "answered 500"),
        (503, "answered 503"),
        (429, "limits the rate"),
        (b"", "connection to the receiver failed (Remote end closed"),
        (b"SSH-2.0\r\n", "does not speak HTTP"),
    ],
)
def test_what_may_pass_is_repeated_as_it_was_and_nothing_is_lost(receiver, warnings, answer, cause):
    receiver.answers = [answer] * 2
    beats(Pushed(receiver.url), [1, 2, 3, 4, 5])
    assert receiver.steps() == [[1], [1], [1], [2, 3, 4], [5]]
    [warning] = warnings()
    assert cause in warning
    assert "tried again" in warning


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (response(400, "out of order\nsample\x1b\n"), "400: out of order sample."),
        (401, "401: check the user and the password"),
        (403, "403: check the user and the password"),
        (404, "404: start Prometheus with --web.enable-remote-write-receiver"),
        (405, "405: check the URL's path"),
        (418, "answered 418. "),
        (response(302, "", "Location: /login"), "302: redirects are not followed"),
    ],
)
def test_what_is_refused_is_not_repeated(receiver, warnings, answer, cause):
    receiver.answers = [answer] * 3
    beats(Pushed(receiver.url), [1, 2, 3, 4])
    assert receiver.steps() == [[1], [2], [3], [4]]
    [warning] = warnings()
    assert cause in warning
    assert "are lost" in warning


def test_each_kind_of_trouble_has_one_warning(receiver, warnings):
    receiver.answers = [500, 401, 502, 204, 401, 404, 503]
    beats(Pushed(receiver.url), range(9))
    assert [text.split()[4][:3] for text in warnings()] == ["500", "401", "404"]


def test_the_backoff_doubles_up_to_a_limit_and_starts_afresh_after_a_success(receiver):
    receiver.answers = [*[503] * 9, 204, 503]
    run, tried_at = Pushed(receiver.url), []
    for second in range(97):
        run.beat(seconds=1)
        tried_at += [second] * (len(receiver.posts) - len(tried_at))
    assert tried_at == [0, 1, 2, 3, 5, 9, 17, 33, 63, 93, 94, 95, 96]


def test_a_long_outage_loses_the_oldest_samples(receiver, warnings, monkeypatch):
    monkeypatch.setattr("trainmon.pushing.backlog.MAX_BYTES", 4.5 * len(Sampler().sample(FULL)))
    receiver.answers = [receiver.trickle]
    run = Pushed(receiver.url)
    for step in range(20):
        run.beat(step=step, wait=False)
    receiver.released.set()
    finish_requests()
    run.beat(step=20)
    assert receiver.steps() == [[0], [17, 18, 19, 20]]
    silent, full = warnings()
    assert "does not answer" in silent
    assert "the oldest is dropped" in full


def test_the_end_does_not_sit_out_a_long_backoff(receiver):
    receiver.answers = [503] * 8
    run = beats(Pushed(receiver.url), range(12))
    assert receiver.answers == []
    run.end(step=12)
    assert receiver.steps()[-2:] == [[0], [*range(1, 13), STALE]]


def test_a_request_that_times_out_is_repeated(receiver, warnings, monkeypatch):
    monkeypatch.setattr("trainmon.pushing.receiver.TIMEOUT_SECONDS", 0.1)
    receiver.answers = [receiver.hang]
    run = Pushed(receiver.url).beat(step=1)
    eventually(lambda: receiver.posts)
    monkeypatch.setattr("trainmon.pushing.receiver.TIMEOUT_SECONDS", 60)
    beats(run, [2, 3])
    assert receiver.steps() == [[1], [1], [2, 3]]
    [warning] = warnings()
    assert "does not answer" in warning


def test_a_closed_port_and_an_unknown_host_are_told_apart(warnings, monkeypatch):
    def unknown(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    run = beats(Pushed(f"http://127.0.0.1:{free_port()}/"), [1, 2])
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    beats(run, [3, 4])
    refused, unresolved = warnings()
    assert "Connection refused" in refused
    assert "does not resolve" in unresolved


def test_a_receiver_that_echoes_the_url_does_not_get_it_into_the_log(receiver, warnings):
    secrets = ["ann", "hunter2", "k3y", "t0ken", b64encode(b"ann:hunter2").decode().rstrip("=")]
    receiver.answers = [response(400, f"bad: {' '.join(secrets)} %2Fk3y%3Fa%3DT0KEN")]
    beats(Pushed(f"http://ann:hunter2@{receiver.address}/k3y?a=t0ken"), [1, 2])
    [warning] = warnings()
    assert "400: bad: *** *** *** *** *** /***?***=***. " in warning


def test_the_proxy_of_the_environment_is_used(receiver, warnings, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}/write"
    monkeypatch.setenv("http_proxy", f"http://{receiver.address}")
    Pushed(url).beat()
    assert [post.path for post in receiver.posts] == [url]
    monkeypatch.setenv("http_proxy", f"socks5://ann:hunter2@{receiver.address}")
    beats(Pushed(url), [1, 2])
    [warning] = warnings()
    assert "proxy" in warning
    assert "hunter2" not in warning


def test_certificates_are_checked_even_where_the_script_has_turned_that_off(
    receiver, warnings, monkeypatch, tmp_path
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    receiver.socket = context.wrap_socket(receiver.socket, server_side=True)
    monkeypatch.setattr(ssl, "_create_default_https_context", ssl._create_unverified_context)

    beats(Pushed(f"https://{receiver.address}/"), [1, 2])
    [warning] = warnings()
    assert "TLS to the receiver failed" in warning
    assert "certificate" in warning
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    beats(Pushed(f"https://{receiver.address}/"), [3])
    assert receiver.steps() == [[3]]
