from hypothesis import given
from hypothesis import strategies as st

from octavo.server.text.stops import StopChecker


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_the_earliest_stop_wins_however_the_text_is_cut(pieces, stops):
    finder = StopChecker(stops)
    text = "".join(pieces)
    sent = ""
    for number, piece in enumerate([*pieces, ""]):
        if not finder.found:
            sent += finder.push(piece.encode(), final=number == len(pieces)).decode()
    starts = [text.index(stop) for stop in stops if stop in text]
    assert (sent, finder.found) == (text[: min(starts, default=None)], bool(starts))


def test_only_a_true_prefix_of_a_stop_is_held_back():
    finder = StopChecker(["END"])
    assert [finder.push(piece) for piece in (b"a E", b"N", b"E", b"x")] == [b"a ", b"", b"EN", b"Ex"]


def test_a_stop_may_mix_text_and_control_tokens():
    finder = StopChecker(["a<end>b"], {7: "<end>"})
    assert [finder.push(b"x", 7), finder.push(b"a"), finder.push(b"", 7)] == [b"x", b"", b""]
    assert (finder.push(b"b"), finder.found) == (b"", True)


def test_many_long_stops_hold_back_only_what_could_start_one():
    finder = StopChecker(["a" * 1020 + f"{number:04}" for number in range(64)])
    assert b"".join(finder.push(b"a" * 10) for _ in range(110)) == b"a" * 80
    assert (finder.push(b"0063"), finder.found) == (b"", True)
