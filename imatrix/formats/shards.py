"""Which shards of which runs have gone into a merge, and which runs were cut short."""

import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from imatrix.errors import MismatchError

COMPLETE = ("end", "limit", "converged")  # How a run stops that was not cut short.
_LISTED = 8


class ShardList:
    def __init__(self) -> None:
        # run -> number of shards -> index -> the input that held it
        self._runs: dict[str, dict[int, dict[int, str]]] = {}

    def enter(self, metadata: Mapping[str, Any], label: str) -> None:
        """Note the shard that an input is, or the shards that it was merged from."""
        for shard in filter(None, [metadata.get("shard"), *metadata.get("shards", ())]):
            index = shard["index"]
            count = shard["count"]
            divisions = self._runs.setdefault(shard["run"], {})
            for other_count, holders in divisions.items():
                # Shard i of n has the chunks that are i - 1 modulo n.
                step = math.gcd(count, other_count)
                for other in range((index - 1) % step + 1, other_count + 1, step):
                    if other in holders:
                        raise MismatchError(
                            f"Shard {index}/{count} in {label} repeats chunks of shard "
                            f"{other}/{other_count} in {holders[other]}, which would count twice; "
                            "give each shard once."
                        )
            divisions.setdefault(count, {})[index] = label

    def shards(self) -> list[dict[str, Any]]:
        """For the metadata, so that a later merge can go on from this one."""
        return [
            {"index": index, "count": count, "run": run}
            for run, divisions in sorted(self._runs.items())
            for count, holders in sorted(divisions.items())
            for index in sorted(holders)
        ]

    def gaps(self) -> Iterator[str]:
        """A phrase for each run that is incomplete."""
        for divisions in self._runs.values():
            lacking = 1 - sum(Fraction(len(held), count) for count, held in divisions.items())
            if lacking and len(divisions) > 1:
                yield f"shards with {lacking} of a run's chunks are missing"
            elif lacking:
                ((count, held),) = divisions.items()
                absent = (f"{i}/{count}" for i in range(1, count + 1) if i not in held)
                listed = ", ".join(itertools.islice(absent, _LISTED))
                number = count - len(held)
                if number > _LISTED:
                    listed += f" and {number - _LISTED} more"
                yield f"shards {listed} are missing" if number > 1 else f"shard {listed} is missing"


def missing_shards(metadata: Mapping[str, Any]) -> list[str]:
    """What a file lacks of the sharded runs that it holds a part of."""
    shards = ShardList()
    shards.enter(metadata, "this file")
    return [*shards.gaps(), *(part for part in unfinished(metadata) if part.startswith("shard"))]


def unfinished(metadata: Mapping[str, Any]) -> list[str]:
    """A phrase for each run in a file, merged or not, that did not get to its end."""
    run = metadata.get("run", {})
    shard = metadata.get("shard")
    phrases = list(metadata.get("unfinished", ()))
    if "taken" in run and run.get("stopped") not in COMPLETE:
        what = "shard {index}/{count}".format_map(shard) if shard else "a run"
        phrases.append(f"{what} is unfinished after {run['taken']} chunks")
    return phrases
