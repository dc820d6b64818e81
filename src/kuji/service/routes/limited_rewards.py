"""Applies the client key's limit on amounts to the rewards route."""

import functools
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from kuji.service.amount_limits import get_max_amount
from kuji.service.middleware.keys import ROLE_SCOPE_KEY
from kuji.service.routes.client import record_rewards
from kuji.service.routes.router import ClientEndpoint
from kuji.service.state import ServiceState


@dataclass(slots=True)
class LimitedRewardsEndpoint:
    """Calls `record_rewards` with the `max_amount` of the request's key. The admin key has none."""

    state: ServiceState
    max_amounts: Mapping[str, float]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        max_amount = None
        if scope.get(ROLE_SCOPE_KEY) != "admin":
            max_amount = get_max_amount(self.max_amounts, scope["path_params"]["name"])
        handler = functools.partial(record_rewards, max_amount=max_amount)
        return ClientEndpoint(handler, self.state)(scope, receive, send)
