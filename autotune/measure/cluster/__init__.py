"""Devices on the workers of a Dask cluster."""

from autotune.spec.errors import require_extra

require_extra("cluster", "dask", "distributed")
