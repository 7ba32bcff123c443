"""Stands in for the driver's NVML library."""

import ctypes


class FakeNvml:
    def __init__(self, capabilities, cuda=13000):
        self.capabilities, self.cuda = capabilities, cuda

    def load(self, name, *args, _real=ctypes.CDLL, **kwargs):
        assert "libcuda" not in str(name), "only NVML may be loaded"
        return self if name == "libnvidia-ml.so.1" else _real(name, *args, **kwargs)

    def __getattr__(self, name):
        return getattr(self, "_" + name.removeprefix("nvml").removesuffix("_v2").lower())

    def _init(self):
        return 0

    _shutdown = _init

    def _devicegetcount(self, count):
        count._obj.value = len(self.capabilities)

    def _devicegethandlebyindex(self, index, device):
        device._obj.value = index + 1

    def _devicegetcudacomputecapability(self, device, major, minor):
        major._obj.value, minor._obj.value = divmod(self.capabilities[device.value - 1], 10)

    def _devicegetname(self, device, buffer, _size):
        buffer.value = b"Card %d" % (device.value - 1)

    def _devicegetuuid(self, device, buffer, _size):
        buffer.value = b"GPU-%d000" % (device.value - 1)

    def _systemgetcudadriverversion(self, version):
        version._obj.value = self.cuda


def program(capabilities, code, cuda=13000):
    """Python source that runs `code` on a machine with these GPUs."""
    fake = f"FakeNvml({capabilities}, {cuda})"
    return f"import ctypes; from support.nvml import FakeNvml; ctypes.CDLL = {fake}.load; {code}"
