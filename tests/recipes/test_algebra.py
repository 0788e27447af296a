"""The leading directions and the ridge, against numpy's whole decomposition and solution."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from editledger.errors import BadInput
from editledger.fitting import algebra
from editledger.fitting.tally import Regression


def with_energies(energies, seed=0, width=200):
    basis = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, len(energies)))).Q
    return torch.from_numpy(basis * energies @ basis.T)


@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from([(120, 300), (300, 120)]), st.floats(0, 2))
def test_top_directions_are_the_leading_singular_vectors(seed, count, shape, decay):
    rows = np.random.default_rng(seed).standard_normal(shape) / np.arange(1, shape[1] + 1) ** decay
    vectors, energies = algebra.top_directions(torch.from_numpy(rows), count)
    _, values, expected = np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(energies, values[:count] ** 2, rtol=1e-9)
    np.testing.assert_allclose(abs(vectors.numpy() @ expected[:count].T), np.eye(count), atol=1e-8)


def test_a_few_directions_need_no_whole_decomposition_and_come_out_the_same_each_time(monkeypatch):
    monkeypatch.setattr(torch.linalg, "eigh", None)
    first, second = (algebra.leading(with_energies(1 / np.arange(1, 150)), 4, "them") for _ in range(2))
    np.testing.assert_allclose(first[1], [1, 1 / 2, 1 / 3, 1 / 4])
    assert torch.equal(first[0], second[0])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_repeated_energy_is_found_as_often_as_it_stands(count):
    energies = [5, 5, 5, 2, *np.linspace(1, 0.1, 50)]
    np.testing.assert_allclose(algebra.leading(with_energies(energies), count, "them")[1], energies[:count])


def test_an_iteration_that_misses_a_direction_is_not_believed(monkeypatch):
    gram = with_energies([5, 4, 3, 2])
    values, vectors = np.linalg.eigh(gram.numpy())
    monkeypatch.setattr(algebra, "eigsh", lambda *_, **__: (values[[-3, -1]], vectors[:, [-3, -1]]))
    np.testing.assert_allclose(algebra.leading(gram, 2, "them")[1], [5, 4])


@pytest.mark.parametrize("energies", [[0], [3], [3, 1]])
def test_more_directions_than_the_rows_span_are_refused(energies):
    with pytest.raises(BadInput, match=f"span only {np.count_nonzero(energies)}"):
        algebra.leading(with_energies(energies), 3, "them")


@given(st.integers(0, 1000), st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_a_regression_in_batches_is_the_ridge_of_all_its_rows(seed, sizes):
    chance, regression = np.random.default_rng(seed), Regression()
    batches = [(chance.standard_normal((size, 12), np.float32), chance.random(size) < 0.5) for size in sizes]
    for batch in batches:
        regression.add(*map(torch.from_numpy, batch))
    x, y = (np.concatenate(column).astype(float) for column in zip(*batches, strict=True))
    median = np.quantile((x**2).sum(1), 0.5, method="lower")
    expected = np.linalg.solve(x.T @ x + 0.3 * median * np.eye(12), x.T @ y)
    np.testing.assert_allclose(regression.solve(0.3), expected, atol=1e-10)


def test_a_regression_keeps_one_number_for_each_further_row():
    regression, held = Regression(), []
    for _ in range(10):
        regression.add(torch.ones(1000, 64), torch.ones(1000))
        held.append(len(pickle.dumps(regression)))
    assert held[-1] - held[0] < 9 * 1000 * 10
