"""From a model's sensitivities to a type for each tensor, at any size. Nothing here runs it."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import logging
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from imatrix import families
from imatrix.encode.rotated_source import require_rotatable
from imatrix.encode.rotation import Rotation
from imatrix.encode.targets import padded_size
from imatrix.encode.tensor_types import at_the_ends, choose_types
from imatrix.engine.choice import Choice
from imatrix.errors import EngineError, OptionError
from imatrix.formats.header import padded
from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Costs, Sensitivities
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.engine import EngineOptions
from imatrix.options.plan import Size
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath
from imatrix.stages.allocate import allocation, memory, sizes
from imatrix.stages.allocate.allocation import Option
from imatrix.stages.allocate.pace import Pace
from imatrix.stages.allocate.plans import Estimate, Fit, Plan, Speed
from imatrix.units import format_size

log = logging.getLogger(__name__)

_FLOATS = ("F32", "F16", "BF16")
_ABOUT_AS_FAST = 1.01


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

    @property
    def tensor_bytes(self) -> dict[str, int]:
        return {choice.name: choice.nbytes for choice in self.tensors}


class Planner:
    def __init__(
        self,
        model: ModelHeader,
        pins: Recipe,
        types: Sequence[str],
        asked: Sequence[Size],
        options: RunOptions,
        sources: int = 1,
        projector: FilePath | None = None,
    ) -> None:
        """`pins` holds the user's options for the quantizer, and its type does not count.

        `sources` is the most texts that the file's header may name. A `projector` takes its
        part of a memory.
        """
        if pins.rotate:
            require_rotatable(model, pins, options.launch)
        self._model = model
        self._pins = pins
        self._types = tuple(types)
        self._sources = sources
        self._options = options
        self._projector = projector
        self._times_on_device = any(size.as_fast_as for size in asked)
        self._counted: dict[object, int] = {}
        self._header_bytes = sizes.header_bytes(model)
        self._weights = {name: math.prod(tensor.shape) for name, tensor in model.tensors.items()}
        named = [name for size in asked for name in (size.mixture, size.as_fast_as) if name]
        names = list(dict.fromkeys([*families.MIXTURES, *named]))
        recipes = [
            Recipe(families.PROBE, pure=True, allow_requantize=True),
            *(dataclasses.replace(pins, type=kind, pure=True) for kind in ("Q4_0", "Q8_0")),
            *(Recipe(name, allow_requantize=True) for name in names),
        ]
        launch = options.launch
        plain, low, high, *stock = choose_types(model, recipes, with_imatrix=True, launch=launch)
        #: The tensors that llama.cpp quantizes, in the order of writing.
        self.measurable = [choice.name for choice in plain if choice.type == families.PROBE]
        self._fixed = {a.name: a for a, b in zip(low, high, strict=True) if a.type == b.type}
        self._source = {choice.name: choice.source for choice in plain}
        # A tensor in blocks that is pinned to its own type stays so in the stock mixtures too.
        kept = {n: c for n, c in self._fixed.items() if c.block_size > 1 and not c.converted}
        self.mixtures = {
            name: Mixture(name, [kept.get(choice.name, choice) for choice in tensors])
            for name, tensors in zip(names, stock, strict=True)
        }
        changed = (choice for choice in plain if choice.name not in kept)
        again = next((c for c in changed if c.block_size > 1 and _has_blocks(c)), None)
        if again and not pins.allow_requantize:
            raise OptionError(
                f"{model.paths[0]} cannot be quantized: {again.name} is {again.source} already; "
                "use a BF16 or F16 model, or --allow-requantize."
            )
        if not self.measurable:
            raise OptionError(f"llama.cpp quantizes no tensor of {model.paths[0]}.")

    def budget(self, size: Size) -> int:
        """The most bytes of tensors that keep the files within the size."""
        if size.bits is not None:
            return int(size.bits * sizes.weights(self._model) / 8)
        limit = self._limit(size)
        return bisect.bisect(range(min(limit, 1 << 60)), limit, key=self.file_bytes) - 1

    def most_bytes(self, size: Size) -> int:
        """Of the files of a plan that has not been made yet. A size too small is refused."""
        self.require_reachable(size)
        return self.file_bytes(min(self.budget(size), self._model.nbytes))

    def file_bytes(self, tensor_bytes: int) -> int:
        """At most, for all parts together."""
        added = sizes.added_bytes(self._model, self._pins, self._sources, tensor_bytes)
        return self._header_bytes + added + tensor_bytes

    def _limit(self, size: Size) -> int:
        """The bytes of the files, or for a size in bits those of the tensors."""
        if size.mixture:
            return self._header_bytes + self.mixtures[size.mixture].nbytes
        if size.file_bytes is not None:
            return size.file_bytes
        return size.memory - self._beside(size) if size.memory else self.budget(size)

    def _context(self, size: Size) -> int:
        return size.context or memory.usual_context(self._model)

    def _beside(self, size: Size, types: Mapping[str, str] | None = None) -> int:
        """The memory that a file of these types takes beside itself, or else the source."""
        context = self._context(size)
        key = context, tuple((types or {}).items())
        if key not in self._counted:
            self._counted[key] = memory.bytes_beside(
                self._model,
                [context],
                self._options.launch,
                projector=self._projector,
                types=types,
                override_kv=self._pins.override_kv,
            )[context]
            if self._pins.rotate:
                self._counted[key] += Rotation.of(self._model).added_memory
        return self._counted[key]

    @functools.cached_property
    def _clock(self) -> Pace:
        """A device compiles code for every type, which is too slow for only a report."""
        engine = self._options.engine
        if not self._times_on_device:
            engine = EngineOptions(device="none")
        return Pace.here(self._model, dataclasses.replace(self._options, engine=engine))

    def _time_of(self, name: str) -> float:
        mixture = self.mixtures[name]
        return self._clock.total(mixture.types, mixture.tensor_bytes)

    def require_reachable(self, size: Size, costs: Costs | None = None) -> None:
        """Without `costs`, as if every tensor had been measured in every type."""
        costs = costs or dict.fromkeys(self.measurable, dict.fromkeys(families.ALL, 0.0))
        items = self._items(costs, size)
        menus = list(items.values())
        path = self._model.paths[0]
        limited = self._types != families.ALL or self._fixed.keys() & self.measurable
        how = " with these types" if limited else ""
        least = allocation.least_bytes(menus)
        if least > self.budget(size):
            whole = self.file_bytes(least)
            if size.memory:
                smallest = self._by_tensor(items, [min(menu) for menu in menus])
                beside = max(self._beside(size), self._beside(size, smallest))
                raise OptionError(
                    f"{path} cannot be made to fit in {size.shown}{how}: a context of "
                    f"{self._context(size):,} tokens takes {_spelled(beside)} beside the file. The "
                    f"least is {_spelled(whole + beside)}; or lower --fit-context."
                )
            bits = math.ceil(800 * least / sizes.weights(self._model)) / 100
            raise OptionError(
                f"{path} cannot be made as small as {size.label}{how}; the least "
                f"is {_spelled(whole)}, or {bits}bpw."
            )
        if size.as_fast_as:
            time = sum(option.time for option in allocation.fastest(menus, self.budget(size)))
            if time > _ABOUT_AS_FAST * self._time_of(size.as_fast_as):
                share = math.floor(100 * self._time_of(size.as_fast_as) / time)
                raise OptionError(
                    f"{path} cannot be made as fast as {size.as_fast_as} in {size.shown}{how}: on "
                    f"{self._clock.place} it reaches {share}% of that speed. Allow more, or name a "
                    "slower mixture."
                )

    def plan(self, size: Size, measured: Sensitivities, refined: bool) -> Plan:
        """It is the stock mixture where that is allowed, and is predicted to be better."""
        costs = measured.refined if refined else measured.standard
        types = self._choose(size, costs)
        while size.memory and self._beside(size, types) > size.memory - self._limit(size):
            size = size._replace(file_bytes=size.memory - self._beside(size, types))
            types = self._choose(size, costs)
        nbytes = {
            name: self._fixed[name].nbytes
            if name in self._fixed
            else families.nbytes(kind, self._weights[name])
            for name, kind in types.items()
        }
        plan = self._described(size, types, nbytes, measured, refined)
        mixture = self.mixtures[plan.stock.name]
        theirs = self._predicted(mixture.types, costs)
        ours = plan.predicted_kld
        # A mixture's own size has no room for our keys, which only a lost check is worth.
        if theirs is None or ours is None or mixture.nbytes > self.budget(size):
            return plan
        if theirs < ours:
            return self.stock_plan(size, measured, refined) or plan
        return plan

    def stock_plan(self, size: Size, measured: Sensitivities, refined: bool) -> Plan | None:
        """The mixture to beat as a plan, unless it breaks a limit or a pin."""
        mixture = self.mixtures[self._stock(size, measured).name]
        types = mixture.types
        is_allowed = all(
            types[name] == self._fixed[name].type
            if name in self._fixed
            else self._types == families.ALL or types[name] in (*self._types, source)
            for name, source in self._source.items()
        )
        if not is_allowed or (mixture.nbytes > self.budget(size) and not size.mixture):
            return None
        pace = size.as_fast_as
        if pace and self._time_of(mixture.name) > _ABOUT_AS_FAST * self._time_of(pace):
            return None
        plan = self._described(size, types, mixture.tensor_bytes, measured, refined, mixture.name)
        if plan.fit and plan.fit.memory_bytes > plan.fit.limit_bytes:
            return None
        return dataclasses.replace(plan, is_stock=True)

    def _described(
        self,
        size: Size,
        types: Mapping[str, str],
        nbytes: Mapping[str, int],
        measured: Sensitivities,
        refined: bool,
        file_type: str = "",
    ) -> Plan:
        total = sum(map(padded, nbytes.values()))
        if file_type not in FILE_TYPES:
            file_type = self._file_type(types, sum(nbytes.values()))
        costs = measured.refined if refined else measured.standard
        stock = self._stock(size, measured)
        label = size.label
        fit = None
        if size.memory:
            taken = self.file_bytes(total) + self._beside(size, types)
            fit = Fit(self._context(size), taken, size.memory)
            label = f"{size.shown} at a context of {fit.context}"
        return Plan(
            size=label,
            types=types,
            tensor_bytes=nbytes,
            weights=sizes.weights(self._model),
            filled=min(1, 1 - (self.budget(size) - total) / (size.memory or self._limit(size))),
            predicted_kld=self._predicted(types, costs),
            file_bytes=self.file_bytes(total),
            stock=stock,
            file_type=file_type,
            refined=refined,
            recipe=self._recipe(file_type, types),
            measured_on=measured.datasets,
            fit=fit,
            speed=self._speed(types, nbytes, size.as_fast_as or stock.name),
            as_fast_as=size.as_fast_as,
        )

    def _speed(self, types: Mapping[str, str], nbytes: Mapping[str, int], of: str) -> Speed | None:
        if not self._has_clock:
            return None
        return Speed(self._time_of(of) / self._clock.total(types, nbytes), of, self._clock.place)

    @functools.cached_property
    def _has_clock(self) -> bool:
        try:
            return bool(self._clock)
        except EngineError as error:  # A plan for no speed needs it only for its report.
            log.warning("The plan's speed is not known: %s", error)
            return False

    def ladder(self, measured: Sensitivities) -> list[Estimate]:
        """Of the stock mixtures, but for those in which most weights fall back to another type."""
        mixtures = [self.mixtures[name] for name in families.MIXTURES]
        true_to_name = [mixture for mixture in mixtures if not self._mostly_falls_back(mixture)]
        return [self._estimate(mixture, measured) for mixture in true_to_name]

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

    def _mostly_falls_back(self, mixture: Mixture) -> bool:
        """The embeddings and the head do not count, since mixtures give them types of their own."""
        inner = {name for name in self.measurable if not at_the_ends(name)}
        fallen = {choice.name for choice in mixture.tensors if choice.fallback_from} & inner
        return 2 * sum(self._weights[n] for n in fallen) > sum(self._weights[n] for n in inner)

    def _stock(self, size: Size, measured: Sensitivities) -> Estimate:
        """The mixture to beat: the one that was named, the best that fits, or the smallest."""
        name = size.mixture
        if (pace := size.as_fast_as) and self.mixtures[pace].nbytes <= self.budget(size):
            name = pace
        if name:
            return self._estimate(self.mixtures[name], measured)
        ladder = self.ladder(measured)
        room = self.file_bytes(self.budget(size))
        room = max(room, min(each.file_bytes for each in ladder))
        return min(
            (each for each in ladder if each.file_bytes <= room),
            key=lambda each: (math.inf if each.kld is None else each.kld, -each.file_bytes),
        )

    def _choose(self, size: Size, costs: Costs) -> dict[str, str]:
        self.require_reachable(size, costs)
        items = self._items(costs, size)
        budget = self.budget(size)
        wanted = budget - int((1 - allocation.FILL) * self._limit(size))
        if size.bits is None:  # The header may take far less than is set aside for it.
            wanted += sizes.added_bytes(self._model, self._pins, self._sources, budget)
        menus = list(items.values())
        if size.as_fast_as:
            limit = _ABOUT_AS_FAST * self._time_of(size.as_fast_as)
            return self._by_tensor(items, allocation.allocate_in_time(menus, budget, wanted, limit))
        return self._by_tensor(items, allocation.allocate_briskly(menus, budget, wanted))

    def _by_tensor(self, items: Iterable[Sequence[str]], chosen: list[Option]) -> dict[str, str]:
        types = {name: o.type for names, o in zip(items, chosen, strict=True) for name in names}
        return {name: types[name] for name in self._source}

    def _file_type(self, types: Mapping[str, str], nbytes: int) -> str:
        weights = collections.Counter[str]()
        for name, kind in types.items():
            weights[kind] += self._weights[name]
        return Recipe(families.nearest_file_type(weights, 8 * nbytes / weights.total())).type

    def _recipe(self, file_type: str, types: Mapping[str, str]) -> Recipe:
        """Its rules name every tensor that llama.cpp would quantize."""
        # Rules count only under a quantized type.
        kind = "Q8_0" if file_type in _FLOATS else file_type
        touched = {c.name for c in self.mixtures["Q8_0"].tensors if c.converted}
        rules = [(_pattern(n), t) for n, t in types.items() if n in touched or n in self.measurable]
        return dataclasses.replace(self._pins, type=kind, tensor_type=rules)

    def _predicted(self, types: Mapping[str, str], costs: Costs) -> float | None:
        """None if a type was not measured, or no tensor was."""
        known = [name for name in costs if costs[name]]
        total = sum(self._cost(name, types[name], costs, math.nan) for name in known)
        return total if known and not math.isnan(total) else None

    def _cost(self, name: str, kind: str, costs: Costs, otherwise: float) -> float:
        exact = kind in (self._source[name], *_FLOATS)
        return 0.0 if exact else costs[name].get(kind, otherwise)

    def _with_guesses(self, costs: Costs) -> Costs:
        """A tensor that was not measured counts as a typical one, weight for weight."""
        probed = [
            row[families.PROBE] / self._weights[name]
            for name, row in costs.items()
            if row.get(families.PROBE)
        ]
        typical = statistics.median(probed) if probed else 1.0
        # Each bit halves the error. An imatrix knows nothing of a tensor that no text reaches.
        guesses = {
            kind: typical * 4 ** (families.bits(families.PROBE) - families.bits(kind))
            for kind in families.ALL
            if kind not in families.NEEDING_ENTRIES
        }
        for kind in ("Q4_K", "Q5_K"):  # They err less than the older types of the same bits.
            guesses[kind] *= 0.8
        return {
            name: costs.get(name) or {kind: cost * count for kind, cost in guesses.items()}
            for name, count in self._weights.items()
        }

    def _items(self, costs: Costs, size: Size) -> dict[tuple[str, ...], list[Option]]:
        """The options of each tensor, or of each pair that a backend fuses."""
        costs = self._with_guesses(costs)
        # Unless a speed is asked for, no clock decides a plan.
        pace = self._clock if size.as_fast_as else Pace.usual(self._model)
        items: dict[tuple[str, ...], list[Option]] = {}
        fused: dict[str, list[str]] = {}
        for name in self._source:
            if fixed := self._fixed.get(name):
                time = pace.time(name, fixed.type, fixed.nbytes)
                items[name,] = [Option(padded_size(fixed), 0, fixed.type, time)]
            else:
                fused.setdefault(_partner(name), []).append(name)
        pinned = {_partner(name): choice.type for name, choice in self._fixed.items()}
        for key, names in fused.items():
            offered = self._offered(names, costs)
            options = [self._option(names, kind, costs, pace) for kind in offered]
            items[tuple(names)] = [o for o in options if o.type == pinned.get(key)] or options
        return items

    def _offered(self, names: Sequence[str], costs: Costs) -> list[str]:
        columns = self._model.tensors[names[0]].shape[0]
        known = [
            kind
            for kind in costs[names[0]]
            if families.fits(kind, columns)
            and all(kind in costs[name] for name in names)
            and not (kind in families.NEEDING_ENTRIES and at_the_ends(names[0]))
        ]
        # Rows that no allowed type fits get the best of those that do.
        offered = [kind for kind in known if kind in self._types] or known
        return [*offered, self._source[names[0]]]

    def _option(self, names: Sequence[str], kind: str, costs: Costs, pace: Pace) -> Option:
        each = {name: families.nbytes(kind, self._weights[name]) for name in names}
        cost = sum(self._cost(name, kind, costs, math.inf) for name in names)
        time = sum(pace.time(name, kind, nbytes) for name, nbytes in each.items())
        return Option(sum(map(padded, each.values())), cost, kind, time)


def _spelled(nbytes: int) -> str:
    return format_size(nbytes) if nbytes > 20 << 20 else f"{-(-nbytes // 1024)}K"


def _has_blocks(choice: Choice) -> bool:
    return choice.requantized or choice.source == families.PROBE


def _partner(name: str) -> str:
    """CUDA multiplies by gate and up in one step, but only if they have one type."""
    return re.sub(r"\.ffn_gate(?=(_exps|_shexp)?\.weight)", ".ffn_up", name)


def _pattern(name: str) -> str:
    """llama-quantize lowers a pattern, and cuts its file at white space and at the first =."""
    return "^" + re.sub(r"[^a-z0-9_]", lambda m: r"\." if m[0] == "." else ".", name) + "$"
