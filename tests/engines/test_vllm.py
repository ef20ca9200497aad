"""Prefill and decode in two of vLLM's servers give the tokens of one."""

import concurrent.futures
import contextlib
import signal
import statistics
import time

import pytest
from vllm_servers import Cluster

from helpers import MIB, eventually

PROMPT = "A ferry takes 40 cars and crosses 9 times a day. " * 6 + "The ferry"
LONGER = PROMPT + " and its crew of twelve, who work in two shifts," * 4
RECEIVED = "tensorferry_received_bytes_total"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("vllm"))) as cluster:
        yield cluster


def expect_nothing_left(server, ranks=1):
    for rank in range(ranks):
        eventually(lambda rank=rank: server.metric("tensorferry_arena_live_slots", rank) == 0)
    eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


def churn(prefill, decode, count):
    """A third of the requests are aborted. The rest must give what prefill gives alone."""

    def request(index):
        prompt = [100 + index, 5, 6]
        if index % 3:
            first = prefill.complete(prompt, 1, {"do_remote_decode": True})
            assert (
                decode.text(prompt, 1, first["kv_transfer_params"]) == first["choices"][0]["text"]
            )
        elif index % 9 == 0:
            prefill.complete(prompt, 50, {"do_remote_decode": True}, hang_up=True)
        elif index % 9 == 3:
            decode.complete(prompt, 50, prefill.prefill(prompt), hang_up=True)
        else:
            prefill.prefill(prompt)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(request, range(count)))


def kill_and_restart_prefill(prefill, decode, decode_ranks=1):
    prompt = "Again. " + PROMPT
    lost, stale = (prefill.prefill(prompt) for _ in range(2))
    prefill.signal(signal.SIGKILL)
    assert "error" in decode.complete(prompt, 4, lost)
    prefill.start_again()
    assert "error" in decode.complete(prompt, 4, stale)
    assert decode.text(prompt, 24, prefill.prefill(prompt)) == prefill.text(prompt, 24)
    expect_nothing_left(decode, decode_ranks)


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "two nodes"], scope="class")
class TestEqualSizes:
    @pytest.fixture(scope="class")
    def servers(self, cluster, apart):
        with cluster.pair(apart=apart) as servers:
            yield servers

    def test_two_instances_give_the_text_of_one(self, servers, apart):
        prefill, decode = servers
        received = RECEIVED + (".*inline" if apart else ".*shm")
        # The second shares blocks with the first, which decode then has already.
        for prompt in (PROMPT, LONGER):
            before = decode.metric(received)
            alone = prefill.text(prompt, 24)
            assert len(set(alone.split())) > 5
            assert decode.text(prompt, 24, prefill.prefill(prompt)) == alone
            assert decode.metric(received) > before + 1e6
        assert decode.metric("vllm:external_prefix_cache_hits_total") > 100

    def test_a_prompt_that_decode_has_whole_moves_no_bytes(self, servers):
        prefill, decode = servers
        prompt = list(range(900, 965))  # Two blocks, and the token that decode computes.
        first = decode.text(prompt, 8, prefill.prefill(prompt))
        before = decode.metric(RECEIVED)
        assert decode.text(prompt, 8, prefill.prefill(prompt)) == first
        assert decode.metric(RECEIVED) == before

    def test_a_cache_that_has_expired_or_is_anothers_is_an_error(self, servers):
        prefill, decode = servers
        late = prefill.prefill("One. " + PROMPT)
        expect_nothing_left(prefill)
        assert "error" in decode.complete("One. " + PROMPT, 4, late)
        assert "error" in decode.complete("Six. " + PROMPT, 4, prefill.prefill("Two. " + PROMPT))
        assert decode.text("Ten. " + PROMPT, 4, prefill.prefill("Ten. " + PROMPT))

    def test_requests_with_aborts_leave_nothing(self, servers):
        churn(*servers, 500)
        for server in servers:
            expect_nothing_left(server)

    def test_nixl_gives_the_same(self, cluster, servers, apart):
        """With -s, this prints the times to the first token. Each pair is stopped in between."""

        def signal_each(some, number):
            for server in some:
                server.signal(number)

        signal_each(servers, signal.SIGSTOP)
        with cluster.pair(apart=apart, nixl=True) as others, contextlib.ExitStack() as stack:
            stack.callback(signal_each, servers, signal.SIGCONT)
            pairs = {"tensorferry": servers, "nixl": others}
            times = {(name, part): [] for name in pairs for part in ("decode", "in all")}
            for index in range(9):
                prompt, texts = f"{index} boats. " + PROMPT * 8, set()
                for name, (prefill, decode) in pairs.items():
                    signal_each(pairs[name], signal.SIGCONT)
                    start = time.perf_counter()
                    parameters = prefill.prefill(prompt)
                    between = time.perf_counter()
                    texts.add(decode.text(prompt, 1, parameters))
                    times[name, "decode"].append(time.perf_counter() - between)
                    times[name, "in all"].append(time.perf_counter() - start)
                    signal_each(pairs[name], signal.SIGSTOP)
                assert len(texts) == 1
            signal_each(others, signal.SIGCONT)
            assert others[1].metric("vllm:external_prefix_cache_hits_total") > 9 * 700
        print({name: f"{statistics.median(all_) * 1e3:.0f} ms" for name, all_ in times.items()})

    def test_decode_outlives_a_prefill_that_is_killed_and_restarted(self, servers):
        kill_and_restart_prefill(*servers)


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "two nodes"])
@pytest.mark.parametrize("ranks", [(1, 3), (3, 1)], ids=["1 to 3", "3 to 1"])
def test_unequal_tensor_parallel_sizes_give_the_text_of_one(cluster, ranks, apart):
    with cluster.pair(ranks=ranks, apart=apart) as (prefill, decode):
        for prompt in (PROMPT, LONGER):
            assert decode.text(prompt, 24, prefill.prefill(prompt)) == prefill.text(prompt, 24)
        # Six blocks of 1.4 MiB, and each rank of decode has only its own heads of them.
        for rank in range(ranks[1]):
            assert 7 * MIB < decode.metric(RECEIVED, rank) * ranks[1] < 10 * MIB
        churn(prefill, decode, 27)
        for server, count in zip((prefill, decode), ranks, strict=True):
            expect_nothing_left(server, count)
        kill_and_restart_prefill(prefill, decode, ranks[1])


def test_a_sliding_window_crosses_nodes_and_a_failed_load_is_computed_again(cluster):
    window = ("--hf-overrides", '{"sliding_window": 64}')
    with cluster.pair(*window, apart=True, policy="recompute") as (prefill, decode):
        for prompt in (PROMPT * 3, PROMPT * 4):
            assert decode.text(prompt, 24, prefill.prefill(prompt)) == prefill.text(prompt, 24)
        # Only the blocks in the window, of 1.4 MiB each.
        assert 4 * MIB < decode.metric(RECEIVED + ".*inline") < 9 * MIB
        alone, lost = prefill.text("Lost. " + PROMPT, 24), prefill.prefill("Lost. " + PROMPT)
        prefill.signal(signal.SIGKILL)
        assert decode.text("Lost. " + PROMPT, 24, lost) == alone
