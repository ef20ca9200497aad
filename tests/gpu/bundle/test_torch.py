"""The Python package with torch on a real GPU. The stand-in driver cannot run torch."""

import asyncio
import mmap
import re
import threading

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import Pages

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
MIB = 1 << 20


def keep_busy():
    """Queues about a fifth of a second of work on the current stream."""
    torch.cuda._sleep(400_000_000)


def bounced(endpoint):
    return float(re.search(r'via="bounce"} (\S+)', endpoint.metrics_text())[1])


@pytest.fixture(params=["one node", "device arena", "two nodes"])
def pair(request, tmp_path):
    def settings(name):
        apart = {"run_dir": f"{tmp_path}/{name}", "listen": "tcp://127.0.0.1:0"}
        arena = "256MiB" if request.param == "device arena" else 0
        return (
            apart
            if request.param == "two nodes"
            else {"run_dir": f"{tmp_path}/run", "cuda.arena": arena}
        )

    with (
        tensorferry.Endpoint(config=settings("a")) as first,
        tensorferry.Endpoint(config=settings("b")) as second,
    ):
        yield first, second


def test_every_dtype_and_view_arrives(pair):
    sender, receiver = pair
    base = torch.randn(64, 96, 130, device="cuda")
    dtypes = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]
    tensors = {str(dtype): base.to(dtype)[3:, ::2, 1:].transpose(0, 2) for dtype in dtypes}
    tensors["conjugate"] = torch.complex(base, base).conj()
    sender.send(receiver.address, tensors)
    message = receiver.recv(timeout=30)
    for name, tensor in tensors.items():
        arrived = message[name].torch("cuda")
        assert arrived.dtype == tensor.dtype
        assert torch.equal(arrived.to(torch.complex64), tensor.to(torch.complex64))


@pytest.mark.parametrize("kind", [torch.cuda.Stream, lambda: torch.Stream(device="cuda")])
def test_a_send_follows_its_stream(pair, kind):
    sender, receiver = pair
    tensor, stream = torch.zeros(16 * MIB, device="cuda"), kind()
    torch.cuda.synchronize()
    with stream:
        keep_busy()
        tensor.fill_(3)
    sender.send(receiver.address, {"x": tensor}, stream=stream)
    assert (receiver.recv(timeout=30)["x"].numpy() == 3).all()


def test_heads_of_a_paged_cache_land_in_another(pair):
    prefill, decode = pair
    # Tokens lie outside heads in memory, as in one of vLLM's layouts.
    source = torch.randn(4, 900, 16, 8, 256, device="cuda").bfloat16().transpose(2, 3)
    target = torch.zeros(4, 700, 16, 2, 256, device="cuda").bfloat16().transpose(2, 3)
    held, free = torch.randperm(900)[:600], torch.randperm(700)[:550]
    ticket = prefill.put({str(i): Pages(layer, held) for i, layer in enumerate(source)})
    decode.get(
        ticket,
        select={str(i): np.s_[50:, 2:4] for i in range(4)},
        into={str(i): Pages(layer, free) for i, layer in enumerate(target)},
    )
    expected = torch.zeros_like(target)
    expected[:, free] = source[:, held[50:], 2:4]
    assert torch.equal(target, expected)


def test_a_load_behind_a_mark_ends_while_the_model_runs(pair):
    prefill, decode = pair
    values, cache = torch.randn(4 * MIB), torch.empty(4 * MIB, device="cuda")
    ticket = prefill.put({"kv": values}, readers=None)
    decode.get(ticket, into={"kv": cache})
    keep_busy()
    cache.zero_()
    mark = tensorferry.mark_stream(0)
    for _ in range(10):
        keep_busy()
    load = threading.Thread(target=lambda: decode.get(ticket, into={"kv": cache}, stream=mark))
    load.start()
    load.join()
    assert not torch.cuda.current_stream().query()
    assert torch.equal(cache.cpu(), values)


def test_an_awaited_get_lands_on_the_gpu(pair):
    owner, reader = pair
    values, target = torch.randn(MIB, device="cuda"), torch.zeros(MIB, device="cuda")
    asyncio.run(reader.get_async(owner.put({"x": values}), into={"x": target}))
    assert torch.equal(target, values)


def test_a_transfer_does_not_break_a_graph_capture(pair):
    sender, receiver = pair
    tensor, counter = torch.randn(MIB, device="cuda"), torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-1)):
        counter += 1
        sender.send(receiver.address, {"x": tensor[::2]}, stream=stream)
        with pytest.raises(tensorferry.InvalidArgument, match="capturing"):
            sender.send(receiver.address, {"x": tensor})
    graph.replay()
    assert counter.item() == 1
    assert torch.equal(receiver.recv(timeout=30)["x"].torch("cuda"), tensor[::2])


def test_torchs_pinned_memory_is_reached_directly():
    values, host = torch.randn(4 * MIB, device="cuda"), torch.zeros(4 * MIB).pin_memory()
    with tensorferry.Endpoint() as observer:
        before = bounced(observer)
        tensorferry.copy_tensor(values, host).wait()
        assert bounced(observer) == before
    assert torch.equal(host, values.cpu())


def test_torch_copies_pinned_tensors_that_share_pages():
    whole = torch.randn(40_000)
    parts = whole.split([10_001, 9_000, 11_000, 9_999])
    pins = [tensorferry.pin(part, 0) for part in (parts[0], parts[1], parts[3])]
    assert all(pin.registered for pin in pins)
    while True:
        for part in parts:
            assert torch.equal(part.cuda().cpu(), part)
        if not pins:
            break
        pins.pop(0).close()


def test_torch_copies_a_large_pinned_tensor_whole():
    host = torch.frombuffer(mmap.mmap(-1, 2500 * MIB, mmap.MAP_PRIVATE), dtype=torch.int32)
    host[:: MIB // 4] = 5
    with tensorferry.pin(host, 0) as pin:
        assert pin.registered, pin.reason
        assert host.cuda().sum() == 5 * 2500


def test_managed_memory_is_sent():
    cupy = pytest.importorskip("cupy")
    array = cupy.ndarray(MIB, cupy.int32, cupy.cuda.malloc_managed(4 * MIB))
    array[:] = cupy.arange(MIB)
    with tensorferry.Endpoint() as endpoint:
        message = endpoint.get(endpoint.put({"x": array}))
        np.testing.assert_array_equal(message["x"], np.arange(MIB))
