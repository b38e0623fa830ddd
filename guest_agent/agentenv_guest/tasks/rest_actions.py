"""Converts an action of RestAPI-v0, which is a str or a dict, to an HTTP request."""

import json
import re
from typing import Any
from urllib.parse import quote

from agentenv_guest.tasks.base import MAX_ACTION_LENGTH
from agentenv_guest.tasks.http_client import HttpRequest, HttpRequestError

_REQUEST_LINE = re.compile(r"([A-Za-z]+)[ \t]+(/\S*)(?:[ \t]+HTTP/1\.[01])?[ \t]*(.*)", re.DOTALL)
_HEADER_LINE = re.compile(r"\r?\n([\w-]+):[ \t]*([^\r\n]*)", re.ASCII)
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # A method or a header name, in RFC 9110.
_SAFE_URL_CHARACTERS = "%/?&=:;,+@!$'()*[]~"
_DICT_KEYS = ("method", "path", "headers", "json", "body")
_USAGE = "expected `METHOD /path`, then any `Name: value` lines, then any body; or `submit`"


def parse_action(action: str | dict[Any, Any]) -> HttpRequest:
    """Return the request that `action` describes, or raise HttpRequestError."""
    return _parse_dict(action) if isinstance(action, dict) else _parse_text(action)


def _check_length(length: int) -> None:
    if length > MAX_ACTION_LENGTH:
        raise HttpRequestError(f"a request may have {MAX_ACTION_LENGTH:,} characters")


def _create_request(
    method: str, path: str, headers: dict[str, str], body: str | bytes
) -> HttpRequest:
    data = body.encode(errors="replace") if isinstance(body, str) else body
    if data:
        is_json = data.startswith((b"{", b"["))
        headers.setdefault("content-type", "application/json" if is_json else "text/plain")
    target = quote(path, _SAFE_URL_CHARACTERS, errors="replace")
    return HttpRequest(method.upper(), target, headers, data)


def _parse_text(action: str) -> HttpRequest:
    _check_length(len(action))
    if (match := _REQUEST_LINE.fullmatch(action.strip())) is None:
        raise HttpRequestError(_USAGE)
    method, path, remainder = match.groups()
    headers, position = {}, 0
    while header := _HEADER_LINE.match(remainder, position):
        headers[header[1].lower()] = header[2]
        position = header.end()
    return _create_request(method, path, headers, remainder[position:].lstrip("\r\n"))


def _parse_headers(fields: Any) -> dict[str, str]:
    if not isinstance(fields, dict):
        raise HttpRequestError(f"`headers` must be a dict, got {fields!r:.80}")
    headers = {}
    for name, value in fields.items():
        is_valid_name = isinstance(name, str) and _TOKEN.fullmatch(name)
        is_one_line = isinstance(value, str | int | float) and not set(str(value)) & set("\r\n\0")
        if not (is_valid_name and is_one_line):
            raise HttpRequestError(
                f"header {name!r:.80} needs a token as its name and one line as its value"
            )
        headers[name.lower()] = str(value)
    return headers


def _parse_dict(action: dict[Any, Any]) -> HttpRequest:
    for key in action:
        if key not in _DICT_KEYS:
            raise HttpRequestError(f"the key {key!r:.80} is none of: {', '.join(_DICT_KEYS)}")
    fields = {key: value for key, value in action.items() if value is not None}
    method, path, body = fields.get("method", "GET"), fields.get("path"), fields.get("body", "")
    if not (isinstance(method, str) and _TOKEN.fullmatch(method)):
        raise HttpRequestError(f"`method` must be a word such as GET, got {method!r:.80}")
    if not (isinstance(path, str) and path.startswith("/")):
        raise HttpRequestError(f"`path` must start with /, got {path!r:.80}")
    if not isinstance(body, str | bytes):
        raise HttpRequestError(f"`body` must be text or bytes, got {body!r:.80}. Use `json`.")
    headers = _parse_headers(fields.get("headers", {}))
    if body and "json" in fields:
        raise HttpRequestError("a request may have `json` or `body`, not both")
    if "json" in action and not body:
        try:
            body = json.dumps(action["json"])
        except (TypeError, ValueError, RecursionError) as error:
            raise HttpRequestError(f"`json` cannot be encoded: {error}") from None
        headers.setdefault("content-type", "application/json")
    _check_length(sum(map(len, (method, path, body, *headers, *headers.values()))))
    return _create_request(method, path, headers, body)
