"""Access control: token authentication, and protection against cross-site requests and DNS rebinding."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2**20
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class AuthMiddleware:
    """If `token` is None, accept only a loopback Host header, because any other name could be DNS rebinding."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if scope["type"] == "http":
            await (self._intercept_request(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        if not self._token and not is_loopback(_parse_hostname(host)):
            return PlainTextResponse("Without a token, the Host header must be a loopback address.", 403)
        if _is_cross_site(request, host):
            return PlainTextResponse("Cross-site requests are not allowed.", 403)
        if self._token and (response := self._check_token(request, self._token)):
            return response
        return _check_body(request) if request.method == "POST" else None

    def _check_token(self, request: Request, token: str) -> Response | None:
        """Exchange a token in the URL for a cookie, which keeps it out of the browser history and of copied links."""
        cookie_name = f"fishray-review-{(request.scope.get('server') or ('', 0))[1]}"  # cookies ignore ports
        url_token = request.query_params.get("token")
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        credential = url_token or bearer_token or request.cookies.get(cookie_name) or ""
        if not secrets.compare_digest(credential.encode(), token.encode()):
            return PlainTextResponse("Invalid token. Open the full URL that `fishray review` printed.", 401)
        if not url_token:
            return None
        response = RedirectResponse("./", 303)
        response.set_cookie(cookie_name, token, httponly=True, samesite="lax")
        return response


def _parse_hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _is_cross_site(request: Request, host: str) -> bool:
    """Another port of the same host counts as cross-site. Top-level navigation to `/` is allowed from any site."""
    if (origin := request.headers.get("origin")) is not None and origin.partition("://")[2] != host:
        return True
    is_navigation = request.headers.get("sec-fetch-dest") == "document" and request.scope["path"] == "/"
    return request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not is_navigation


def _check_body(request: Request) -> Response | None:
    """Require JSON, which an HTML form cannot send, of at most `MAX_BODY_BYTES`."""
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        return PlainTextResponse("Content-Type must be application/json.", 415)
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
        return PlainTextResponse("Content-Length is required and must be at most 1 MiB.", 413)
    return None
