import pytest

from imatrix.text.chunks import Corpus, TextOptions
from tests.text.vocabularies import Reference, flat


@pytest.fixture(scope="session")
def by_bytes(dense_model):
    """A vocabulary whose tokens are the text's bytes, so that expected tokens can be read."""
    return Reference(dense_model)


@pytest.fixture
def read(by_bytes):
    """All that a corpus gives the model, as text: ^ opens a document, « and » are chat markers."""
    spelling = {256: b"^", 257: b"$", 258: "«".encode(), 259: "»".encode()}

    def read(*files, texts=None, template=None, **options):
        facts = {"templates": {"default": template}} if template is not None else {}
        tokenizer = by_bytes.tokenizer(bos=None, **facts)
        tokens = flat(Corpus(files, texts, TextOptions(**options)).chunks(tokenizer, 1))
        return b"".join(spelling.get(token) or bytes([token]) for token in tokens).decode()

    return read


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
