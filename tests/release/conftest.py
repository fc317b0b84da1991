import pytest

from tests.support.converter import SCRIPT


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "llama.cpp").mkdir()
    (folder / "convert_hf_to_gguf.py").write_text(SCRIPT)
    return folder
