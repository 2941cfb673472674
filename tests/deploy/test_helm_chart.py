"""The chart, as Helm renders it."""

import json
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.daemon import Daemon, wait_until
from support.openai_http import COMPLETIONS, whole

CHART = Path(__file__).parents[2] / "deploy/helm/paged"
EVERYTHING = {
    "apiKeys": {"secret": "our-keys"},
    "hubToken": {"secret": "our-token"},
    "data": {"claim": "our-models"},
    "autoscaling": {"enabled": True},
    "podMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "inferencePool": {"enabled": True, "gateway": {"name": "edge"}},
    "nodeSelector": {"gpu": "h100"},
    "podLabels": {"team": "a"},
    "env": [{"name": "PAGED_BLOCK_SIZE", "value": "32"}],
}


@pytest.fixture(scope="module")
def render(tool):
    def run(values):
        text = tool("helm", "template", "llm", CHART, "--values", "-", input=json.dumps(values))
        return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}

    return run


@pytest.fixture(scope="module")
def everything(render):
    return render(EVERYTHING)


def pod_of(objects, name="llm-paged"):
    return objects["Deployment", name]["spec"]["template"]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_helm_lint_passes(tool, values):
    assert "0 chart(s) failed" in tool("helm", "lint", "--strict", CHART, "--values", "-", input=json.dumps(values))


def test_a_misspelt_value_is_refused(tool):
    assert "apikeys" in tool("helm", "template", CHART, "--set", "apikeys.secret=ours", check=False)


def test_the_versions_are_the_programs(paged):
    assert f"paged {yaml.safe_load((CHART / 'Chart.yaml').read_text())['appVersion']}\n" == paged("--version").stdout


def test_by_default_a_confined_pod_takes_one_gpu(render):
    objects = render({})
    assert {kind for kind, _ in objects} == {"Deployment", "Service", "PodDisruptionBudget"}
    pod = pod_of(objects)["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert pod["securityContext"]["runAsNonRoot"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    waits = [int(word.partition("=")[2]) for word in container["args"] if word.startswith("--shutdown-")]
    assert len(waits) == 2
    assert pod["terminationGracePeriodSeconds"] > sum(waits)


def test_every_selector_and_reference_finds_its_object(everything):
    def selected(selector):
        pods = {
            name: pod_of(everything, name)["metadata"]["labels"] for kind, name in everything if kind == "Deployment"
        }
        return [
            name for name, labels in pods.items() if selector.get("matchLabels", selector).items() <= labels.items()
        ]

    selecting = {
        key: item["spec"]["selector"] for key, item in everything.items() if "selector" in item.get("spec", {})
    }
    assert {"PodDisruptionBudget", "PodMonitor", "InferencePool", "Service"} < {kind for kind, _ in selecting}
    assert {key: selected(selector) for key, selector in selecting.items()} == {key: [key[1]] for key in selecting}

    pool = everything["InferencePool", "llm-paged"]["spec"]
    picker = pool["endpointPickerRef"]
    assert picker["port"]["number"] == everything["Service", picker["name"]]["spec"]["ports"][0]["port"]
    assert pool["targetPorts"] == [{"number": pod_of(everything)["spec"]["containers"][0]["ports"][0]["containerPort"]}]
    assert "--pool-name=llm-paged" in pod_of(everything, picker["name"])["spec"]["containers"][0]["args"]
    (backend,) = everything["HTTPRoute", "llm-paged"]["spec"]["rules"][0]["backendRefs"]
    assert (backend["kind"], backend["name"]) in everything
    assert "replicas" not in everything["Deployment", "llm-paged"]["spec"]  # an upgrade would undo the autoscaler's


def test_the_pods_command_serves_and_answers_its_probes(render, build_dir, tiny_model, tmp_path):
    values = {"model": str(tiny_model), "gpu": {"enabled": False}, "drain": {"delaySeconds": 0}}
    objects = render(EVERYTHING | values | {"args": ["--load-format=dummy", "--kv-cache-tokens", 1 << 20]})
    (container,) = pod_of(objects)["spec"]["containers"]
    assert "limits" not in container["resources"]
    (mount,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "keys"]
    (secret,) = [volume["secret"] for volume in pod_of(objects)["spec"]["volumes"] if volume["name"] == "keys"]
    (tmp_path / secret["items"][0]["path"]).write_text("first\nsecond\n")
    command, *arguments = (word.replace(mount, str(tmp_path)) for word in container["args"])
    assert command == "serve"
    env = {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
    with Daemon(build_dir, arguments, tmp_path / "log", env) as daemon:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert daemon.get(container[probe]["httpGet"]["path"]).status == 200
        assert daemon.get("/v1/models").status == 401
        assert daemon.get("/v1/models", {"authorization": "Bearer second"}).status == 200
        scaled_on = objects["HorizontalPodAutoscaler", "llm-paged"]["spec"]["metrics"]
        assert {metric["pods"]["metric"]["name"] for metric in scaled_on} < set(daemon.metrics())


def test_the_metrics_follow_the_model_server_protocol(serve, tiny_model):
    """What the endpoint picker reads: one gauge of each, and labels that are whole numbers."""

    def scrape():
        families = {
            family.name: family for family in text_string_to_metric_families(daemon.get("/metrics").body.decode())
        }
        names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info")
        wanted = [families[f"vllm:{name}"] for name in (*names, "lora_requests_info")]
        assert [(family.type, len(family.samples)) for family in wanted] == [("gauge", 1)] * len(wanted)
        return [family.samples[0] for family in wanted]

    daemon = serve(tiny_model, "--load-format=dummy", "--block-size=16", "--kv-cache-tokens=1024")
    whole(daemon, COMPLETIONS, prompt="a" * 100, max_tokens=1)
    wait_until(lambda: not daemon.metrics()["vllm:kv_cache_usage_perc"], "the pages to be released")
    waiting, running, usage, cache, adapters = scrape()
    assert (waiting.value, running.value, usage.value) == (0, 0, 0)  # cached pages are no load
    assert (cache.labels["block_size"], cache.labels["num_gpu_blocks"]) == ("16", "64")
    assert [adapters.labels[name] for name in ("max_lora", "running_lora_adapters", "waiting_lora_adapters")] == [
        "0",
        "",
        "",
    ]
