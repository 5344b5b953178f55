"""The operators that scikit-learn, XGBoost and LightGBM are exported to.

Their specification leaves much open. There we do as ONNX Runtime does, which the exporters target.
"""

from collections.abc import Callable
from typing import Any

from tensorkiln.compiler.importers.onnx.classical import encoders, linear, trees
from tensorkiln.compiler.importers.onnx.converters import Call

CLASSICAL: dict[str, Callable[[Call], Any]] = {
    "ArrayFeatureExtractor": encoders.feature_extractor,
    "CDist": linear.distances,
    "LabelEncoder": encoders.label_encoder,
    "LinearClassifier": linear.linear_classifier,
    "OneHotEncoder": encoders.one_hot_encoder,
    "SVMClassifier": linear.svm_classifier,
    "SVMRegressor": linear.svm_regressor,
    "TreeEnsemble": trees.ensemble,
    "TreeEnsembleClassifier": trees.classifier,
    "TreeEnsembleRegressor": trees.regressor,
    "ZipMap": lambda call: call.inputs[0],
}
