"""The admin route that imports a file. A handler's docstring is its OpenAPI description."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from litestar import Request, post
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, RequestBody, Schema
from litestar.params import FromPath, FromQuery

from kuji.errors import KujiError
from kuji.experiments import api
from kuji.experiments.experiment import Experiment
from kuji.service.routes.dependencies import InjectedRegistry
lazy from kuji.tables import ReadOptions

_MAX_FILE_NAME_LENGTH = 60  # characters, so at most 240 bytes
_MAX_LISTED_KEYS = 10


@dataclass
class _FileOperation(Operation):
    def __post_init__(self) -> None:
        media_type = OpenAPIMediaType(schema=Schema(type=OpenAPIType.STRING))
        self.request_body = RequestBody({"application/octet-stream": media_type}, required=True)


@contextlib.contextmanager
def save_upload(content: bytes, file_name: str) -> Iterator[Path]:
    """Yield a temporary file with `content`. The message of a `KujiError` names it without its directory."""
    safe_name = re.sub(r"[^\w .()-]", "_", file_name)[-_MAX_FILE_NAME_LENGTH:].strip(" .") or "upload"
    with tempfile.TemporaryDirectory(prefix="kuji-upload-") as directory:
        path = Path(directory, safe_name)
        path.write_bytes(content)
        try:
            yield path
        except KujiError as error:
            error.args = (str(error).replace(directory + os.sep, ""),)
            raise


@post("/{name:str}/imports", operation_id="import_file", status_code=200, operation_class=_FileOperation)
async def import_file(
    registry: InjectedRegistry,
    request: Request[Any, Any, Any],
    name: FromPath[str],
    kind: FromQuery[Literal["reward", "cancel"]] = "reward",
    filename: FromQuery[str] = "upload",
    unit: FromQuery[str | None] = None,
    id: FromQuery[str | None] = None,
    reward: FromQuery[str | None] = None,
    event: FromQuery[str | None] = None,
    at: FromQuery[str | None] = None,
    no_at: FromQuery[bool] = False,
    value: FromQuery[float | None] = None,
    metric: FromQuery[str | None] = None,
    where: FromQuery[list[str] | None] = None,
    encoding: FromQuery[str | None] = None,
    timezone: FromQuery[str | None] = None,
    hidden_rows: FromQuery[bool | None] = None,
) -> dict[str, Any]:
    """Import the file in the body, as `kuji reward` or `kuji cancel` does with the options of these names."""
    if no_at and at is not None:
        raise KujiError("give at or no_at, not both")
    options = api.RewardOptions(unit, id, reward, event, False if no_at else at, value, metric)
    if kind == "cancel" and options != api.RewardOptions(unit, id):
        raise KujiError("reward, event, at, no_at, value and metric apply to rewards, not to cancellations")
    read_options: ReadOptions = {
        "where": where,
        "encoding": encoding,
        "timezone": timezone,
        "hidden_rows": hidden_rows,
    }
    content = await request.body()

    def import_content(experiment: Experiment) -> api.ImportResult:
        with save_upload(content, filename) as path:
            if kind == "cancel":
                return api.import_cancellations(experiment, path, unit, id, **read_options)
            return api.import_rewards(experiment, path, options, **read_options)

    return _summarize_import(await registry.run_in_thread(name, import_content), kind)


def _summarize_import(result: api.ImportResult, kind: str) -> dict[str, Any]:
    counts = result.status_counts if kind == "cancel" else result.nonzero_status_counts
    return {
        "import": result.import_id,
        "repeated": result.is_repeated,
        "rows": result.status_counts.total(),
        "zeros": result.status_counts.total() - counts.total(),
        **{status: counts[status] for status in ("counted", "late", "cancelled", "duplicate", "unknown")},
        "early": result.early_count,
        "key_column": result.reading.key_column,
        "reward_column": result.reward_column,
        "time_column": result.time_column,
        "notes": list(result.reading.notes),
        "first_unknown_keys": result.unknown.keys[:_MAX_LISTED_KEYS],
    }
