"""Plays clients against the continuously batched decoder, and times what each of them sees."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from specjax.engine import hosts
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput


@dataclass
class Times:
    """Seconds since the first client could have come."""

    arrived: float
    admitted: float = math.nan
    first_token: float = math.nan
    finished: float = math.nan


# Gives its requests one at a time, and is sent the times of each when that is answered.
Client = Generator[RequestOutput, Times, None]


def poisson_arrivals(rate: float, count: int, *seed: int) -> list[float]:
    return np.random.default_rng(seed).exponential(1 / rate, count).cumsum().tolist()


def play(engine: Engine, clients: Sequence[Client], arrivals: Sequence[float]) -> None:
    """The first clients come at `arrivals`. Each of the others comes when one leaves.

    The clock skips the time when nobody is there, and stops while a client does its own work. Every
    host goes by process 0's, so that all admit the same requests.
    """
    clock, outside = engine.batch.runner.clock, deque(clients[len(arrivals) :])
    queue: list[tuple[float, int, RequestOutput]] = []
    open_requests: dict[RequestOutput, tuple[Client, Times]] = {}
    order = itertools.count()  # breaks ties between requests that arrive together

    def ask(client: Client, now: float, answered: Times | None = None) -> None:
        while True:
            try:
                output = next(client) if answered is None else client.send(answered)
                break
            except StopIteration:
                if not outside:
                    return
                client, answered = outside.popleft(), None
        open_requests[output] = client, Times(now)
        heapq.heappush(queue, (now, next(order), output))

    def since(started: float) -> float:
        return hosts.exchange(clock() - started)[0]

    for client, arrival in zip(clients, arrivals, strict=False):
        ask(client, arrival)
    now = 0.0
    while open_requests:
        now = now if engine.has_work else max(now, queue[0][0])
        while True:
            while queue and queue[0][0] <= now:
                engine.add(heapq.heappop(queue)[2])
            started = clock()
            if not (admitted := engine.admit()):
                break
            for output in admitted:
                open_requests[output][1].admitted = now
            now += since(started)
        started = clock()
        running, finished = list(engine.batch.running.values()), engine.step()
        now += since(started)
        for output in running:
            if math.isnan((times := open_requests[output][1]).first_token):
                times.first_token = now
        for output in finished:
            client, times = open_requests.pop(output)
            times.finished = now
            ask(client, now, times)
    engine.close()
