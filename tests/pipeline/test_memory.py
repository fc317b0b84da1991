"""Where large models go, by the pure functions and on machines that are only described."""

import dataclasses
import math
import random
from types import SimpleNamespace

import pytest

from imatrix.engine.abi.devices import CPU, GPU, INTEGRATED
from imatrix.engine.model import devices
from imatrix.engine.placed import Card, Placement, Windows
from imatrix.errors import OptionError
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline import memory
from imatrix.workers.machine import Machine
from imatrix.workers.resources import Needs

GB = 10**9
SIZE = 512
WIDTH = 4096


@dataclasses.dataclass(frozen=True)
class Case:
    weights: int
    rooms: tuple[int, ...]  # Of each card.
    host: int
    dense: float = 0.05  # The share of the weights that are not experts.
    chunks: int | None = None
    batch: int = 8
    unified: bool = False
    allowed: bool = True
    replays: bool = False

    @property
    def needs(self):
        window = self.weights // 100
        return Needs(self.weights, self.weights // 500, GB // 10, GB, window, 0, self.replays)

    def settle(self):
        tensors = {"blk.0.attn_q.weight": SimpleNamespace(shape=(WIDTH, WIDTH, 1, 1))}
        model = SimpleNamespace(
            nbytes=self.weights,
            size=SIZE,
            tensors=tensors,
            matrices=set(tensors),
            options=RunOptions(),
            setup=SimpleNamespace(chunks=self.chunks),
        )
        rooms = sorted(self.rooms, reverse=True)
        cards = tuple(Card(f"GPU{n}", room, f"GPU{n}") for n, room in enumerate(rooms))
        preferred = self.allowed and self.dense * self.weights > sum(rooms)
        windows = Windows(EngineOptions(), cards, self.unified, self.allowed, preferred)
        left = max(0, self.weights - sum(rooms))
        taken = self.weights - left if self.unified else 0
        options = EngineOptions(ubatch_size=self.batch * SIZE)
        placed = Placement(options, True, (), left, windows, unified_bytes=taken)
        placed = memory.settle(model, placed, self.needs, self.host, 16)
        return placed, memory.share(Machine(16, self.host), self.needs, placed, RunOptions(), 16)

    def seconds(self):
        """The bus moves 20 GB a second, a card reads its memory 64 times as fast, and what a chunk
        carries between windows moves 32 times as slowly. Cards share a window's chunks.

        A model that is wholly on the cards is as quick as can be. Dense layers on the CPU are
        slower than any of that.
        """
        try:
            placed, share = self.settle()
        except OptionError:
            return math.inf
        chunks = self.chunks or 256
        bus = 20 * GB
        reading = self.weights / (64 * bus)
        if placed.window_room:
            cuts = math.ceil(self.weights / share.room) - 1
            each = reading + cuts * 4 * SIZE * WIDTH / (bus / 32)
            return math.ceil(chunks / 256) * self.weights / bus + chunks * each / share.workers
        if not placed.offloading or placed.windows.preferred:
            return 1e30
        if not placed.host_bytes:
            return 0
        batches = math.ceil(chunks / self.batch)
        once = self.weights - placed.host_bytes
        return (once + batches * placed.host_bytes) / bus + batches * reading


@pytest.mark.parametrize("seed", range(12))
def test_more_memory_never_makes_a_run_slower(seed):
    draw = random.Random(seed)
    unified = seed % 4 == 0
    weights = draw.randint(10, 700) * GB
    cards = 1 if unified else draw.choice([1, 1, 2, 8])
    case = Case(
        weights,
        tuple(round(weights * draw.uniform(0.03, 1.1) / cards) for _ in range(cards)),
        round(weights * draw.uniform(0.1, 1.5)),
        dense=draw.choice([0.05, 0.05, 1]),
        chunks=draw.choice([None, 4, 64, 1000]),
        batch=draw.choice([1, 4, 8]),
        unified=unified,
    )
    factors = [1.12**n for n in range(-25, 20)]
    hosts = [dataclasses.replace(case, host=round(case.host * f)) for f in factors]
    rooms = [tuple(round(room * f) for room in case.rooms) for f in factors]
    larger_cards = [dataclasses.replace(case, rooms=each) for each in rooms]
    for growing in (hosts, larger_cards):
        times = [round(each.seconds(), 6) for each in growing]
        assert times == sorted(times, reverse=True), case


@pytest.mark.parametrize("host", [128, 2000])
def test_a_large_moe_model_goes_in_windows_whatever_the_host_has(host):
    placed, _ = Case(470 * GB, (75 * GB,), host * GB).settle()
    assert placed.window_room > 60 * GB


def test_a_few_experts_stay_on_the_host():
    placed, _ = Case(80 * GB, (78 * GB,), 500 * GB).settle()
    assert placed.window_room is None


def test_a_placement_that_the_user_has_asked_for_stays():
    placed, _ = Case(470 * GB, (75 * GB,), 2000 * GB, allowed=False).settle()
    assert placed.window_room is None


def test_unified_memory_is_counted_once():
    case = Case(61 * GB, (62 * GB,), 58 * GB)
    assert case.settle()[0].window_room is None
    _, share = dataclasses.replace(case, unified=True).settle()
    assert 2 * share.room + case.needs.beside_window(1) <= case.host


@pytest.mark.parametrize(
    ("kind", "total", "taken"), [(GPU, 24, 0), (INTEGRATED, 24, 20), (INTEGRATED, 40, 12)]
)
def test_only_what_a_gpu_has_beyond_the_hosts_memory_is_its_own(kind, total, taken):
    host = SimpleNamespace(kind=CPU, total=32)
    gpu = SimpleNamespace(kind=kind, total=total, unified=kind == INTEGRATED)
    assert devices.taken_from_host([host, gpu], [gpu], 20) == taken


@pytest.mark.parametrize("replays", [False, True])
def test_each_card_with_room_for_a_window_gets_a_worker(replays):
    placed, share = Case(
        470 * GB, (75 * GB, 70 * GB, GB, 75 * GB), 256 * GB, replays=replays
    ).settle()
    assert placed.options.device == ("GPU0", "GPU1", "GPU2")
    assert (share.workers, share.threads) == (3, 5)
    assert share.room < 70 * GB
