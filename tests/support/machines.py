"""GPUs that are made up, for the `gpus` fixture."""

from dataclasses import replace

from runtime_loader.cuda.driver import Gpu

H100 = Gpu(0, "NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, (13, 0), memory_bytes=85_017_493_504)
A100 = Gpu(0, "NVIDIA A100", (8, 0), 108, 166912, (13, 0), memory_bytes=84_974_239_744)
V100 = Gpu(0, "Tesla V100", (7, 0), 80, 98304, (12, 4), memory_bytes=16_928_342_016)


def plug_in(monkeypatch, gpus, machine, card=H100, count=None):
    """Adds a GPU for each of a `HostMachine`'s ranks, or `count` of them. Returns the devices that the loader gets."""
    gpus[:] = [replace(card, index=index) for index in range(count or len(machine.devices))]
    unused = list(machine.devices)

    def open_device(gpu):
        unused[0].index = gpu.index
        return unused.pop(0)

    monkeypatch.setattr("runtime_loader.loading.CupyDevice", open_device)
    return machine.devices
