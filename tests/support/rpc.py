"""Devices whose memory is not the host's, and a view of what the engine puts where."""

import re

import pytest

from imatrix.options.engine import EngineOptions
from imatrix.workers.process import Remote
from tests.support import rpc_backend


@pytest.fixture(scope="module")
def rpc_server():
    """HOST:PORT of two devices, RPC0 and RPC1, for `rpc=`. Workers get the backend for them."""
    with pytest.MonkeyPatch.context() as patch, rpc_backend.serving(devices=2) as endpoint:
        patch.setenv("GGML_BACKEND_PATH", str(rpc_backend.backend()))
        yield endpoint


def inspector():
    return Remote(f"{__name__}:Inspector")


class Inspector:
    """Lives in a worker. Options come as dicts of keywords."""

    def resolve(self, path, options, size=64, **demand):
        from imatrix.engine.model import footprint, placement

        return placement.resolve(path, EngineOptions(**options), footprint.Demand(size, **demand))

    def free(self, options):
        from imatrix.engine.abi import devices

        return {each.name: each.free for each in devices.available(EngineOptions(**options).rpc)}

    def log(self, path, options, size=64):
        """All that llama.cpp says while it loads the model and makes a context."""
        from imatrix.engine.abi import log
        from imatrix.engine.model import loading

        texts = []
        with (
            log.listening(texts.append),
            loading.Model(path, EngineOptions(**options)) as model,
        ):
            model.new_context(size, 1)
        return "".join(texts)

    def unused_gpu(self, path, options, driver_file):
        from imatrix.engine.model import placement

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(placement, "_DRIVERS", [("an NVIDIA GPU", "-DGGML_CUDA=on", driver_file)])
            patch.setattr(placement.platform, "system", lambda: "Linux")
            return self.resolve(path, options)


def layer_devices(log):
    """The device of each layer, the output last."""
    return re.findall(r"layer +\d+ assigned to device (\w+)", log)


def mebibytes(log, device, kind=r"\w+"):
    """What the log says was allocated on `device`: of every kind, or of one such as model."""
    return sum(map(float, re.findall(rf"\b{device}\S* +{kind} buffer size = +([\d.]+)", log)))
