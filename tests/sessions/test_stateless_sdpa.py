"""Attention.Sdpa against PyTorch's SDPA and autograd, in float64."""

import numpy as np
import pytest
import torch
from hyperframe.frame import DataFrame

from bench.process import cpu_seconds
from support.attention_service import TOLERANCES, Service, noise, refusal, slopes
from support.daemon import wait_until
from support.wire import MAX_WINDOW, Http2, grpc_frame

BATCH, HEADS, KV_HEADS, QUERIES, KEYS, DIM = 2, 4, 2, 24, 32, 64
SCORES = (BATCH, HEADS, QUERIES, KEYS)


class Case:
    """Random tensors in BHSD, and the calls that compare the daemon with PyTorch on them."""

    def __init__(self, service, v_dim=DIM):
        self.service, self.rng = service, np.random.default_rng(0)
        self.dtype = "F16" if service.on_gpu else "F32"
        self.arrays = {
            "q": noise(self.rng, BATCH, HEADS, QUERIES, DIM),
            "k": noise(self.rng, BATCH, KV_HEADS, KEYS, DIM),
            "v": noise(self.rng, BATCH, KV_HEADS, KEYS, v_dim),
            "d_o": noise(self.rng, BATCH, HEADS, QUERIES, v_dim),
        }

    def call(self, arrays=None, **fields):
        """An array becomes a tensor of the case's type, or BOOL or I32. None leaves a field out."""
        types = {"b": "BOOL", "i": "I32", "f": self.dtype}
        fields = {
            name: self.service.tensor(value, types[value.dtype.kind]) if isinstance(value, np.ndarray) else value
            for name, value in ((arrays or self.arrays) | fields).items()
        }
        return self.service.stub.Sdpa(self.service.pb.SdpaRequest(**fields), **self.service.how)

    def expect(self, visible=True, bias=0.0, scale=None, kept=None):
        q, k, v = (torch.tensor(self.arrays[name], requires_grad=True) for name in "qkv")
        bias = torch.tensor(bias, dtype=torch.float64, requires_grad=True)
        added = bias + torch.tensor(np.where(np.broadcast_to(visible, SCORES), 0, -np.inf))
        wide_k, wide_v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        scores = q @ wide_k.mT * (DIM**-0.5 if scale is None else scale) + added
        if kept is None:
            o = torch.nn.functional.scaled_dot_product_attention(q, wide_k, wide_v, added, scale=scale)
        else:
            o = scores.softmax(-1) * torch.tensor(kept) @ wide_v
        o.backward(torch.tensor(self.arrays["d_o"]))
        results = {"o": o, "stats": scores.logsumexp(-1), "d_q": q.grad, "d_k": k.grad, "d_v": v.grad}
        return {name: value.detach().numpy() for name, value in (results | {"d_bias": bias.grad}).items()}

    def check(self, response, want, names=("o", "d_q", "d_k", "d_v")):
        for name in names:
            tolerance = TOLERANCES[self.dtype] * max(1, np.abs(want[name][np.isfinite(want[name])]).max())
            got = self.service.array(getattr(response, name))
            assert got.shape == want[name].shape, name
            np.testing.assert_allclose(got, want[name], atol=tolerance, equal_nan=False, err_msg=name)


@pytest.fixture
def case(service):
    return Case(service)


def distances(shift=0):
    return np.arange(QUERIES)[:, None] + shift - np.arange(KEYS)


@pytest.mark.parametrize(
    ("fields", "want"),
    [
        ({}, {}),
        ({"causal": True, "scale": 0.05, "deterministic": True}, {"visible": distances() >= 0, "scale": 0.05}),
        (
            {"causal": True, "bottom_right": True, "left_bound": 5, "right_bound": 2},
            {"visible": (distances(8) >= -2) & (distances(8) < 5)},
        ),
        (
            {"causal": True, "alibi": True},
            {"visible": distances() >= 0, "bias": -slopes(HEADS)[:, None, None] * distances()},
        ),
    ],
    ids=["plain", "causal", "band", "alibi"],
)
def test_forward_and_backward(case, fields, want):
    response = case.call(return_stats=True, **fields)
    case.check(response, case.expect(**want), ("o", "stats", "d_q", "d_k", "d_v"))


def test_token_major_tensors_with_another_size_of_v(service):
    case = Case(service, v_dim=32)
    response = case.call({name: array.swapaxes(1, 2) for name, array in case.arrays.items()}, layout="LAYOUT_BSHD")
    case.check(response, {name: array.swapaxes(1, 2) for name, array in case.expect().items() if array.ndim == 4})
    assert not response.HasField("stats")


def test_backward_from_given_results(case):
    calls = case.service.metric("stateless_calls_total")
    forward = case.call(d_o=None, return_stats=True)
    assert case.service.metric("stateless_calls_total") == calls + 1
    assert not forward.HasField("d_q")
    backward = case.call(o=forward.o, stats=forward.stats)
    assert not backward.HasField("o")
    case.check(backward, case.expect(), ("d_q", "d_k", "d_v"))


def test_a_bias_with_its_gradient_and_a_mask(case):
    bias, mask = noise(case.rng, HEADS, QUERIES, KEYS), case.rng.random((BATCH, 1, QUERIES, KEYS)) < 0.7
    response = case.call(bias=bias, mask=mask, return_d_bias=True)
    case.check(response, case.expect(mask, bias), ("o", "d_q", "d_k", "d_v", "d_bias"))


def test_dropout_by_seed_and_by_mask(case):
    drawn = case.call(dropout_probability=0.25, dropout_seed=7, dropout_offset=4, return_dropout_mask=True)
    kept = case.service.array(drawn.dropout_mask) > 0
    assert 0.7 < kept.mean() < 0.8
    want = case.expect(kept=kept / 0.75)
    case.check(drawn, want)
    case.check(case.call(dropout_mask=kept, dropout_probability=0.25), want)


def test_padded_ragged_and_paged_sequences(case):
    n_queries, n_keys = [24, 9], [13, 32]
    in_q, in_k = (np.arange(size) < np.array(n)[:, None] for size, n in ((QUERIES, n_queries), (KEYS, n_keys)))
    case.arrays["d_o"] *= in_q[:, None, :, None]
    want = case.expect(in_k[:, None, None])
    case.check(case.call(kv_lengths=n_keys), want)

    def pack(arrays):
        return {name: x.swapaxes(1, 2)[in_k if name[-1] in "kv" else in_q] for name, x in arrays.items() if x.ndim}

    ragged = case.call(pack(case.arrays), q_offsets=[0, 24, 33], kv_offsets=[0, 13, 45], return_stats=True)
    case.check(ragged, pack(want), ("o", "stats", "d_q", "d_k", "d_v"))

    def in_pages(name, table):
        pages = case.arrays[name].reshape(BATCH, KV_HEADS, 2, 16, DIM).swapaxes(1, 2).reshape(4, KV_HEADS, 16, DIM)
        return {name: pages[np.argsort(table.ravel())], f"{name}_pages": table}

    pools = in_pages("k", np.array([[2, 0], [3, 1]])) | in_pages("v", np.array([[1, 3], [0, 2]]))
    case.check(case.call(d_o=None, kv_lengths=n_keys, **pools), want, ["o"])


def test_fp8_takes_scales_and_gives_maxima(case):
    service, tensors = case.service, {}
    for name in "qkv":
        stored = torch.tensor(case.arrays[name] * 16).to(torch.float8_e4m3fn)
        case.arrays[name] = stored.double().numpy() / 16
        data = stored.view(torch.uint8).numpy().tobytes()
        tensors[name] = service.pb.Tensor(dtype="DTYPE_FP8_E4M3", shape=stored.shape, data=data)
    scales = {f"descale_{name}": 1 / 16 for name in "qkv"} | {"scale_s": 256, "descale_s": 1 / 256, "scale_o": 64}
    response = case.call(tensors, fp8=scales)
    o = torch.frombuffer(bytearray(response.o.data), dtype=torch.float8_e4m3fn).double().numpy() / 64
    want = case.expect()["o"]
    np.testing.assert_allclose(o, want.ravel(), atol=0.1, rtol=0.07, equal_nan=False)
    assert response.amax.o == pytest.approx(np.abs(want).max(), rel=0.1)


def zeros(*shape, dtype=float):
    return np.zeros(shape, dtype)


RAGGED = {"q": zeros(9, 2, 8), "k": zeros(9, 2, 8), "v": zeros(9, 2, 8), "d_o": None}
PAGED = {"d_o": None, "k_pages": zeros(2, 1, dtype=int), "kv_lengths": [1, 1]}
BAD_FIELDS = [
    ({"q": None}, "q is missing"),
    ({"q": zeros(2, 4, 0, DIM)}, "q has no elements"),
    ({"q": zeros(4, DIM)}, "q has 2 axes"),
    ({"q": zeros(3, 4, QUERIES, DIM)}, "q has 3 sequences, but k has 2"),
    ({"q": zeros(2, 4, QUERIES, 8)}, "heads of size 8"),
    ({"q": zeros(2, 3, QUERIES, DIM)}, "3 query heads cannot share 2"),
    ({"v": zeros(2, 2, 31, DIM)}, "axis 2 of v has size 31, and must have 32"),
    ({"v": zeros(2, 2, 32)}, "v has 3 axes"),
    ({"d_o": zeros(2, 4, QUERIES, 8)}, "axis 3 of d_o"),
    ({"o": zeros(2, 4, QUERIES, DIM)}, "o and stats go together"),
    ({"kv_lengths": [1]}, "1 kv_lengths for 2 sequences"),
    ({"q_lengths": [1, 25]}, "q_lengths has 25"),
    ({"q_offsets": [0, 1, 2]}, "q_offsets are for tensors of three axes"),
    (RAGGED | {"q_offsets": [0, 10]}, "must run from 0 to the tensor's 9 tokens"),
    (RAGGED | {"kv_offsets": [0, 99, 9]}, "kv_offsets must not fall"),
    (RAGGED | {"q_offsets": [0, 4, 9]}, "q has 2 sequences, but k has 1"),
    (RAGGED | {"kv_lengths": [9]}, "kv_lengths are for tensors of four axes"),
    (PAGED | {"k_pages": np.array([[0], [2]])}, "k_pages names page 2, and there are 2"),
    (PAGED | {"v_pages": np.array([[-1], [0]])}, "v_pages names page -1"),
    (PAGED | {"k_pages": zeros(1, 1, dtype=int)}, "axis 0 of k_pages"),
    (PAGED | {"kv_lengths": [1, 33]}, "kv_lengths has 33"),
    (PAGED | {"kv_lengths": []}, "k_pages needs kv_lengths"),
    ({"bias": zeros(QUERIES, 31)}, "the key axis of the bias"),
    ({"bias": zeros(1, 1, 1, 1, 1)}, "bias has 5 axes"),
    ({"mask": zeros(QUERIES, KEYS)}, "the dtype of mask must be DTYPE_BOOL"),
    ({"alibi": True, "alibi_slopes": {"dtype": 1, "shape": [1], "data": bytes(4)}}, "axis 0 of alibi_slopes"),
    ({"return_d_bias": True}, "return_d_bias needs"),
    ({"right_bound": 1}, "right_bound needs"),
    ({"scale": 0}, "scale must be above 0"),
    ({"scale": float("inf")}, "not finite"),
    ({"dropout_probability": float("nan")}, "dropout_probability"),
    ({"return_dropout_mask": True}, "return_dropout_mask needs"),
    ({"fp8": {"scale_o": 2}}, "no type is FP8"),
    ({"layout": 7}, "no such layout"),
    ({"out_dtype": "DTYPE_BOOL"}, "out_dtype"),
]


def test_what_does_not_fit_the_tensors_is_refused(case):
    for fields, cause in BAD_FIELDS:
        refusal("INVALID_ARGUMENT", cause, case.call, **fields)
    if not case.service.on_gpu:
        refusal("INVALID_ARGUMENT", "", case.call, backend="BACKEND_CUDNN")


def test_work_and_results_are_bounded(start):
    case = Case(Service(start("--max-body-bytes", 1 << 24)))
    long, short = dict.fromkeys("qkv", zeros(1 << 20, 1, 1)), dict.fromkeys("qkv", zeros(5000, 1, 1))
    refusal("RESOURCE_EXHAUSTED", "products", case.call, long)
    refusal(
        "RESOURCE_EXHAUSTED", "the results take", case.call, short, dropout_probability=0.5, return_dropout_mask=True
    )


def test_a_long_pass_does_not_hold_up_the_end(start):
    service = Service(start("--shutdown-timeout", 0.1, "--threads", 1))
    if service.on_gpu:
        pytest.skip("a GPU has no pass that is long enough")
    daemon, tensors = service.daemon, dict.fromkeys(("q", "k", "v", "d_o"), service.tensor(zeros(65000, 1, 1), "F32"))
    before = cpu_seconds(daemon)
    call = service.stub.Sdpa.future(service.pb.SdpaRequest(**tensors))
    wait_until(lambda: cpu_seconds(daemon) > before + 0.5, "the pass to begin", 60)
    daemon.process.terminate()
    assert call.exception().code().name == "UNAVAILABLE"
    assert daemon.process.wait(5) == 0


def test_unread_replies_to_small_calls_stay_within_the_limit_on_bytes(start):
    service = Service(start("--max-body-bytes", 1 << 20, "--max-bytes-in-flight", 7 << 20))
    shapes = {"q": (4096, 1, 16), "k": (2, 1, 16), "v": (2, 1, 256)}  # 2 MiB of results
    request = service.pb.SdpaRequest(**{name: service.tensor(zeros(*shape), "F16") for name, shape in shapes.items()})
    with Http2(service.daemon, window=0) as connection:
        frame = grpc_frame(request)
        streams = [connection.call("/paged.v1.Attention/Sdpa", frame[:-1], end=False) for _ in range(12)]
        connection.ping()
        connection.send(b"".join(DataFrame(stream, frame[-1:], flags=["END_STREAM"]).serialize() for stream in streams))
        connection.until(lambda: all(connection.replies[stream].headers for stream in streams))
        held = [stream for stream in streams if "grpc-status" not in connection.replies[stream].headers]
        assert 1 <= len(held) <= 4
        for stream in held:
            connection.grant(stream, MAX_WINDOW)
        statuses = [connection.wait(stream).headers["grpc-status"] for stream in streams]
    assert statuses == ["0" if stream in held else "8" for stream in streams]
    assert len(service.stub.Sdpa(request, **service.how).o.data) == 2 << 20
