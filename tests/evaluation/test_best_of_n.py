from itertools import combinations
from math import comb, log
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning.evaluation.best_of_n import best_of, best_of_kl, verdict


@pytest.mark.parametrize(
    ("samples", "right", "k", "expected"),
    [
        (4, 1, 1, 1 / 4),
        (4, 1, 2, 1 / 2),
        (4, 2, 2, 5 / 6),
        (5, 2, 3, 9 / 10),
        (10, 3, 5, 11 / 12),
        (3, 0, 3, 0),
        (4, 2, 3, 1),
    ],
)
def test_pass_at_k_equals_hand_worked_values(samples, right, k, expected):
    assert best_of(k, np.array([[1.0] * right + [0.0] * (samples - right)])).item() == pytest.approx(expected)


@given(st.lists(st.booleans(), min_size=1, max_size=200), st.data())
def test_pass_at_k_is_the_unbiased_estimator(passes, data):
    k, n = data.draw(st.integers(1, len(passes))), len(passes)
    assert best_of(k, np.array([passes], float)).item() == pytest.approx(1 - comb(n - sum(passes), k) / comb(n, k))


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=7, unique=True), st.data())
def test_best_of_n_is_the_mean_over_every_set_of_n_also_by_another_measure(rewards, data):
    n, array = data.draw(st.integers(1, len(rewards))), np.array([rewards], float)
    best = [*map(max, combinations(rewards, n))]
    assert best_of(n, array).item() == pytest.approx(fmean(best))
    assert best_of(n, array, array**2).item() == pytest.approx(fmean(x**2 for x in best))


def test_kl_of_best_of_n():
    assert [best_of_kl(1), best_of_kl(4)] == pytest.approx([0, log(4) - 0.75])


@pytest.mark.parametrize(
    ("rewards", "words"),
    [
        ([[0, 0], [0, 0]], "nothing to learn from: every sample scores 0"),
        ([[1, 1], [1, 1]], "right already"),
        ([[0, 0], [1, 1]], "nothing to learn from: each prompt's samples score alike"),
        ([[0, 0]] * 9 + [[0, 1]], "little to learn from: on 90%"),
        ([[0, 0], [0, 1]], "something to learn from: the samples of 50%"),
    ],
)
def test_verdict_says_whether_there_is_anything_to_learn_from(rewards, words):
    assert words in verdict(np.array(rewards, float), is_greedy=False)
