"""Whether imatrix can run on a build of llama.cpp, and what it finds there."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from imatrix import builds
from imatrix.errors import CrashError, EngineError
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import DoctorKeywords
from imatrix.options.run import CommonOptions
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.examination import Examination


@dataclass
class Diagnosis:
    """What `doctor` found, as far as it got."""

    error: str | None = None
    """Why imatrix cannot run, and what to do."""
    libraries: Path | None = None
    headers: tuple[Path, ...] = ()
    package: str | None = None
    """The release of llama-cpp-python, if the build is that package's."""
    build: str | None = None
    """As outputs record it."""
    proofs: dict[str, bool] = field(default_factory=dict)
    """Whether each held. They stop at the first that does not."""
    lacking: list[str] = field(default_factory=list)
    """The features that the build is too old for."""
    devices: list[dict[str, str | int]] = field(default_factory=list)
    """The name, description and free_bytes of each."""
    compiler: str | None = None
    """What compiled our kernel, if that works."""
    kernel_error: str | None = None
    """Why there is no kernel. imatrix runs without one, more slowly."""

    @property
    def ok(self) -> bool:
        return self.error is None


@documented("doctor")
def doctor(**options: Unpack[DoctorKeywords]) -> Diagnosis:
    """Finds, loads and tests the engine. One that cannot run is a finding, and raises nothing."""
    launch = CommonOptions.of(accepted(options, "doctor")).launch
    found = Diagnosis()
    try:
        build = builds.find(launch.llama_cpp)
        found.libraries = build.libraries
        found.headers = build.headers
        found.package = str(build) if build.packaged else None
        engine: Remote[Examination] = Remote("imatrix.engine.examination:Examination", launch)
        with engine:
            _examine(engine, found)
    except CrashError as crash:
        found.error = str(build.crashed(str(crash)))
    except EngineError as error:
        found.error = str(error)
    return found


def _examine(engine: "Remote[Examination]", found: Diagnosis) -> None:
    def prove(name: str) -> None:
        found.proofs[name] = False
        engine.call(lambda it: it.prove(name))
        found.proofs[name] = True

    found.build = engine.call(lambda it: it.build_name())
    for name in engine.call(lambda it: it.proofs()):
        prove(name)
    found.lacking = engine.call(lambda it: it.lacking())
    found.devices = engine.call(lambda it: it.devices())
    try:
        found.compiler = engine.call(lambda it: it.kernel())
    except EngineError as error:
        found.kernel_error = str(error)
