"""Decides how a job runs: its tile size, storage tier, Dask tasks and their priorities.

The cost model is `kernel_costs` (the time of a kernel call), `simulation` (the time of a plan),
`memory` (its peak memory) and `planner` (the choice among plans).
"""

from lambdapack.plan.call_sites import CallSite
from lambdapack.plan.fused_task import FusedTask, Operation, SlotRef
from lambdapack.plan.job import CompletedWork, InputSpec, Job, StorageTier
from lambdapack.plan.machine import Machine
from lambdapack.plan.plan import Plan
from lambdapack.plan.planner import make_plan

__all__ = [
    "CallSite",
    "CompletedWork",
    "FusedTask",
    "InputSpec",
    "Job",
    "Machine",
    "Operation",
    "Plan",
    "SlotRef",
    "StorageTier",
    "make_plan",
]
