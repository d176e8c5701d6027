from hypothesis import given
from hypothesis import strategies as st

from slotwise.text.holdback import Holdback


def pushed(holdback, *pieces):
    return [holdback.push(piece) for piece in pieces]


def test_a_character_comes_out_whole():
    assert pushed(Holdback([]), b"a\xf0", b"\x9f", b"", b"\x98\x80b") == ["a", "", "", "😀b"]


def test_a_byte_that_is_no_character_is_replaced():
    assert pushed(Holdback([]), b"\xff", b"\xf0", b"a") == ["\ufffd", "", "\ufffda"]


def test_no_part_of_a_stop_is_streamed():
    holdback = Holdback(["6, 7"])
    texts = pushed(holdback, b"5", b",", b" 6", b",", b" 7,", b" 8")
    assert texts == ["5", ",", " ", "", "", ""]
    assert holdback.stopped
    assert holdback.flush() == ""


def test_a_false_start_is_released_at_once():
    assert pushed(Holdback(["aab"]), b"a", b"a", b"a", b"c") == ["", "", "a", "aac"]


def test_the_earliest_match_wins():
    assert Holdback(["c", "bcd"]).push(b"abcde") == "a"


def test_a_short_stop_is_found_inside_a_held_long_one():
    holdback = Holdback(["abcde", "bc"])
    assert pushed(holdback, b"a", b"b", b"c") == ["", "", "a"]
    assert holdback.stopped


def test_flush_releases_held_text_and_drops_a_cut_character():
    holdback = Holdback(["é😀"])
    assert holdback.push("aé😀".encode()[:-1]) == "a"
    assert holdback.flush() == "é"
    assert not holdback.stopped


def test_the_most_and_longest_stops_hold_only_what_they_must():
    holdback = Holdback(["a" * 1021 + f"{number:03}" for number in range(256)])
    assert "".join(pushed(holdback, *[b"aaaa"] * 500)) == "a" * (2000 - 1021)
    assert holdback.push(b"255!") == ""
    assert holdback.stopped


@given(
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=4),
    st.lists(st.text("abé", max_size=3), max_size=12),
)
def test_output_is_all_that_can_no_longer_be_a_stop(stops, pieces):
    holdback, seen, streamed = Holdback(stops), "", ""
    for piece in pieces:
        seen += piece
        streamed += holdback.push(piece.encode())
        if matches := [seen.index(stop) for stop in stops if stop in seen]:
            assert holdback.stopped
            assert streamed == seen[: min(matches)]
            return
        held = [at for at in range(len(seen)) if any(s.startswith(seen[at:]) for s in stops)]
        assert streamed == seen[: min(held, default=len(seen))]
    assert not holdback.stopped
    assert streamed + holdback.flush() == seen
