"""The dashboards against a real Prometheus, and the alerts under promtool."""

import functools
import json
import re
import socket

import numpy as np
import pytest

from helpers import MIB, ROOT, eventually, need_program, run
from monitoring import ALERTS, BOARDS, PANELS, RULES, ask, check_dashboards
from services import stage


def start_prometheus(site):
    targets = [service.expect(r"metrics at http://([^/]+)")[1] for service in site.services]
    job = {"job_name": "t", "static_configs": [{"targets": targets, "labels": {"node": "n"}}]}
    often = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config = {"global": often, "scrape_configs": [job], "rule_files": [str(RULES)]}
    (site.directory / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    site.spawn(need_program("prometheus"), *flags, cwd=site.directory).expect("ready to receive")
    return functools.partial(ask, address)


def test_every_dashboard_query_has_data(site):
    small = {"arena.max": "8MiB", "arena.segment": "8MiB", "pin.max": "1MiB"}
    client = site.serve(stage("a", settings=small), stage("b", "handlers:Hoard"))
    query = start_prometheus(site)
    # Stage b keeps the first ones, and then lets every other one go, which leaves holes.
    for _ in range(32):
        client.infer("p", {"x": np.zeros(MIB // 4, np.uint8)}, parameters={"keep": True})
    client.infer("p", {}, parameters={"thin": True})

    def after_traffic(expression):
        list(client.stream("p", {"x": np.zeros(MIB, np.uint8)}, parameters={"twice": True}))
        return query(expression)

    eventually(lambda: after_traffic('rate(tensorferry_spills_total{reason="fragmented"}[1m]) > 0'))
    for alert in ("SustainedSpill", "ArenaFragmented", "PinBudgetReached"):
        eventually(lambda alert=alert: after_traffic(f'ALERTS{{alertname="Tensorferry{alert}"}}'))
    assert {one["metric"]["endpoint"] for one in query("ALERTS")} == {"a"}

    check_dashboards(query, group="default", node="n")


def test_the_load_for_an_autoscaler_counts_each_request_once(site, pool):
    client = site.serve(stage("a", "handlers:work", replicas=2, concurrency=2), stage("b"))
    query = start_prometheus(site)

    def load():
        series = query('{__name__=~".*:tensorferry_load:sum", group="default"}')
        return {one["metric"].get("stage", "gateway"): float(one["value"][1]) for one in series}

    calls = [pool.submit(client.infer, "p", {}, parameters={"until": "go"}) for _ in range(11)]
    eventually(lambda: load() == {"gateway": 11, "a": 11, "b": 0})
    (site.directory / "go").touch()
    for call in calls:
        call.result()
    eventually(lambda: load() == {"gateway": 0, "a": 0, "b": 0})


def test_panels_have_units_and_descriptions():
    assert len(BOARDS) == 2
    assert all(p["description"] and p["fieldConfig"]["defaults"]["unit"] for p in PANELS)


FULL = {"arena_mapped_bytes": "100x40", "arena_limit_bytes": "100x40"}
OK = 'gateway_requests_total{status="OK"}'

# Series with a sample a minute: those that fire each alert after 25 minutes, and those that do not.
CASES = {
    "SustainedSpill": (
        {'spills_total{reason="cap"}': "0+1x40"},
        {'spills_total{reason="cap"}': "0x20 9x20"},
    ),
    "ArenaFragmented": (
        FULL | {"arena_fragmentation_ratio": "0.9x40"},
        FULL | {"arena_fragmentation_ratio": "0.9x40", "arena_mapped_bytes": "50x40"},
    ),
    "UnexpectedFallback": (
        {'path_fallbacks_total{reason="handoff_failed"}': "1x40"},
        {'path_fallbacks_total{reason="remote"}': "0+1x40"},
    ),
    "PayloadPortBlocked": (
        {'path_fallbacks_total{reason="tcp_blocked"}': "0+1x40"},
        {'path_fallbacks_total{reason="tcp_blocked"}': "0x20 3x20"},
    ),
    "PinBudgetReached": (
        {'pin_failures_total{reason="budget"}': "0x10 1x30"},
        {'pin_failures_total{reason="mlock"}': "0+1x40"},
    ),
    "OldSlot": ({"oldest_slot_age_seconds": "0+60x40"}, {"oldest_slot_age_seconds": "600x40"}),
    "MessagesExpiring": ({"expired_total": "0x20 1x20"}, {"expired_total": "7x40"}),
    "PeerDown": ({'peer_up{peer="b"}': "1x20 0x20"}, {'peer_up{peer="b"}': "1x23 0 0 1x10"}),
    "StageDown": ({"gateway_ready_replicas": "1x15 0x25"}, {"gateway_ready_replicas": "2x15 1x25"}),
    "HandlerStuck": ({"stage_stuck_calls": "0x20 1x20"}, {"stage_stuck_calls": "0x10 1 0x30"}),
    "GatewayErrors": (
        {OK: "0+90x40", 'gateway_requests_total{status="UNAVAILABLE"}': "0+10x40"},
        {OK: "0+90x40", 'gateway_requests_total{status="INVALID_ARGUMENT"}': "0+50x40"},
    ),
}


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_and_stays_silent_and_has_a_runbook(tmp_path, alert):
    tests = []
    count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    for series, samples in zip(
        CASES[alert.removeprefix("Tensorferry")], [[{"value": 1}], []], strict=True
    ):
        tests.append(
            {
                "interval": "1m",
                "input_series": [
                    {"series": f"tensorferry_{k}", "values": v} for k, v in series.items()
                ],
                "promql_expr_test": [
                    {
                        "expr": count,
                        "eval_time": "25m",
                        "exp_samples": [s | {"labels": "{}"} for s in samples],
                    }
                ],
            }
        )
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    run(need_program("promtool"), "test", "rules", tmp_path / "cases.yaml")

    page, anchor = ALERTS[alert]["annotations"]["runbook"].split("#")
    sections = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / page).read_text(), re.M)
    assert any(
        title.lower().replace(" ", "-") == anchor and alert in text for title, text in sections
    )
