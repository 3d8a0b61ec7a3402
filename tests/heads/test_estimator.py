"""`MEPClassifier`, as scikit-learn uses it."""

import doctest
import subprocess
import sys

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support.heads import Objective, clusters, load_head

import mep_cli.sklearn
from mep_cli.sklearn import MEPClassifier


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator():
    assert {result["status"] for result in check_estimator(MEPClassifier())} <= {
        "passed",
        "skipped",
    }


def test_the_docstring():
    assert doctest.testmod(mep_cli.sklearn) == (0, 1)


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_in_a_pipeline_and_a_grid_search(jobs):
    x, y = clusters(120, noise=0.3)
    pipeline = make_pipeline(StandardScaler(), MEPClassifier())
    search = GridSearchCV(pipeline, {"mepclassifier__penalty": [None, 1]}, cv=3, n_jobs=jobs)
    assert search.fit(x, np.array(list("abcd"))[y]).best_score_ > 0.95


def test_it_loads_no_jax():
    script = (
        "import sys; from mep_cli.sklearn import MEPClassifier; "
        "MEPClassifier().fit([[0], [1]], [0, 1]).predict_proba([[2]]); "
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_is_the_fit_of_the_command(mep):
    x, y = clusters(100)
    y[:30] = 0
    np.savez("a.npz", x=x, y=y)
    report = mep("fit a.npz:x --labels :y --balanced --seed 3 --json").json
    model = MEPClassifier(class_weight="balanced", random_state=3).fit(x, y)
    weight, bias, _ = load_head("a.head.safetensors")
    np.testing.assert_allclose(model.coef_, weight, atol=1e-6)
    np.testing.assert_allclose(model.intercept_, bias, atol=1e-6)
    assert (model.penalty_, model.held_out_accuracy_) == (
        report["penalty"],
        report["held_out_accuracy"],
    )


def test_weights_are_the_costs_of_the_objective():
    x, y = clusters(60, 3)
    model = MEPClassifier(0.5, class_weight={0: 4, 2: 0.5}, tol=1e-4).fit(x, y)
    objective = Objective(x, np.eye(3, dtype=bool)[y], 0.5, costs=np.array([4, 1, 0.5])[y])
    found = objective.inner(model.coef_, model.intercept_)
    np.testing.assert_allclose(found, objective.optimum()[1], atol=0.03)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_unit_of_the_weights_changes_only_the_penalty(unit):
    x, y = clusters(200)
    plain, scaled = (MEPClassifier().fit(x, y, np.full(200, each)) for each in (1, unit))
    assert scaled.penalty_ == pytest.approx(unit * plain.penalty_)
    np.testing.assert_allclose(scaled.coef_, plain.coef_, atol=0.01)


def test_a_weight_too_small_for_float32_leaves_the_proof_true():
    x, y = clusters(200)
    weights = np.append(1e-60, np.ones(199))
    rough, exact = (MEPClassifier(0.01, tol=tol).fit(x, y, weights) for tol in (0.1, 1e-4))
    assert exact.objective_ < rough.objective_ <= exact.objective_ + rough.duality_gap_


def test_float64_keeps_the_digits_that_float32_would_lose():
    x, y = clusters(90, 2, noise=0.3)
    x = x.astype(float) + 1e9
    model = MEPClassifier().fit(x, y)
    assert model.score(x, y) == 1 and model.coef_.shape == (1, 6)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.int64, np.bool_, np.float16, np.float32])
def test_its_precision_is_that_of_logistic_regression(form):
    x, y = clusters()
    x = form(x.round())
    ours, theirs = MEPClassifier().fit(x, y), LogisticRegression(solver="newton-cg").fit(x, y)
    assert ours.coef_.dtype == theirs.coef_.dtype
    assert ours.predict_log_proba(x).dtype == theirs.predict_log_proba(x).dtype


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.int64])
def test_lists_and_integers_keep_their_digits(form):
    x = form(10**12 + np.arange(40)[:, None])
    y = np.arange(40) >= 20
    assert MEPClassifier().fit(x, y).score(x, y) == 1


def test_one_weight_for_all_rows():
    x, y = clusters()
    one, each = (MEPClassifier(1).fit(x, y, weight) for weight in (3, np.full(60, 3)))
    np.testing.assert_array_equal(one.coef_, each.coef_)
    with pytest.raises(ValueError, match="sample_weight"):
        MEPClassifier().fit(x, y, -1)


@pytest.mark.parametrize("classes", [2, 4])
def test_log_probabilities(classes):
    x, y = clusters(60, classes)
    model = MEPClassifier().fit(x, y)
    np.testing.assert_allclose(
        model.predict_log_proba(x), np.log(model.predict_proba(x)), atol=1e-5
    )
    assert np.isfinite(model.predict_log_proba(1e4 * x)).all()


def test_bad_input_is_named():
    x, y = clusters()
    with pytest.raises(ValueError, match="the penalty is 'l2'"):
        MEPClassifier("l2").fit(x, y)
    with pytest.raises(ValueError, match="the margin is None"):
        MEPClassifier(margin=None).fit(x, y)
    with pytest.warns(ConvergenceWarning):
        MEPClassifier(1e-8).fit(x[:, :1], y)
    x[7, 2] = np.nan
    with pytest.raises(ValueError, match="row 7 has a NaN"):
        MEPClassifier().fit(x, y)
