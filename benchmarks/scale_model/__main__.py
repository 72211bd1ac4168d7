"""Starts `measure.py` in new network, mount and PID namespaces, with throttled BLAS.

The model is unreachable from outside them, and all its processes end when this one does.
"""

import os
import sys
from pathlib import Path

import throttle
from options import parse_options

DIRECTORY = Path(__file__).resolve().parent


def main() -> None:
    model, options = parse_options()
    if sys.platform != "linux" or os.geteuid():
        sys.exit("error: the scale model creates network namespaces, which needs root on Linux")
    paths = [str(DIRECTORY.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_PRELOAD": throttle.build_library(),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore",
        # Every peer of a killed worker would log a traceback.
        "DASK_LOGGING__DISTRIBUTED": "critical" if options.kill else "error",
        # Throttled rates must not enter the user's cache. /run is private to the model.
        "XDG_CACHE_HOME": "/run/cache",
    }
    environment |= {f"DASK_{name}": str(value) for name, value in model.dask_settings.items()}
    unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    command = [*unshare, sys.executable, str(DIRECTORY / "measure.py"), *sys.argv[1:]]
    os.execvpe(command[0], command, os.environ | environment)


if __name__ == "__main__":
    main()
