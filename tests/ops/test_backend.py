from types import SimpleNamespace

import jax
import pytest
from jax.experimental.pallas import triton

from jslide.ops import backend


@pytest.mark.parametrize("gpu", ["NVIDIA L40S", "GRID A100D-40C"])
def test_a_gpu_that_pallas_does_not_know_gets_xla(gpu, monkeypatch, caplog):
    def look_up():
        if not gpu.startswith("NVIDIA"):
            raise ValueError(f"Unsupported GPU device kind: {gpu}")

    caplog.set_level("INFO", "jslide")
    client = SimpleNamespace(platform_version="cuda 13")
    device = SimpleNamespace(platform="gpu", client=client, compute_capability="8.0", device_kind=gpu)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(triton, "get_gpu_info", look_up, raising=False)
    monkeypatch.delenv("JSLIDE_BACKEND", raising=False)
    assert backend._default_backend.__wrapped__() == ("pallas" if "NVIDIA" in gpu else "xla")
    assert (gpu in caplog.text) == ("GRID" in gpu)
