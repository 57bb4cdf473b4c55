"""Triton's HTTP routes."""

from __future__ import annotations

import base64
import binascii
import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from amdinfer_server.gateway.embeddings import EXAMPLE
from amdinfer_server.gateway.kserve import (
    control,
    embedding_route,
    faults,
    json_bodies,
    messages,
    pages,
    replies,
    shortcuts,
)
from amdinfer_server.gateway.kserve.budget import PARSED_FACTOR, Charge
from amdinfer_server.gateway.kserve.faults import CallerLeft, Fault, malformed
from amdinfer_server.gateway.kserve.keys import REPOSITORY
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.replies import Reply
from amdinfer_server.gateway.kserve.seat import Seat
from amdinfer_server.gateway.kserve.settings import MIB
from amdinfer_server.gateway.kserve.triton_http import Response, TritonHttp
from amdinfer_server.gateway.kserve.wire import Head, Wire

_JSON_LENGTH = "inference-header-content-length"
_NAME = r"[!-.0-~]{1,512}"
_MODEL = rf"/v2/models/(?P<model>{_NAME})(?:/versions/(?P<version>[0-9]{{1,64}}))?"
_REPOSITORY = rf"/v2/repository(?:/(?P<repository>{_NAME}))?"
_REGION = rf"/v2/(?P<memory>system|cuda)sharedmemory(?:/region/{_NAME})?"
_ROUTES = [
    (re.compile(pattern), api, methods.split(), handler)
    for pattern, api, methods, handler in [
        (rf"{_MODEL}/infer", "inference", "POST", "infer"),
        (rf"{_MODEL}/generate(?:_stream)?", "inference", "POST", "generate"),
        (r"/v1/embeddings", "inference", "POST", "embed"),
        (rf"/v2/models/stats|{_MODEL}/stats", "statistics", "GET", "statistics"),
        (rf"/v2/health/(?:live|ready)|{_MODEL}/ready", "health", "GET", "ask"),
        (rf"{_MODEL}/config", "model-config", "GET", "ask"),
        (rf"/v2|{_MODEL}", "metadata", "GET", "ask"),
        (rf"{_REPOSITORY}/index", REPOSITORY, "POST", "index"),
        (rf"{_REPOSITORY}/models/(?P<model>{_NAME})/(?P<action>load|unload)", REPOSITORY, "POST", "change"),
        (rf"{_REGION}/status", "shared-memory", "GET", "regions"),
        (rf"{_REGION}/(?P<action>register|unregister)", "shared-memory", "POST", "regions"),
        (rf"/v2(?:/models/{_NAME})?/trace/setting", "trace", "GET POST", "pass_on"),
        (r"/v2/logging", "logging", "GET POST", "pass_on"),
        (r"/docs/?|/openapi\.json", "metadata", "GET", "page"),
    ]
]
_NOT_PASSED = {
    *("host", "connection", "expect", "upgrade", "transfer-encoding", "content-length", "content-type"),
    *("content-encoding", "accept-encoding", _JSON_LENGTH),
}
_PRINTABLE = re.compile(r"[ -~\x80-\xff]*")
_DONE = replies.plain(b"")

log = logging.getLogger(__name__)


class Route(NamedTuple):
    """All that a request's head settles."""

    handle: Callable[[Caller, Head, Route, Charge], Reply | Response]
    path: str
    names: Mapping[str, str]
    for_triton: Mapping[str, str]
    encoding: str


class Caller:
    """Answers the requests of one connection."""

    def __init__(self, parts: Parts, wire: Wire, is_local: bool, service: str = "http") -> None:
        self._parts = parts
        self._wire = wire
        self._keys = parts.keys["http"]
        self._settings = settings = parts.settings
        self._body_bytes = min(filter(None, (settings.limits.body_bytes, settings.http_body_bytes)))
        self._is_metrics = service == "metrics"
        self._may_share = is_local or settings.shares_memory_remotely
        self._passes_headers = "http" in settings.passes_headers
        self._triton = TritonHttp(settings.triton[service], wire.socket)
        self._unhurried = 0
        self._seat: Seat | None = None
        self._trip: messages.Trip | None = None
        self._was_accepted = False
        """Whether the express has handed the next request back unanswered."""

    def serve(self) -> None:
        with closing(self._triton):
            while self._serve_one():
                seat, self._seat = self._seat, None
                self._trip = seat.occupy() if seat else None
                self._was_accepted = bool(seat and seat.frame)

    def _serve_one(self) -> bool:
        wire, head, charge = self._wire, None, Charge(self._parts.budget)
        try:
            try:
                head = wire.read_head()
                if self._parts.is_draining and not self._was_accepted:
                    raise Fault(faults.UNAVAILABLE, "Server exiting")
                route = head.route = head.route or self._route(head)
                reply = route.handle(self, head, route, charge)
            except Fault as fault:
                reply = replies.refusal(fault)
                charge.release()
            except (CallerLeft, OSError):
                raise
            except MemoryError as error:
                reply = replies.refusal(Fault(faults.BUSY, f"the server is out of memory: {error}"))
            except Exception:
                log.exception("a request met a fault in the gateway")
                reply = replies.refusal(Fault(faults.INTERNAL, "the gateway failed; see the server's log"))
            is_whole = not wire.left or (head is not None and wire.skip_body())
            stays = bool(is_whole and head and head.keeps_alive and not self._parts.is_draining)
            if isinstance(reply, Response):
                return self._stream(reply, head is None or head.is_old) and stays
            if stays and head and not head.is_old and head.method != "HEAD":
                wire.send(reply.head(), reply.parts, reply.size)
                return True
            more = b"Connection: keep-alive\r\n" if stays else b"Connection: close\r\n"
            wire.send(reply.head(more), *(() if head and head.method == "HEAD" else reply[2:]))
        finally:
            charge.release()
        if not is_whole:
            wire.linger()
        return stays

    def _route(self, head: Head) -> Route:
        path = re.sub(r"\Ahttps?://[^/]*|[?#].*", "", head.target.decode("latin-1"))
        if self._is_metrics:
            return Route(Caller.metrics, path, {}, {}, "")
        for pattern, api, methods, handler in _ROUTES:
            if not (found := pattern.fullmatch(path)):
                continue
            if handler != "page":
                self._keys.check(api, head.headers)
            if head.method not in methods:
                raise Fault(faults.WRONG_METHOD, "Method Not Allowed")
            passed = head.headers if self._passes_headers and api == "inference" else {}
            headers = {k: v for k, v in passed.items() if k not in _NOT_PASSED and _PRINTABLE.fullmatch(v)}
            encoding = replies.chosen_encoding(head.headers.get("accept-encoding", ""))
            headers |= self._keys.for_triton(api)
            return Route(getattr(Caller, handler), path, found.groupdict(""), headers, encoding)
        raise Fault(faults.NOT_FOUND, "Not Found")

    def infer(self, head: Head, route: Route, charge: Charge) -> Reply:
        source = self._wire.body(head, charge, self._body_bytes)
        json_bytes = source.left
        if (claimed := head.headers.get(_JSON_LENGTH)) is not None:
            if not (
                claimed.isascii() and claimed.isdecimal() and len(claimed) < 20 and int(claimed) <= json_bytes
            ):
                raise malformed(
                    f"Inference-Header-Content-Length must be from 0 to the body's {json_bytes:,} bytes"
                )
            if not (json_bytes := int(claimed)):
                charge.add(source.left)
                return self._relay(route, [b"", source.read(source.left)], charge)
        model, version = route.names["model"], route.names["version"]
        request, header = json_bodies.read_request(source, json_bytes, model, version, charge)
        del source
        request.trip = self._trip
        answer = (
            None if self._passes_headers else self._parts.plane.infer(request, charge, self._wire.has_left)
        )
        if answer is None:
            if messages.names_a_region(request):
                control.check_may_share(self._may_share)
            if header.is_binary:
                return self._relay(route, json_bodies.for_triton(request), charge)
            response, json_bytes = self._send_on(route, json_bodies.for_triton(request), charge)
            if response.status != 200:
                return response.as_reply()
            answer = json_bodies.read_answer(memoryview(response.body), json_bytes)
        if not request.trip:  # Its memory is free for others while the answer is sent.
            request.inputs = ()
        parts = json_bodies.write_answer(request, header, answer, self._settings.json_nan, charge)
        if route.encoding:
            charge.add(sum(map(len, parts)), must=True)
        reply = replies.inference(parts, route.encoding)
        if request.trip and header.text and not route.encoding:
            self._unhurried += 1
            if not self._unhurried % shortcuts.LEARN_EVERY:
                self._seat = self._find_seat(head, header.text, request, answer, reply)
        return reply

    def generate(self, head: Head, route: Route, charge: Charge) -> Reply | Response:
        request = self._read_json(head, charge, '{"x": [1, 2]}', self._body_bytes)
        body = json_bodies.for_generate(request)
        response = self._triton.call("POST", route.path, route.for_triton, [body], charge)
        return response if response.is_stream else response.as_reply()

    def embed(self, head: Head, route: Route, charge: Charge) -> Reply:
        def run(request: messages.Inference) -> messages.Answer | Response:
            plane = self._parts.plane
            if not self._passes_headers and (answer := plane.infer(request, charge, self._wire.has_left)):
                return answer
            to_model = route._replace(path=f"/v2/models/{request.model}/infer")
            response, json_bytes = self._send_on(to_model, json_bodies.for_triton(request), charge)
            if response.status != 200:
                return response
            return json_bodies.read_answer(memoryview(response.body), json_bytes)

        limit = self._settings.limits.body_bytes
        return embedding_route.reply(lambda: self._read_json(head, charge, EXAMPLE, limit), run, charge)

    def ask(self, head: Head, route: Route, charge: Charge) -> Reply:
        return self._triton.call("GET", route.path, route.for_triton).as_reply()

    def pass_on(self, head: Head, route: Route, charge: Charge) -> Reply:
        """For what only the operator's own keys open."""
        request = self._read_json(head, charge, "{}", self._body_bytes)
        body = [json.dumps(request).encode()] if head.method == "POST" else []
        return self._triton.call(head.method, route.path, route.for_triton, body).as_reply()

    def statistics(self, head: Head, route: Route, charge: Charge) -> Reply:
        if (reply := self.ask(head, route, charge)).status != 200:
            return reply
        return replies.of_json(self._parts.books.statistics(json.loads(reply.parts[0])))

    def metrics(self, head: Head, route: Route, charge: Charge) -> Reply:
        if head.method != "GET":
            raise Fault(faults.WRONG_METHOD, "Method Not Allowed")
        response = self._triton.call("GET", "/metrics" if route.path.rstrip("/") == "/metrics" else "/", {})
        page = self._parts.books.metrics(response.body.decode(errors="replace"))
        return replies.plain(page.encode(), response.lines, response.status)

    def index(self, head: Head, route: Route, charge: Charge) -> Reply:
        only_ready = self._read_json(head, charge, '{"ready": true}').get("ready", False)
        control.check_repository_name(route.names["repository"])
        if type(only_ready) is not bool:
            raise malformed("'ready' must be true or false")
        return replies.of_json(self._parts.control.index(only_ready))

    def change(self, head: Head, route: Route, charge: Charge) -> Reply:
        if self._keys.has_own_repository_key:
            return self.pass_on(head, route, charge)
        parameters = self._read_json(head, charge, '{"parameters": {}}').get("parameters", {})
        control.check_repository_name(route.names["repository"])
        if type(parameters) is not dict:
            raise malformed("'parameters' must be an object")
        getattr(self._parts.control, route.names["action"])(route.names["model"], parameters)
        return _DONE

    def regions(self, head: Head, route: Route, charge: Charge) -> Reply:
        control.check_may_share(self._may_share)
        body = []
        if route.names.get("action") == "register":
            given = self._read_json(head, charge, '{"key": "/region", "offset": 0, "byte_size": 64}')
            body = [json_bodies.for_region(given, is_cuda=route.names["memory"] == "cuda")]
        return self._triton.call(head.method, route.path, route.for_triton, body).as_reply()

    def page(self, head: Head, route: Route, charge: Charge) -> Reply:
        try:
            self._keys.check("metadata", _with_password_as_key(head.headers))
        except Fault as fault:  # This makes a browser ask for it.
            lines = replies.JSON + b'WWW-Authenticate: Basic realm="The password is the API key"\r\n'
            return replies.refusal(fault)._replace(status=401, lines=lines)
        names = dict.fromkeys(row["name"] for row in self._parts.control.index(only_ready=True))
        models = list(filter(None, map(self._served, names)))
        has_key = bool(self._settings.api_key)
        if route.path.endswith(".json"):
            return replies.of_json(pages.openapi(models, has_key))
        is_secure = self._settings.http_tls or head.headers.get("x-forwarded-proto") == "https"
        origin = f"http{'s' * bool(is_secure)}://{head.headers.get('host', 'localhost')}"
        return replies.plain(pages.docs_page(models, origin, has_key), pages.PAGE_HEADERS)

    def _find_seat(
        self, head: Head, text: bytes, request: messages.Inference, answer: messages.Answer, reply: Reply
    ) -> Seat | None:
        lines = self._wire.plain_head()
        if not lines or head.is_old or not head.headers.keys().isdisjoint(("expect", "content-encoding")):
            return None
        if max(len(lines) + head.length, reply.size) > shortcuts.LONGEST:
            return None
        sent = b"".join([lines, text, *(tensor.data for tensor in request.inputs)])
        shortcut = shortcuts.learn(request, answer, sent, b"".join([reply.head(), *reply.parts]))
        if shortcut and self._parts.express.serves(shortcut.model):
            return Seat(self._parts, self._wire, shortcut, lines)
        return None

    def _served(self, name: str) -> pages.Served | None:
        keys = self._keys.for_triton("metadata", "model-config")
        answers = [self._triton.call("GET", f"/v2/models/{name}{end}", keys) for end in ("", "/config")]
        if any(answer.status != 200 for answer in answers):  # It has just been unloaded.
            return None
        return pages.Served(*(json.loads(answer.body) for answer in answers))

    def _read_json(self, head: Head, charge: Charge, example: str, limit: int = MIB // 2) -> dict[str, Any]:
        source = self._wire.body(head, charge, limit)
        charge.add(source.left * PARSED_FACTOR)
        return json_bodies.parse_object(source.read(source.left), example) if source.left else {}

    def _send_on(self, route: Route, parts: list[Any], charge: Charge) -> tuple[Response, int]:
        headers = {**route.for_triton, _JSON_LENGTH: str(len(parts[0]))}
        response = self._triton.call("POST", route.path, headers, parts, charge)
        return response, int(response.headers.get(_JSON_LENGTH.encode(), len(response.body)))

    def _relay(self, route: Route, parts: list[Any], charge: Charge) -> Reply:
        response, json_bytes = self._send_on(route, parts, charge)
        if response.status != 200:
            return response.as_reply()
        body = memoryview(response.body)
        return replies.inference(list(filter(len, (body[:json_bytes], body[json_bytes:]))), route.encoding)

    def _stream(self, response: Response, is_old: bool) -> bool:
        """Whether the connection can carry another request."""
        framing = b"Connection: close" if is_old else b"Transfer-Encoding: chunked"
        self._wire.send(b"HTTP/1.1 200 OK\r\n%b%b\r\n\r\n" % (response.lines, framing))
        for piece in self._triton.events(response):
            parts = [piece] if is_old else [b"%x\r\n" % len(piece), piece, b"\r\n"]
            self._wire.send(b"", parts, sum(map(len, parts)))
        self._wire.send(b"" if is_old else b"0\r\n\r\n")
        return not is_old


def _with_password_as_key(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Only for pages: a browser would also send the password with another site's requests."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    try:
        password = base64.b64decode(token).partition(b":")[2].decode("latin-1")
    except (binascii.Error, ValueError):
        return headers
    return {**headers, "authorization": f"Bearer {password}"} if scheme.lower() == "basic" else headers
