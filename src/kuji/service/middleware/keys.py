"""Authenticates requests by their key."""

from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from kuji.service.asgi import get_headers
from kuji.service.errors import HTTPError
from kuji.service.keys import Role, compute_digest
from kuji.service.monitor import DatabaseMonitor

ROLE_SCOPE_KEY = "kuji.role"


@dataclass(slots=True)
class KeyMiddleware:
    """Requires the key of `required_role`, or the admin key."""

    app: ASGIApp
    monitor: DatabaseMonitor
    required_role: Role

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = get_headers(scope)
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":  # OpenFeature's protocol has both forms
            key = headers.get(b"x-api-key", b"")
        role = self.monitor.roles_by_digest.get(compute_digest(key.strip()))
        if role is None:
            raise HTTPError(401, "the key is missing or wrong: send the header Authorization: Bearer KEY")
        if role != self.required_role and role != "admin":
            message = "this needs the admin key: the client key can only decide, reward and cancel"
            raise HTTPError(403, message)
        scope[ROLE_SCOPE_KEY] = role
        return self.app(scope, receive, send)
