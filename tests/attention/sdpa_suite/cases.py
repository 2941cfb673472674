"""What the suite computes: each feature alone, and seeded combinations."""

import random
from dataclasses import dataclass, fields, replace

FP8 = ("e4m3", "e5m2")


@dataclass(frozen=True)
class Case:
    backward: bool = False
    type: str = "bf16"
    kv_type: str = ""
    out_type: str = ""
    bias_type: str = ""
    compute_type: str = ""
    batch: int = 2
    q_heads: int = 4
    kv_heads: int = 4
    q_len: int = 128
    kv_len: int = 128
    qk_dim: int = 64
    v_dim: int = 64
    layout: str = "bhsd"
    strides: str = ""  # "gaps": every tensor has its own order of axes, and room to spare; "any": the dim axis too
    scale: float = 0
    device_scale: bool = False
    causal: bool = False
    bottom_right: bool = False
    left_bound: int = 0
    right_bound: int = 0
    alibi: str = ""  # "paper" or "given"
    bias: str = ""  # this and the next two: a letter for each full axis of "bhqk", and 1 for each broadcast one
    mask: str = ""
    dropout_mask: str = ""
    bias_gradient: bool = False
    hidden_rows: bool = False  # the mask, or else the bias, hides whole rows
    philox: float = 0
    dump: bool = False
    inverse_scale: bool = False
    padded: bool = False
    empty: bool = False  # one sequence has no queries, and another no keys
    ragged: str = ""  # "q", "kv" or "q kv"; with `padded`, there is room between the sequences
    max_totals: bool = False
    page_tokens: int = 0
    v_table: bool = False
    stats: bool = False
    deterministic: bool = False
    invariant: bool = False
    dynamic_shapes: bool = False
    sm_limit: int = 0
    spread: float = 1  # of Q
    seed: int = 0

    def __str__(self):
        changed = [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default]
        return " ".join(name if value is True else f"{name}={value}" for name, value in changed)

    def series(self):
        """Dynamic shapes are proved on several, since a shared kernel may suit only the first."""
        steps = [(0, 0, 0), (1, 64, 64), (-1, 3, 131), (2, 0, 0), (0, 0, 0)] if self.dynamic_shapes else [(0, 0, 0)]
        for batch, q, kv in steps:
            q_len = self.q_len + (0 if self.q_len == 1 else q)
            kv_len = q_len if self.layout == "packed" else self.kv_len + kv
            yield replace(self, batch=max(self.batch + batch, 1), q_len=q_len, kv_len=kv_len)


GQA = {"q_heads": 6, "kv_heads": 2}
CORNER = {"causal": True, "bottom_right": True, "q_len": 70, "kv_len": 200}
RAGGED = {"ragged": "q kv", "layout": "bshd", "batch": 3}
PAGED = {"page_tokens": 16, "padded": True, "batch": 3, "kv_len": 256, **GQA}
ONE_QUERY = {"q_len": 1, "kv_len": 300, "stats": True, **GQA}
SLOPED = {**CORNER, "alibi": "paper", "stats": True}
E4M3 = {"type": "e4m3", "qk_dim": 128, "v_dim": 128, "q_len": 256, "kv_len": 256}

# The feature, its passes, and its cases. A capital says that cuDNN on Hopper is known to do the first case, and so may
# not refuse it.
FEATURES = [
    ("bf16", "FB", {}),
    ("f16", "FB", {"type": "f16", "spread": 4}),
    ("f32", "fb", {"type": "f32"}),
    ("Mixed types", "fb", {"type": "f32", "kv_type": "bf16"}, {"out_type": "f32"}),
    ("f32 compute type", "F", {"compute_type": "f32"}),
    ("GQA and MQA", "FB", GQA, {"kv_heads": 1}),
    ("Any lengths", "FB", {"q_len": 77, "kv_len": 203}, {"q_len": 1, "kv_len": 2500, **GQA}),
    ("Head sizes to 256", "FB", {"qk_dim": 128, "v_dim": 128}, {"qk_dim": 256, "v_dim": 256}),
    ("Odd head sizes", "fb", {"qk_dim": 21, "v_dim": 7}),
    ("QK and V head sizes differ", "FB", {"qk_dim": 128}, {"qk_dim": 192, "v_dim": 128}),
    ("BSHD", "FB", {"layout": "bshd"}),
    ("Packed QKV", "FB", {"layout": "packed", **GQA}),
    ("Strides", "FB", {"strides": "gaps", "stats": True}),
    ("Strides within a head", "fb", {"strides": "any"}),
    ("Padding", "FB", {"padded": True, "batch": 3}),
    ("Empty sequences", "FB", {"padded": True, "empty": True, "batch": 4, "stats": True}),
    ("Ragged", "FB", {**RAGGED, "padded": True, "causal": True}, {**RAGGED, **GQA, "stats": True}),
    ("Only Q, or only K and V, ragged", "FB", {"ragged": "q"}, {"ragged": "kv"}),
    ("Ragged with maximum totals", "B", {**RAGGED, "padded": True, "max_totals": True}),
    ("Constant scale", "FB", {"scale": 0.2}),
    ("Negative scale", "f", {"scale": -0.2, "padded": True}),
    ("Device scale", "FB", {"scale": 0.2, "device_scale": True}),
    ("Bias", "FB", {"bias": "1hqk"}, {"bias": "bhqk"}),
    ("Bias broadcast over rows", "FB", {"bias": "b11k"}),
    ("dBias", "B", {"bias": "1hqk", "bias_gradient": True},
     {"bias": "bhqk", "bias_type": "f32", "bias_gradient": True, "kv_len": 203, "causal": True, "padded": True}),
    ("dBias summed over heads or rows", "B", *({"bias": b, "bias_gradient": True} for b in ("11qk", "b11k"))),
    ("Boolean mask", "FB", {"mask": "b1qk"}, {"mask": "b11k"}),
    ("Fully masked rows", "FB", {"mask": "bhqk", "hidden_rows": True, "stats": True}, {**CORNER, "q_len": 260},
     {"bias": "bhqk", "hidden_rows": True}),
    ("ALiBi", "FB", {"alibi": "paper", "causal": True, "q_heads": 6, "kv_heads": 6}, {**SLOPED, "padded": True},
     {**SLOPED, **ONE_QUERY}),
    ("ALiBi with own slopes, or not causal", "FB", {"alibi": "given", "causal": True}, {"alibi": "paper"}),
    ("ALiBi bottom-right, not causal", "f", {**SLOPED, "causal": False}),
    ("Causal, top-left", "FB", {"causal": True, "kv_len": 200}),
    ("Causal, bottom-right", "FB", {**CORNER, "q_len": 64, "kv_len": 192}, {**CORNER, "padded": True}),
    ("Bands, top-left", "FB", {"causal": True, "left_bound": 33}, {"causal": True, "left_bound": 1, "right_bound": 9}),
    ("Bands, bottom-right", "FB", {**CORNER, "left_bound": 50}, {**CORNER, "right_bound": 5}),
    ("Philox dropout", "FB", {"philox": 0.25}),
    ("Dropout dump", "FB", {"philox": 0.1, "dump": True, "causal": True}),
    ("Given dropout mask", "FB", {"dropout_mask": "bhqk"}, {"dropout_mask": "1hqk", "inverse_scale": True}),
    ("Dropout for one query", "f", {**ONE_QUERY, "philox": 0.25}),
    ("Pages", "F", {**PAGED, "q_len": 1}, {**PAGED, **CORNER, "page_tokens": 64, "layout": "bshd"}),
    ("Separate K and V tables", "F", {**PAGED, "v_table": True}),
    ("Pages with ragged queries", "F", {**PAGED, **CORNER, "ragged": "q", "kv_len": 256},
     {**PAGED, **ONE_QUERY, "ragged": "q"}, {**PAGED, **SLOPED, "ragged": "q", "left_bound": 20}),
    ("FP8 pages under 16-bit queries", "f", {**PAGED, "kv_type": "e4m3", "q_len": 1}),
    ("Statistics", "F", {"stats": True, "causal": True}),
    ("Deterministic", "B", {"deterministic": True, "kv_len": 512}),
    ("Invariant", "f", {"invariant": True, **CORNER},
     {"invariant": True, **PAGED, **CORNER, "type": "f32", "kv_type": "bf16", "kv_len": 1300, "left_bound": 1100},
     {"invariant": True, **CORNER, "type": "f32", "qk_dim": 21, "strides": "any", "alibi": "paper"}),
    ("FP8 E4M3", "FB", {**E4M3, "stats": True}, {**E4M3, "causal": True}),
    ("FP8 E5M2", "FB", {**E4M3, "type": "e5m2"}),
    ("FP8 packed QKV, 2 x 2 x 512 x 128", "FB",
     {**E4M3, "layout": "packed", "q_heads": 2, "kv_heads": 2, "q_len": 512, "kv_len": 512, "causal": True}),
    ("FP8 GQA, 12 and 4 heads", "FB", {**E4M3, "q_heads": 12, "kv_heads": 4, "causal": True}),
    ("FP8 with padding or bands", "FB", {**E4M3, "padded": True, "causal": True, "left_bound": 100}),
    ("FP8 with any lengths, or ragged", "Fb", {**E4M3, **CORNER}, {**E4M3, **RAGGED, "q_len": 64, "kv_len": 64}),
    ("FP8 with bias, ALiBi or dropout", "f", {**E4M3, "bias": "1hqk"}, {**E4M3, "alibi": "paper", "causal": True},
     {**E4M3, "philox": 0.25}),
    ("FP8 with 16-bit results", "fb", {**E4M3, "out_type": "bf16"}),
    ("Dynamic shapes", "FB", {"dynamic_shapes": True, "causal": True}),
    ("Dynamic shapes, ragged or paged", "f", {**PAGED, "q_len": 1, "dynamic_shapes": True},
     {**RAGGED, "padded": True, "dynamic_shapes": True}),
    ("SM or thread limit", "FB", {"sm_limit": 20}),
    ("A limit of one SM or thread", "f", {"sm_limit": 1}),
]  # fmt: skip


def draw_shape(rng, wild):
    kv_heads = rng.choice([1, 2, 3])
    qk_dim = rng.choice([1, 5, 16, 24, 33, 64, 80] if wild else [32, 64, 128])
    lengths = [1, 2, 3, 15, 17, 33, 64, 65, 130, 290] if wild else [64, 100, 128, 192]
    q_len = rng.choice(lengths)
    return {
        "batch": rng.choice([1, 2, 3]),
        "kv_heads": kv_heads,
        "q_heads": kv_heads * rng.choice([1, 1, 2, 3]),
        "q_len": q_len,
        "kv_len": rng.choice([q_len, rng.choice(lengths), rng.choice(lengths), 1100 if q_len < 4 else q_len]),
        "qk_dim": qk_dim,
        "v_dim": rng.choice([qk_dim, qk_dim, rng.choice([3, 16, 48, 72]) if wild else 64]),
    }


def draw(seed):
    """Even seeds keep to what GPUs tend to support, so that they are not left with refusals alone."""
    rng, wild = random.Random(seed), seed % 2 == 1

    def maybe(chance, *values, tame=True):
        wanted = rng.random() < chance * (1 if wild else 0.6 * tame)
        return rng.choice(values) if wanted else type(values[0])()

    def grid(chance, tame=True):
        shapes = ["".join(rng.choice([axis, axis, "1"]) for axis in "bhqk")] if wild else ["bhqk", "1hqk"]
        return maybe(chance, *shapes, tame=tame)

    c = {"seed": seed, "backward": rng.random() < 0.5, **draw_shape(rng, wild)}
    c["type"] = rng.choice(["f32", "f32", "f16", "bf16", "bf16", *FP8] if wild else ["f16", "bf16"])
    c["page_tokens"] = 0 if c["backward"] else maybe(0.4, 1, 4, 16, 64)
    c["ragged"] = maybe(0.35, "q") if c["page_tokens"] else maybe(0.35, "q kv", *(["q", "kv"] * wild))
    c["padded"] = bool(c["page_tokens"]) or maybe(0.4, True)
    packable = c["q_len"] == c["kv_len"] and not c["page_tokens"] and c["ragged"] in ("", "q kv")
    c["layout"] = rng.choice(["bhsd", "bshd", *(["packed"] * packable)])
    if c["layout"] != "packed":
        c["strides"] = maybe(0.3, "gaps", *(["any"] * wild))
        c["kv_type"] = maybe(0.2, "f16", "bf16", *FP8, tame=False) if c["type"] not in FP8 else ""
    c["out_type"] = maybe(0.15, "f32", "bf16", tame=False)
    c["scale"], c["device_scale"] = maybe(0.3, 0.05, 0.15), maybe(0.2, True)
    c["causal"], c["bottom_right"] = rng.random() < 0.6, maybe(0.5, True)
    c["left_bound"], c["right_bound"] = maybe(0.3, 1, 7, 64, 100), maybe(0.3, 1, 20) * c["causal"]
    c["alibi"] = maybe(0.2, "paper", "given")
    c["bias"], c["mask"] = grid(0.35), grid(0.25, tame=False)
    c["bias_type"] = maybe(0.3, "f32", "f16", tame=False) if c["bias"] else ""
    c["bias_gradient"] = bool(c["bias"]) and c["backward"] and rng.random() < 0.7
    c["hidden_rows"] = bool(c["bias"] or c["mask"]) and maybe(0.3, True)
    c["philox"] = maybe(0.2, 0.1, 0.5)
    c["dump"] = bool(c["philox"]) and maybe(0.5, True)
    c["dropout_mask"] = "" if c["philox"] else grid(0.15)
    c["inverse_scale"] = bool(c["dropout_mask"]) and maybe(0.5, True)
    c["empty"] = bool(c["padded"] or c["ragged"]) and maybe(0.25, True)
    c["max_totals"] = bool(c["ragged"]) and maybe(0.6, True)
    c["v_table"] = bool(c["page_tokens"]) and maybe(0.5, True)
    c["stats"], c["sm_limit"] = maybe(0.6, True), maybe(0.15, 1, 2, tame=False)
    c["deterministic"] = c["backward"] and maybe(0.3, True)
    c["invariant"] = not c["backward"] and maybe(0.15, True, tame=False)
    return Case(**c)
