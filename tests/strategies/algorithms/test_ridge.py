"""The closed-form head of a regression, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from fedmeadow.strategies.algorithms.ridge import fit_ridge


@pytest.mark.parametrize(("examples", "noise"), [(200, 0.3), (200, 5.0), (20, 1.0)])
def test_it_is_the_ridge_regression_with_the_least_cross_validation_error(examples, noise):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(examples, 12)) @ rng.normal(size=(12, 12)) + 3
    targets = features[:, :3].sum(1) + noise * rng.normal(size=examples)
    centred = features - features.mean(0)
    errors = {}
    for alpha in (centred**2).sum(0).mean() * np.logspace(-3, 3, 25):
        hat = centred @ np.linalg.solve(centred.T @ centred + alpha * np.eye(12), centred.T)
        residuals = targets - Ridge(alpha).fit(features, targets).predict(features)
        errors[alpha] = (residuals**2).sum() / (examples - 1 - hat.trace()) ** 2
    expected = Ridge(min(errors, key=errors.get)).fit(features, targets).coef_
    covariance = torch.from_numpy(np.cov(features, targets, rowvar=False))
    np.testing.assert_allclose(fit_ridge(covariance, examples), expected, atol=1e-5)
