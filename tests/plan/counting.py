"""Workers that show what trials do."""

import os
from pathlib import Path

from imatrix.engine.abi import tensor
from imatrix.engine.graph.hook import ForwardPass
from imatrix.pipeline.worker import Worker
from imatrix.stages.sensitivity.sampler import Sampler


class Whole(Worker):
    """Computes every node of every trial."""

    def replay(self, replay):
        self._replaying._change = lambda *_: None
        return super().replay(replay)


class Counting(Worker):
    """Writes down how many nodes its trials are asked about."""

    def replay(self, replay):
        ask, asked = ForwardPass.ask, []

        def counting(forward, index, node):
            asked.append(index)
            return ask(forward, index, node)

        ForwardPass.ask = counting
        try:
            return super().replay(replay)
        finally:
            ForwardPass.ask = ask
            with Path(os.environ["COUNTS"]).open("a") as file:
                print(len(asked), file=file)


class Sending(Worker):
    """Writes down the bytes of weights that it has sent to its device so far."""

    def replay(self, replay):
        replayed = super().replay(replay)
        Path(os.environ["COUNTS"]).write_text(str(tensor.sent["bytes"]))
        return replayed


class GivingUp(Sampler):
    def device_failure(self):
        return "GPU0 is full"
