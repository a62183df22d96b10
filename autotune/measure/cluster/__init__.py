"""Devices on the workers of a Dask cluster."""
