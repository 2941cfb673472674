"""Tensors in a device's memory, between guard bands. Bytes of 0xff are NaN in every type."""

import torch

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
GUARD_BYTES = 1024
SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Buffer:
    """`before` is what a run starts from, and `after` what it left."""

    def __init__(self, n_bytes, device):
        size = 2 * GUARD_BYTES + -(-n_bytes // 256) * 256
        self.before = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.writable = torch.zeros(size, dtype=torch.uint8)
        spare = torch.empty(size + 256, dtype=torch.uint8, device=device)
        self.live = spare[-spare.data_ptr() % 256 :][:size]
        self.after = None

    def reset(self):
        self.live.copy_(self.before)

    def fetch(self):
        """Returns the offsets of the bytes that changed and should not have."""
        self.after = self.live.to("cpu", copy=True)
        return ((self.after != self.before) & (self.writable == 0)).nonzero().flatten() - GUARD_BYTES


class Placed:
    """A strided tensor in a buffer."""

    def __init__(self, buffer, dtype, shape, strides, first=0):
        self.buffer, self.dtype, self.shape, self.strides = buffer, dtype, tuple(shape), tuple(strides)
        self.first = GUARD_BYTES // dtype.itemsize + first
        self.pointer = buffer.live.data_ptr() + self.first * dtype.itemsize

    @classmethod
    def alone(cls, device, dtype, shape, strides=None):
        strides = strides or torch.empty(shape, device="meta").stride()
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(Buffer(count * dtype.itemsize, device), dtype, shape, strides)

    def _within(self, data):
        return data.view(SAME_SIZE[self.dtype.itemsize]).as_strided(self.shape, self.strides, self.first)

    def write(self, values):
        self._within(self.buffer.before).copy_(values.to(self.dtype).view(SAME_SIZE[self.dtype.itemsize]))

    def allow_writes(self):
        self._within(self.buffer.writable).bitwise_not_()

    def read(self):
        return self._within(self.buffer.after).contiguous().view(self.dtype).double()


def workspace(n_bytes, device):
    placed = Placed.alone(device, torch.uint8, (max(n_bytes, 1),))
    if n_bytes:
        placed.allow_writes()
    placed.buffer.reset()
    return placed
