import json
import shutil
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

import grpc
import pytest
import structlog

import moray
from moray_coordinator.frontends.access import Access
from moray_coordinator.settings import ServerSettings, load_settings
from moray_worker.contract.errors import StartupError
from tests.cli.running import run_moray
from tests.coordinator.fake_fleet import FakeFleet
from tests.coordinator.harness import health_of

KEYS = {"api_key": "user-secret", "admin_key": "admin-secret"}
COMPLETION = json.dumps({"prompt": "private words", "max_tokens": 7}).encode()


def fetch(url, authorization=None, body=None, context=None):
    request = urllib.request.Request(url, body, {"Authorization": authorization} if authorization else {})
    try:
        response = urllib.request.urlopen(request, timeout=60, context=context)
    except urllib.error.HTTPError as error:
        response = error
    return response.status, response.read()


@pytest.fixture
def certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    files = {"ssl_certfile": tmp_path / "cert.pem", "ssl_keyfile": tmp_path / "key.pem"}
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=moray -addext subjectAltName=IP:127.0.0.1"
    outputs = ["-out", files["ssl_certfile"], "-keyout", files["ssl_keyfile"]]
    subprocess.run([*command.split(), *outputs], check=True, capture_output=True)
    return files


def test_the_key_guards_both_protocols_and_not_the_probes(folder):
    with FakeFleet(folder, **KEYS) as server:
        for wrong in (None, "user-secret", "Bearer ", "Bearer user-secre", "Basic user-secret", "Bearer é"):
            status, body = fetch(f"{server.url}/v1/completions", wrong, COMPLETION)
            assert (status, json.loads(body)["error"]["type"]) == (401, "authentication_error")
        for path in ("/v1/models", "/tokenize", "/reset_prefix_cache", "/health/../version", "/nowhere"):
            assert fetch(server.url + path)[0] == 401
        for path in ("/health", "/live", "/metrics"):
            assert fetch(server.url + path)[0] == 200
        assert fetch(f"{server.url}/v1/completions", "bearer user-secret", COMPLETION)[0] == 200

        for wrong in (None, "user-secrets"):
            with moray.Client(server.address, api_key=wrong) as stranger:
                for call in (
                    stranger.model_info,
                    lambda: list(stranger.stream("A")),
                    lambda: stranger.tokenize("A"),
                ):
                    with pytest.raises(moray.MorayError, match="UNAUTHENTICATED"):
                        call()
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="API key"):
            channel.unary_unary("/moray.v1.Cluster/GetStatus")(b"", timeout=30)
        assert health_of(server.address) == "SERVING"
        assert server.client.generate("A", max_tokens=2).text == "AA"


def test_each_of_several_keys_is_admitted_and_has_cached_prefixes_of_its_own(folder):
    with FakeFleet(folder, api_key=["one", "two"], admin_key="admin") as server:

        def salts(key, salt):
            with moray.Client(server.address, api_key=key) as client:
                client.generate("A", max_tokens=1, cache_salt=salt or None)
                whole = server.replicas[0].last_submission.sampling.cache_salt
                list(client.stream("A", max_tokens=1, cache_salt=salt or None))
                streamed = server.replicas[0].last_submission.sampling.cache_salt
            body = json.dumps({"prompt": "A", "max_tokens": 1, "cache_salt": salt or None}).encode()
            assert fetch(f"{server.url}/v1/completions", f"Bearer {key}", body)[0] == 200
            return {whole, streamed, server.replicas[0].last_submission.sampling.cache_salt}

        [first] = salts("one", "")
        others = [salts("two", ""), salts("two", first), salts("admin", ""), salts("one", "x")]
        assert [len(each) for each in others] == [1] * 4
        assert len({first}.union(*others)) == 5


def test_a_malformed_request_does_not_put_its_key_in_the_log(folder, caplog):
    with FakeFleet(folder, **KEYS) as server:
        host, port = server.url.removeprefix("http://").split(":")
        with socket.create_connection((host, port), timeout=60) as connection:
            connection.sendall(
                b"GET /version HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer user-secret\x01\r\n\r\n"
            )
            assert b" 400 " in connection.recv(100)
    assert "user-secret" not in caplog.text


def test_status_and_scale_over_tls_where_scaling_needs_its_own_key(folder, certificate, monkeypatch):
    with FakeFleet(folder, **KEYS, **certificate) as server:
        assert server.client.generate("A", max_tokens=2).text == "AA"
        trusting = ssl.create_default_context(cafile=certificate["ssl_certfile"])
        assert fetch(f"{server.url}/v1/completions", "Bearer user-secret", COMPLETION, trusting)[0] == 200
        with pytest.raises(OSError):
            fetch(server.url.replace("https", "http") + "/health")
        for untrusting in (server.address, server.address.removeprefix("grpcs://")):
            with moray.Client(untrusting) as client, pytest.raises(moray.MorayError, match="UNAVAILABLE"):
                client.model_info()

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate["ssl_certfile"]))
        monkeypatch.setenv("MORAY_API_KEY", "user-secret")
        there = ("--server", server.address)
        assert "scaling needs the --admin-key" in run_moray("scale", 2, *there, status=1).stderr
        assert server.fleet.wanted == 1
        scaled = run_moray("scale", 2, *there, "--admin-key", "admin-secret", "--wait")
        assert scaled.stdout.splitlines()[-1] == "2 ready, 2 wanted"
        shown = run_moray("status", *there).stdout
        for part in ("tiny: 2 of 2 replicas ready", "4242", "fake (GPU 3)", "0/512", "algorithm=horizontal"):
            assert part in shown


def test_scaling_is_off_without_an_admin_key(folder):
    with FakeFleet(folder) as server, grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match="started without one"):
            channel.unary_unary("/moray.v1.Cluster/Scale")(b"\x08\x02", timeout=30)
        assert server.fleet.wanted == 1


@pytest.mark.parametrize(
    ("host", "keys", "warns"),
    [("0.0.0.0", {}, True), ("gpu-1", {}, True), ("0.0.0.0", KEYS, False), ("[::1]", {}, False)],
)
def test_an_open_port_beyond_loopback_is_warned_of(host, keys, warns):
    with structlog.testing.capture_logs() as lines:
        Access.from_settings(ServerSettings(model="m", host=host, **keys))
    assert [line["log_level"] for line in lines] == ["warning"] * warns


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"api_key": ""}, "--api-key must be 1 to"),
        ({"api_key": []}, "--api-key must be text"),
        ({"api_key": "a secret"}, "--api-key must be 1 to"),
        ({"admin_key": ["secret"]}, "--admin-key must be text"),
        ({"api_key": "secret", "admin_key": "secret\n"}, "must differ"),
        ({"ssl_keyfile": "key.pem"}, "needs --ssl-certfile"),
        ({"ssl_certfile": "/nowhere/cert.pem"}, "cannot read /nowhere/cert.pem"),
        ({"ssl_certfile": __file__}, "must be a PEM certificate"),
    ],
)
def test_bad_keys_and_certificates_stop_the_start_without_being_shown(flags, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        Access.from_settings(load_settings({"model": "m", **flags}))
    assert "secret" not in str(refusal.value)
