"""Executors run tasks: `local` in this process, and `cluster` on Dask workers."""
