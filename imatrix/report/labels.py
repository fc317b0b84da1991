"""Short names for a set of model files, which give away no more of their paths than they must."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from imatrix.formats import splits
from imatrix.report.text import printable

# A type such as Q4_K_M is one word, so that Q4_K_M and Q4_K_S never become M and S.
_WORD = re.compile(r"(?i)[it]?q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))*|\d+\.\d+[a-z]*|[^\W_]+|.", re.S)
_SEPARATORS = "-_. "


def file_names(paths: Sequence[str]) -> list[str]:
    """Each file's name. Where two are the same, a folder that tells them apart comes before it."""
    return _told_apart([_parts(path)[-1] for path in paths], paths)


def labels(paths: Sequence[str]) -> list[str]:
    """The same, without the words that all of the names begin or end with."""
    stems = [splits.stem(_parts(path)[-1]) for path in paths]
    return _told_apart(_without_shared(stems), paths)


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "hf:")] or [path]


def _without_shared(names: Sequence[str]) -> list[str]:
    if len(set(names)) < 2:
        return list(names)
    words = [_WORD.findall(name) for name in names]
    for end in (0, -1):
        while all(words) and len({each[end] for each in words}) == 1:
            for each in words:
                each.pop(end)
    return ["".join(w).strip(_SEPARATORS) or name for w, name in zip(words, names, strict=True)]


def _told_apart(names: Sequence[str], paths: Sequence[str]) -> list[str]:
    folders = [_parts(path)[:-1] for path in paths]
    leads: list[list[str]] = [[] for _ in names]
    for depth in range(max(map(len, folders), default=0)):
        alike = defaultdict(list)
        for index, name in enumerate(names):
            alike[(*leads[index], name)].append(index)
        for indices in alike.values():
            here = ["".join(folders[index][depth : depth + 1]) for index in indices]
            if len(set(here)) > 1:
                for index, folder in zip(indices, here, strict=True):
                    if folder:  # The Hub's cache calls one models--OWNER--REPOSITORY.
                        leads[index].append(folder.removeprefix("models--").split("--")[0])
    joined = [printable("/".join([*lead, name])) for lead, name in zip(leads, names, strict=True)]
    seen: Counter[str] = Counter()
    found = []
    for name in joined:
        seen[name] += 1
        found.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return found
