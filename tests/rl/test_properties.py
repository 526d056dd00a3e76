import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning.rl.advantages import gae, whiten
from ppo_lightning.rl.kl import KLController, k3
from ppo_lightning.rl.losses import bradley_terry_loss
from ppo_lightning.rl.moments import RunningMoments
from ppo_lightning.rl.sampling import draw
from ppo_lightning.rl.schedule import lr_share

numbers = st.floats(-5, 5, width=32)
shares = st.floats(0, 1)


@given(st.lists(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=6), min_size=1, max_size=5), shares, shares)
def test_gae_is_the_discounted_sum_of_errors_within_each_completion(completions, gamma, lam):
    expected = []
    for steps in completions:
        values = [value for _, value in steps] + [0]
        errors = [reward + gamma * values[t + 1] - value for t, (reward, value) in enumerate(steps)]
        expected += [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(steps))]
    rewards, values = torch.tensor([step for steps in completions for step in steps]).T
    advantages, returns = gae(rewards, values, torch.tensor([len(steps) for steps in completions]), gamma, lam)
    assert advantages.tolist() == pytest.approx(expected, abs=1e-4)
    assert (returns - values).tolist() == pytest.approx(expected, abs=1e-4)


@given(st.lists(numbers, min_size=1, max_size=20))
def test_whitened_values_are_finite_and_never_spread_beyond_one(values):
    whitened = whiten(torch.tensor(values))
    assert whitened.isfinite().all()
    assert whitened.square().mean() <= 1.001


@given(st.lists(st.lists(numbers, min_size=1, max_size=6), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_batches_together(batches):
    moments = RunningMoments()
    for batch in batches:
        moments.update(torch.tensor(batch))
    everything = torch.tensor([value for batch in batches for value in batch])
    assert moments.mean.item() == pytest.approx(everything.mean().item(), abs=1e-4)
    assert moments.variance.item() == pytest.approx(everything.var(correction=0).item(), abs=1e-4)


@given(
    st.lists(st.sampled_from([0.0, 1e-9, 0.3, 1.0]), min_size=1, max_size=40).filter(any),
    st.sampled_from([6e-8, 0.5, 1]),
)
def test_a_token_of_probability_zero_is_never_drawn(weights, noise):
    probs = torch.tensor([weights]) / sum(weights)
    assert weights[draw(probs, torch.full((1, 2), noise)).item()] > 0


@given(numbers)
def test_k3_is_never_negative(log_ratio):
    assert k3(torch.tensor(log_ratio)) >= -1e-7


def test_kl_coefficient_is_fixed_without_a_target_and_positive_with_any_horizon():
    fixed, hasty = KLController(0.1, None, 10), KLController(0.1, 6.0, 1)
    for controller in (fixed, hasty):
        controller.update(kl=0.0, completions=512)
    assert (fixed.coef, hasty.coef) == (0.1, pytest.approx(0.08))


def test_rate_warms_up_from_above_zero_then_decays_to_its_floor():
    assert [lr_share(step, 2, 4, 0.2) for step in range(8)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert lr_share(10**6, 2, None, 0.2) == 1


def test_margin_moves_the_point_of_even_odds():
    assert bradley_terry_loss(torch.tensor(1.5), torch.tensor(1.0), 0.5).item() == pytest.approx(0.693147)
