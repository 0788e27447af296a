"""Where a shard runs: in this process, on a server, through a harness or on a Dask cluster."""
