"""An emulated Arm machine: qemu-user, with glibc 2.39 as on a DGX Spark, and no GPU."""

import os
import shutil
from pathlib import Path

import pytest
from engine_server import user_variables
from support.installed import Installed
from support.runfiles import runfile

from enginekiln.base.folders import toolchains_folder
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.toolchains import installed, unpacked
from enginekiln.serving.environment import Environment

# The start of an aarch64 program's ELF header, and the bits of it that count.
MAGIC = b"\x7fELF\2\1\1" + bytes(9) + b"\2\0\xb7\0"
MASK = b"\xff" * 7 + b"\0" + b"\xff" * 8 + b"\xfe\xff\xff\xff"
# From Linux 6.7 on, a user namespace has its own handlers, so the machine's stay as they are.
REGISTER = 'mount -t binfmt_misc none "$0" && printf %s "$1" >"$0/register" && shift && exec "$@"'


def _for_arm(lock, **options):
    return unpacked(toolchains_folder() / f"aarch64/{lock}.json", **options)


def _with_gccs_libraries(prefix):
    shutil.copytree(prefix / "lib", next(prefix.glob("*/sysroot/lib64")), dirs_exist_ok=True)


def _system():
    tools = read_lock(toolchains_folder() / "aarch64/image_tools.json")
    for_opencv = [pin for pin in tools if pin.name.startswith(("libxcb", "xorg-"))]
    return next(_for_arm("system", finish=_with_gccs_libraries, also=for_opencv).glob("*/sysroot"))


@pytest.fixture(scope="session")
def arm_python():
    """The start of a command, for a program that starts no other."""
    qemu = installed("qemu") / "bin/qemu-execve-aarch64"
    return qemu, "-L", _system(), _for_arm("python") / "bin/python3.12"


class Emulated(Installed):
    """A new environment on it."""

    def __init__(self, root):
        magic, mask = ("".join(f"\\x{byte:02x}" for byte in data) for data in (MAGIC, MASK))
        rule = f":aarch64:M::{magic}:{mask}:{installed('qemu')}/bin/qemu-execve-aarch64:F"
        (handlers := root / "handlers").mkdir()
        self.before = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            REGISTER,
            handlers,
            rule,
        ]
        self.variables = user_variables(root / "home") | {"QEMU_LD_PREFIX": str(_system())}
        self.test_tools = _for_arm("test"), unpacked(toolchains_folder() / "yue2_oracles.json")
        self.bundle = runfile("BUNDLE")
        self.environment = Environment(_for_arm("python"))
        self.run("-B", "-m", "venv", root / "env")
        self.environment = Environment(root / "env")


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The bundle, installed by the machine's own pip."""
    root = tmp_path_factory.mktemp("served")
    machine = Emulated(root)
    machine.run("-m", "pip", "install", "--no-compile", "-r", machine.bundle / "requirements.txt")
    yield machine
    shutil.rmtree(root)


@pytest.fixture
def builder(tmp_path):
    """enginekiln, installed there with the user's pip settings."""
    machine = Emulated(tmp_path)
    bazels = ("PYTHON", "ENGINEKILN_HOST_PYTHON")
    own = {name: value for name, value in os.environ.items() if not name.startswith(bazels)}
    machine.variables = own | {"QEMU_LD_PREFIX": machine.variables["QEMU_LD_PREFIX"]}
    machine.run("-m", "pip", "install", Path(os.environ["BUILD_WORKSPACE_DIRECTORY"]))
    return machine
