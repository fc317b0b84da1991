"""From a model's sensitivities to a type for each tensor, at any size. Nothing here runs it."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from imatrix.checking.choosing import at_the_ends, choose_types
from imatrix.engine.choice import Choice
from imatrix.errors import OptionError
from imatrix.formats.header import padded
from imatrix.formats.model import ModelHeader
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch
from imatrix.planning import allocation, kinds, sizes
from imatrix.planning.allocation import Option
from imatrix.planning.plans import Estimate, Plan
from imatrix.planning.sensitivities import Costs, Sensitivities
from imatrix.planning.sizes import Size
from imatrix.quantizing.targets import padded_size
from imatrix.units import format_size


class Mixture(NamedTuple):
    """One of llama.cpp's own."""

    name: str
    tensors: Sequence[Choice]

    @property
    def nbytes(self) -> int:
        return sum(map(padded_size, self.tensors))

    @property
    def types(self) -> dict[str, str]:
        return {choice.name: choice.type for choice in self.tensors}


class Planner:
    def __init__(
        self,
        model: ModelHeader,
        pins: Recipe,
        types: Sequence[str],
        asked: Sequence[Size],
        launch: Launch,
    ) -> None:
        """`pins` holds the user's options for single tensors, and its type does not count."""
        self._model, self._pins, self._types = model, pins, types
        names = list(dict.fromkeys([*kinds.MIXTURES, *(s.mixture for s in asked if s.mixture)]))
        recipes = [
            Recipe(kinds.PROBE, pure=True, allow_requantize=True),
            *(dataclasses.replace(pins, type=kind, pure=True) for kind in ("Q4_0", "Q8_0")),
            *(Recipe(name, allow_requantize=True) for name in names),
        ]
        plain, low, high, *stock = choose_types(model, recipes, with_imatrix=True, launch=launch)
        #: The tensors that llama.cpp quantizes, in the order of writing.
        self.measurable = [choice.name for choice in plain if choice.type == kinds.PROBE]
        self._fixed = {a.name: a for a, b in zip(low, high, strict=True) if a.type == b.type}
        self._source = {choice.name: choice.source for choice in plain}
        self.mixtures = {n: Mixture(n, tensors) for n, tensors in zip(names, stock, strict=True)}
        again = next(
            (choice for choice in plain if choice.block_size > 1 and _has_blocks(choice)), None
        )
        if again and not pins.allow_requantize:
            raise OptionError(
                f"{model.paths[0]} cannot be quantized: {again.name} is {again.source} already; "
                "use a BF16 or F16 model, or --allow-requantize."
            )
        if not self.measurable:
            raise OptionError(f"llama.cpp quantizes no tensor of {model.paths[0]}.")

    def budget(self, size: Size) -> int:
        named = self.mixtures[size.mixture].nbytes if size.mixture else 0
        return size.budget(self._model, named)[0]

    def stock(self, size: Size) -> Mixture:
        """The mixture to beat: the one that was named, or else the largest that fits."""
        if size.mixture:
            return self.mixtures[size.mixture]
        ladder = sorted((self.mixtures[name] for name in kinds.MIXTURES), key=lambda m: m.nbytes)
        return [ladder[0], *(each for each in ladder if each.nbytes <= self.budget(size))][-1]

    def require_reachable(self, size: Size, costs: Costs | None = None) -> None:
        """Without `costs`, as if every tensor had been measured in every type."""
        costs = costs or dict.fromkeys(self.measurable, dict.fromkeys(self._types, 0.0))
        least = allocation.least_bytes(list(self._items(costs, self.stock(size)).values()))
        if least > self.budget(size):
            whole = least + sizes.overhead(self._model)
            spelled = format_size(whole) if whole > 20 << 20 else f"{-(-whole // 1024)}K"
            bits = math.ceil(800 * least / sizes.weights(self._model)) / 100
            limited = self._types != kinds.ALL or self._fixed.keys() & self.measurable
            raise OptionError(
                f"{self._model.paths[0]} cannot be made as small as {size.label}"
                f"{' with these types' * bool(limited)}; the least is {spelled}, or {bits}bpw."
            )

    def file_bytes(self, tensor_bytes: int) -> int:
        return tensor_bytes + sizes.overhead(self._model)

    def plan(self, size: Size, measured: Sensitivities, refined: bool) -> Plan:
        costs = measured.refined if refined else measured.standard
        types, stock = self._choose(size, costs), self.stock(size)
        nbytes = {
            name: kinds.nbytes(kind, math.prod(self._model.tensors[name].shape))
            if costs.get(name) and name not in self._fixed
            else self._kept(name, stock).nbytes
            for name, kind in types.items()
        }
        total = sum(map(padded, nbytes.values()))
        rest = size.budget(self._model, 0)[1]
        return Plan(
            size=size.label,
            types=types,
            tensor_bytes=nbytes,
            weights=sizes.weights(self._model),
            filled=(total + rest) / (self.budget(size) + rest),
            predicted_kld=self._predicted(types, costs),
            file_bytes=self.file_bytes(total),
            stock=self._estimate(stock, measured),
            refined=refined,
            recipe=self._recipe(stock, types),
        )

    def ladder(self, measured: Sensitivities) -> list[Estimate]:
        """Of the stock mixtures."""
        return [self._estimate(self.mixtures[name], measured) for name in kinds.MIXTURES]

    def curve(self, measured: Sensitivities, refined: bool) -> list[Estimate]:
        """Of plans from the smallest sizes to that of Q8_0."""
        found = []
        for bits in (2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8):
            with contextlib.suppress(OptionError):  # It cannot be made so small.
                plan = self.plan(Size.of(f"{bits}bpw"), measured, refined)
                found.append(Estimate(plan.size, plan.file_bytes, plan.predicted_kld))
        return found

    def _estimate(self, mixture: Mixture, measured: Sensitivities) -> Estimate:
        kld = self._predicted(mixture.types, measured.standard)
        return Estimate(mixture.name, self.file_bytes(mixture.nbytes), kld)

    def _kept(self, name: str, stock: Mixture) -> Choice:
        """The type of a tensor that is pinned, or that the text never reaches."""
        return self._fixed.get(name) or next(c for c in stock.tensors if c.name == name)

    def _choose(self, size: Size, costs: Costs) -> dict[str, str]:
        self.require_reachable(size, costs)
        items, budget = self._items(costs, self.stock(size)), self.budget(size)
        rest = size.budget(self._model, 0)[1]
        wanted = math.ceil(allocation.FILL * (budget + rest)) - rest + sizes.NEW_KEYS * bool(rest)
        chosen = allocation.allocate(list(items.values()), budget, wanted)
        types = {name: o.type for names, o in zip(items, chosen, strict=True) for name in names}
        return {name: types[name] for name in self._source}

    def _recipe(self, stock: Mixture, types: Mapping[str, str]) -> Recipe:
        """Its rules name every tensor that llama.cpp would quantize."""
        # Rules count only under a quantized type.
        kind = stock.name if any(choice.block_size > 1 for choice in stock.tensors) else "Q8_0"
        touched = {c.name for c in self.mixtures["Q8_0"].tensors if c.converted}
        rules = [(_pattern(n), t) for n, t in types.items() if n in touched or n in self.measurable]
        return dataclasses.replace(self._pins, type=kind, tensor_type=rules)

    def _predicted(self, types: Mapping[str, str], costs: Costs) -> float | None:
        """None if a type was not measured."""
        known = (name for name in costs if costs[name])
        total = sum(self._cost(name, types[name], costs, math.nan) for name in known)
        return None if math.isnan(total) else total

    def _cost(self, name: str, kind: str, costs: Costs, otherwise: float) -> float:
        exact = kind in (self._source[name], "F32", "F16", "BF16")
        return 0.0 if exact else costs[name].get(kind, otherwise)

    def _items(self, costs: Costs, stock: Mixture) -> dict[tuple[str, ...], list[Option]]:
        """The options of each tensor, or of each pair that a backend fuses."""
        items: dict[tuple[str, ...], list[Option]] = {}
        fused: dict[str, list[str]] = {}
        for choice in stock.tensors:
            name = choice.name
            if name in self._fixed or not costs.get(name):
                kept = self._kept(name, stock)
                items[name,] = [Option(padded_size(kept), 0, kept.type)]
            else:
                fused.setdefault(_partner(name), []).append(name)
        pinned = {_partner(name): choice.type for name, choice in self._fixed.items()}
        for key, names in fused.items():
            options = [self._option(names, kind, costs) for kind in self._offered(names, costs)]
            items[tuple(names)] = [o for o in options if o.type == pinned.get(key)] or options
        return items

    def _offered(self, names: Sequence[str], costs: Costs) -> list[str]:
        columns = self._model.tensors[names[0]].shape[0]
        known = [
            kind
            for kind in costs[names[0]]
            if kinds.fits(kind, columns)
            and all(kind in costs[name] for name in names)
            and not (kind in kinds.NEEDING_ENTRIES and at_the_ends(names[0]))
        ]
        # Rows that no allowed type fits get the best of those that do.
        offered = [kind for kind in known if kind in self._types] or known
        return [*offered, self._source[names[0]]]

    def _option(self, names: Sequence[str], kind: str, costs: Costs) -> Option:
        each = (kinds.nbytes(kind, math.prod(self._model.tensors[name].shape)) for name in names)
        cost = sum(self._cost(name, kind, costs, math.inf) for name in names)
        return Option(sum(map(padded, each)), cost, kind)


def _has_blocks(choice: Choice) -> bool:
    return choice.requantized or choice.source == kinds.PROBE


def _partner(name: str) -> str:
    """CUDA multiplies by gate and up in one step, but only if they have one type."""
    return re.sub(r"\.ffn_gate(?=(_exps|_shexp)?\.weight)", ".ffn_up", name)


def _pattern(name: str) -> str:
    """llama-quantize lowers a pattern, and cuts its file at white space and at the first =."""
    return "^" + re.sub(r"[^a-z0-9_]", lambda m: r"\." if m[0] == "." else ".", name) + "$"
