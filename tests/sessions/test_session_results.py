"""What sessions compute, against float64."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.attention_service import Service, Stream, reference, refusal
from support.tiny_model import write_tiny_model
from support.wire import Http2, grpc_frame

OPTIONS = [
    {},
    {"left_bound": 1},
    {"left_bound": 37, "scale": 0.2},
    {"left_bound": 2**31 - 1},
    {"left_bound": 20, "rolling": True},
    {"alibi": True},
    {"bidirectional": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_prompts_and_single_tokens_in_every_layer(service, options):
    session = service.open(**options)
    service.run([session.step(n, layer) for n in (1, 45, 1, 1, 16, 130, 2, 1) for layer in range(3)])
    assert session.lengths() == [197] * 3
    session.close()


@pytest.mark.parametrize("pool", ["bfloat16", "float16", "float32"])
def test_any_tensor_type_on_any_pool(start, pytestconfig, pool):
    if pool == "float32" and pytestconfig.getoption("--device") == "cuda":
        pytest.skip("float32 needs the CPU")
    session = Service(start("--dtype", pool)).open()
    for dtype in ("F32", "F16", "BF16"):
        session.service.run([session.step(n, 2, dtype=dtype, stats=n > 1) for n in (70, 1, 3)])


def test_an_fp8_pool_rounds_keys_and_values(start):
    service = Service(start("--kv-cache-dtype", "fp8"))
    session = service.open()
    arrays = session.draw(40)
    exact = {name: np.round(array * 4) / 4 for name, array in arrays.items()}  # FP8 holds these
    [response] = service.attend([session.request(exact)])
    np.testing.assert_allclose(service.array(response.o), reference(**exact)[0], atol=service.tolerance("F32"))
    arrays["v"][3, 1, 2] = 500
    refusal("INVALID_ARGUMENT", "v holds a value of size 500", service.attend, [session.request(arrays)])


@pytest.mark.parametrize(
    "flags", [["--deterministic"], ["--attention-backend", "native"]], ids=["deterministic", "native"]
)
def test_our_own_kernels(start, flags):
    service = Service(start(*flags))
    sessions = [service.open(), service.open(left_bound=21, scale=0.1)]
    lengths = [(n, layer) for n in (150, 1, 3, 1) for layer in range(3)]
    service.run([session.step(n, layer, stats=not service.on_gpu) for n, layer in lengths for session in sessions])
    if service.on_gpu:
        refusal("INVALID_ARGUMENT", "return_stats needs cuDNN", sessions[0].run, 1)
        refusal("INVALID_ARGUMENT", "cannot run the session", service.open, alibi=True)


def test_deterministic_results_do_not_depend_on_the_batch(start):
    service = Service(start("--deterministic"))
    whole, pieces, other = service.open(), service.open(), service.open()
    arrays = whole.draw(90)
    [want] = service.attend([whole.request(arrays)])
    requests = []
    for first, end in itertools.pairwise([0, 50, 51, 52, 90]):
        requests += [pieces.request({name: x[first:end] for name, x in arrays.items()}), other.request(other.draw(7))]
    assert b"".join(response.o.data for response in service.attend(requests)[::2]) == want.o.data


def test_q_may_be_shorter_than_k_and_either_may_be_empty(service):
    session = service.open()
    service.run([session.step(50, n_queries=0), session.step(9, n_queries=2), session.step(0, n_queries=59)])
    session.close()


@pytest.mark.parametrize("options", [{}, {"left_bound": 100}, {"bidirectional": True}], ids=str)
def test_a_request_that_is_longer_than_a_round(service, options):
    session, n_tokens = service.open(**options), 2200 if service.on_gpu else 600
    service.run([session.step(7), session.step(n_tokens), session.step(1), session.step(n_tokens, 1, n_queries=5)])
    session.close()


def test_many_sessions_on_one_stream_are_batched_and_answered_in_order(service):
    rng = random.Random(1)
    sessions = [service.open(**rng.choice(OPTIONS[:3])) for _ in range(40)]
    steps = [rng.choice(sessions).step(rng.choice([1, 1, 1, 2, 17]), rng.randrange(3), dtype="F16") for _ in range(600)]
    calls, rounds = service.metric("calls_total"), service.metric("rounds_total")
    with Http2(service.daemon) as connection:  # in one write, so that the client's pace does not count
        body = b"".join(grpc_frame(step.request) for step in steps)
        assert len(body) < 4 << 20, "it must fit a stream's window"
        reply = connection.wait(connection.call("/paged.v1.Attention/Attend", body))
    for step, message in zip(steps, reply.messages(), strict=True):
        step.check(service.pb.AttendResponse.FromString(message))
    assert service.metric("calls_total") - calls == 600
    assert service.metric("rounds_total") - rounds < 600
    for session in sessions:
        session.close()


def test_random_calls_from_several_clients_at_once(service):
    def client(seed):
        rng, own = random.Random(seed), Service(service.daemon)
        sessions = [own.open(**OPTIONS[seed % 3])]
        with Stream(own) as stream:
            for _ in range(80):
                session, roll = rng.choice(sessions), rng.random()
                if roll < 0.15:
                    sessions.append(session.fork())
                elif roll < 0.3:
                    session.truncate(rng.randint(0, max(len(k) for k, _ in session.cache)))
                elif roll < 0.38 and len(sessions) > 1:
                    sessions.remove(session)
                    session.close()
                else:
                    stream.run(session.step(rng.choice([1, 1, 5, 16, 33]), rng.randrange(3)))
        for session in sessions:
            assert session.lengths() == [len(k) for k, _ in session.cache]
            session.close()

    pages = service.metric("pages")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    assert service.metric("pages") == pages


def test_a_fork_shares_pages_until_one_side_writes(service):
    pages, copies = service.metric("pages"), service.metric("copied_pages_total")
    parent = service.open()
    service.run([parent.step(100, layer) for layer in range(3)])
    children = [parent.fork() for _ in range(3)]
    assert service.metric("pages") - pages == 7
    service.run([session.step(2, layer) for layer in range(3) for session in (*children, parent)])
    assert (service.metric("pages") - pages, service.metric("copied_pages_total") - copies) == (10, 3)
    parent.close()
    children[0].truncate(20)
    service.run([child.step(30, layer) for layer in range(3) for child in children])
    for child in children:
        child.close()
    assert service.metric("pages") == pages


@pytest.mark.parametrize("flags", [[], ["--attention-backend", "native"]], ids=["auto", "native"])
def test_huge_values_in_a_page_do_not_reach_its_next_owner(start, flags):
    service = Service(start("--dtype", "bfloat16", "--kv-cache-tokens", 128, *flags))
    former = service.open()
    huge = {name: np.sign(array) * 3e38 for name, array in former.draw(128, 0).items()}
    service.attend([former.request(huge)])
    former.close()
    session = service.open()
    service.run([session.step(n, stats=False) for n in (1, 1, 19, 1)])


def test_a_rolling_session_outlasts_the_pool(start):
    service = Service(start("--kv-cache-tokens", 128))
    session = service.open(left_bound=24, rolling=True)
    service.run([session.step(30, layer, n_queries=3) for _ in range(20) for layer in range(3)])
    session.truncate(590)
    session.run(4)
    refusal("INVALID_ARGUMENT", "rolled past", session.truncate, 300)
    refusal("INVALID_ARGUMENT", "rolled past", service.attend, [session.request(session.draw(0, 200))])


def test_a_model_with_windowed_layers_keeps_whole_sessions(serve, tmp_path):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    windowed = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "use_sliding_window": True}
    model = write_tiny_model(tmp_path, num_hidden_layers=3, layer_types=layers, sliding_window=8, **windowed)
    service = Service(serve(model, "--load-format", "dummy", "--block-size", 16, "--kv-cache-tokens", 1024))
    session = service.open()
    service.run([session.step(n, layer) for n in (40, 1) for layer in range(3)])
    assert service.metric("pages") == 9
    child = session.fork()
    service.run([own.step(1, layer) for own in (child, session) for layer in range(3)])


def test_attention_only_takes_the_geometry_of_any_architecture(serve, tmp_path):
    config = {"model_type": "bloom", "n_layer": 2, "n_head": 4, "hidden_size": 128, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    service = Service(serve(tmp_path, "--attention-only", "--kv-cache-tokens", 256))
    g = service.geometry
    assert (g.layers, g.q_heads, g.kv_heads, g.head_dim, g.max_tokens) == (2, 4, 4, 32, 256)
    assert g.kv_dtype == service.pb.DTYPE_F16
    service.open().run(9, 1)
