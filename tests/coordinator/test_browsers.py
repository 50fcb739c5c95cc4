"""What a web page can send, as a browser sends it."""

import pytest
import requests

from moray_coordinator.frontends.access import Access
from moray_coordinator.settings import load_settings
from moray_worker.contract.errors import StartupError
from tests.coordinator.fake_fleet import FakeFleet

BODY = '{"prompt": "A", "max_tokens": 2, "stream": true}'
PAGE = "https://chat.example.com"


def post(server, path="/v1/completions", **headers):
    return requests.post(
        server.url + path, BODY, headers={"Content-Type": "text/plain"} | headers, timeout=60
    )


def test_a_page_can_neither_drive_nor_reset_a_default_server(folder):
    with FakeFleet(folder) as server:
        for headers in (
            {"Origin": PAGE},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Host": "chat.example.com"},
            {"Host": "localhost.example.com", "Origin": "http://localhost.example.com"},
            {"Host": "[é"},
        ):
            for path in ("/v1/completions", "/reset_prefix_cache"):
                refusal = post(server, path, **headers)
                assert refusal.status_code == 403 and "--allowed-" in refusal.json()["error"]["message"]
                assert "Access-Control-Allow-Origin" not in refusal.headers
        assert server.replicas[0].last_submission is None
        for headers in ({}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}, {"Origin": server.url}):
            assert post(server, **headers).status_code == 200


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"host": "0.0.0.0"}, {"Host": "gpu.example.com"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "gpu.example.com", "Origin": "http://gpu.example.com"}, 403),
        ({"host": "0.0.0.0", "published_host": "127.0.0.1"}, {"Host": "gpu.example.com"}, 403),
        ({"host": "0.0.0.0", "published_host": "127.0.0.1"}, {"Host": "head:8000"}, 200),
        ({"host": "0.0.0.0", "published_host": "0.0.0.0"}, {"Host": "gpu.example.com"}, 200),
        ({"api_key": "k"}, {"Host": "gpu.example.com", "Origin": "https://gpu.example.com"}, 200),
        ({"api_key": "k"}, {"Origin": PAGE}, 403),
        ({"allowed_hosts": "a.org,*.Example.com"}, {"Host": "gpu.example.com:443"}, 200),
        ({"allowed_hosts": "a.org", "host": "0.0.0.0"}, {"Host": "gpu.example.com"}, 403),
        ({"allowed_origins": ['["*"]']}, {"Origin": PAGE}, 200),
    ],
)
def test_which_hosts_and_origins_pass(folder, settings, headers, status):
    with FakeFleet(folder, **settings) as server:  # Whatever the settings say, it listens on loopback.
        assert post(server, Authorization="Bearer k", **headers).status_code == status


def test_an_allowed_page_gets_cors_on_its_preflight_its_stream_and_its_errors(folder):
    with FakeFleet(folder, api_key="k", allowed_origins=[f"{PAGE}/"]) as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        url = f"{server.url}/v1/completions"
        preflight = requests.options(url, headers=asking | {"Origin": PAGE}, timeout=60)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        answers = preflight, post(server, Origin=PAGE, Authorization="Bearer k"), post(server, Origin=PAGE)
        assert [each.status_code for each in answers] == [204, 200, 401]
        assert {each.headers["Access-Control-Allow-Origin"] for each in answers} == {PAGE}
        assert (
            requests.options(url, headers=asking | {"Origin": f"{PAGE}.org"}, timeout=60).status_code == 403
        )


@pytest.mark.parametrize("flags", [{"allowed_origins": "example.com"}, {"allowed_hosts": PAGE}])
def test_a_rule_that_could_never_match_stops_the_start(flags):
    with pytest.raises(StartupError, match="write it like"):
        Access.from_settings(load_settings({"model": "m", **flags}))


def test_routes_are_served_under_the_root_path_too_with_the_same_guard(folder):
    with FakeFleet(folder, api_key="k", root_path="/llm/") as server:
        for root in ("", "/llm"):
            assert post(server, f"{root}/v1/completions", Authorization="Bearer k").status_code == 200
            assert post(server, f"{root}/v1/completions").status_code == 401
            assert requests.get(f"{server.url}{root}/health", timeout=60).status_code == 200
