"""`lp.open`, `lp.save` and `lp.from_function`: the storage functions, as users call them."""

import functools
from collections.abc import Callable
from typing import Any

from lambdapack import storage
from lambdapack.runtime.compatibility import check_cluster
from lambdapack.runtime.execution_context import get_current_client, list_workers
from lambdapack.runtime.serialization import PortableFunction
from lambdapack.storage.query_planning import to_user_array


def _wrap_for_users[**P](function: Callable[P, Any]) -> Callable[P, Any]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def call_function(*args: P.args, **kwargs: P.kwargs) -> Any:
        # The tasks that read and write the array would kill workers that lack lambdapack.
        client = get_current_client()
        if client and not client.asynchronous:
            check_cluster(client, list_workers(client))
        return to_user_array(function(*args, **kwargs))

    return call_function


@functools.wraps(storage.from_function)
def _from_portable_function(f: Any, *args: Any, **kwargs: Any) -> Any:
    return storage.from_function(PortableFunction(f) if callable(f) else f, *args, **kwargs)


open = _wrap_for_users(storage.open)
save = _wrap_for_users(storage.save)
from_function = _wrap_for_users(_from_portable_function)
