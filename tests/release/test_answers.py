"""The check of a release's answers, and what becomes of a file that fails it."""

import pytest

import imatrix
from imatrix.errors import ModelError, OptionError
from imatrix.stages.evaluate.scorer import Scorer, TooLargeToAnswer
from tests.release.test_run import SMALL, tiny, uploaded
from tests.support import mock_hub

BY_DEFAULT = SMALL | {"generate": None, "chunks": 1, "test_chunks": 1}
WRONG_END = 'type = "Q5_0"\noverride-kv = ["tokenizer.ggml.eos_token_id=int:65"]'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("model") / "Tiny-BF16.gguf", layers=1)


def test_a_broken_file_is_neither_offered_nor_uploaded(model, tmp_path, monkeypatch):
    out = tmp_path / "out"
    config = tmp_path / "release.toml"
    config.write_text(f'[[file]]\ntype = "Q8_0"\n[[file]]\n{WRONG_END}')
    with mock_hub.serving(tmp_path / "hub") as hub:
        hub.use(monkeypatch, tmp_path / "home")
        result = imatrix.release(model, out, config=config, upload="me/Tiny", **BY_DEFAULT)
        assert [name for name in hub.files("me/Tiny") if ".gguf" in name] == ["Tiny-Q8_0.gguf"]
    broken, sound = result.models
    assert "end-of-turn" in broken.broken and not sound.broken and sound.answers.count == 4
    assert result.left_out == [broken.path] == list(map(str, out.glob("*.gguf")))
    assert not [name for name in uploaded(result.upload, out) if ".gguf" in name]
    [line] = [line for line in result.card.read_text("utf-8").splitlines() if "Q5_0" in line]
    assert "end-of-turn" in line

    config.write_text(f"[[file]]\n{WRONG_END}")
    with pytest.raises(ModelError, match=r"Every model .* is broken"):
        imatrix.release(model, out, config=config, **BY_DEFAULT)


def test_a_model_without_a_template_is_refused_only_if_answers_are_asked_for(tmp_path):
    model = tiny(tmp_path / "Plain.gguf", layers=1, chat_template=None)
    with pytest.raises(OptionError, match="chat template is missing"):
        imatrix.release(model, tmp_path / "out", "Q8_0", **BY_DEFAULT | {"generate": 2})
    result = imatrix.release(model, tmp_path / "out", "Q8_0", **BY_DEFAULT)
    assert not result.models[0].answers and "## Answers" not in result.card.read_text("utf-8")


def test_so_is_one_that_is_streamed(model, tmp_path, monkeypatch):
    def speaking(scorer, model):
        raise TooLargeToAnswer("It does not fit.")

    monkeypatch.setattr(Scorer, "speaking", speaking)
    result = imatrix.release(model, tmp_path / "out", "Q8_0", **BY_DEFAULT)
    assert not result.models[0].answers and result.models[0].kld < 0.01
    with pytest.raises(TooLargeToAnswer):
        imatrix.release(model, tmp_path / "out", "Q8_0", **BY_DEFAULT | {"generate": 4})
