"""The packed weights must also suit wgmma, so that a prefill kernel can share their one copy."""

from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from mpkc.codegen.nvrtc import compile_cubin
from runtime_loader.cuda.cupy_device import CupyDevice
from runtime_loader.cuda.device import argument
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.weights.layout import BF16

ROWS, COLUMNS = 80, 256


@pytest.mark.gpu
def test_wgmma_reads_what_the_pack_kernel_writes():
    matrix = np.random.default_rng(0).normal(size=(ROWS, COLUMNS)).astype(ml_dtypes.bfloat16)
    product = np.empty((64, 16), np.float32)
    with closing(CupyDevice(find_gpus()[0])) as device:
        device.load_module(compile_cubin(Path(__file__).with_name("wgmma_probe.cu").read_text(), "sm_90a").data)
        source, packed, result = (device.allocate(size) for size in (matrix.nbytes, matrix.nbytes, product.nbytes))
        device.upload(source, matrix)
        device.launch("mpkc_pack", ROWS, 256, argument(source, packed, 0, COLUMNS, 0, BF16.tile_bytes(COLUMNS)))
        device.launch("probe", 1, 128, argument(packed, result), shared_bytes=matrix.nbytes)
        device.download(product, result)
    exact = matrix.astype(np.float64)
    np.testing.assert_allclose(product, exact[:64] @ exact[64:].T, atol=1e-3)
