"""Stored contexts: a JSON array of the fields' validated values, or None if there are no fields."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.experiments.settings import Settings
from kuji.features.reading import read_values, read_vectors
lazy from kuji.bandit.runtime import BanditRuntime

MAX_CONTEXT_LENGTH = 2**18  # characters of JSON
_encode_json = msgspec.json.Encoder().encode


def read_context(context: Any, settings: Settings) -> str | None:
    """Validate a caller's context, and return its stored form."""
    fields = settings.fields
    if isinstance(settings.spec.context, int) and not isinstance(context, Mapping):
        return serialize_contexts([read_vectors(context, len(fields), 1).tolist()])[0]
    if context is None and not fields:
        return None
    schema = fields if isinstance(settings.spec.context, int) else settings.spec.context
    values = read_values(context, schema)
    record = [values[name] for name in schema if name in fields]
    for name in schema:
        if name not in fields:  # a vector
            record += values[name].tolist()
    return serialize_contexts([record])[0] if fields else None


def serialize_contexts(records: Iterable[Sequence[Any]]) -> list[str]:
    try:
        contexts = [_encode_json(record).decode() for record in records]
    except UnicodeEncodeError:
        raise KujiError("context contains an unpaired surrogate, which is not valid Unicode") from None
    if max(map(len, contexts), default=0) > MAX_CONTEXT_LENGTH:
        raise KujiError(f"context is too long: the limit is {MAX_CONTEXT_LENGTH:,} characters as JSON")
    return contexts


def deserialize_contexts(contexts: Iterable[Any]) -> list[list[Any]]:
    records: list[list[Any]] = msgspec.json.decode(f"[{','.join(contexts)}]")
    return records


def encode_for_model(runtime: BanditRuntime, contexts: Sequence[Any]) -> Floats:
    """Return the model's rows for stored contexts. Each distinct context is deserialized once."""
    if not (width := len(runtime.contexts.row)):
        return np.empty((len(contexts), width))
    if len(contexts) == 1:
        return runtime.contexts.encode_records(deserialize_contexts(contexts))
    indices = {context: index for index, (context, _) in enumerate(Counter(contexts).most_common())}
    distinct_rows = runtime.contexts.encode_records(deserialize_contexts(indices))
    return distinct_rows.take(list(map(indices.__getitem__, contexts)), axis=0)
