"""What RPC servers and Dask clusters share: the messages, the choice of a device model, and retrying."""
