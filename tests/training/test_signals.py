import signal

import pytest

from vacetune.training.stop import StopSignals


class OneRank:
    def gather(self, value):
        return [value]


def test_a_second_interrupt_stops_at_once_during_the_save_too():
    with StopSignals(OneRank()) as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.requested() == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("before", "requested"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_hangup_asks_to_save_unless_it_is_ignored(before, requested):
    own = signal.signal(signal.SIGHUP, before)
    try:
        with StopSignals(OneRank()) as stop:
            signal.raise_signal(signal.SIGHUP)
            assert stop.requested() == requested
    finally:
        signal.signal(signal.SIGHUP, own)
