"""Models as scikit-learn, XGBoost and LightGBM export them by default, against those libraries."""

import numpy as np
import pytest

import glowbridge

pytestmark = pytest.mark.slow
NAMES = np.array(["red", "rosé", "white"])


@pytest.fixture(scope="module")
def wine():
    x, y = pytest.importorskip("sklearn.datasets").load_wine(return_X_y=True)
    return x.astype(np.float32), y


def assert_same(model, exported, x, **options):
    bundle = glowbridge.compile(
        exported, dim=f"batch=1..{len(x)}", shape=f"batch,{x.shape[1]}", **options
    )
    *label, scores = bundle.run({bundle.manifest.inputs[0].name: x}).values()
    if not label:
        np.testing.assert_allclose(scores.ravel(), model.predict(x), 1e-5)
        return
    expected = model.predict(x)
    found = np.array(bundle.labels)[label[0]] if expected.dtype.kind in "UO" else label[0]
    np.testing.assert_array_equal(found, expected)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(scores, model.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("kind", ["forest", "boosting", "svm", "logistic", "float64 regressor"])
def test_scikit_learn(wine, kind):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    from sklearn import ensemble, linear_model, pipeline, preprocessing, svm

    x, y = wine
    scaled = lambda last: pipeline.make_pipeline(preprocessing.StandardScaler(), last)  # noqa: E731
    model, targets = {
        "forest": (ensemble.RandomForestClassifier(21, random_state=0), NAMES[y]),
        "boosting": (ensemble.GradientBoostingClassifier(n_estimators=8), y == 1),
        "svm": (scaled(svm.SVC()), NAMES[y]),
        "logistic": (scaled(linear_model.LogisticRegression()), 3 * y),
        "float64 regressor": (ensemble.RandomForestRegressor(5, random_state=0), y + 1.5),
    }[kind]
    x = x.astype(np.float64) if "float64" in kind else x
    assert_same(model.fit(x, targets), to_onnx(model, x[:1]), x)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("classes", [2, 3])
def test_boosting_with_missing_values(wine, library, classes):
    tools, module = pytest.importorskip("onnxmltools"), pytest.importorskip(library)
    x, y = wine
    x = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.float32("nan"), x)
    kind = module.XGBClassifier if library == "xgboost" else module.LGBMClassifier
    model = kind(n_estimators=8, n_jobs=1).fit(x, y % classes)
    types = [("x", tools.convert.common.data_types.FloatTensorType([None, x.shape[1]]))]
    exported = getattr(tools, f"convert_{library}")(model, initial_types=types)
    assert_same(model, exported, x, target="cortex-m0plus")
