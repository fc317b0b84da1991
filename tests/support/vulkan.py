"""ggml's Vulkan backend on Mesa's software driver: a real GPU backend, though a very slow one."""

import pytest

from tests.support import builds


@pytest.fixture(scope="module")
def vulkan():
    """The build, for `llama_cpp=`. Its device is Vulkan0."""
    if not (builds.conda_program() and builds.SOFTWARE_DRIVERS):
        pytest.skip("This needs micromamba or conda, and Debian's mesa-vulkan-drivers.")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in builds.software_vulkan().items():
            patch.setenv(name, value)
        yield builds.conda_llama_cpp(builds.CONDA_NEWEST)
