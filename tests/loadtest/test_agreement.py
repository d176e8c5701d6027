import pytest

from loadtest.agreement import ScoredPosition, cosine_gap, score_gaps


def test_scores_are_paired_by_token_and_not_by_rank():
    reference = [ScoredPosition(b"a", {b"a": -1.0, b"b": -1.25})]
    other = [ScoredPosition(b"a", {b"b": -0.75, b"a": -1.125})]
    assert sorted(score_gaps(reference, other)) == [0.125, 0.5]


def test_a_token_in_one_list_only_differs_by_at_least_its_lead_over_the_other_list():
    reference = [ScoredPosition(b"a", {b"x": -0.5, b"a": -2.0})]
    other = [ScoredPosition(b"a", {b"a": -2.0, b"y": -3.0})]
    assert sorted(score_gaps(reference, other)) == [0.0, 0.0, 2.5]


def test_positions_after_a_differing_choice_are_left_out():
    reference = [ScoredPosition(b"a", {b"c": -1.0}), ScoredPosition(b"c", {b"c": -1.0})]
    other = [ScoredPosition(b"b", {b"c": -1.5}), ScoredPosition(b"c", {b"c": -9.0})]
    assert score_gaps(reference, other) == [0.5]


def test_vectors_are_compared_by_direction():
    assert cosine_gap([3, 4], [6, 8]) == [0]
    assert cosine_gap([3, 4], [4, 3]) == [pytest.approx(0.04)]
