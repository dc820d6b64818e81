"""The routes that need the admin key. A handler's docstring is its OpenAPI description."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import msgspec
from litestar import Request, Router, delete, get, patch, post, put
from litestar.params import FromPath, FromQuery, JSONBody
from litestar.response import Stream

from kuji.errors import KujiError
from kuji.experiments.experiment import Experiment
from kuji.experiments.imports import ImportStatus, read_import_statuses
from kuji.experiments.revisions import Change
from kuji.experiments.status import Status, read_changes
from kuji.service.registry import ExperimentRegistry
from kuji.service.routes.dependencies import InjectedRegistry
from kuji.service.routes.uploads import import_file
from kuji.service.schemas import (
    AddArmRequest,
    CreateExperimentRequest,
    EraseUnitsRequest,
    EstimatesRequest,
    SetCapRequest,
    SetStateRequest,
    SharesRequest,
    UpdateArmRequest,
    UpdateSettingsRequest,
    decode_body,
)
lazy from kuji.experiments.export import iter_log_csv


class StrictRequest(Request[Any, Any, Any]):
    """Decodes a body without type coercion. Litestar's decoder would accept the string "null" as a cap."""

    async def json(self) -> Any:
        body_type = self.route_handler.parsed_fn_signature.parameters["data"].annotation
        return decode_body(msgspec.json.Decoder(body_type), await self.body())


@get("/", operation_id="list_experiments")
async def list_experiments(registry: InjectedRegistry) -> list[Status]:
    return await asyncio.to_thread(Experiment.all, registry.database)


@post("/", operation_id="create_experiment")
async def create_experiment(registry: InjectedRegistry, data: JSONBody[CreateExperimentRequest]) -> Status:
    arguments = msgspec.to_builtins(data)
    if data.arms is None and data.attributes is None:
        raise KujiError("body: give `arms`, or for candidates, `attributes`, which may be empty")
    if data.caps and data.arms:  # JSON keys are strings, even for arms that are integers
        arms_by_key = {str(arm): arm for arm in data.arms}
        arguments["caps"] = {arms_by_key.get(key, key): cap for key, cap in data.caps.items()}
    await asyncio.to_thread(Experiment.create, db=registry.database, **arguments)
    return await registry.run_in_thread(data.name, Experiment.status)


@get("/{name:str}", operation_id="get_status")
async def get_status(registry: InjectedRegistry, name: FromPath[str]) -> Status:
    return await registry.run_in_thread(name, Experiment.status)


@patch("/{name:str}", operation_id="update_settings")
async def update_settings(
    registry: InjectedRegistry,
    request: Request[Any, Any, Any],
    name: FromPath[str],
    data: JSONBody[UpdateSettingsRequest],
) -> Status:
    """Change the policy, guardrails or holdout: all that are given, or none."""
    # `data` omits any other setting, and the experiment gives the reason why that cannot change.
    settings = decode_body(msgspec.json.Decoder(dict[str, Any]), await request.body()) | msgspec.to_builtins(
        data
    )
    return await _update_experiment(registry, name, lambda experiment: experiment.update_settings(**settings))


@get("/{name:str}/changes", operation_id="list_changes")
async def list_changes(registry: InjectedRegistry, name: FromPath[str]) -> list[Change]:
    """Return the changes of settings, arms and state, and the guardrails' stops, oldest first."""
    return await registry.run_in_thread(name, lambda experiment: read_changes(experiment.store))


@delete("/{name:str}", operation_id="delete_experiment")
async def delete_experiment(registry: InjectedRegistry, name: FromPath[str]) -> None:
    """Delete the experiment and its log permanently."""
    await registry.delete_experiment(name)


@get("/{name:str}/report", operation_id="get_report")
async def get_report(
    registry: InjectedRegistry,
    name: FromPath[str],
    control: FromQuery[str | None] = None,
    alpha: FromQuery[float] = 0.05,
    final: FromQuery[bool] = False,
) -> dict[str, Any]:
    """Return the report, as `kuji report --json` prints it."""
    return await registry.run_in_thread(
        name, lambda experiment: dict(experiment.report(control=control, alpha=alpha, final=final).to_dict())
    )


@get("/{name:str}/export", operation_id="export_log", media_type="text/csv")
async def export_log(registry: InjectedRegistry, name: FromPath[str], raw: FromQuery[bool] = False) -> Stream:
    """Return the log as CSV. Text that a spreadsheet would run as a formula is escaped, unless `raw`."""

    def open_log(experiment: Experiment) -> Iterator[bytes]:
        experiment.status()  # an error cannot be reported once the response has started
        return iter_log_csv(experiment.store, raw=raw)

    chunks = await registry.run_in_thread(name, open_log)
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name)}.csv"}
    return Stream(chunks, headers=headers)


@post("/{name:str}/arms", operation_id="add_arm")
async def add_arm(registry: InjectedRegistry, name: FromPath[str], data: JSONBody[AddArmRequest]) -> Status:
    """Add an arm, or restore a retired one."""
    return await _update_experiment(
        registry, name, lambda experiment: experiment.add_arm(data.name, data.attributes, cap=data.cap)
    )


@delete("/{name:str}/arms", operation_id="retire_arm", status_code=200)
async def retire_arm(registry: InjectedRegistry, name: FromPath[str], arm: FromQuery[str]) -> Status:
    return await _update_experiment(registry, name, lambda experiment: experiment.retire_arm(arm))


@patch("/{name:str}/arms", operation_id="update_arm")
async def update_arm(
    registry: InjectedRegistry, name: FromPath[str], data: JSONBody[UpdateArmRequest]
) -> Status:
    """Correct an arm's attributes."""
    return await _update_experiment(
        registry, name, lambda experiment: experiment.update_arm(data.arm, data.attributes)
    )


@delete("/{name:str}/stops", operation_id="resume_arm", status_code=200)
async def resume_arm(registry: InjectedRegistry, name: FromPath[str], arm: FromQuery[str]) -> Status:
    """Lift a guardrail's stop of an arm. Only its later decisions can stop it again."""
    return await _update_experiment(registry, name, lambda experiment: experiment.resume_arm(arm))


@put("/{name:str}/caps", operation_id="set_cap")
async def set_cap(registry: InjectedRegistry, name: FromPath[str], data: JSONBody[SetCapRequest]) -> Status:
    """Set an arm's cap, or remove it with null."""
    return await _update_experiment(registry, name, lambda experiment: experiment.set_cap(data.arm, data.cap))


@put("/{name:str}/state", operation_id="set_state")
async def set_state(
    registry: InjectedRegistry, name: FromPath[str], data: JSONBody[SetStateRequest]
) -> Status:
    """Pause, resume, or finish on one arm."""
    match data.state, data.arm:
        case "running", None:
            return await _update_experiment(registry, name, Experiment.resume)
        case "paused", None:
            return await _update_experiment(registry, name, Experiment.pause)
        case "finished", str() | int() as arm:
            return await _update_experiment(registry, name, lambda experiment: experiment.finish(arm))
    raise KujiError("arm goes with the state 'finished', and with no other")


@post("/{name:str}/shares", operation_id="get_shares", status_code=200)
async def get_shares(
    registry: InjectedRegistry, name: FromPath[str], data: JSONBody[SharesRequest]
) -> dict[str, dict[str, float]]:
    """Return each live arm's probability of being chosen now. No decision is made."""
    return await registry.run_in_thread(
        name, lambda experiment: {"shares": experiment.shares(data.context, data.eligible, data.candidates)}
    )


@post("/{name:str}/estimates", operation_id="get_estimates", status_code=200)
async def get_estimates(
    registry: InjectedRegistry, name: FromPath[str], data: JSONBody[EstimatesRequest]
) -> dict[str, list[dict[str, Any]]]:
    """Return the model's estimate for each arm."""
    return await registry.run_in_thread(
        name, lambda experiment: {"estimates": experiment.estimates(data.context, data.candidates).to_dicts()}
    )


@post("/{name:str}/erasures", operation_id="erase_units", status_code=200)
async def erase_units(
    registry: InjectedRegistry, name: FromPath[str], data: JSONBody[EraseUnitsRequest]
) -> dict[str, int]:
    """Erase the data of `units`, and return the number of their decisions."""
    return await registry.run_in_thread(name, lambda experiment: {"decisions": experiment.erase(data.units)})


@get("/{name:str}/imports", operation_id="list_imports")
async def list_imports(registry: InjectedRegistry, name: FromPath[str]) -> list[ImportStatus]:
    """Return the imported tables of rewards and cancellations, oldest first."""
    return await registry.run_in_thread(name, lambda experiment: read_import_statuses(experiment.store))


@delete("/{name:str}/imports/{import_id:int}", operation_id="undo_import", status_code=200)
async def undo_import(
    registry: InjectedRegistry, name: FromPath[str], import_id: FromPath[int]
) -> ImportStatus:
    """Revert an import, as if it had never been made."""
    return await registry.run_in_thread(name, lambda experiment: experiment.undo_import(import_id))


@post("/{name:str}/rebuild", operation_id="rebuild", status_code=200)
async def rebuild_experiment(registry: InjectedRegistry, name: FromPath[str]) -> Status:
    """Recompute the model and the report's aggregates from the log."""
    return await _update_experiment(registry, name, Experiment.rebuild)


async def _update_experiment(
    registry: ExperimentRegistry, name: str, apply_update: Callable[[Experiment], object]
) -> Status:
    def update_and_get_status(experiment: Experiment) -> Status:
        apply_update(experiment)
        return experiment.status()

    return await registry.run_in_thread(name, update_and_get_status)


ROUTER = Router(
    "/v1/experiments",
    tags=["admin"],
    request_class=StrictRequest,
    route_handlers=[
        list_experiments,
        create_experiment,
        get_status,
        update_settings,
        list_changes,
        delete_experiment,
        get_report,
        export_log,
        add_arm,
        update_arm,
        retire_arm,
        resume_arm,
        set_cap,
        set_state,
        get_shares,
        get_estimates,
        erase_units,
        list_imports,
        undo_import,
        import_file,
        rebuild_experiment,
    ],
)
