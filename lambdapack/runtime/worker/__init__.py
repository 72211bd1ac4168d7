"""The code that runs inside a task, on a Dask worker or on a thread of this process."""
