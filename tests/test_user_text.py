import pickle

import pytest

from lightning_memguard import Event
from lightning_memguard.user_text import attach, headline, plain, printable, private, shareable

SECRET = "customer-5521@example.org"


@pytest.mark.parametrize("text", [SECRET, f"a\n{SECRET}", f"{private('a')} {SECRET}"])
def test_no_part_of_private_text_is_shared_however_the_message_is_cut(text):
    message = f"key {private(text)} grew"
    assert plain(message) == f"key {plain(text)} grew"
    cuts = [part for at in range(len(message)) for part in (message[:at], message[at:])]
    assert not any("@" in shareable(part) for part in cuts + message.splitlines())


def test_an_event_reads_as_plain_text_and_knows_what_to_share():
    event = pickle.loads(pickle.dumps(Event("notice", 1, f"a {headline(KeyError(SECRET))} b")))
    assert event == Event("notice", 1, f"a KeyError: '{SECRET}' b")
    assert event.shareable_message == "a KeyError: <hidden> b"


def test_control_characters_are_escaped_also_in_an_error():
    text, error = private("é\x1b[2J\r\x9b\u202e\ud800\t"), MemoryError("full")
    assert printable(text) == "é\\x1b[2J\\x0d\\x9b\\u202e\\ud800\t"
    assert attach(error, text)
    assert str(error) == f"full\n\n[memguard] {printable(text)}"
