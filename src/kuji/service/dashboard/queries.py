"""The routes that answer the dashboard's query forms, mostly with HTML. None of them changes anything."""

from typing import Any

import msgspec
from litestar import Request, get, post
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery, JSONBody
lazy import polars as pl

from kuji.experiments.experiment import Experiment
from kuji.service.dashboard import analyses
from kuji.service.dashboard.worker import RenderWorker
from kuji.service.routes.dependencies import InjectedRegistry
from kuji.service.schemas import PlanRequest, SharesRequest
lazy from kuji.plots.numbers import count_decimals, format_percent, format_with_interval
lazy from kuji.plots.page import Section, render_sections

_MAX_LISTED_ARMS = 300


def create_query_handlers(worker: RenderWorker, db: str | None) -> list[HTTPRouteHandler]:
    @post("/dashboard/~plan", media_type="text/html", status_code=200)
    async def render_plan(data: JSONBody[PlanRequest]) -> str:
        return await worker.run_once(analyses.render_plan, msgspec.to_builtins(data))

    @post("/dashboard/~rows", status_code=200)
    async def read_rows(request: Request[Any, Any, Any], filename: FromQuery[str]) -> list[dict[str, Any]]:
        return await worker.run_once(analyses.read_uploaded_rows, await request.body(), filename)

    @get("/dashboard/{name:str}/targeting", media_type="text/html")
    async def render_targeting(
        name: FromPath[str], context: FromQuery[list[str] | None] = None, max_depth: FromQuery[int] = 3
    ) -> str:
        return await worker.run_once(analyses.render_targeting, db, name, context, max_depth)

    @get("/dashboard/{name:str}/report", media_type="text/html")
    async def render_report(
        registry: InjectedRegistry,
        name: FromPath[str],
        control: FromQuery[str | None] = None,
        alpha: FromQuery[float] = 0.05,
        final: FromQuery[bool] = False,
    ) -> str:
        report = await registry.run_in_thread(
            name, lambda experiment: experiment.report(control=control, alpha=alpha, final=final)
        )
        return await worker.run_once(analyses.render_report_page, report, name)

    @post("/dashboard/{name:str}/shares", media_type="text/html", status_code=200)
    async def render_shares(
        registry: InjectedRegistry, name: FromPath[str], data: JSONBody[SharesRequest]
    ) -> str:
        return await registry.run_in_thread(name, lambda experiment: _render_shares(experiment, data))

    return [render_plan, read_rows, render_targeting, render_report, render_shares]


def _render_shares(experiment: Experiment, query: SharesRequest) -> str:
    shares = experiment.shares(query.context or None, query.eligible, query.candidates)
    estimates = experiment.estimates(query.context or None, query.candidates).fill_nan(None).to_dicts()
    estimates.sort(key=lambda row: -shares.get(row["arm"], 0))
    max_mean = max(abs(row["mean"] or 0) for row in estimates)
    is_binary = experiment.store.settings.is_binary
    mean_format = (
        f".{count_decimals(100 * max_mean, 3)}%" if is_binary else f",.{count_decimals(max_mean, 3)}f"
    )
    rows = [
        (
            str(row["arm"]),
            format_percent(shares.get(row["arm"], 0)),
            f"{row['count']:,.0f}",
            format_with_interval(
                row | {"mean_low": row["low"], "mean_high": row["high"]}, "mean", mean_format
            ),
        )
        for row in estimates[:_MAX_LISTED_ARMS]
    ]
    caption = (
        "Estimates include late rewards and history. Their 95% intervals are the model's, and no verdict."
    )
    if len(estimates) > _MAX_LISTED_ARMS:
        caption += f" The {_MAX_LISTED_ARMS} arms with the largest shares are listed."
    table = pl.DataFrame(rows, ["Arm", "Share", "Outcomes", "Estimate"], orient="row")
    return render_sections([Section("Shares and estimates", caption, table)])
