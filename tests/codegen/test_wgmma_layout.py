"""The packed weights must also suit wgmma, so that a prefill kernel can share their one copy."""

from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mpkc
from mpkc.codegen.nvrtc import compile_cubin
from runtime_loader.cuda.cupy_device import CupyDevice
from runtime_loader.cuda.driver import find_gpus
from runtime_loader.cuda.packing import PACK_JOB
from runtime_loader.cuda.structs import Struct
from runtime_loader.weights.layout import BF16

ROWS, COLUMNS = 80, 256
PROBE = Struct("Probe", packed="const u32*", product="float*")


@pytest.fixture
def probe(tmp_path, quick_builds):
    """It follows a function's source, which has the pack kernel and all that the headers expect."""
    graph = mpkc.Graph(target="h100")
    weight = graph.weight("w", np.ones((ROWS, COLUMNS), np.float32))
    graph.output("y", graph.linear(graph.input("x", COLUMNS), weight))
    source = (graph.save(tmp_path / "out") / "ir/kernel.cu").read_text()
    own = Path(__file__).with_name("wgmma_probe.cu").read_text()
    return compile_cubin("\n".join([source, PROBE.declaration, own]), "sm_90a").data


def test_the_probe_compiles_with_the_pack_kernel(probe):
    assert b"mpkc_pack" in probe


@pytest.mark.gpu
def test_wgmma_reads_what_the_pack_kernel_writes(probe):
    matrix = np.random.default_rng(0).normal(size=(ROWS, COLUMNS)).astype(ml_dtypes.bfloat16)
    product = np.empty((64, 16), np.float32)
    with closing(CupyDevice(find_gpus()[0])) as device:
        device.load_module(probe)
        source, packed, result = (device.allocate(size) for size in (matrix.nbytes, matrix.nbytes, product.nbytes))
        device.upload(source, matrix)
        shape = {"columns": COLUMNS, "first_row": 0, "tile_stride": BF16.tile_bytes(COLUMNS)}
        device.launch("mpkc_pack", ROWS, 256, PACK_JOB.pack(source=source, target=packed, source_type=0, **shape))
        device.launch("probe", 1, 128, PROBE.pack(packed=packed, product=result), shared_bytes=matrix.nbytes)
        device.download(product, result)
    exact = matrix.astype(np.float64)
    np.testing.assert_allclose(product, exact[:64] @ exact[64:].T, atol=1e-3)
