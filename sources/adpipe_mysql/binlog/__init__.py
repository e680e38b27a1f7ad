"""The binlog decoder: bytes in, events out, and no I/O of its own.

A module with a `.pxd` beside it is compiled by Cython at install. The `.pxd` only declares C types,
so the same source runs uncompiled; `native` alone is written twice.
"""
