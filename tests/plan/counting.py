"""A worker that writes down how many nodes each of its trials really computes."""

import os
from pathlib import Path

from imatrix.engine.graph.hook import ForwardPass
from imatrix.pipeline.worker import Worker


class Counting(Worker):
    def replay(self, replay):
        ask, computed = ForwardPass.ask, []

        def counting(forward, node):
            by_engine, visited = ask(forward, node)
            computed.append(by_engine or visited)
            return by_engine, visited

        ForwardPass.ask = counting
        try:
            return super().replay(replay)
        finally:
            ForwardPass.ask = ask
            with Path(os.environ["COUNTS"]).open("a") as file:
                print(sum(computed), file=file)
