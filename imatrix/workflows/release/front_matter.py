"""The YAML at the top of a card, from which the Hub takes a model's task, languages and licence.

The Hub refuses a whole upload over one value that it does not know.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

#: The identifiers in https://huggingface.co/docs/hub/repositories-licenses.
_LICENCES = """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m
    bigscience-bloom-rail-1.0 bigscience-openrail-m bsd bsd-2-clause bsd-3-clause
    bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
    cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
    cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0
    epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl
    gpl gpl-2.0 gpl-3.0 grok2-community h-research intel-research isc lgpl lgpl-2.1 lgpl-3.0
    lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl
    odc-by ofl-1.1 openmdw-1.0 openrail openrail++ osl-3.0 pddl postgresql unknown unlicense wtfpl
    zlib
""".split()  # noqa: SIM905
_LANGUAGE = re.compile(r"([a-z]{2,3}|code|multilingual)(?:[-_]\w+)*")
_FENCED = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """To the Hub, `no` is Norwegian. Only true and false are truth values."""


def _truth_or_word(_: object, node: Any) -> object:
    return {"true": True, "false": False}.get(node.value.lower(), node.value)


_Loader.add_constructor("tag:yaml.org,2002:bool", _truth_or_word)


def split(card: str) -> tuple[str, str]:
    """The YAML, which is empty if there is none, and the text under it."""
    found = _FENCED.match(card)
    return (found[1] or "", card[found.end() :]) if found else ("", card)


def parse(text: str) -> dict[str, Any]:
    """Raises ValueError, with the cause in one line."""
    try:
        keys = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())[:200]) from None
    if not isinstance(keys, dict | None):
        raise ValueError("it is no list of keys")
    return {str(key): value for key, value in (keys or {}).items()}


def spell(keys: Mapping[str, Any]) -> str:
    return str(yaml.safe_dump(dict(keys), sort_keys=False, allow_unicode=True)) if keys else ""


def licence(stated: str, title: str | None, link: str | None, page: str | None) -> dict[str, Any]:
    """`page` is the source's, which stands in for the link to a licence that the Hub lacks."""
    identifier = "-".join(stated.lower().split())
    if identifier in _LICENCES:
        return {"license": identifier, "license_link": link}
    name = title or ("" if identifier == "other" else stated)
    slug = re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-")
    return {"license": "other", "license_name": slug, "license_link": link or page}


def languages(stated: Iterable[str]) -> list[str]:
    """The Hub takes the codes of ISO 639, without a region."""
    matches = (_LANGUAGE.fullmatch(each.strip().lower()) for each in stated)
    return list(dict.fromkeys(found[1] for found in matches if found))
