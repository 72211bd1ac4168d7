"""Fixtures shared by all tests."""

import dask
import pytest
import sympy  # noqa: F401 (Once it is loaded, small jobs use solved templates, in any test order.)
from devices import acceleration, any_acceleration, device, every_device, fake_gpu, gpu  # noqa: F401
from matrices import start_local_cluster


@pytest.fixture(autouse=True)
def no_tuning_records(monkeypatch):
    """The user's own records steer no test, and no test writes among them."""
    monkeypatch.setenv("DASK_LAMBDAPACK__CACHE", "False")
    with dask.config.set({"lambdapack.cache": False}):
        yield


@pytest.fixture(autouse=True)
def no_measured_rates(monkeypatch):
    """Plans do not depend on the speed or the load of the host."""
    monkeypatch.setenv("DASK_LAMBDAPACK__MEASURE_RATES", "False")
    with dask.config.set({"lambdapack.measure-rates": False}):
        yield


@pytest.fixture(scope="session")
def shared_cluster():
    with start_local_cluster(set_as_default=False) as client:
        yield client


@pytest.fixture
def client(shared_cluster):
    """Two worker processes. Even tiny jobs are cut into tasks and sent to them."""
    settings = {"scheduler": shared_cluster, "lambdapack.task-seconds": 0}
    with shared_cluster.as_current(), dask.config.set(settings):
        yield shared_cluster


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    """Runs a test in both places, with tiny jobs cut into tasks."""
    if request.param == "cluster":
        request.getfixturevalue("client")
    with dask.config.set({"lambdapack.task-seconds": 0}):
        yield request.param
