"""paged bench against the daemon, and against a server that is not ours."""

import json
import signal
import statistics
import subprocess
import threading
from html.parser import HTMLParser

import pytest

from support.daemon import wait_until
from support.openai_mock import STANDARD_FIELDS, OpenAIMock
from support.terminal import Terminal

SMALL = ["--input-len", 20, "--output-len", 6]
HOSTILE = '</script><img src=x onerror="alert(1)"><!--\x1b[2J@RESULTS@'


@pytest.fixture
def mock():
    with OpenAIMock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(paged):
    def run(url, *flags, code=0):
        process = paged("bench", "--url", url, "--json", "-", *flags)
        assert process.returncode == code, process.stderr
        return json.loads(process.stdout) | {"stderr": process.stderr}

    return run


@pytest.fixture
def start(build_dir, mock):
    """A run against the mock that the test can send signals to."""
    processes = []

    def run(*flags):
        command = [build_dir / "bin/paged", "bench", "--url", mock.url, "--json", "-", *SMALL, *flags]
        processes.append(subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(("scheme", "flags"), [("grpc", []), ("http", []), ("http", ["--backend", "openai-chat"])])
def test_counts_agree_with_the_daemon(bench, tiny_daemon, scheme, flags):
    before = tiny_daemon.metrics()
    load = ["--num-prompts", 12, "--max-concurrency", 3, "--random-range-ratio", 0.5, "--top-p", 0.9]
    run = bench(f"{scheme}://{tiny_daemon.address}", *SMALL, *load, *flags, "--save-detailed")
    grown = {name: value - before.get(name, 0) for name, value in tiny_daemon.metrics().items()}
    assert (run["model_id"], run["completed"], run["failed"], run["max_concurrent_requests"]) == ("tiny", 12, 0, 3)
    assert run["total_input_tokens"] == grown["vllm:prompt_tokens_total"]
    assert run["total_output_tokens"] == grown["vllm:generation_tokens_total"] == sum(run["output_lens"])
    assert run["output_throughput"] == pytest.approx(run["total_output_tokens"] / run["duration"])

    gaps = [gap for stream in run["itls"] for gap in stream]
    for name, seconds in ("ttft", run["ttfts"]), ("e2el", run["latencies"]), ("itl", gaps):
        reference = statistics.quantiles(seconds, n=100, method="inclusive")
        assert run[f"p99_{name}_ms"] == pytest.approx(1e3 * reference[98], rel=1e-5)
        assert run[f"median_{name}_ms"] == pytest.approx(1e3 * statistics.median(seconds), rel=1e-5)
        assert run[f"std_{name}_ms"] == pytest.approx(1e3 * statistics.pstdev(seconds), rel=1e-4)


def test_only_shared_prefixes_hit_the_cache(bench, tiny_daemon):
    load = ["--num-prompts", 6, "--max-concurrency", 1, "--input-len", 70, "--output-len", 1]
    assert bench(tiny_daemon.url, *load, "--seed", 101, "--num-warmups", 8)["total_cached_tokens"] == 0
    assert "another --seed" in bench(tiny_daemon.url, *load, "--seed", 101)["stderr"]
    shared = bench(tiny_daemon.url, *load, "--seed", 102, "--random-prefix-len", 128, "--num-prefixes", 2)
    assert (shared["total_input_tokens"], shared["total_cached_tokens"]) == (6 * 198, 4 * 128)


def test_a_trace_keeps_its_times_and_prefixes_and_reports_what_cannot_be_sent(bench, tiny_daemon, tmp_path):
    rows = [(0, 600, 2, [1, 2]), (100, 4090, 7, []), (200, 5, 0, []), (3000, 700, 3, [1, 3]), (4000, 9, 9, [])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))
    flags = ["--trace", trace, "--speedup", 20, "--num-prompts", 4, "--max-concurrency", 1, "--save-detailed"]
    run = bench(f"grpc://{tiny_daemon.address}", *flags)
    assert (run["input_lens"], run["output_lens"], run["total_cached_tokens"]) == ([600, 700], [2, 3], 512)
    assert run["start_times"] == pytest.approx([0, 0.15])
    assert run["skipped"] == 2
    assert "context of 4096 tokens (lines 2, 3)" in run["warnings"][0]


def test_reads_the_published_traces(paged, shared_data):
    for name, first in ("azure-2023-conversation.csv", "0.000000\t374\t44\t"), ("mooncake-conversation.jsonl", None):
        path = shared_data / "traces" / name
        plan = paged("bench", "--trace", path, "--dry-run").stdout.splitlines()[1:]
        rows = path.read_text().splitlines()
        if first:
            assert (len(plan), plan[0], plan[1][:8]) == (len(rows) - 1, first, "4.314579")
        else:
            spelled = "{:.6f}\t{}\t{}\t{}".format
            assert plan == [
                spelled(
                    row["timestamp"] / 1e3,
                    row["input_length"],
                    row["output_length"],
                    " ".join(map(str, row["hash_ids"])),
                )
                for row in map(json.loads, rows)
            ]


def test_another_server_gets_words_and_its_usage_counts(bench, mock):
    mock.tokens_per_event = 3
    extra = ["--temperature", 0.5, "--top-k", 4, "--extra-body", '{"top_k": 7, "user": "u"}', "--api-key", "k"]
    run = bench(f"{mock.url}/v1", *SMALL, "--num-prompts", 5, *extra, "--save-detailed")
    assert (run["completed"], run["total_input_tokens"], run["total_output_tokens"]) == (5, 5 * 21, 5 * 6)
    assert [len(gaps) for gaps in run["itls"]] == [1] * 5
    assert len({request.pop("prompt") for request in mock.requests}) == 5
    assert mock.requests[0] == {
        "model": "other",
        "max_tokens": 6,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "temperature": 0.5,
        "top_k": 7,
        "user": "u",
        "path": "/v1/completions",
        "key": "Bearer k",
    }


def test_a_strict_server_is_measured_without_the_fields_that_it_refuses(bench, mock):
    mock.known_fields, mock.most_tokens, mock.model = STANDARD_FIELDS - {"stream_options"}, 4, None
    run = bench(mock.url, *SMALL, "--num-prompts", 3, "--model", "unlisted", "--vocab-size", 10)
    assert (run["completed"], run["total_input_tokens"], run["total_output_tokens"]) == (3, 60, 12)
    assert all(len(request["prompt"]) == 20 and max(request["prompt"]) < 10 for request in mock.requests)
    for warning in ("refuses ignore_eos", "refuses stream_options", "3 of 3 replies were shorter", "no usage"):
        assert warning in run["stderr"]


def test_the_role_of_a_chat_is_not_its_first_token(bench, mock):
    mock.first_seconds = 0.1
    run = bench(mock.url, *SMALL, "--num-prompts", 1, "--endpoint", "/v1/chat/completions", "--save-detailed")
    assert run["mean_ttft_ms"] >= 100
    assert len(run["itls"][0]) == 5


def test_an_open_loop_counts_the_wait_of_requests_that_were_held_back(bench, mock):
    mock.first_seconds = 0.03
    run = bench(mock.url, *SMALL, "--num-prompts", 10, "--max-concurrency", 1, "--request-rate", 1000)
    assert run["max_ttft_ms"] >= 10 * 30 - 9


def streaming(*events):
    def script(handler, _):
        handler.start(200, "text/event-stream")
        for event in events:
            handler.event(event)

    return script


def test_each_kind_of_failure_is_counted_and_harms_no_other_request(bench, mock):
    token = {"choices": [{"text": "x"}]}
    mock.scripts = {
        0: lambda handler, _: handler.answer(429, {"error": {"message": "full"}}),
        1: streaming(token),
        2: streaming(token, {"error": {"message": "lost"}}, "[DONE]"),
        3: streaming("{"),
        4: lambda handler, _: handler.answer(200, token),
        5: lambda handler, _: handler.rfile.read(),
    }
    run = bench(mock.url, *SMALL, "--num-prompts", 7, "--max-concurrency", 1, "--timeout", 1, "--save-detailed")
    assert (run["completed"], run["failed"], run["total_output_tokens"]) == (1, 6, 6)
    causes = ["HTTP 429: full", "ended before", "lost", "not JSON", "not a stream", "deadline", ""]
    assert all(cause in error for cause, error in zip(causes, run["errors"], strict=True))


def test_a_run_in_which_nothing_completes_fails(bench, mock):
    mock.known_fields = {"model", "ignore_eos", "stream_options"}
    run = bench(mock.url, *SMALL, "--num-prompts", 2, code=1)
    assert run["error_counts"] == [
        {"message": "HTTP 400: Unrecognized request argument supplied: max_tokens", "count": 2}
    ]
    assert run["p99_ttft_ms"] is None


def test_an_interrupted_run_reports_what_it_has(start, mock):
    mock.scripts = {2: lambda handler, _: handler.rfile.read()}
    process = start("--num-prompts", 10, "--max-concurrency", 1)
    wait_until(lambda: len(mock.requests) == 3, "the request that hangs")
    process.send_signal(signal.SIGINT)
    run = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, run["interrupted"]) == (130, True)
    assert (run["completed"], run["failed"], run["unfinished"]) == (2, 0, 1)


def test_a_terminal_shows_progress_and_then_the_table(build_dir, mock):
    mock.scripts = {1: lambda handler, _: handler.rfile.read()}
    with Terminal([build_dir / "bin/paged", "bench", "--url", mock.url, *SMALL, "--num-prompts", 3]) as terminal:
        terminal.expect(r"\r\d+ s: 2 of 3 done, 1 in flight, 0 failed")
        terminal.type("\x03")
        terminal.expect(r"2 completed, 0 failed, 1 unfinished(?s:.*)First token \(TTFT\) +\d")
        assert terminal.wait() == 130


def test_warns_when_the_client_falls_behind(start, mock):
    process = start("--num-prompts", 20, "--request-rate", 20, "--burstiness", 1000)
    wait_until(lambda: mock.requests, "the first request")
    process.send_signal(signal.SIGSTOP)
    threading.Event().wait(0.5)
    process.send_signal(signal.SIGCONT)
    run = json.loads(process.communicate(timeout=30)[0])
    assert run["p99_ttft_ms"] >= run["p99_send_lag_ms"] > 300
    assert "the client is the bottleneck" in run["warnings"][0]


def test_a_sweep_keeps_the_highest_rate_that_passed(bench, mock):
    """Runs get 4, 8, 16, 11 and 13 requests, and the script fails one of the third and one of the fifth."""
    mock.scripts = dict.fromkeys([4 + 8, 4 + 8 + 16 + 11], streaming())
    sweep = ["--sweep", "--goodput", "ttft:60000", "tpot:60000", "--sweep-seconds", 0.04, "--sweep-tolerance", 0.2]
    run = bench(mock.url, *SMALL, *sweep, "--request-rate", 100)
    steps = [(round(step["request_rate"]), step["passed"]) for step in run["sweep"]["runs"]]
    assert steps == [(100, True), (200, True), (400, False), (283, True), (336, False)]
    assert run["sweep"]["max_request_rate"] == run["request_rate"] == pytest.approx(200 * 2**0.5)
    assert run["sweep"]["found_limit"]
    assert len({request["prompt"] for request in mock.requests}) == len(mock.requests)


def test_a_sweep_gives_up_on_limits_that_a_lone_request_misses(bench, mock):
    mock.first_seconds = 0.005
    run = bench(mock.url, *SMALL, "--sweep", "--goodput", "ttft:1", "--request-rate", 100, "--num-prompts", 2, code=1)
    assert run["sweep"]["max_request_rate"] is None
    assert run["request_goodput"] == 0
    assert len(run["sweep"]["runs"]) < 16


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.results = [], None
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.results is None and self.tags and self.tags[-1][1].get("id") == "results":
            self.results = json.loads(data)


def test_the_page_holds_every_run_and_text_stays_text(paged, bench, mock, tmp_path):
    mock.model = HOSTILE
    mock.scripts = {0: streaming({"error": HOSTILE})}
    vllm_flags = [
        "--base-url",
        mock.url,
        "--save-result",
        "--result-dir",
        tmp_path / "new",
        "--result-filename",
        "a.json",
    ]
    first = paged("bench", *vllm_flags, *SMALL, "--num-prompts", 2)
    assert "\x1b" not in first.stdout + first.stderr
    saved, path = tmp_path / "new/a.json", tmp_path / "page.html"
    bench(mock.url, *SMALL, "--num-prompts", 3, "--label", HOSTILE, "--overlay", saved, "--html", path)
    page = Page(path.read_text())
    assert [(run["label"], run["model_id"]) for run in page.results] == [("a.json", HOSTILE), (HOSTILE, HOSTILE)]
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)

    assert paged("bench", "--no-run", "--overlay", saved, saved, "--html", path).returncode == 0
    assert len(Page(path.read_text()).results) == 2


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--request-rate", "0"], 2, "--request-rate must be a number above 0"),
        (["--speedup", "2"], 2, "--speedup needs --trace"),
        (["--trace", "t.csv", "--request-rate", "2"], 2, "a trace has its own times"),
        (["--trace", "t.csv", "--input-len", "2"], 2, "a trace has its own lengths"),
        (["--sweep"], 2, "--sweep needs limits"),
        (["--goodput", "ttft:5", "speed:9"], 2, "not 'speed:9'"),
        (["--metric-percentiles", "50,101"], 2, "from 0 to 100"),
        (["--trace", "missing.csv"], 1, "missing.csv"),
        (["--json", "missing/out.json"], 1, "cannot write missing/out.json"),
        (["--json", "."], 1, "cannot write ."),
        (["--html", "-", "--overlay", __file__], 1, "line 1"),
        (["--extra-body", "[]"], 1, "must be a JSON object"),
        (["--max-model-len", "1000"], 1, "1152 tokens exceed the server's context of 1000"),
    ],
)
def test_refuses_before_sending_anything(paged, mock, flags, code, message):
    process = paged("bench", "--url", mock.url, *flags)
    assert (process.returncode, mock.requests) == (code, [])
    assert message in process.stderr
