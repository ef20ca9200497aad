"""Two real instances of vLLM's server, on the CPU."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import sys
import time

import pytest

from helpers import eventually
from services import Site, fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, DECODE = 8100, 8200
PROMPT = "A ferry takes 40 cars and crosses 9 times a day. " * 6 + "The ferry"


@pytest.fixture(scope="module", autouse=True)
def servers(tmp_path_factory):
    environment = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment |= {"OMP_NUM_THREADS": "1", "VLLM_PLUGINS": "", "VLLM_TARGET_DEVICE": "cpu"}
    with contextlib.closing(Site(tmp_path_factory.mktemp("vllm"))) as site:
        for port, role in ((PREFILL, "kv_producer"), (DECODE, "kv_consumer")):
            settings = {
                "metrics.listen": f"127.0.0.1:{port + 1}",
                "ttl": "5s",
                "send_timeout": "5s",
            }
            transfer = {
                "kv_connector": "TensorferryConnector",
                "kv_connector_module_path": "tensorferry.integrations.vllm",
                "kv_role": role,
                "kv_connector_extra_config": {"settings": settings},
            }
            flags = f"""--model {MODEL} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager
                --max-model-len 512 --block-size 32 --max-num-batched-tokens 64 --max-num-seqs 32
                --disable-uvicorn-access-log --kv-transfer-config"""
            module = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
            site.spawn(
                *module,
                *flags.split(),
                json.dumps(transfer),
                env=os.environ | environment,
                start_new_session=True,
            )
        try:
            for server in site.processes:
                while "startup complete" not in server.log:
                    assert server.popen.poll() is None, server.log[-6000:]
                    time.sleep(0.5)
            yield
        finally:
            for server in site.processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.popen.pid, signal.SIGKILL)


def complete(port, prompt, tokens, parameters=None, hang_up=False):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": hang_up}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        text = json.dumps(body | {"kv_transfer_params": parameters})
        link.request("POST", "/v1/completions", text, {"Content-Type": "application/json"})
        response = link.getresponse()
        return None if hang_up else json.load(response)


def prefill(prompt):
    return complete(PREFILL, prompt, 1, {"do_remote_decode": True})["kv_transfer_params"]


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
