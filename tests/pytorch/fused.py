"""A fused call's tensors, and what the NumPy oracle expects of them."""

import numpy as np
import torch

from conformance import oracle

TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


def to_numpy(tensor):
    name = TYPES.get(tensor.dtype, "float8_e4m3")
    return tensor.cpu().flatten().view(torch.uint8).numpy().view(oracle.DTYPES[name])


def assert_same_bits(tensor, expected):
    np.testing.assert_array_equal(
        oracle.bits(to_numpy(tensor)).ravel(), oracle.bits(expected).ravel()
    )


class Case:
    """Every rank draws the same values, so each knows the others' inputs."""

    def __init__(self, rank, size, shape, device, dtype=torch.bfloat16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(size, *shape, generator=generator).to(dtype)
        self.input = self.inputs[rank].to(device, copy=True)
        self.first_residual = torch.randn(shape, generator=generator).to(dtype)
        self.residual = self.first_residual.to(device, copy=True)
        self.weight = torch.randn(shape[-1], generator=generator).to(device, dtype)
        self.row_scales = torch.zeros(shape[:-1], device=device)

    def check(self, output, eps=1e-6, residual=None, weight_offset=0, scale=None, row_scales=None):
        """Takes the call's result and its arguments."""
        rows = (-1, len(self.weight))
        expected, summed = oracle.rms_norm(
            [to_numpy(each).reshape(rows) for each in self.inputs],
            to_numpy(self.weight),
            eps,
            None if residual is None else to_numpy(self.first_residual).reshape(rows),
            weight_offset,
        )
        if residual is not None:
            assert_same_bits(residual, summed)
        if row_scales is not None:
            assert_same_bits(row_scales, oracle.row_scales(expected))
            expected = oracle.quantize(expected, oracle.row_scales(expected))
        elif scale is not None:
            expected = oracle.quantize(expected, np.float32([float(scale)]))
        assert_same_bits(output, expected)
