import errno
import os
import socket
import threading

import pytest

from surefeed._transport.messages import Advice, Channel, Stop


@pytest.mark.timeout(20)
def test_outside_linux_a_sender_keeps_its_descriptors_until_they_have_arrived(monkeypatch):
    monkeypatch.setenv("SUREFEED_PLATFORM", "macos")
    one, other = Channel.pair()
    with open(os.devnull) as file:
        sender = threading.Thread(target=one.send, args=(Stop(), [file.fileno()] * 40))
        sender.start()
        sender.join(0.2)
        assert sender.is_alive() and type(other.receive_one()) is Stop
        sender.join()
    assert len(other.descriptors) == 40


def test_a_passing_error_discards_nothing(monkeypatch):
    one, other = Channel.pair()

    def short_of_buffers(*_):
        raise OSError(errno.ENOBUFS, "No buffer space available")

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "send", short_of_buffers)
        one.post(Advice("kept"))
    one.flush()
    assert other.receive(wait=False) == [Advice("kept")]
