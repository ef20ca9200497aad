"""The chart on a real kubelet, under Pod Security "restricted". The tests share one release."""

import contextlib
import json

import pytest
from traffic import unbroken_traffic

from monitoring import check_dashboards


def by(label, series):
    return {one["metric"][label]: float(one["value"][1]) for one in series}


def test_prometheus_answers_every_dashboard_query(cluster, connect, query):
    with contextlib.closing(connect()) as client:

        def check():
            client.stream(100_000)
            count = check_dashboards(query, group="ferry", node="node")
            load = query('stage:tensorferry_load:sum{namespace="default", group="ferry"}')
            assert set(by("stage", load)) == {"encode", "prefill", "decode"}
            return count

        print(f"\n{cluster.until(check)} queries have data")
    channels = by("endpoint", query('tensorferry_channel_received_bytes_total{channel="shm"} > 0'))
    assert {name.partition("@")[0] for name in channels} == {"prefill"}


def test_a_change_to_the_gateways_replaces_only_them(release, connect):
    with unbroken_traffic(connect):
        assert release.upgrade({"gateway.maxRequests": 100}) == {"gateway"}


def test_a_rolling_update_of_everything_with_no_gpu_to_spare(release, connect):
    with unbroken_traffic(connect):
        assert release.upgrade({"settings.ttl": "7m"}) == {"front", "back", "gateway"}


def test_a_scale_out_puts_a_replica_to_work_on_each_gpu(cluster, release, connect, query):
    with unbroken_traffic(connect):
        release.give_node_gpus(3)
        assert release.upgrade({"pools.1.replicas": 3}) == set()
        workers = {f"decode@{name}" for name in release.pods("back")}
        assert len(workers) == 3

        def check():
            served = query('tensorferry_stage_requests_total{stage="decode", status="OK"} > 0')
            assert set(by("endpoint", served)) == workers

        cluster.until(check)
        assert release.upgrade({"pools.1.replicas": 2}) == {"back"}


def test_evictions_take_one_pod_at_a_time(cluster, release, connect):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        cluster.kubectl(f"create --raw={path} --filename=-", input=json.dumps(eviction))

    def successors():
        names = set(release.pods("back")) - {first, second}
        assert names
        return names

    first, second = release.pods("back")
    with unbroken_traffic(connect):
        cluster.until(lambda: evict(first))
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(second)
        (successor,) = cluster.until(successors)
        cluster.until(lambda: evict(second))
        # Requests would hide a short gap, since they wait for a replica.
        assert f'peer="decode@{successor}"' in release.gateway_metrics()
        assert not {first, second} & set(release.settle())


def test_nothing_has_crashed_or_raised_an_alert(release, query):
    assert release.exit_codes() == {"0"}
    alerts = 'ALERTS{alertstate="firing"}'
    assert query(f"max_over_time({alerts}[1d])") == []
