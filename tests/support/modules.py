"""The steps for the JIT modules of a built-in lane's real packages."""

from pathlib import Path

from enginekiln.engines.flashinfer import NAME as FLASHINFER
from enginekiln.gpu.arch import parse_archs
from enginekiln.lanes.lane import Release
from enginekiln.lanes.recipe import Recipe, find_lane
from enginekiln.lanes.specs import Spec
from enginekiln.pipeline.graph.module_choice import ModuleChoice
from enginekiln.pipeline.graph.modules import ModuleBuilder
from enginekiln.pipeline.graph.package import Package
from enginekiln.pipeline.selection import Series


class Modules:
    """One package of a lane, with a recipe that lists modules from its third line on."""

    def __init__(self, runner, lane, *names, of=FLASHINFER, patches=(), cpu="x86_64", folder="."):
        self.runner, self.lane = runner, find_lane(lane).lock_for(cpu)
        listed = {name: f"chat.yaml:{line}" for line, name in enumerate(names, 3)}
        self.recipe = Recipe(Path(folder, "chat.yaml"), lane, modules=listed)
        release = Release(self.lane.pin_of(of)) if of == FLASHINFER else self.lane.release
        spec = Spec(release, self.lane.target, self.lane)
        self.package = Package(Series(spec, list(patches)), runner)

    @property
    def choice(self):
        return ModuleChoice(self.lane, self.recipe)

    def steps(self, archs):
        return ModuleBuilder(self.choice, self.package).build(parse_archs(archs))

    def links(self, archs):
        """Each library's link step, by the library's name."""
        steps = [output.step for output in self.steps(archs)["libraries"]]
        return {step.message.split()[1]: step for step in steps}

    def check(self, archs):
        for output in self.steps(archs)["checks"]:
            self.runner.path(output)


def compiles(link):
    """The compile steps of a library, by their source's file name."""
    return {each.step.message.split()[1]: each.step for each in link.arguments["objects"]}
