"""NumPy inputs go from the client straight to the workers, and again if a worker dies."""

import gc
import os
import signal
import socket

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from chaos import wait_until
from distributed import Client, Event, wait
from distributed.comm.tcp import TCP
from matrices import create_random_array, start_local_cluster

import lambdapack as lp
from lambdapack.linalg.arrays import to_dask_array
from lambdapack.runtime import uploads
from lambdapack.runtime.uploads import upload_blocks
from lambdapack.runtime.worker import upload_requests

SHAPE = (512, 512)


@pytest.fixture(scope="module")
def process_cluster():
    with start_local_cluster(set_as_default=False) as client:
        yield client


@pytest.fixture
def own_client(process_cluster):
    """A new client of two worker processes, which a test may kill."""
    with Client(process_cluster.scheduler.address) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def count_scheduler_bytes(process_cluster, monkeypatch):
    """Return a function that counts the bytes that the scheduler has received in this test."""
    port, sizes = process_cluster.cluster.scheduler.port, []
    read_bytes = TCP.read

    async def read_and_count(comm, *args, **kwargs):
        stream = comm.stream
        if stream is not None and comm.local_address.endswith(f":{port}"):
            stream.read_into = lambda buffer: (
                sizes.append(len(buffer)) or type(stream).read_into(stream, buffer)
            )
        return await read_bytes(comm, *args, **kwargs)

    monkeypatch.setattr(TCP, "read", read_and_count)
    return lambda: sum(sizes)


def get_held_blocks(client):
    return [block for _, block in client.extensions[upload_requests.TOPIC].blocks.values()]


def list_listening_sockets():
    connections = psutil.Process().net_connections()
    return {c.laddr for c in connections if c.status == "LISTEN" and c.type == socket.SOCK_STREAM}


def kill_workers(client):
    addresses = client.run(os.getpid)
    for pid in addresses.values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not addresses.keys() & client.nthreads().keys())


@pytest.mark.parametrize("is_direct", [True, False])
def test_inputs_bypass_the_scheduler_unless_it_must_relay(
    process_cluster, count_scheduler_bytes, is_direct, monkeypatch
):
    monkeypatch.setattr(uploads, "CONNECT_TIMEOUT_SECONDS", 60)
    a, sockets = create_random_array((1024, 1024)), list_listening_sockets()
    address = process_cluster.scheduler.address
    with Client(address, direct_to_workers=None if is_direct else False) as client:
        product = lp.linalg.matmul(a, da.ones((1024, 1)), tile=512)
        np.testing.assert_allclose(product.compute()[:, 0], a.sum(axis=1), atol=1e-10)
        assert list_listening_sockets() == sockets
        fraction = count_scheduler_bytes() / a.nbytes
        assert fraction < 0.1 if is_direct else fraction >= 1
        tasks = process_cluster.cluster.scheduler.tasks.values()
        assert not any(np.size(getattr(task.run_spec, "value", 0)) > 1024 for task in list(tasks))
    assert not get_held_blocks(client)


def test_an_unreachable_worker_gets_its_block_through_the_scheduler(own_client, monkeypatch):
    connect, addresses = own_client.rpc.connect, sorted(own_client.nthreads())

    async def refuse_workers(address, *args, **kwargs):
        if address in addresses:
            raise ConnectionRefusedError(address)
        return await connect(address, *args, **kwargs)

    monkeypatch.setattr(own_client.rpc, "connect", refuse_workers)
    a = create_random_array(SHAPE)
    future = upload_blocks(own_client, {"unreachable": a})["unreachable"]
    np.testing.assert_array_equal(own_client.gather(future, direct=False), a)


def test_blocks_keep_their_order_and_go_to_their_workers(own_client):
    a, addresses = create_random_array((1024, 512)), sorted(own_client.nthreads())
    blocks = {("x", 0): a[::2], ("x", 1): a.T[:, 1:], ("x", 2): a[:2, :2], ("x", 3): a[:0]}
    workers = {("x", 0): addresses[1], ("x", 1): addresses[0]}
    futures = upload_blocks(own_client, blocks, workers)
    for key, value in own_client.gather(futures).items():
        np.testing.assert_array_equal(value, blocks[key])
    assert futures["x", 1].result().flags.f_contiguous
    assert all(address in own_client.who_has()[key] for key, address in workers.items())
    assert len(get_held_blocks(own_client)) == 2  # Small blocks are in the graph.


def test_a_result_is_recomputed_from_the_values_at_the_call(own_client):
    a = create_random_array((1024, 512))
    expected = a.copy()
    product, wrapped = lp.linalg.matmul(a, da.eye(512), tile=512), to_dask_array(a)
    wait(wrapped)
    a[...] = np.nan
    kill_workers(own_client)
    np.testing.assert_array_equal(product.compute(), expected)
    np.testing.assert_array_equal(wrapped.compute(), expected)
    del product, wrapped
    gc.collect()
    wait_until(lambda: not get_held_blocks(own_client))


def test_a_gathered_call_survives_a_death_and_copies_no_input(own_client, tmp_path, monkeypatch):
    @lp.kernel
    def kill_worker_once(a):
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return a + 1

    @lp.program
    def add_one(A: lp.Tiles):
        for i in range(2):
            A[i, 0] = kill_worker_once(A[i, 0])
        return A

    a, blocks = create_random_array((1024, 512)), []
    add_block = uploads._BlockSender.add_block
    monkeypatch.setattr(
        uploads._BlockSender,
        "add_block",
        lambda self, block, priority: blocks.append(block) or add_block(self, block, priority),
    )
    with dask.config.set({"lambdapack.task-seconds": 0}):
        np.testing.assert_array_equal(add_one(a, tile=512), a + 1)
        program_block_count = len(blocks)
        lp.linalg.norm(a, tile=512)
    assert 0 < program_block_count < len(blocks)
    assert all(np.shares_memory(block, a) for block in blocks)
    wait_until(lambda: not get_held_blocks(own_client))


def test_a_block_whose_client_is_gone_is_an_error(own_client):
    with Client(own_client.scheduler.address, set_as_default=False) as first:
        future = upload_blocks(first, {"orphan": np.ones(SHAPE)})["orphan"]
        wait(future)
        first.publish_dataset(orphan=future)
    kill_workers(own_client)
    with pytest.raises(lp.ClusterError, match=f"block orphan .* {first.id}.* disconnected"):
        own_client.get_dataset("orphan").result()
    own_client.unpublish_dataset("orphan")


def test_a_pending_upload_occupies_no_thread(own_client, monkeypatch):
    wait(upload_blocks(own_client, {"first": np.ones(SHAPE)}))
    sender, requests = own_client.extensions[upload_requests.TOPIC], []

    async def drop_request(**request):
        requests.append(request)

    with monkeypatch.context() as patch:
        patch.setattr(sender, "_enqueue_requests", drop_request)
        future = upload_blocks(own_client, {"delayed": np.ones(SHAPE)})["delayed"]
        wait_until(lambda: requests)
        own_client.submit(Event("ran").set, workers=[requests[0]["address"]]).result(timeout=60)
        assert not future.done()
    assert future.result().sum() == np.prod(SHAPE)  # The worker repeats its request.


@pytest.mark.parametrize("shape", [SHAPE, (2, 2)])
def test_an_in_process_worker_shares_no_memory_with_the_caller(shape):
    a = create_random_array(shape)
    options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, processes=False, **options) as client:
        assert client.scheduler.address.startswith("inproc:")
        assert {address.ip for address in list_listening_sockets()} <= {"127.0.0.1"}
        with uploads.borrow_arrays([a]):
            future = upload_blocks(client, {"block": a})["block"]
        wait(future)
        value = client.cluster.workers[0].data["block"]
        np.testing.assert_array_equal(value, a)
        assert not np.shares_memory(value, a)
