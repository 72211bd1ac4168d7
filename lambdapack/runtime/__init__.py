"""Runs a plan: `run` sets up an executor and a tile store, and `driver` submits the tasks."""

from lambdapack.runtime.execution_context import ExecutionContext, query_execution_context
from lambdapack.runtime.inputs import create_input_view
from lambdapack.runtime.jobs import describe_input, describe_job
from lambdapack.runtime.options import CallOptions
from lambdapack.runtime.run import run_program
from lambdapack.runtime.view import MatrixView

__all__ = [
    "CallOptions",
    "ExecutionContext",
    "MatrixView",
    "create_input_view",
    "describe_input",
    "describe_job",
    "query_execution_context",
    "run_program",
]
