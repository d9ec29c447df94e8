"""Tests of the playground's HTTP interface, which need no browser."""

from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

pytest.importorskip("starlette", reason="needs the playground extra")

from playground_server import make_fake_process, serve_processes


@pytest.fixture(scope="module")
def address():
    with serve_processes([make_fake_process("model")]) as address:
        yield address


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({}, b'{"text": "a"}', 200),
        ({"Host": "elsewhere.example"}, b'{"text": "a"}', 400),
        ({"Origin": "http://elsewhere.example"}, b'{"text": "a"}', 403),
        ({"Origin": "http://127.0.0.1:1"}, b'{"text": "a"}', 403),
        ({"Origin": "null"}, b'{"text": "a"}', 403),
        ({}, b"not json", 400),
    ],
)
def test_cross_origin_and_malformed_requests_are_rejected(address, headers, body, status):
    try:
        response = build_opener(ProxyHandler({})).open(Request(address + "predictions", body, headers))
    except HTTPError as error_response:
        response = error_response
    with response:
        assert response.status == status
