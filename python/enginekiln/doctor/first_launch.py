"""The CUDA kernels that a launch with default settings must compile."""

from collections.abc import Iterator, Mapping

from enginekiln.doctor.environment import Environment, Installed, text_of
from enginekiln.doctor.flashinfer_parts import Parts
from enginekiln.engines import ENGINES
from enginekiln.engines.engine import Launch
from enginekiln.gpu.arch import Arch


def needed_compiles(
    environment: Environment, archs: list[Arch], variables: Mapping[str, str]
) -> list[str]:
    def needed(engine: Installed, arch: Arch | None) -> Iterator[str]:
        packages = environment.packages
        launch = Launch(arch, variables, packages, lambda file: text_of(engine.folder / file))
        for what, patterns in ENGINES[engine.name].compiles_at_launch(launch):
            prebuilt = (Parts(environment, variables).has_prebuilt(p, arch) for p in patterns)
            if not (patterns and all(prebuilt)):
                yield what

    engines = environment.servers or environment.engines
    gpus: list[Arch | None] = [*archs] or [None]
    return list(dict.fromkeys(n for arch in gpus for e in engines for n in needed(e, arch)))
