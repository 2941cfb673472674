"""A case as the library takes it: a description, and arguments laid out as the header says."""

import itertools
import math
import random

import torch

from support import sdpa

from .cases import FP8
from .memory import DTYPES, Buffer, Placed
from .reference import GIVEN_DROPOUT_SCALE, scale_for

BATCH, HEAD, TOKEN, DIM = range(4)
SCALE_S = 160.0
SEED, OFFSET = 0x1234_5678_9ABC, 1 << 33


def short(name):
    """As the names of strides and FP8's factors spell a tensor."""
    return name.replace("_", "")


def describe(c):
    """All but what depends on where the tensors lie. Defaults are left to the library."""
    return sdpa.Desc(
        pass_=c.backward,
        layout=sdpa.LAYOUTS[c.layout],
        kv_heads=c.kv_heads * (c.kv_heads != c.q_heads),
        kv_len=c.kv_len * (c.kv_len != c.q_len),
        v_dim=c.v_dim * (c.v_dim != c.qk_dim),
        scale=0 if c.device_scale else c.scale,
        alignment=c.bottom_right,
        dropout=sdpa.DROPOUTS["philox" if c.philox else "given" if c.dropout_mask else ""],
        dropout_probability=c.philox,
        dump_dropout=c.dump,
        alibi=bool(c.alibi),
        ragged_q="q" in c.ragged.split(),
        ragged_kv="kv" in c.ragged.split(),
        stats=c.stats and not c.backward,
        **{name: sdpa.TYPES[getattr(c, name)] for name in ("type", "kv_type", "out_type", "bias_type", "compute_type")},
        **{name: getattr(c, name) for name in ("batch", "q_heads", "q_len", "qk_dim", "page_tokens", "sm_limit")},
        **{name: getattr(c, name) for name in ("causal", "left_bound", "right_bound", "padded", "device_scale")},
        **{name: getattr(c, name) for name in ("bias_gradient", "deterministic", "invariant", "dynamic_shapes")},
    )


def strides_in_order(shape, order, spare=0):
    strides, step = [0] * 4, 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis] + spare
    return strides


class Problem:
    """`want` is needed for the backward pass's inputs and for FP8's scales."""

    def __init__(self, values, want, device):
        c = self.case = values.case
        self.values, self.want, self.device, self.rng = values, want, device, random.Random(c.seed)
        self.desc, self.args, self.placed, self.outputs = describe(c), sdpa.Args(), {}, []
        self.scales = values.scales | {name: scale_for(x, values.types.get(name)) for name, x in want.items()}
        self.offsets, self.tables = {}, {}
        self.peer = None  # PyTorch's results, where it has any
        self.add_sequences()
        self.add_tensors(["q", "k", "v"], values.inputs)
        if c.backward:
            self.add_tensors(["o", "stats"], want)
            self.add_tensors(["d_o"], values.inputs)
            self.add_tensors(["d_q", "d_k", "d_v"], None)
        else:
            self.add_tensors(["o", "stats"] if c.stats else ["o"], None)
        self.add_score_options()
        self.add_dropout()
        self.add_fp8_factors()
        self.reset()

    def add(self, name, placed, content):
        """Without content, it is an output."""
        self.placed[name] = placed
        setattr(self.args, name, placed.pointer)
        if content is None:
            placed.allow_writes()
            self.outputs.append(name)
        else:
            placed.write(content)

    def add_array(self, name, content, dtype=torch.float32):
        content = torch.as_tensor(content, dtype=dtype).reshape(-1)
        self.add(name, Placed.alone(self.device, dtype, content.shape), content)

    def add_sequences(self):
        c = self.case
        for side, lengths in (("q", self.values.q_lengths), ("kv", self.values.kv_lengths)):
            if c.padded:
                self.add_array(f"{side}_lengths", lengths, torch.int32)
            if side in c.ragged.split():
                longest = c.q_len if side == "q" else c.kv_len
                rooms = [min(n + 5 * c.padded, longest) for n in lengths]
                self.offsets[side] = [0, *itertools.accumulate(rooms)]
                self.add_array(f"{side}_offsets", self.offsets[side], torch.int32)
                setattr(self.desc, f"max_total_{side}", self.offsets[side][-1] * c.max_totals)
        if c.page_tokens:
            width = -(-c.kv_len // c.page_tokens) + 2 * c.v_table
            self.desc.n_pages, self.desc.table_stride = c.batch * width + 3, width * c.v_table
            for name in "kv" if c.v_table else "k":
                table = torch.tensor(self.rng.sample(range(self.desc.n_pages), c.batch * width)).view(c.batch, width)
                self.tables[name] = self.tables["v"] = table
                self.add_array(f"{name}_pages", table, torch.int32)

    @staticmethod
    def side_of(name):
        return "kv" if name[-1] in "kv" else "q"

    def logical_shape(self, name):
        c = self.case
        dim = 1 if name == "stats" else c.qk_dim if name[-1] in "qk" else c.v_dim
        return [c.batch, c.q_heads, c.q_len, dim] if self.side_of(name) == "q" else [c.batch, c.kv_heads, c.kv_len, dim]

    def stored_shape(self, name):
        batch, heads, tokens, dim = self.logical_shape(name)
        if name in self.tables:
            batch, tokens = self.desc.n_pages, self.case.page_tokens
        elif offsets := self.offsets.get(self.side_of(name)):
            batch, tokens = 1, max(offsets[-1], 1)
        return [batch, heads, tokens, dim]

    def rows(self, name):
        """For each token of each sequence: its batch and token index, first logically and then as stored."""
        side = self.side_of(name)
        lengths = torch.tensor(self.values.q_lengths if side == "q" else self.values.kv_lengths)
        batch, token = (torch.arange(self.logical_shape(name)[TOKEN]) < lengths[:, None]).nonzero().T
        if name in self.tables:
            size = self.case.page_tokens
            return batch, token, self.tables[name][batch, token // size], token % size
        if side in self.offsets:
            return batch, token, batch * 0, torch.tensor(self.offsets[side])[batch] + token
        return batch, token, batch, token

    def place(self, name):
        c, shape, ragged = self.case, self.stored_shape(name), self.side_of(name) in self.offsets
        by_head = not ragged and (c.layout == "bhsd" or name == "stats")
        strides = strides_in_order(shape, [BATCH, HEAD, TOKEN, DIM] if by_head else [BATCH, TOKEN, HEAD, DIM])
        if c.strides:
            order = self.rng.sample(range(4), 4) if c.strides == "any" else [*self.rng.sample(range(3), 3), DIM]
            if ragged and c.strides == "gaps":
                order = [BATCH, TOKEN, HEAD, DIM]
            if name != "stats" or c.strides == "any":
                strides = strides_in_order(shape, order, 3 if c.strides == "any" else 16)
            setattr(self.desc, f"{short(name)}_strides", sdpa.Strides(*strides))
        return Placed.alone(self.device, DTYPES[self.values.types[name]], shape, strides)

    def place_packed(self, names):
        shapes, dtype = [self.stored_shape(name) for name in names], DTYPES[self.values.types[names[0]]]
        *firsts, width = [0, *itertools.accumulate(shape[HEAD] * shape[DIM] for shape in shapes)]
        batch, _, tokens, _ = shapes[0]
        buffer = Buffer(batch * tokens * width * dtype.itemsize, self.device)
        return [
            Placed(buffer, dtype, shape, [tokens * width, shape[DIM], width, 1], first)
            for shape, first in zip(shapes, firsts, strict=True)
        ]

    def add_tensors(self, names, contents):
        packed = self.case.layout == "packed" and len(names) == 3
        for name, placed in zip(names, self.place_packed(names) if packed else map(self.place, names), strict=True):
            self.add(name, placed, contents and self.stored(name, contents[name] * self.scales[name]))

    def stored(self, name, logical):
        """A GPU may read the room that no sequence uses, and the CPU may not."""
        stored = torch.full(self.stored_shape(name), math.nan if self.device == "cpu" else 24.0, dtype=torch.float64)
        batch, token, stored_batch, stored_token = self.rows(name)
        stored[stored_batch, :, stored_token] = logical[batch, :, token]
        return stored

    def add_grid(self, name, content, dtype):
        shape = list(content.shape)
        order = {"": None, "gaps": [1, 0, 2, 3], "any": [3, 1, 0, 2]}[self.case.strides]
        strides = order and strides_in_order(shape, order, 16)
        setattr(self.desc, name, sdpa.Grid(tuple(shape), tuple(strides or [0] * 4)))
        self.add(name, Placed.alone(self.device, dtype, shape, strides), content)

    def add_score_options(self):
        c, values = self.case, self.values
        if c.device_scale:
            self.add_array("scale", values.scale)
        if c.alibi == "given":
            self.add_array("alibi_slopes", values.slopes)
        if c.mask:
            self.add_grid("mask", values.mask * 3, torch.uint8)
        if c.bias:
            self.add_grid("bias", values.inputs["bias"], DTYPES[values.types["bias"]])
        if c.bias_gradient:
            bias = self.placed["bias"]
            self.add("d_bias", Placed.alone(self.device, bias.dtype, bias.shape, bias.strides), None)

    def add_dropout(self):
        c = self.case
        if c.philox:
            self.add_array("seed", SEED + c.seed, torch.int64)
            self.add_array("offset", OFFSET, torch.int64)
        if c.dump:
            self.add("dropout_dump", Placed.alone(self.device, torch.float32, self.values.grid_shape("bhqk")), None)
        if c.dropout_mask:
            self.add_grid("dropout_mask", self.values.kept * 3, torch.uint8)
            self.add_array("dropout_scale", GIVEN_DROPOUT_SCALE)
        if c.inverse_scale and c.backward:
            self.add_array("dropout_scale_inverse", 1 / GIVEN_DROPOUT_SCALE)

    def add_fp8_factors(self):
        c = self.case
        for name in [name for name in self.placed if self.values.types.get(name) in FP8]:
            if name in self.outputs:
                self.add_array(f"scale_{short(name)}", self.scales[name])
            else:
                self.add_array(f"descale_{short(name)}", 1 / self.scales[name])
        if c.type not in FP8:
            return
        between = {"s": SCALE_S} | ({"dp": scale_for(self.want["d_p"], c.type)} if c.backward else {})
        for name, scale in between.items():
            self.add_array(f"scale_{name}", scale)
            self.add_array(f"descale_{name}", 1 / scale)
        for name in ("dq", "dk", "dv", "dp") if c.backward else ("s", "o"):
            self.add(f"amax_{name}", Placed.alone(self.device, torch.float32, (1,)), None)

    def reset(self):
        for placed in self.placed.values():
            placed.buffer.reset()

    def results(self):
        """The outputs' true values, in their logical shapes. Fails if anything else was written."""
        for name, placed in self.placed.items():
            strays = placed.buffer.fetch()
            assert not len(strays), f"{len(strays)} stray bytes written around {name}, from offset {strays[0]}"
        return {name: self.logical(name) for name in self.outputs}

    def logical(self, name):
        stored = self.placed[name].read() / self.scales.get(name, 1)
        if name not in ("o", "stats", "d_q", "d_k", "d_v"):
            return stored
        if name != "stats" and self.side_of(name) not in self.offsets:
            return stored
        logical = torch.full(self.logical_shape(name), -math.inf if name == "stats" else 0, dtype=torch.float64)
        batch, token, stored_batch, stored_token = self.rows(name)
        logical[batch, :, token] = stored[stored_batch, :, stored_token]
        return logical
