"""The health check and the Prometheus endpoint."""

from litestar import Response, get, head
from prometheus_client import CONTENT_TYPE_LATEST

from kuji.service.errors import HTTPError
from kuji.service.metrics import render_metrics
from kuji.service.routes.dependencies import InjectedHealthCheck


@get("/healthz", operation_id="health", security=[{}])
async def get_health(health_check: InjectedHealthCheck) -> dict[str, str]:
    """Check that the server can store a decision. It needs no key."""
    if problem := await health_check.find_problem():
        raise HTTPError(503, problem)
    return {"status": "ok"}


@head("/healthz", include_in_schema=False)
async def get_health_status(health_check: InjectedHealthCheck) -> None:
    await get_health.fn(health_check)


@get("/metrics", operation_id="metrics", media_type="text/plain", sync_to_thread=True)
def get_metrics() -> Response[bytes]:
    """Return the metrics in Prometheus's text format."""
    return Response(render_metrics(), headers={"content-type": CONTENT_TYPE_LATEST})
