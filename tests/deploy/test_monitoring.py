"""The compose file, the alert rules and the dashboard."""

import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from support.daemon import wait_until
from support.servers import free_port, listening

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/paged.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
(ALERTS,) = (group["rules"] for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"])

# For each alert, series that raise it and series that do not, a sample a minute.
FIRST_TOKEN = "vllm:time_to_first_token_seconds_bucket"
SCENARIOS = {
    "PagedDown": {'up{job="paged"}': ("0x20", "1x20")},
    "PagedStuck": {"vllm:num_requests_running": ("3x20", "3x20"), "paged:steps_total": ("7x20", "0+1x20")},
    "PagedRequestsFail": {
        'vllm:request_success_total{finished_reason="error"}': ("0+5x20", "0+5x20"),
        'vllm:request_success_total{finished_reason="stop"}': ("0+100x20", "0+1000x20"),
    },
    "PagedRefusesRequests": {'paged:refused_requests_total{reason="overload"}': ("0+5x20", "5x20")},
    "PagedQueueStaysLong": {"vllm:num_requests_waiting": ("50x20", "50x15 0 50x4")},
    "PagedFirstTokenIsSlow": {
        FIRST_TOKEN + '{le="5.0"}': ("0+90x20", "0+100x20"),
        FIRST_TOKEN + '{le="10.0"}': ("0+100x20", "0+100x20"),
        FIRST_TOKEN + '{le="+Inf"}': ("0+100x20", "0+100x20"),
    },
    "PagedPoolIsTooSmall": {"vllm:num_preemptions_total": ("0+60x20", "0+1x20")},
    "PagedCacheTierIsOff": {
        'paged:kv_tier_enabled{tier="disk"}': ("0x20", "0x20"),
        'paged:kv_tier_capacity_bytes{tier="disk"}': ("9x20", "0x20"),
        'paged:kv_tier_enabled{tier="host"}': ("0x20", "0x20"),  # with room to stage pages for the disk
        'paged:kv_tier_capacity_bytes{tier="host"}': ("9x20", "9x20"),
    },
}


@pytest.mark.parametrize(
    ("files", "target"), [(["compose.yaml"], "cpu"), (["compose.yaml", "compose.gpu.yaml"], "cuda")]
)
def test_compose_config_passes_and_its_parts_find_each_other(tool, files, target):
    flags = [word for name in files for word in ("--file", DEPLOY / name)]
    output = tool("docker-compose", *flags, "config", "--format", "json", env=os.environ | {"PAGED_MODEL": "a/b"})
    services = json.loads(output)["services"]
    daemon = services["paged"]
    assert (daemon["environment"]["PAGED_MODEL"], daemon["read_only"]) == ("a/b", True)
    assert f" AS {target}\n" in (Path(daemon["build"]["context"]) / daemon["build"]["dockerfile"]).read_text()
    assert daemon["build"]["target"] == target
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert [volume["source"] for volume in mounts if not Path(volume["source"]).is_dir()] == []

    addresses = {name: f"{name}:{service['ports'][0]['target']}" for name, service in services.items()}
    assert f'["{addresses["paged"]}"]' in (DEPLOY / "prometheus/prometheus.yml").read_text()
    assert f"//{addresses['prometheus']}\n" in (DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text()


def test_promtool_accepts_the_configuration(tool):
    assert f"{len(ALERTS)} rules found" in tool("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should_and_only_then(tool, tmp_path):
    def case(name, is_healthy):
        series = [{"series": key, "values": values[is_healthy]} for key, values in SCENARIOS[name].items()]
        firing = [] if is_healthy else [{"labels": f'{{alertname="{name}"}}', "value": 1}]
        query = {"expr": 'sum by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m", "exp_samples": firing}
        return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [query]}

    cases = [case(alert["alert"], is_healthy) for alert in ALERTS for is_healthy in (False, True)]
    rules = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": cases}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(rules))
    assert "SUCCESS" in tool("promtool", "test", "rules", tmp_path / "cases.yml")


def test_every_queried_metric_exists(tiny_daemon):
    queries = " ".join([*PANEL_QUERIES, *(alert["expr"] for alert in ALERTS)])
    names = set(re.findall(r"\b(?:vllm|paged):\w+", queries))
    assert len(names) > 20
    assert names - set(tiny_daemon.metrics()) == set()


@pytest.mark.full
@pytest.mark.usefixtures("plain_build")
def test_under_load_a_real_prometheus_answers_every_query(serve, tiny_model, build_dir, tool, tmp_path):
    def ask(path, **parameters):
        url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def values(query):
        query = re.sub(r"\$(model|instance)", ".*", query).replace("$__rate_interval", "1m")
        return [float(sample["value"][1]) for sample in ask("query", query=query)["result"]]

    tool("prometheus", "--version")
    daemon, port = serve(tiny_model, "--load-format=dummy", "--threads=1", "--max-num-seqs=4"), free_port()
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "config") / "prometheus.yml"
    config.write_text(config.read_text().replace("paged:8000", daemon.address).replace(": 5s", ": 1s"))
    prometheus = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    load = ["bench", "--url", daemon.url, "--request-rate=20", "--num-prompts=3000", "--random-prefix-len=128"]
    with ExitStack() as stack:
        stack.enter_context(listening([*prometheus, f"--web.listen-address=127.0.0.1:{port}"], port, tmp_path / "log"))
        bench = stack.enter_context(
            subprocess.Popen([build_dir / "bin/paged", *load, "--input-len=16", "--output-len=8"])
        )
        stack.callback(bench.terminate)
        wait_until(lambda: "Server is ready" in (tmp_path / "log").read_text(), "Prometheus", 120)
        wait_until(lambda: sum(values("changes(vllm:request_success_total[1m])")) >= 3, "three scrapes", 120)

        # An alert's query without its threshold is what the alert watches.
        watched = [re.fullmatch(r"(.*) (>|==) [\d.]+", alert["expr"])[1] for alert in ALERTS]
        selectors = [re.search(r"\((.*),", item["query"])[1] for item in DASHBOARD["templating"]["list"][1:]]
        answers = {query: values(query) for query in PANEL_QUERIES + watched + selectors}
        assert [query for query, found in answers.items() if not found or not all(value >= 0 for value in found)] == []
        shown = {panel["title"]: answers[panel["targets"][0]["expr"]][0] for panel in DASHBOARD["panels"][:6]}
        assert shown["Replicas"] == 1
        assert shown["Output tokens/s"] / shown["Requests/s"] == pytest.approx(8, rel=0.3)
        assert shown["Prefix hits"] == pytest.approx(128 / 144, abs=0.1)
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}

        daemon.stop()
        wait_until(lambda: values('ALERTS{alertname="PagedDown"}'), "the alert")
