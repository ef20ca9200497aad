"""The dashboards and rules, and what a Prometheus must answer for them."""

import json
import math
import re
import urllib.parse
import urllib.request

import yaml

from helpers import ROOT

RULES = ROOT / "deploy/prometheus/rules.yaml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
BOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "dashboards").glob("*.json"))]
PANELS = [panel for board in BOARDS for panel in board["panels"] if panel["type"] != "row"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(address, expression):
    """The series that have a finite value now."""
    url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
    with _DIRECT.open(url) as response:
        results = json.load(response)["data"]["result"]
    return [one for one in results if math.isfinite(float(one["value"][1]))]


def check_dashboards(query, **variables):
    """Every variable, panel and alert must have data. Returns the number of panels' queries."""
    values = {"endpoint": ".*", "__rate_interval": "1m"} | variables

    def fill(text):
        return re.sub(r"\$(\w+)", lambda name: values[name[1]], text)

    for board in BOARDS:
        for variable in board["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert all(label in one["metric"] for one in query(fill(series)) or [{"metric": ""}])
    targets = [target for panel in PANELS for target in panel["targets"]]
    for target in targets:
        results = query(fill(target["expr"]))
        assert results, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(results[0]["metric"])
    for rule in ALERTS.values():
        assert all(query(name) for name in re.findall(r"tensorferry_\w+", rule["expr"])), rule[
            "expr"
        ]
    return len(targets)
