"""Polling before sleeping is bounded, and stops where it does not pay."""

import pytest

from monarch.transport import _spin


class Socket:
    """Stands in for epoll and the clock. A message comes `delay` seconds into each wait."""

    def __init__(self, monkeypatch, delay):
        self.delay = delay
        self.now = self.due = self.spent_polling = 0.0
        self.sleeps = 0
        monkeypatch.setattr(_spin, "monotonic", lambda: self.now)
        self.spinner = _spin.Spinner(self.poll)

    def poll(self, timeout, most):
        if timeout:
            self.sleeps += 1
            self.now = max(self.now, self.due)
        else:
            self.now += 1e-5
            self.spent_polling += 1e-5
        return [(3, 1)] if self.now >= self.due else []

    def wait(self, times):
        for _ in range(times):
            self.due = self.now + self.delay
            assert self.spinner.poll(-1.0, 64) == [(3, 1)]


def test_prompt_messages_need_no_sleep(monkeypatch):
    socket = Socket(monkeypatch, _spin.SPIN / 3)
    socket.wait(100)
    assert socket.sleeps == 0


@pytest.mark.parametrize("delay", [2 * _spin.SPIN, 1.0])
def test_slow_messages_end_the_polling_until_they_are_prompt_again(monkeypatch, delay):
    socket = Socket(monkeypatch, delay)
    socket.wait(2000)
    assert socket.sleeps == 2000
    assert socket.spent_polling < 20 * _spin.SPIN
    socket.delay = _spin.SPIN / 3
    socket.wait(1100)
    socket.sleeps = 0
    socket.wait(100)
    assert socket.sleeps == 0
