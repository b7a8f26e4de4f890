"""What the tests of several ranks share."""

from mpkc.codegen import nvrtc
from runtime_loader.artifact.manifest import IR_FILES
from tests.support.devices import ALL_ENTRY_POINTS
from tests.support.toys import write_toy


class _Uneven:
    """On three ranks its heads, its MLP and its vocabulary all leave a rest. Tests share it, to compile it once."""

    def write(self, folder, **changes):
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 18}
        sizes = {"hidden_size": 48, "intermediate_size": 43, "tie_word_embeddings": True}
        return write_toy(folder, "qwen2", **heads | sizes | changes)

    def build(self, device, folder):
        return device.build_model(folder, sms=2, gpus=3, **ALL_ENTRY_POINTS)


UNEVEN = _Uneven()


def delayed_cubin(artifact):
    """Its threads sleep for about 50 us before each task."""
    source, dispatch = artifact.read(IR_FILES["source"]).decode(), "switch (stage) {"
    assert dispatch in source
    source = source.replace(dispatch, f"ptx::sleep(50000); {dispatch}")
    return nvrtc.compile_cubin(source, artifact.manifest.kernel.requires.architecture).data


def delay_rank(engine, number):
    device = engine.backend.ranks[number].device
    device.load_module(delayed_cubin(engine.artifact))
    for entry in engine.artifact.manifest.kernel.entry_points:
        device.load_kernel(entry.name, entry.shared_bytes)
