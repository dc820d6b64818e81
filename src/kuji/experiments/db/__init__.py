"""Connections, schema, queries and migrations. Only this package contains SQL, or knows tables and columns.

Its interface is `Database`, `catalog`, `ExperimentRepository` and `key_digests`, with the types in `records`.
"""
