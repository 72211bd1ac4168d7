"""Runs a program on a cluster whose workers expand it and exchange its pages themselves.

Each worker runs one Dask task, a *rank*, for the whole program. `launch` submits those from the
client, and `coordinator` starts them together from the scheduler. On a worker, `rank` follows the
coordinator, `engine` runs kernel calls on `values`, and `transport` moves those. After a failure,
`recovery` plans a new *epoch* from what the ranks still hold.
"""
