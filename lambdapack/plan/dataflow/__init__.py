"""The cost model of a plan whose workers expand the program themselves.

It never lists the task graph: `profile` summarizes the kernel calls, `balancing` assigns their
partitions to workers, and `model` predicts the time, traffic and memory of that assignment.
"""
