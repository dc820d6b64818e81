"""The demo's example page."""

from collections.abc import Mapping

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from kuji.plots.templating import ENVIRONMENT
from kuji.service.demo.traffic import EXPERIMENT_NAME, TRUE_RATES


def create_demo_route(keys_by_role: Mapping[str, str]) -> Route:
    """The page is public, and holds these keys. With the admin key, its link to the dashboard signs in."""
    template = ENVIRONMENT.overlay(loader=jinja2.PackageLoader(__package__, ".")).get_template("demo.html")
    html = template.render(keys=keys_by_role, experiment=EXPERIMENT_NAME, true_rates=TRUE_RATES)

    async def get_page(_request: Request) -> HTMLResponse:
        return HTMLResponse(html, headers={"cache-control": "no-store"})

    return Route("/demo", get_page)
