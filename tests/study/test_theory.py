import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.study import simulate, theory


def test_the_formulas_give_leviathans_table_1():
    table = theory.table().round(2)
    assert table.speedup.tolist() == [1.96, 2.53, 2.44, 3.69, 2.71, 6.86]
    assert table.operations.tolist() == [1.53, 1.58, 1.23, 1.63, 1.11, 1.60]


@given(st.floats(0, 0.999) | st.just(1.0), st.integers(0, 64), st.floats(0, 2))
def test_a_round_gives_one_token_and_each_draft_that_is_reached_and_accepted(alpha, gamma, cost):
    expected = sum(alpha**drafts for drafts in range(gamma + 1))
    assert theory.speedup(alpha, gamma, cost) == pytest.approx(expected / (1 + gamma * cost))


@pytest.mark.exhaustive
def test_the_loop_gives_the_tables_tokens_per_round_and_not_those_of_a_nearby_alpha():
    table = simulate(rounds=3000)
    assert np.all(abs(table.measured - table.tokens_per_round) < 4 * table.standard_error)
    nearby = theory.tokens_per_round(table.alpha - 0.1, table.gamma)
    assert np.all(abs(table.measured - nearby) > 6 * table.standard_error)
