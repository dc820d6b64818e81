"""The dashboard's routes. The shell and its assets are public, and the views need the admin key."""

import asyncio
import functools
import hashlib
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

import jinja2
from litestar import Response, Router, get
from litestar.params import FromPath, FromQuery, HeaderParameter

from kuji.errors import DamagedRecordError, NotFoundError
from kuji.experiments.experiment import Experiment
from kuji.experiments.imports import read_import_statuses
from kuji.experiments.status import read_changes
from kuji.plots.templating import ENVIRONMENT
from kuji.policies import POLICIES
from kuji.service.dashboard import examples, serving, verdicts
from kuji.service.dashboard.queries import create_query_handlers
from kuji.service.dashboard.worker import CachedResult, RenderWorker
from kuji.service.errors import HTTPError
from kuji.service.routes.admin import StrictRequest
from kuji.service.routes.dependencies import InjectedRegistry
lazy from kuji.analysis.report.audiences import MAX_FIELD_CARDINALITY

# How long a view waits for the render worker before it uses the cached result.
_SUMMARY_TIMEOUT_SECONDS = 0.1
_RESULTS_TIMEOUT_SECONDS = 1.0
_TABS = ("results", "arms", "targeting", "data", "settings", "integration")

_PACKAGE = "kuji.service.dashboard"
_TEMPLATES = ENVIRONMENT.overlay(loader=jinja2.PackageLoader(_PACKAGE))
_TEMPLATES.globals = _TEMPLATES.globals | {
    "build_example_values": examples.build_example_values,
    "get_arm_state": serving.get_arm_state,
    "is_blocked": serving.is_blocked,
    "policies": POLICIES,
    "tabs": _TABS,
}
_ASSET_FILES = {file.name: file for file in (files(_PACKAGE) / "assets").iterdir()} | {
    "idiomorph.js": files(_PACKAGE) / "vendor/idiomorph/idiomorph.esm.js",
    "page.css": files("kuji.plots") / "templates/page.css",
}
_ASSETS = {name: file.read_bytes() for name, file in _ASSET_FILES.items()}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

IfNoneMatch = Annotated[str, HeaderParameter(name="if-none-match")]


def create_dashboard_router(worker: RenderWorker, db: str | None) -> Router:
    """`db` is the database's address, which `worker` connects to by itself."""

    @get("/dashboard")
    async def get_overview(registry: InjectedRegistry, client_etag: IfNoneMatch = "") -> Response[str]:
        statuses = await asyncio.to_thread(Experiment.all, registry.database)
        result = CachedResult()
        if statuses:
            result = await worker.get_result(
                verdicts.collect_verdicts, db, timeout_seconds=_SUMMARY_TIMEOUT_SECONDS
            )
        return await _render_view("overview.html", client_etag, statuses=statuses, result=result)

    @get("/dashboard/{name:str}")
    async def get_experiment(
        registry: InjectedRegistry,
        name: FromPath[str],
        tab: FromQuery[str] = "",
        narrow: FromQuery[bool] = False,
        client_etag: IfNoneMatch = "",
    ) -> Response[str]:
        tab = tab if tab in _TABS else "results"
        try:
            variables = await registry.run_in_thread(name, functools.partial(_read_tab_variables, tab=tab))
        except NotFoundError:
            return await _render_view("missing.html", client_etag, name=name)
        except (DamagedRecordError, HTTPError) as error:
            if isinstance(error, HTTPError) and error.status != HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            return await _render_view("damaged.html", client_etag, name=name)
        status, result = variables["status"], CachedResult()
        if tab == "results" or any(arm.cap is not None for arm in status.arms):
            result = await worker.get_result(
                verdicts.render_verdict,
                db,
                name,
                status.created,
                narrow if tab == "results" else None,
                timeout_seconds=_RESULTS_TIMEOUT_SECONDS if tab == "results" else _SUMMARY_TIMEOUT_SECONDS,
            )
        return await _render_view(f"{tab}.html", client_etag, tab=tab, result=result, **variables)

    handlers = [_get_shell, _get_asset, _get_creation_form, _get_plan_form, get_overview, get_experiment]
    return Router(
        "/",
        route_handlers=[*handlers, *create_query_handlers(worker, db)],
        request_class=StrictRequest,
        include_in_schema=False,
    )


def _read_tab_variables(experiment: Experiment, tab: str) -> dict[str, Any]:
    return {
        "status": experiment.status(),
        "imports": read_import_statuses(experiment.store) if tab == "data" else [],
        "changes": read_changes(experiment.store) if tab == "settings" else [],
    }


@get("/")
async def _get_shell() -> Response[str]:
    return await _render_view("shell.html", client_etag="")


@get("/assets/{name:str}")
async def _get_asset(name: FromPath[str]) -> Response[bytes]:
    if name not in _ASSETS:
        raise NotFoundError("there is no such asset")
    return Response(_ASSETS[name], media_type=_MEDIA_TYPES.get(PurePath(name).suffix))


@get("/dashboard/~new")  # not a valid experiment name
async def _get_creation_form(client_etag: IfNoneMatch = "") -> Response[str]:
    max_value_count = await asyncio.to_thread(lambda: MAX_FIELD_CARDINALITY)  # its import is slow
    return await _render_view("new.html", client_etag, max_audience_values=max_value_count)


@get("/dashboard/~plan")
async def _get_plan_form(client_etag: IfNoneMatch = "") -> Response[str]:
    return await _render_view("plan.html", client_etag)


async def _render_view(template_name: str, client_etag: str, **variables: Any) -> Response[str]:
    """Respond with 304 if the HTML matches `client_etag`, which avoids resending embedded figures."""
    html = await asyncio.to_thread(lambda: _TEMPLATES.get_template(template_name).render(variables))
    etag = f'"{hashlib.sha256(html.encode()).hexdigest()[:32]}"'
    if client_etag.removeprefix("W/") == etag:
        return Response("", status_code=304)
    return Response(html, media_type="text/html", headers={"etag": etag})
