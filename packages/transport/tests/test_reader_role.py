"""The thread that messages are for ends up reading them."""

import threading

from monarch.transport import Poller, Waiter


def test_an_idle_reader_gives_way_to_a_busy_thread(patience):
    poller = Poller()
    busy = Waiter(poller)
    returned = []
    idle = threading.Thread(target=lambda: returned.append(poller.lead(Waiter(poller), None)))
    idle.start()

    def message():
        busy.wake()
        poller.call_later(0.001, message)

    poller.call_soon(message)
    idle.join(patience)
    gave_way = not idle.is_alive()
    poller.stop()
    idle.join()
    poller.close()
    assert gave_way and returned == [False]
