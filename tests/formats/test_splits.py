import itertools

import pytest
from hypothesis import given, strategies as st

from imatrix.formats import splits


def test_any_part_leads_to_the_names_that_llama_gguf_split_gives(dense_model, peer, tmp_path):
    peer.run("split", "--split-max-tensors", 8, dense_model, tmp_path / "a.b-1")
    names = sorted(map(str, tmp_path.iterdir()))
    assert len(names) == 3
    assert all(splits.all_parts(name) == names for name in names)
    assert splits.stem(names[1]) == str(tmp_path / "a.b-1")


@pytest.mark.parametrize(
    ("name", "stem"),
    [("m.gguf", "m"), ("m", "m"), ("m-1-of-2.gguf", "m-1-of-2"), ("m-00001-of-00002",) * 2],
)
def test_other_names_stand_for_one_file(name, stem):
    assert (splits.stem(name), splits.count(name), splits.all_parts(name)) == (stem, None, [name])


@given(st.lists(st.integers(1, 60), min_size=1), st.integers(1, 100))
def test_each_part_is_as_full_as_the_limit_allows(sizes, limit):
    rest = iter(sizes)
    parts = [list(itertools.islice(rest, count)) for count in splits.divide(sizes, limit)]
    assert all(parts) and list(itertools.chain(*parts)) == sizes
    assert all(sum(part) <= limit or len(part) == 1 for part in parts)
    assert all(sum(part) + after[0] > limit for part, after in itertools.pairwise(parts))
