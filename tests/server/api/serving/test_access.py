"""Keys, origins, hosts and TLS."""

import ssl

import httpx
import openai
import pytest
import trustme

from octavo.server.api.transport.sockets import tls_context
from octavo.server.errors import SettingsError
from octavo.server.settings import HttpSettings
from tests.support.servers import error_of, hosting

BODY = {"prompt": "a", "max_tokens": 1}


def test_a_key_guards_everything_but_health_and_the_page(tiny_runtime):
    with hosting(tiny_runtime, api_key=("first", "second")) as server:
        for path in {*server.app.openapi()["paths"], "/openapi.json", "/absent", "/health/"} - {"/health"}:
            for method in ("GET", "POST", "OPTIONS"):
                reply = server.http.request(method, path)
                assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
        for wrong in (b"Bearer", b"Bearer firs", b"Bearer firstt", b"Basic first", b"first", b"Bearer \xe9"):
            assert (
                error_of(server.http.get("/v1/models", headers={"Authorization": wrong})).code
                == "invalid_api_key"
            )
        with pytest.raises(openai.AuthenticationError):
            server.complete()
        for key in ("first", "second"):
            assert server.client.with_options(api_key=key).models.list().data
        assert server.http.get("/metrics", headers={"Authorization": "bearer first"}).status_code == 200
        assert server.http.get("/health").status_code == 200


def test_a_key_may_come_in_either_header(tiny_runtime):
    with hosting(tiny_runtime, api_key=("first",)) as server:
        for headers, status in [
            ({"x-api-key": "first"}, 200),
            ({"x-api-key": "first", "Authorization": "Bearer placeholder"}, 200),
            ({"x-api-key": "placeholder", "Authorization": "Bearer first"}, 200),
            ({"x-api-key": "firs", "Authorization": "Bearer irst"}, 401),
            ({"x-api-key": "Bearer first"}, 401),
            ({"x-api-key": ""}, 401),
        ]:
            assert server.http.get("/v1/models", headers=headers).status_code == status, headers


def test_only_the_servers_own_origin_is_let_in_by_default(server):
    for origin in ("https://example.com", "null", "http://127.0.0.1:1", f"{server.url}.example.com"):
        reply = server.http.post("/v1/completions", json=BODY, headers={"Origin": origin})
        assert (reply.status_code, error_of(reply).code) == (403, "origin_not_allowed")
    reply = server.http.post("/v1/completions", json=BODY, headers={"Origin": server.url})
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers


def test_a_named_origin_gets_cors_headers_even_on_errors(tiny_runtime):
    page = {"Origin": "https://example.com"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with hosting(tiny_runtime, allowed_origin=("https://Example.com:443/",), api_key=("key",)) as server:
        replies = [
            server.http.options("/v1/completions", headers=page | asking),
            server.http.post("/v1/completions", json=BODY, headers=page),
            server.http.post("/v1/completions", json={}, headers=page | {"Authorization": "Bearer key"}),
        ]
        assert [reply.status_code for reply in replies] == [200, 401, 400]
        assert {reply.headers["access-control-allow-origin"] for reply in replies} == {page["Origin"]}
        assert (
            server.http.options("/v1/models", headers={"Origin": "http://example.com"} | asking).status_code
            == 403
        )


@pytest.mark.parametrize(
    ("settings", "allowed", "refused"),
    [
        (
            {},
            ["localhost:1", "LOCALHOST.", "[::1]:80", "127.0.0.2"],
            ["llm.test", "localhost.test", "192.0.2.1", "["],
        ),
        ({"allowed_host": ("llm.test",)}, ["llm.test:443", "localhost"], ["a.llm.test"]),
        ({"allowed_host": ("*",)}, ["llm.test"], []),
        ({"host": "0.0.0.0"}, ["llm.test"], []),
        ({"host": "0.0.0.0", "allowed_host": ("llm.test",)}, ["llm.test", "192.0.2.1:8000"], ["other.test"]),
    ],
)
def test_hosts(tiny_runtime, settings, allowed, refused):
    """The socket is on loopback whatever `host` says, and only the header names other hosts."""
    with hosting(tiny_runtime, **settings) as server:
        statuses = [server.http.get("/v1/models", headers={"Host": h}).status_code for h in allowed + refused]
    assert statuses == [200] * len(allowed) + [403] * len(refused)


def test_tls(tiny_runtime, tmp_path):
    authority = trustme.CA()
    trusting = ssl.create_default_context()
    files = {}
    certificate = authority.issue_cert("127.0.0.1")
    for name, pem in {
        "ssl_certfile": certificate.cert_chain_pems[0],
        "ssl_keyfile": certificate.private_key_pem,
    }.items():
        files[name] = str(tmp_path / name)
        pem.write_to_path(files[name])
    authority.configure_trust(trusting)
    with hosting(tiny_runtime, **files) as server, httpx.Client(verify=trusting, trust_env=False) as http:
        assert server.url.startswith("https://")
        assert http.post(f"{server.url}/v1/completions", json=BODY | {"stream": True}).text.endswith(
            "[DONE]\n\n"
        )
    with pytest.raises(SettingsError, match="its own key"):
        tls_context(HttpSettings(ssl_certfile=files["ssl_certfile"]))
    with pytest.raises(SettingsError, match="No such file"):
        tls_context(HttpSettings(ssl_certfile=str(tmp_path / "absent")))


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": ("",)},
        {"api_key": ("secret key",)},
        {"allowed_origin": ("example.com",)},
        {"allowed_origin": ("https://a.test,https://b.test",)},
        {"allowed_host": ("https://llm.test",)},
        {"ssl_keyfile": "key.pem"},
    ],
    ids=str,
)
def test_settings_that_would_not_do_what_they_seem_to(settings):
    with pytest.raises(SettingsError, match=next(iter(settings)).replace("_", "-")) as refusal:
        HttpSettings(**settings)
    assert "secret" not in str(refusal.value) + repr(HttpSettings(api_key=("secret",)))
