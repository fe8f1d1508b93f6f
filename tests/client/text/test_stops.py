from sglang_scheduler.text import StopMatcher
from tests.support.counting import lines_run


def test_a_character_costs_no_more_for_the_text_that_is_held():
    def lines(length):
        # The first stops rule out every place that the last one keeps open.
        matcher = StopMatcher([*("a" + c * (length - 1) for c in "XYZ"), "a" * (length - 1) + "b"])
        shown = []
        count = lines_run(lambda: shown.extend(matcher.feed("a") for _ in range(600)))
        assert len("".join(shown)) == 600 - length + 1
        assert (matcher.feed("b"), matcher.matched) == ("", "a" * (length - 1) + "b")
        return count

    assert lines(512) < 1.2 * lines(4)
