"""Two real instances of vLLM's server, on the CPU."""

import concurrent.futures
import contextlib
import functools
import http.client
import json
import os
import re
import signal
import statistics
import sys
import time

import pytest

from helpers import MIB, eventually
from services import Site, fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, DECODE = 8100, 8200
PROMPT = "A ferry takes 40 cars and crosses 9 times a day. " * 6 + "The ferry"


def ours(port):
    settings = {"metrics.listen": f"127.0.0.1:{port + 1}", "ttl": "5s", "send_timeout": "5s"}
    return {
        "kv_connector": "TensorferryConnector",
        "kv_connector_module_path": "tensorferry.integrations.vllm",
        "kv_connector_extra_config": {"settings": settings},
    }


def ours_apart(directory, port):
    config = ours(port)
    config["kv_connector_extra_config"]["address"] = "tcp://127.0.0.1:8700"
    config["kv_connector_extra_config"]["settings"]["run_dir"] = f"{directory}/{port}"
    return config


def nixl(port):
    return {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}


def signal_all(servers, number):
    for server in servers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.popen.pid, number)


@contextlib.contextmanager
def serving(directory, connector, ports, *more):
    environment = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment |= {"OMP_NUM_THREADS": "1", "VLLM_PLUGINS": "", "VLLM_TARGET_DEVICE": "cpu"}
    site = Site(directory)
    try:
        for port, role in zip(ports, ("kv_producer", "kv_consumer"), strict=True):
            flags = f"""--model {MODEL} --host 127.0.0.1 --port {port} --dtype float32
                --max-model-len 1024 --block-size 32 --max-num-batched-tokens 64 --max-num-seqs 32
                --enforce-eager --disable-uvicorn-access-log --kv-transfer-config"""
            site.spawn(
                *f"{sys.executable} -m vllm.entrypoints.openai.api_server {flags}".split(),
                json.dumps(connector(port) | {"kv_role": role}),
                *more,
                env=os.environ | environment | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 2)},
                start_new_session=True,
            )
        for server in site.processes:
            while "startup complete" not in server.log:
                assert server.popen.poll() is None, server.log[-9000:]
                time.sleep(0.5)
        yield site.processes
    finally:
        signal_all(site.processes, signal.SIGKILL)


@pytest.fixture(scope="module", autouse=True)
def servers(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("vllm"), ours, (PREFILL, DECODE)) as processes:
        yield processes


def complete(port, prompt, tokens, parameters=None, hang_up=False):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": hang_up}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        text = json.dumps(body | {"kv_transfer_params": parameters})
        link.request("POST", "/v1/completions", text, {"Content-Type": "application/json"})
        response = link.getresponse()
        return None if hang_up else json.load(response)


def prefill(prompt, port=PREFILL):
    return complete(port, prompt, 1, {"do_remote_decode": True})["kv_transfer_params"]


def text_of(response):
    return response["choices"][0]["text"]


def metric(port, pattern):
    text = fetch(f"http://127.0.0.1:{port}/metrics")[1]
    return sum(float(value) for value in re.findall(rf"^{pattern}.* (\S+)$", text, re.M))


def test_two_instances_give_the_text_of_one():
    # The second shares blocks with the first, which decode then has already.
    for prompt in (PROMPT, PROMPT + " and its crew of twelve, who work in two shifts," * 4):
        before = metric(DECODE + 1, "tensorferry_received_bytes_total.*shm")
        alone = text_of(complete(PREFILL, prompt, 24))
        assert len(set(alone.split())) > 5
        assert text_of(complete(DECODE, prompt, 24, prefill(prompt))) == alone
        assert metric(DECODE + 1, "tensorferry_received_bytes_total.*shm") > before + 1e6
    assert metric(DECODE, "vllm:external_prefix_cache_hits_total") > 100


def test_a_prompt_that_decode_has_whole_moves_no_bytes():
    prompt = list(range(900, 965))  # Two blocks, and the token that decode computes.
    first = text_of(complete(DECODE, prompt, 8, prefill(prompt)))
    before = metric(DECODE + 1, "tensorferry_received_bytes_total")
    assert text_of(complete(DECODE, prompt, 8, prefill(prompt))) == first
    assert metric(DECODE + 1, "tensorferry_received_bytes_total") == before


def test_a_sliding_window_crosses_nodes(tmp_path):
    window = ("--hf-overrides", '{"sliding_window": 64}')
    with serving(tmp_path, functools.partial(ours_apart, tmp_path), (8500, 8600), *window):
        for prompt in (PROMPT * 3, PROMPT * 4):
            alone = text_of(complete(8500, prompt, 24))
            assert text_of(complete(8600, prompt, 24, prefill(prompt, 8500))) == alone
        # Only the blocks in the window, of 1.4 MiB each.
        assert 4 * MIB < metric(8601, "tensorferry_received_bytes_total.*inline") < 9 * MIB


def test_a_cache_that_has_expired_or_is_anothers_is_an_error():
    late = prefill("One. " + PROMPT)
    eventually(lambda: metric(PREFILL + 1, "tensorferry_tickets") == 0)
    assert "error" in complete(DECODE, "One. " + PROMPT, 4, late)
    assert "error" in complete(DECODE, "Six. " + PROMPT, 4, prefill("Two. " + PROMPT))
    assert text_of(complete(DECODE, "Ten. " + PROMPT, 4, prefill("Ten. " + PROMPT)))


def test_a_thousand_requests_with_aborts_leave_nothing():
    def request(index):
        prompt = [100 + index, 5, 6]
        if index % 3:
            assert "choices" in complete(DECODE, prompt, 1, prefill(prompt))
        elif index % 9 == 0:
            complete(PREFILL, prompt, 50, {"do_remote_decode": True}, hang_up=True)
        elif index % 9 == 3:
            complete(DECODE, prompt, 50, prefill(prompt), hang_up=True)
        else:
            prefill(prompt)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(request, range(1000)))
    for port in (PREFILL, DECODE):
        eventually(lambda port=port: metric(port + 1, "tensorferry_arena_live_slots") == 0)
        eventually(lambda port=port: metric(port, "vllm:kv_cache_usage_perc") == 0)


def test_both_transports_give_the_same(servers, tmp_path):
    """With -s, this prints decode's time to its first token. Each pair is stopped in between."""
    signal_all(servers, signal.SIGSTOP)
    with serving(tmp_path, nixl, (8300, 8400)) as others:
        pairs = {"tensorferry": (servers, PREFILL, DECODE), "nixl": (others, 8300, 8400)}
        times = {name: [] for name in pairs}
        for index in range(9):
            prompt, texts = f"{index} boats. " + PROMPT * 8, set()
            for name, (processes, first, second) in pairs.items():
                signal_all(processes, signal.SIGCONT)
                parameters = prefill(prompt, first)
                start = time.perf_counter()
                texts.add(text_of(complete(second, prompt, 1, parameters)))
                times[name].append(time.perf_counter() - start)
                signal_all(processes, signal.SIGSTOP)
            assert len(texts) == 1
        signal_all(servers + others, signal.SIGCONT)
        assert metric(8400, "vllm:external_prefix_cache_hits_total") > 9 * 700
    print({name: f"{statistics.median(all_) * 1e3:.1f} ms" for name, all_ in times.items()})
