"""Reads files, data frames and Python collections as one `Table` type, and writes frames to files."""

lazy from kuji.tables.counts import read_counts
lazy from kuji.tables.options import ReadOptions
lazy from kuji.tables.read import TableLike, is_table_file, read_table
lazy from kuji.tables.table import Table
lazy from kuji.tables.write import write_csv

__all__ = ["ReadOptions", "Table", "TableLike", "is_table_file", "read_counts", "read_table", "write_csv"]
