"""`auto` on a clock of its own, where a plain step takes 1."""

import numpy as np
import pytest

from runtime_loader.scheduling.speculation_policy import SpeculationPolicy


class Server:
    def __init__(self):
        self.now = 0.0
        self.policy = SpeculationPolicy(adapts=True, clock=lambda: self.now)

    def time_for(self, tokens, round_seconds, tokens_of_round, sequences=1, catch_up=0.0):
        """A run takes one more step after it is asked to stop, as a kernel may."""
        began, done = self.now, 0
        while done < tokens:
            self.policy.start([100] * sequences)
            in_rounds, stops = self.policy.wants_rounds, 0
            self.now += catch_up * in_rounds
            if in_rounds:
                self.policy.note_caught_up()
            while done < tokens and stops < 2:
                gained = tokens_of_round(done) if in_rounds else 1
                self.now, done = self.now + (round_seconds if in_rounds else 1), done + gained
                self.policy.note_round(gained) if in_rounds else self.policy.note_step()
                stops += bool(stops) or self.policy.wants_rounds != in_rounds
            self.policy.end()
        return (self.now - began) / done


@pytest.mark.parametrize("round_seconds", [1.05, 1.4, 2.5, 6])
@pytest.mark.parametrize("catch_up", [0, 0.3, 5])
def test_a_drafter_that_is_always_wrong_costs_under_three_percent(round_seconds, catch_up):
    assert Server().time_for(4000, round_seconds, lambda done: 1, catch_up=catch_up) < 1.03


@pytest.mark.parametrize("catch_up", [0, 50])
def test_a_good_drafter_stays_on_through_its_misses(catch_up):
    lengths = np.random.default_rng(0).geometric(1 / 4, 4000)
    assert Server().time_for(4000, 1.4, lengths.__getitem__, catch_up=catch_up) < 1.4 / 4 * 1.12


def test_it_follows_the_text():
    server = Server()
    assert server.time_for(2000, 1.4, lambda done: 1) < 1.03
    assert server.time_for(2000, 1.4, lambda done: 6) < 0.33
    assert server.time_for(2000, 1.4, lambda done: 1) < 1.04


def test_each_load_is_judged_for_itself():
    server = Server()
    assert server.time_for(1000, 3, lambda done: 2, sequences=8) < 1.03
    assert server.time_for(1000, 1.2, lambda done: 2, sequences=1) < 0.62
