"""Three replicas behind a real HAProxy, with deploy/haproxy.cfg. Run with -s for the figures."""

import http.client
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import pytest

from support.daemon import wait_until
from support.openai_http import CHAT, COMPLETIONS, parse_events
from support.servers import free_port, listening
from support.tiny_model import write_tiny_model

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("plain_build")]
CONFIG = (Path(__file__).parents[2] / "deploy/haproxy.cfg").read_text()
AFFINITY = "balance hash var(txn.key),sha1"
FLAGS = ["--load-format=dummy", "--threads=1", "--kv-cache-tokens=64K"]
REPLY_TOKENS = 24


class Client:
    """Keeps its connection and never retries, so that every failure shows. `ask` gives prompt and cached tokens."""

    def __init__(self, protocol, address, pb):
        self.ask, self.pb = getattr(self, f"ask_{protocol}"), pb
        options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        is_grpc = protocol == "grpc"
        self.link = (
            grpc.insecure_channel(address, options) if is_grpc else http.client.HTTPConnection(address, timeout=60)
        )

    def close(self):
        self.link.close()

    def post(self, messages, headers, **fields):
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True} | fields
        self.link.request("POST", CHAT, json.dumps(body), headers)
        response = self.link.getresponse()
        data = response.read()
        assert response.status == 200, data
        usage = (parse_events(data)[-1] if fields else json.loads(data))["usage"]
        assert usage["completion_tokens"] == REPLY_TOKENS
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def ask_http(self, messages, headers):
        return self.post(messages, headers)

    def ask_stream(self, messages, headers):
        return self.post(messages, headers, stream=True, stream_options={"include_usage": True})

    def ask_grpc(self, messages, headers):
        request = self.pb.GenerateRequest(messages=messages, max_tokens=REPLY_TOKENS, ignore_eos=True)
        generate = self.pb.stub(self.link, "paged.v1.Inference").Generate
        usage = list(generate(request, timeout=60, metadata=list(headers.items())))[-1].usage
        assert usage.completion_tokens == REPLY_TOKENS
        return usage.prompt_tokens, usage.cached_tokens


@pytest.fixture
def proxy(tool, tmp_path):
    """`proxy(replicas, config)` gives the address."""
    tool("haproxy", "-v")
    with ExitStack() as stack:

        def start(replicas, config=CONFIG):
            port = free_port()
            (tmp_path / f"{port}.cfg").write_text(config)
            env = {f"REPLICA_{i + 1}": replica.address for i, replica in enumerate(replicas)}
            env["PROXY_ADDRESS"] = f"127.0.0.1:{port}"
            stack.enter_context(
                listening(["haproxy", "-db", "-f", tmp_path / f"{port}.cfg"], port, tmp_path / "log", env)
            )
            return env["PROXY_ADDRESS"]

        yield start


def say(rng, role, size):
    return {"role": role, "content": "".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=size))}


def test_a_rolling_restart_fails_no_request(serve, tiny_model, proxy, pb):
    def keep_asking(seed):
        protocol, rng, count = ("http", "stream", "grpc")[seed % 3], random.Random(seed), 0
        with closing(Client(protocol, address, pb)) as client:
            while not done.wait(0.02):
                client.ask([say(rng, "user", 100)], {"x-session-id": str(rng.random())} if seed % 2 else {})
                count += 1
        return {protocol: count}

    def wait_for_traffic(replica):
        def has_traffic():
            return replica.metrics()["vllm:request_success_total"] >= 20 or any(client.done() for client in clients)

        wait_until(has_traffic, "the proxy to use a replica", 60)

    replicas, done = [serve(tiny_model, *FLAGS, "--shutdown-delay=5") for _ in range(3)], threading.Event()
    address = proxy(replicas)
    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(12)]
        try:
            for old in replicas:
                wait_for_traffic(old)
                old.stop()
                wait_for_traffic(serve(tiny_model, *FLAGS, f"--port={old.port}"))
        finally:
            done.set()
        counts = sum((Counter(client.result()) for client in clients), Counter())
    print(f"\nno failure in {counts.total()} requests: {dict(counts)}")
    assert len(counts) == 3


def test_streams_outlast_their_replicas_leaving(serve, tiny_model, proxy, pb):
    """The replies are larger than the buffers on their way, so they last until they are read."""
    replica = serve(tiny_model, *FLAGS, "--shutdown-delay=2", "--shutdown-timeout=300")
    address = proxy([replica] * 3)
    fields = {"prompt": "a", "n": 32, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
    with closing(Client("http", address, pb)) as http_client, closing(Client("grpc", address, pb)) as grpc_client:
        http_client.link.request("POST", COMPLETIONS, json.dumps(fields | {"stream": True}))
        response = http_client.link.getresponse()
        call = pb.stub(grpc_client.link, "paged.v1.Inference").Generate(pb.GenerateRequest(**fields))
        first = next(call)
        replica.process.terminate()
        replica.wait_for_log("shutting down; 2 running requests")
        assert sum(bool(event["choices"][0]["finish_reason"]) for event in parse_events(response.read())) == 32
        assert len(first.token_ids) + sum(len(message.token_ids) for message in call) == 32 * 1000
    assert replica.process.wait(60) == 0


def hit_rate(address, pb, protocol, seed, names_sessions):
    """32 conversations of five turns, each about a document of its own, from 16 clients in a random order."""

    def converse(worker):
        rng = random.Random(f"{seed} {worker}")
        conversations = [[say(rng, "system", 1100)] for _ in range(2)]
        with closing(Client(protocol, address, pb)) as client:
            for index in rng.sample(range(2), counts=[5, 5], k=10):
                conversations[index].append(say(rng, "user", 100))
                yield client.ask(conversations[index], {"x-session-id": f"{worker}-{index}"} if names_sessions else {})
                conversations[index].append(say(rng, "assistant", 100))

    with ThreadPoolExecutor(16) as pool:
        usages = [usage for usages in pool.map(lambda worker: list(converse(worker)), range(16)) for usage in usages]
    return sum(cached for _, cached in usages) / sum(prompt for prompt, _ in usages)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_affinity_beats_round_robin_on_cache_hits(serve, tmp_path, proxy, pb, protocol):
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=1)
    replicas = [serve(model, *FLAGS) for _ in range(3)]
    assert AFFINITY in CONFIG
    shipped, in_turn = proxy(replicas), proxy(replicas, CONFIG.replace(AFFINITY, "balance roundrobin"))
    by_prefix = hit_rate(shipped, pb, protocol, 1, names_sessions=False)
    served = [replica.metrics()["vllm:request_success_total"] for replica in replicas]
    by_session = hit_rate(shipped, pb, protocol, 2, names_sessions=True)
    round_robin = hit_rate(in_turn, pb, protocol, 3, names_sessions=False)
    print(f"\n{protocol}: {by_prefix:.1%} by prefix, {by_session:.1%} by session, {round_robin:.1%} by round robin")
    assert min(by_prefix, by_session) > round_robin + 0.05
    assert min(served) > sum(served) / 10  # one replica that took everything would have the most hits


def test_an_attention_session_stays_with_its_daemon(serve, tiny_model, proxy, pb):
    replicas = [serve(tiny_model, *FLAGS) for _ in range(3)]
    with grpc.insecure_channel(proxy(replicas), [("grpc.enable_http_proxy", 0)]) as channel:
        attention = pb.stub(channel, "paged.v1.Attention")

        def open_fork_and_close(name):
            options = {"metadata": [("x-session-id", name)], "timeout": 60}
            first = attention.Open(pb.OpenRequest(), **options)
            forks = [attention.Fork.future(first, **options) for _ in range(8)]  # enough at once to spill
            for session in [first, *(fork.result() for fork in forks)]:
                attention.Close(session, **options)

        for i in range(12):
            open_fork_and_close(f"client-{i}")
