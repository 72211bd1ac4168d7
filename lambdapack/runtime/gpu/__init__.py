"""Runs tasks on GPUs. Nothing here imports CuPy until a run needs it."""

from lambdapack.runtime.gpu.session import open_session
from lambdapack.runtime.gpu.survey import (
    get_device_budget,
    get_device_limits,
    runs_on_gpu,
    select_device,
)

__all__ = ["get_device_budget", "get_device_limits", "open_session", "runs_on_gpu", "select_device"]
