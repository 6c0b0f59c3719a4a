import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from specjax.study import traffic


class Job:
    def __init__(self, rounds):
        self.rounds = rounds


class Counter:
    """An engine, with its batch and its runner, in which every round takes one second."""

    def __init__(self, slots):
        self.batch = self.runner = self
        self.slots, self.waiting, self.running, self.now, self.most = slots, [], {}, 0.0, 0

    @property
    def has_work(self):
        return bool(self.waiting or self.running)

    def clock(self):
        return self.now

    def add(self, job):
        self.waiting.append(job)

    def admit(self):
        free = self.slots - len(self.running)
        admitted, self.waiting = self.waiting[:free], self.waiting[free:]
        self.running |= {job: job for job in admitted}
        self.most = max(self.most, len(self.running))
        return admitted

    def step(self):
        self.now += 1
        for job in self.running:
            job.rounds -= 1
        return [self.running.pop(job) for job in list(self.running) if not job.rounds]

    def close(self):
        assert not self.running


def play(batch, conversations, arrivals):
    seen = [[] for _ in conversations]

    def client(turns, times):
        for rounds in turns:
            times.append((yield Job(rounds)))
            batch.now += 100  # such as writing the result

    traffic.play(batch, list(map(client, conversations, seen)), arrivals)
    return seen


def test_queueing_counts_in_latency_and_a_clients_own_work_does_not():
    (first,), (second,), (late,) = play(Counter(1), [[3], [2], [1]], [0, 1, 50])
    assert (first, second) == (traffic.Times(0, 0, 1, 3), traffic.Times(1, 3, 4, 5))
    assert late == traffic.Times(50, 50, 51, 51)


@given(st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1), st.integers(1, 4), st.integers(1, 4))
def test_every_turn_is_served_in_order_within_the_concurrency(conversations, slots, concurrency):
    seen = play(batch := Counter(slots), conversations, [0.0] * concurrency)
    assert batch.most == min(slots, concurrency, sum(map(bool, conversations)))
    for turns, times in zip(conversations, seen, strict=True):
        assert [each.finished - each.admitted for each in times] == turns
        assert [each.arrived for each in times[1:]] == [each.finished for each in times[:-1]]


def test_poisson_arrivals_wait_as_queueing_theory_says_and_even_ones_do_not():
    def mean_wait(arrivals):
        seen = play(Counter(1), [[1]] * len(arrivals), arrivals)
        return np.mean([times.admitted - times.arrived for (times,) in seen])

    arrivals = traffic.poisson_arrivals(0.5, 20_000, 0)
    assert stats.kstest(np.diff(arrivals), "expon", (0, 2)).pvalue > 1e-4
    assert mean_wait(arrivals) == pytest.approx(0.5, rel=0.1)  # M/D/1 at half load
    assert mean_wait(list(range(0, 200, 2))) == 0
