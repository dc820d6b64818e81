"""Decodes a column of JSON objects with numeric values, such as every arm's probability."""

from typing import NamedTuple

import msgspec
import polars as pl

from kuji.tables.limits import check_shape

_KEY_SAMPLE_ROWS = 50
_REPETITION_SAMPLE_ROWS = 1_000
_MIN_REPETITIONS = 4
_CHUNK_ROWS = 2**16  # rows that share one choice of method and one sample of keys
_BATCH_ROWS = 2**12  # Polars decodes faster while its parse tree fits in the CPU cache
_NUMBER_CHARACTERS = "0123456789.eE+-"
_KEY_PATTERN = r'"(?:[^"\\]|\\.)*"\s*:'
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, float | None] | None)
_NAMES_DECODER = msgspec.json.Decoder(dict[str, float | None] | list[str | int] | None)
_COUNT_SAMPLE_ROWS = 400
_MAX_DENSE_KEYS = 300
_MAX_DENSE_PADDING = 2  # the ratio of all distinct keys to those of the longest cell


class KeyCounts(NamedTuple):
    distinct: int
    longest: int  # in one cell
    shortest: int = 0  # in one cell that has any

    @property
    def is_sparse(self) -> bool:
        """Whether a column for each key would be large and mostly empty."""
        return self.distinct > max(_MAX_DENSE_KEYS, _MAX_DENSE_PADDING * self.longest)


def count_sampled_keys(cells: pl.Series) -> KeyCounts:
    """Count the keys of JSON objects, or the elements of JSON arrays, in a sample of the valid cells."""
    keys: set[str | int] = set()
    lengths = []
    for text in convert_to_json(cells.gather_every(len(cells) // _COUNT_SAMPLE_ROWS + 1)).unique():
        try:
            names = _NAMES_DECODER.decode(text) or ()
        except msgspec.DecodeError:
            continue
        keys.update(names)
        lengths += [len(names)] if names else []
    return KeyCounts(len(keys), max(lengths, default=0), min(lengths, default=0))


def convert_to_json(cells: pl.Series) -> pl.Series:
    """Return each cell as JSON text, with "null" for an empty one."""
    if cells.dtype.is_nested():  # Polars encodes only structs
        return cells.to_frame("cell").to_struct().struct.json_encode().str.slice(len('{"cell":')).str.head(-1)
    return cells.cast(pl.String).str.strip_chars().replace("", None).fill_null("null")


def decode_objects(cells: pl.Series) -> pl.DataFrame | None:
    """Return a Float64 column for each key, null where a cell lacks it. Return None if a cell is invalid.

    Raises:
        KujiError: The result would exceed the limit on columns or cells.
    """
    try:
        if cells.dtype == pl.Struct:
            frame = cells.struct.unnest().cast(pl.Float64)
        else:
            frames, keys = [], set()
            for chunk in cells.cast(pl.String).to_frame().iter_slices(_CHUNK_ROWS):
                frames.append(_decode_chunk(chunk.to_series()))
                keys.update(frames[-1].columns)
                _check_key_count(cells, len(keys))
            frame = pl.concat(frames, how="diagonal")
    except pl.exceptions.PolarsError:
        return None
    # A struct also has the keys of rows that were filtered out.
    return frame[:, [column.name for column in frame if column.count()]]


def is_repetitive(cells: pl.Series) -> bool:
    """Whether the first cells repeat so often that processing each distinct value once is faster."""
    sample = cells.head(_REPETITION_SAMPLE_ROWS)
    return _MIN_REPETITIONS * sample.n_unique() <= len(sample)


def is_valid_object(cell: object) -> bool:
    """Check one cell, to locate a failure of `decode_objects`."""
    try:
        _OBJECT_DECODER.decode(str(cell))
    except msgspec.DecodeError:
        return False
    return True


def _check_key_count(cells: pl.Series, key_count: int) -> None:
    check_shape(len(cells), key_count, f"column {cells.name!r}, with a column for each JSON key,")


def _decode_chunk(texts: pl.Series) -> pl.DataFrame:
    if not is_repetitive(texts) or texts.has_nulls():
        frame = _split_uniform_objects(texts)
        return _decode_json(texts) if frame is None else frame
    runs = texts.rle().struct.unnest()
    distinct = runs["value"].unique(maintain_order=True).alias(texts.name)
    run_codes = runs["value"].cast(pl.Enum(distinct)).to_physical().to_numpy()
    return _decode_json(distinct)[run_codes.repeat(runs["len"].to_numpy())]


def _split_uniform_objects(texts: pl.Series) -> pl.DataFrame | None:
    """Split at the commas if all cells differ from the first only in their numbers; otherwise return None.

    It is faster than the JSON decoders of Polars and msgspec: see `benchmarks/verdicts.py json`.
    """
    first_text = texts[0] or ""
    try:
        keys = list(msgspec.json.decode(first_text, type=dict[str, float]))
    except msgspec.DecodeError:
        return None
    _check_key_count(texts, len(keys))
    prefixes = [member.rstrip(_NUMBER_CHARACTERS + "}") for member in first_text.split(",")]
    if len(prefixes) != len(keys) or not texts.str.ends_with("}").all():
        return None
    member_columns = texts.str.splitn(",", len(keys)).struct.unnest().get_columns()
    member_columns[-1] = member_columns[-1].str.strip_suffix("}")
    columns = {}
    for key, prefix, members in zip(keys, prefixes, member_columns, strict=True):
        values = members.str.strip_prefix(prefix).cast(pl.Float64, strict=False)
        if values.has_nulls() or not members.str.starts_with(prefix).all():
            return None
        columns[key] = values
    return pl.DataFrame(columns)


def _decode_json(texts: pl.Series) -> pl.DataFrame:
    """Try the keys of a sample first, because inferring them from all rows triples the time."""
    if (keys := _sample_keys(texts)) and (frame := _decode_known_keys(texts, keys)) is not None:
        return frame
    _check_key_count(texts, texts.str.extract_all(_KEY_PATTERN).explode().n_unique())
    objects = texts.str.json_decode(infer_schema_length=None)
    if objects.dtype == pl.Null or (objects.dtype == pl.Struct and not objects.struct.fields):
        # A frame without columns would lose these rows.
        return pl.repeat(None, len(texts), dtype=pl.Float64, eager=True).to_frame("")
    return objects.struct.unnest().cast(pl.Float64)


def _sample_keys(texts: pl.Series) -> list[str]:
    """Return them in first-seen order, which Polars does not preserve for objects with over 32 keys."""
    sample = texts.gather_every(len(texts) // _KEY_SAMPLE_ROWS + 1).drop_nulls()
    try:
        return list(dict.fromkeys(key for text in sample for key in _OBJECT_DECODER.decode(text) or ()))
    except msgspec.DecodeError:
        return []


def _decode_known_keys(texts: pl.Series, keys: list[str]) -> pl.DataFrame | None:
    """Return None if some cell has another key, or a value that is not a number."""
    _check_key_count(texts, len(keys))
    dtype = pl.Struct(dict.fromkeys(keys, pl.Float64))
    batches = (texts.slice(start, _BATCH_ROWS) for start in range(0, len(texts), _BATCH_ROWS))
    frame = pl.concat(batch.str.json_decode(dtype) for batch in batches).struct.unnest()
    # Polars silently skips other keys. Each decoded value accounts for one colon, and for those in its key.
    decoded_colon_count = sum(column.count() * (1 + column.name.count(":")) for column in frame)
    return frame if decoded_colon_count == texts.str.count_matches(":", literal=True).sum() else None
