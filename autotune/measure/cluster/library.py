"""Dask, or an error that says how to get it."""

from autotune.spec.errors import missing_extra

try:
    import dask
    import distributed
except ImportError as error:
    raise missing_extra("Dask", "cluster") from error

__all__ = ["dask", "distributed"]
