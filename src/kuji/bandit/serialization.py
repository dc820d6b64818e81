"""A runtime as bytes: a NumPy .npz archive without pickles. docs/formats.md describes it.

Every stored name is declared: the header's here and in `spec.py`, and the arrays' on the engine's fields.
This module is part of the runtime's implementation, so it uses the runtime's private attributes.
"""

import io
import zipfile
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import field

from kuji.bandit import archive_migration, expansion_storage, history_capacity
from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.tracking import CandidateLimit, TrackingRuntime
from kuji.engine.dispatcher import REBUILD_DERIVED_STATE
from kuji.engine.models.regression import Regression
from kuji.engine.state import Statistics
from kuji.errors import KujiError
from kuji.features.attributes import ArmName
from kuji.features.candidates import MAX_CANDIDATES, CandidateReader
from kuji.features.context import CategoryKey
from kuji.features.layout import FeatureKey
from kuji.spec import Arm, Spec

FORMAT, VERSION = "kuji-bandit", 2
_HEADER_ENTRY = "header"
_Capacity = Annotated[int, msgspec.Meta(ge=0, le=history_capacity.MAX_ELEMENTS)]
_MAX_RECOMPRESSED_BYTES = 2**27
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, AttributeError)
_CONTENT_ERRORS = (LookupError, ValueError, TypeError, ArithmeticError, MemoryError, RecursionError)


class _Version(msgspec.Struct):
    format_name: str = field(name="format")
    version: int = field(name="version")


class _Header(_Version, omit_defaults=True):
    spec: Spec = field(name="spec")
    added_arms: list[Arm] = field(name="added")
    is_seeded: bool = field(name="seeded")
    computes_probabilities: bool = field(name="probabilities")
    categories: list[tuple[int, list[CategoryKey]]] = field(name="categories")  # capacity, keys by code
    features: list[FeatureKey] = field(name="features")
    history_capacity: _Capacity = field(name="history_capacity")
    candidate_capacity: Annotated[int, msgspec.Meta(ge=0, le=MAX_CANDIDATES)] = field(
        name="candidate_capacity", default=0
    )
    candidate_limits: dict[str, CandidateLimit] = field(name="candidate_limits", default_factory=dict)
    shown_names: list[ArmName] = field(name="shown_names", default_factory=list)


def serialize_runtime(runtime: BanditRuntime, *, is_seeded: bool = False) -> bytes:
    """Return the archive of a runtime. `is_seeded` is stored for `deserialize_runtime` to return."""
    if not runtime.spec.has_candidates:
        runtime.set_eligible(None)
    model, layout = runtime._learner.model, runtime._layout
    header = _Header(
        FORMAT,
        VERSION,
        spec=runtime.spec,
        added_arms=runtime.added_arms,
        is_seeded=is_seeded,
        computes_probabilities=runtime.computes_probabilities,
        categories=[(category.capacity, list(category.codes)) for category in layout.encoder.categories],
        features=list(layout.feature_indices),
        history_capacity=len(model.history.counts) if isinstance(model, Regression) else 0,
        candidate_capacity=layout.arm_count if runtime.spec.has_candidates else 0,
    )
    arrays: dict[str, Any] = runtime._dispatcher.export_statistics()
    if runtime.slots.is_used:
        arrays |= runtime.slots.export_statistics()
    if isinstance(runtime, TrackingRuntime):
        header.candidate_limits = runtime.candidate_limits
        if runtime.shown:
            header.shown_names, records = runtime.shown.export_records()
            arrays |= records
    if isinstance(model, Regression):
        arrays = expansion_storage.trim_statistics(model, arrays)
    arrays[_HEADER_ENTRY] = np.frombuffer(msgspec.json.encode(header), np.uint8)
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def deserialize_runtime[R: BanditRuntime](data: bytes, runtime_class: type[R], source: str) -> tuple[R, bool]:
    """Return the runtime in an archive of this or an earlier version, and whether it was seeded.

    Raises:
        KujiError: The archive is damaged or has a newer version. The message names it as `source`.
    """
    damaged = KujiError(f"{source} is damaged, or is not a saved kuji bandit")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data)) as archive:
            is_intact = archive.zip is not None and _is_intact(archive.zip, len(data))
            arrays = dict(archive) if is_intact else {}
        header_json = arrays.pop(_HEADER_ENTRY).tobytes()
        stored = msgspec.json.decode(header_json, type=_Version)
    except _ZIP_ERRORS + _CONTENT_ERRORS:
        raise damaged from None
    if stored.format_name != FORMAT:
        raise damaged
    if stored.version > VERSION:
        raise KujiError(
            f"{source} was saved by a newer kuji, in format {stored.version}: upgrade kuji to open it"
        )
    try:
        if stored.version == 1:
            header_json, arrays = archive_migration.migrate_version_1(header_json, arrays)
        header = msgspec.json.decode(header_json, type=_Header)
        runtime = runtime_class(header.spec, computes_probabilities=header.computes_probabilities)
        _restore_state(runtime, header, arrays, is_version_1=stored.version == 1)
    except _CONTENT_ERRORS:
        raise damaged from None
    return runtime, header.is_seeded


def _is_intact(archive: zipfile.ZipFile, byte_count: int) -> bool:
    """Kuji stores entries uncompressed, so a size far above the file's is damage, and is never allocated."""
    expanded_bytes = sum(entry.file_size for entry in archive.infolist())
    return expanded_bytes <= max(byte_count, _MAX_RECOMPRESSED_BYTES) and archive.testzip() is None


def _restore_state(
    runtime: BanditRuntime, header: _Header, statistics: Statistics, *, is_version_1: bool
) -> None:
    """Compiled code checks no bounds, so every shape comes from the header and every index is validated."""
    runtime._register_arms(header.added_arms)
    runtime._layout.restore_indices(header.categories, header.features)
    if runtime.spec.has_candidates:
        runtime._get_factorized_layout().reserve_candidates(header.candidate_capacity)
    runtime._resize_arrays()
    tables = ["pending"]
    if isinstance(model := runtime._learner.model, Regression):
        max_capacity = history_capacity.get_max_capacity(model, runtime._base_history_capacity)
        if header.history_capacity > max(max_capacity, len(statistics["history.arms"])):
            raise ValueError("history_capacity is out of range")
        history_capacity.set_capacity(model, max(header.history_capacity, 1))
        statistics = expansion_storage.pad_statistics(model, statistics)
        tables.append("history")
    if is_version_1:
        statistics = archive_migration.add_new_statistics(statistics, runtime._dispatcher.export_statistics())
    runtime._dispatcher.import_statistics(statistics)
    for name in filter(lambda name: name.endswith(".contexts"), runtime._dispatcher.export_statistics()):
        runtime._layout.encoder.check_codes(statistics[name])
    for table in tables:
        arms = statistics[f"{table}.arms"]
        if ((arms < 0) | (arms >= runtime._layout.arm_count)).any():
            raise ValueError(f"{table}.arms is out of range")
    runtime._dispatch(REBUILD_DERIVED_STATE, 0, 0.0)
    if "slots.sums" in statistics:
        runtime.slots.import_statistics(statistics)
    if isinstance(runtime, TrackingRuntime):
        runtime.candidate_limits = header.candidate_limits
        _restore_shown_decisions(runtime, header, statistics)


def _restore_shown_decisions(runtime: TrackingRuntime, header: _Header, statistics: Statistics) -> None:
    has_candidates, pending_ids = runtime.spec.has_candidates, statistics["pending.ids"]
    if "shown.ids" in statistics:
        reader = runtime.candidate_reader if has_candidates else CandidateReader({})
        runtime.shown.import_records(header.shown_names, statistics, reader.key_count, reader.value_count)
    is_complete = len(runtime.shown) == len(pending_ids) or not has_candidates
    if not (is_complete and np.isin(list(runtime.shown), pending_ids).all()):
        raise ValueError("shown.ids does not match pending.ids")
