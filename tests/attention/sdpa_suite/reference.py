"""A case's values, and its right results: from the definition in float64, and from PyTorch's SDPA."""

import math
import random

import torch

from .cases import FP8
from .memory import DTYPES

GIVEN_DROPOUT_SCALE = 1.25
GRADIENTS = {"d_q": "q", "d_k": "k", "d_v": "v", "d_bias": "bias"}


def paper_slopes(n_heads):
    whole = 2 ** int(math.log2(n_heads))
    extra = [2 ** (-4 * (2 * i + 1) / whole) for i in range(n_heads - whole)]
    return torch.tensor([2 ** (-8 * (i + 1) / whole) for i in range(whole)] + extra)


def scale_for(values, type):
    """Brings values well inside FP8's range. It is no power of two, and differs from tensor to tensor."""
    largest = values.abs().max().item()
    return torch.tensor(200 / max(largest, 1e-2)).item() if type in FP8 else 1.0


def rounded(values, type, scale=1.0):
    return (values * scale).to(DTYPES[type]).double() / scale


class Values:
    """Tensors are float64 [batch][head][token][dim], and hold only what their type can."""

    def __init__(self, case):
        c = self.case = case
        self.generator, rng = torch.Generator().manual_seed(c.seed), random.Random(c.seed)
        kv_type, out_type = c.kv_type or c.type, c.out_type or c.type
        self.types = {"q": c.type, "k": kv_type, "v": kv_type, "stats": "f32"}
        self.types |= dict.fromkeys(["o", "d_o", "d_q", "d_k", "d_v"], out_type)
        self.types |= dict.fromkeys(["bias", "d_bias"], c.bias_type or ("f32" if c.type in FP8 else c.type))
        self.inputs, self.scales, self.cancelled = {}, {}, {}
        self.draw("q", (c.batch, c.q_heads, c.q_len, c.qk_dim), c.spread)
        self.draw("k", (c.batch, c.kv_heads, c.kv_len, c.qk_dim))
        self.draw("v", (c.batch, c.kv_heads, c.kv_len, c.v_dim))
        self.draw("d_o", (c.batch, c.q_heads, c.q_len, c.v_dim))
        self.q_lengths = self.draw_lengths(rng, c.q_len, "q", 0)
        same = c.layout == "packed" and c.ragged
        self.kv_lengths = self.q_lengths if same else self.draw_lengths(rng, c.kv_len, "kv", -1)
        self.scale = c.scale or c.qk_dim**-0.5
        self.slopes = paper_slopes(c.q_heads) if c.alibi == "paper" else self.uniform((c.q_heads,)) / 4
        self.draw_grids()

    def uniform(self, shape):
        return torch.rand(shape, generator=self.generator)

    def draw(self, name, shape, spread=1):
        values = torch.randn(shape, generator=self.generator).double() * spread
        self.scales[name] = scale_for(values, self.types[name])
        self.inputs[name] = rounded(values, self.types[name], self.scales[name])

    def draw_lengths(self, rng, longest, side, empty_one):
        c = self.case
        if not c.padded and side not in c.ragged.split():
            return [longest] * c.batch
        lengths = [rng.randint(1, longest) for _ in range(c.batch)]
        lengths[c.batch // 2] = longest
        if c.empty and c.batch > 1:
            lengths[empty_one] = 0
        return lengths

    def grid_shape(self, axes):
        c = self.case
        return [1 if a == "1" else n for a, n in zip(axes, (c.batch, c.q_heads, c.q_len, c.kv_len), strict=True)]

    def draw_grids(self):
        c = self.case
        self.mask = self.uniform(self.grid_shape(c.mask)) < 0.7 if c.mask else None
        self.kept = self.uniform(self.grid_shape(c.dropout_mask)) < 0.8 if c.dropout_mask else None
        if c.bias:
            self.draw("bias", self.grid_shape(c.bias))
        if c.hidden_rows and c.mask:
            self.mask[:, :, 1::3] = False
        elif c.hidden_rows:
            self.inputs["bias"][:, :, 1::3] = -math.inf
            self.inputs["bias"][..., 2::5] = -math.inf

    def geometry(self):
        """Which keys each query sees, and how far they lie right of its diagonal."""
        c = self.case
        q_lengths, kv_lengths = (torch.tensor(x).view(-1, 1, 1, 1) for x in (self.q_lengths, self.kv_lengths))
        query, key = torch.arange(c.q_len).view(-1, 1), torch.arange(c.kv_len)
        distance = key - query - (kv_lengths - q_lengths) * c.bottom_right
        visible = (query < q_lengths) & (key < kv_lengths)
        if c.causal:
            visible = visible & (distance <= c.right_bound)
        if c.left_bound:
            visible = visible & (distance > -c.left_bound)
        if c.mask:
            visible = visible & self.mask
        if c.bias:
            visible = visible & self.inputs["bias"].isfinite()
        return visible.expand(c.batch, c.q_heads, c.q_len, c.kv_len), distance

    def addend(self, leaves):
        """All that joins the scaled scores."""
        visible, distance = self.geometry()
        total = torch.zeros(visible.shape, dtype=leaves["q"].dtype) + leaves.get("bias", 0)
        if self.case.alibi:
            total = total - self.slopes.to(total.dtype).view(-1, 1, 1) * distance.abs()
        return total.masked_fill(~visible, -math.inf)

    def leaves(self, dtype):
        return {name: x.to(dtype, copy=True).requires_grad_(self.case.backward) for name, x in self.inputs.items()}

    def gradients(self, out, leaves):
        (out * leaves["d_o"].detach()).sum().backward()  # passing dO instead costs an import of a second
        return {name: leaves[of].grad.double() for name, of in GRADIENTS.items() if of in leaves}

    def by_definition(self):
        """Philox's mask must be in `kept` by now."""
        c, leaves = self.case, self.leaves(torch.float64)
        k, v = (leaves[name].repeat_interleave(c.q_heads // c.kv_heads, 1) for name in "kv")
        products = leaves["q"] @ k.mT
        scores = products * self.scale + self.addend(leaves)
        blind = scores.isneginf().all(-1, keepdim=True)
        weights = probabilities = scores.masked_fill(blind, 0).softmax(-1) * ~blind
        if self.kept is not None:
            weights = weights * self.kept * (1 / (1 - c.philox) if c.philox else GIVEN_DROPOUT_SCALE)
        out = weights @ v
        results = {"o": out.detach(), "stats": scores.detach().logsumexp(-1, True), "s": probabilities.detach()}
        if c.backward:
            products.retain_grad()
            results |= self.gradients(out, leaves) | {"d_p": products.grad}
            self.cancelled = self.cancelled_terms(results, k.detach())
        return results

    def cancelled_terms(self, results, k):
        """The scores' gradient is a difference, from which each query's sum of dO * O is taken. Where little is left,
        as with a single key, the error is still that of rounding this sum. These are its sizes in each gradient."""
        taken = results["s"] * (self.inputs["d_o"] * results["o"]).norm(dim=-1, keepdim=True)
        sizes = {"d_q": taken @ k * self.scale, "d_k": taken.mT @ self.inputs["q"] * self.scale}
        sizes["d_p"] = taken * self.scale
        if self.case.bias:
            by_row = taken.sum_to_size(*taken.shape[:3], self.inputs["bias"].shape[3])
            sizes["d_bias"] = by_row.square().sum_to_size(self.inputs["bias"].shape).sqrt()
        return sizes

    def by_pytorch(self):
        """PyTorch takes no dropout mask. Where it has a mask of its own, that is used."""
        c, leaves = self.case, self.leaves(torch.float32)
        if self.kept is not None:
            return None
        plain = not any([c.bias, c.mask, c.alibi, c.padded, c.ragged, c.bottom_right, c.left_bound, c.right_bound])
        masking = {"is_causal": c.causal} if plain else {"attn_mask": self.addend(leaves)}
        out = torch.nn.functional.scaled_dot_product_attention(
            leaves["q"], leaves["k"], leaves["v"], scale=c.scale or None, enable_gqa=True, **masking
        )
        return {"o": out.detach().double()} | (self.gradients(out, leaves) if c.backward else {})
