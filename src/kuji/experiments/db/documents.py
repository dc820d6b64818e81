"""Encodes and validates the JSON documents in an experiment's row."""

import reprlib

import msgspec

from kuji.errors import DamagedRecordError, KujiError
from kuji.validation import describe_validation_error


def encode_document(value: object) -> str:
    """Raises `KujiError` if a name or an attribute is not valid Unicode."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError as error:
        raise KujiError(
            f"{reprlib.repr(error.object)} has an unpaired surrogate, which is not valid Unicode"
        ) from None


def decode_document[T](text: str, document_type: type[T], experiment_name: str, column: str) -> T:
    """Raises `DamagedRecordError`, which names the experiment and the column, for an invalid document."""
    try:
        return msgspec.json.decode(text, type=document_type)
    except msgspec.ValidationError as error:
        problem = describe_validation_error(error)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        problem = str(error)
    raise DamagedRecordError(f"experiment {experiment_name!r} is damaged: column {column!r}: {problem}")
