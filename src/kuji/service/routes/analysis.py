"""The admin routes for planning and targeting. A handler's docstring is its OpenAPI description."""

import asyncio
from typing import Any

import msgspec
from litestar import Router, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from kuji.service.routes.admin import StrictRequest
from kuji.service.routes.dependencies import InjectedRegistry
from kuji.service.schemas import PlanRequest
lazy from kuji.analysis.planning import plan_traffic
lazy from kuji.analysis.targeting import learn_targeting


@post("/plans", operation_id="plan_traffic", status_code=200)
async def create_plan(data: JSONBody[PlanRequest]) -> dict[str, Any]:
    """Return the traffic that a test needs, as `kuji plan --json` prints it. Nothing is stored."""
    return await asyncio.to_thread(lambda: plan_traffic(**msgspec.to_builtins(data)).to_dict())


@get("/experiments/{name:str}/targeting", operation_id="get_targeting")
async def get_targeting(
    registry: InjectedRegistry,
    name: FromPath[str],
    context: FromQuery[list[str] | None] = None,
    max_depth: FromQuery[int] = 3,
) -> dict[str, Any]:
    """Return rules for who should get which arm, as `kuji target --json` prints them. It reads the log."""
    return await registry.run_in_thread(
        name, lambda experiment: learn_targeting(experiment, context=context, max_depth=max_depth).to_dict()
    )


ROUTER = Router(
    "/v1", tags=["admin"], request_class=StrictRequest, route_handlers=[create_plan, get_targeting]
)
