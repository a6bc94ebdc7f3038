"""The follower's polls, against a simulated clock."""

import random
import statistics
from itertools import pairwise

import pytest

from lumen_etl.pipeline.follow.pacing import Pacer


def simulate(intervals):
    """The time of each poll, and how long after its close each ledger was seen."""
    pacer, now, due, polls, delays = Pacer(0), 0.0, intervals[0], [], []
    while len(delays) < len(intervals) - 10:
        polls.append(now)
        seen = len(delays)
        while due <= now:
            delays.append(now - due)
            due += intervals[len(delays)]
        if len(delays) > seen:
            pacer.ledger_arrived(now, len(delays) - seen)
        now = pacer.next_poll(now)
    return polls, delays


def jittered(interval, jitter, count=300):
    rng = random.Random(0)
    return [interval + rng.uniform(-jitter, jitter) for _ in range(count)]


@pytest.mark.parametrize(
    ("interval", "jitter", "median_delay"),
    [(5.7, 1, 0.22), (5, 0.2, 0.22), (2, 0.2, 0.35), (1, 0.1, 0.7), (0.2, 0, 0.7), (600, 10, 0.7)],
)
def test_polling_is_prompt_and_averages_at_most_once_a_second(interval, jitter, median_delay):
    polls, delays = simulate(jittered(interval, jitter))
    assert (len(polls) - 1) / polls[-1] <= 1 + 1e-9
    assert min(later - earlier for earlier, later in pairwise(polls)) > 1 / 3
    assert statistics.median(delays) < median_delay
    assert max(delays) < 2.6


def test_the_pace_follows_a_network_that_speeds_up():
    _, delays = simulate(jittered(60, 1, 20) + jittered(5, 0.2, 60))
    assert max(delays) < 2.6
    assert statistics.median(delays[40:]) < 0.3
