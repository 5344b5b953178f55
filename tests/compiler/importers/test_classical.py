"""Trees, linear models, SVMs and their like, in the forms that skl2onnx and onnxmltools write."""

import itertools
import json
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.helper import make_attribute

import tensorkiln as tk
from tensorkiln.errors import CallError, UnsupportedError
from tests.support import STRICT, kiln, run
from tests.support.harness import noise
from tests.support.onnx_models import onnx_model
from tests.support.optional import only_in_sweep, with_sweep
from tests.support.pages import blocks
from tests.support.verdicts import assert_agrees

F32, NAMES = np.float32, ["walk", 'r\xfcn "fast"', "idle"]
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = F32([-np.inf, -1e-45, -0.0, 0.0, 1e-45, 0.1, -2.5, 3e38, np.inf, np.nan])


def model(path, graph, attributes, version=3, **weights):
    """`attributes` are for the nodes of ONNX's ML domain, by their first output."""
    proto = onnx.load(onnx_model(path, graph, **weights))
    proto.opset_import[1].version = version
    for node in proto.graph.node:
        if node.output[0] in attributes:
            node.domain = "ai.onnx.ml"
            node.attribute.extend(
                make_attribute(*pair) for pair in attributes[node.output[0]].items()
            )
    onnx.save(proto, path)
    return path


def forest(kind, trees, depth, leaf, thresholds, modes=MODES[:1], seed=0):
    """Over four features. `leaf` gives a leaf's weights by target, from chance and the tree."""
    random, lists = np.random.default_rng(seed), defaultdict(list)

    def note(prefix, **values):
        for name, value in values.items():
            lists[f"{prefix}_{name}"].append(value)

    def grow(tree, node, level, numbers):
        is_leaf = level == depth or random.random() < 0.1
        children = (0, 0) if is_leaf else (next(numbers), next(numbers))
        note("nodes", treeids=tree, nodeids=node, featureids=int(random.integers(4)))
        note("nodes", truenodeids=children[0], falsenodeids=children[1])
        note("nodes", modes="LEAF" if is_leaf else str(random.choice(modes)))
        note("nodes", values=float(random.choice(thresholds)))
        note("nodes", missing_value_tracks_true=int(random.integers(2)))
        for target, weight in leaf(random, tree).items() if is_leaf else ():
            note(kind, treeids=tree, nodeids=node, ids=int(target), weights=float(weight))
        for child in () if is_leaf else children:
            grow(tree, child, level + 1, numbers)

    for tree in range(trees):
        grow(tree, 0, 0, itertools.count(1))
    return dict(lists)


def around(thresholds, *shape):
    """Each threshold, its two neighbours, and NaN."""
    near = [thresholds, *(np.nextafter(thresholds, F32(end)) for end in (-np.inf, np.inf))]
    return np.random.default_rng(0).choice(np.concatenate([*near, F32([np.nan, -np.nan])]), shape)


@pytest.mark.parametrize(
    ("thresholds", "dtype", "method"),
    [
        (EDGES, "float", "ranks"),
        (np.append(EDGES, noise(2000)), "float", "thresholds"),
        (EDGES, "double", "ranks"),
    ],
)
def test_trees_decide_as_onnx_runtime_does(tmp_path, thresholds, dtype, method):
    modes = MODES if method == "ranks" else MODES[:4]
    trees = forest("target", 12, 5, lambda r, tree: {tree % 3: r.integers(999)}, thresholds, modes)
    graph = f"({dtype}[2,4] x) => (float[2,3] y) {{ y = TreeEnsembleRegressor(x) }}"
    path = model(tmp_path / "m.onnx", graph, {"y": trees | {"n_targets": 3}})
    inputs = around(F32(trees["nodes_values"]), 500, 2, 4).astype(dtype.replace("float", "f"))
    (sums,) = assert_agrees(path, [inputs])
    assert len(np.unique(sums)) > 100
    (layer,) = (
        each for each in tk.load(path).bundle.manifest["layers"] if "trees" in each["kernel"]
    )
    assert layer["kernel"].endswith(method)


def classifier(path, kind, attributes, classes, columns=None):
    """With the label and the ZipMap that the exporters put behind it."""
    are_names = isinstance(classes[0], str)
    own, mapped = ("ints", "int64s") if "Tree" not in kind else ("int64s", "int64s")
    own, mapped = (f"classlabels_{'strings' if are_names else each}" for each in (own, mapped))
    key = "string" if are_names else "int64"
    graph = f"""(float[N,4] x) => ({key}[N] label, seq(map({key}, float)) scores) {{
        best, plain = {kind}(x) label = Identity(best) scores = ZipMap(plain) }}"""
    return model(path, graph, {"best": attributes | {own: classes}, "scores": {mapped: classes}})


LOGISTIC, SOFTMAX = ({"post_transform": name} for name in ("LOGISTIC", "SOFTMAX"))
ENSEMBLES = {
    "votes": (lambda r, _: dict(enumerate(np.eye(3)[r.integers(3)] / 20)), NAMES, {}),
    "votes that tie": (lambda r, _: {0: r.integers(2) / 20}, [3, 7], {}),
    "shares": (lambda r, _: dict(enumerate(r.dirichlet([1] * 3) / 20)), [9, 4, 6], {}),
    "boosting": (
        lambda r, tree: {tree % 3: r.normal()},
        NAMES,
        SOFTMAX | {"base_values": [0.5, 0.0, -1.0]},
    ),
    "shares of two": (lambda r, _: dict(enumerate(r.dirichlet([1] * 2) / 20)), [3, 7], {}),
    "shares of two names": (lambda r, _: dict(enumerate(r.dirichlet([1] * 2))), NAMES[:2], {}),
    "boosting of two": (lambda r, _: {0: r.normal()}, NAMES[:2], LOGISTIC | {"base_values": [0.5]}),
}


@pytest.mark.parametrize(
    "name", with_sweep(["votes that tie", "shares", "shares of two", "boosting of two"], ENSEMBLES)
)
def test_tree_classifiers(tmp_path, name):
    leaf, classes, settings = ENSEMBLES[name]
    trees = forest("class", 20, 4, leaf, noise(50)) | settings
    path = classifier(tmp_path / "m.onnx", "TreeEnsembleClassifier", trees, classes)
    labels, _ = assert_agrees(path, [noise(200, 1, 4)])
    assert len(np.unique(labels)) == len(classes)


@pytest.fixture
def path_with_names(tmp_path):
    weights = {"coefficients": np.eye(3, 4).ravel(), "intercepts": [0.0] * 3} | SOFTMAX
    return classifier(tmp_path / "m.onnx", "LinearClassifier", weights, NAMES)


def test_the_names_of_classes_reach_the_header_and_the_manifest(path_with_names, tmp_path):
    bundle = tk.compile(path_with_names, name="m")
    assert [each["classes"] for each in bundle.manifest["outputs"]] == [NAMES, NAMES]
    source = """#include <stdio.h>\n#include "m.h"
        const char *const names[M_OUTPUT0_CLASS_COUNT] = M_OUTPUT0_CLASS_NAMES;
        int main(void) { return puts(names[1]) < 0; }"""
    run("cc", *STRICT, "-I", bundle.path, "-xc", "-", "-o", tmp_path / "a", input=source.encode())
    assert run(tmp_path / "a").decode() == f"{NAMES[1]}\n"


def test_the_truth_may_name_the_models_classes(path_with_names):
    assert_agrees(path_with_names, [noise(20, 1, 4)])
    inputs, truth = np.eye(3, 4, dtype=F32)[[2, 0, 1, 1]], np.array(NAMES)[[2, 0, 1, 0]]
    assert tk.evaluate(tk.load(path_with_names), inputs, truth).score.accuracy == 0.75


@only_in_sweep
def test_a_board_tells_the_names(path_with_names, tmp_path):
    np.save(tmp_path / "x.npy", F32([[0, 9, 0, 0]]))
    given = [path_with_names, "--board", "host", "--input", tmp_path / "x.npy"]
    label, scores = json.loads(kiln("run", *given, "--json").stdout)["outputs"]
    assert label["labels"] == [scores["top"][0][0]["label"]] == [NAMES[1]]


def machine(kernel, counts, **more):
    pairs, total = len(counts) * (len(counts) - 1) // 2, sum(counts)
    return more | {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": noise(total, 4).ravel(),
        "coefficients": noise(len(counts) - 1, total).ravel(),
        "rho": noise(pairs) / 9,
    }


@pytest.mark.parametrize(
    ("kernel", "counts", "has_probabilities"),
    [("RBF", [5, 3, 6, 4], True), ("LINEAR", [4, 6, 5], False), ("POLY", [7, 5], False)],
)
def test_support_vector_classifiers(tmp_path, kernel, counts, has_probabilities):
    attributes = machine(kernel, counts, vectors_per_class=counts)
    if has_probabilities:
        attributes |= {"prob_a": noise(6) - 2, "prob_b": noise(1, 6)[0]}
    path = classifier(tmp_path / "m.onnx", "SVMClassifier", attributes, [8, 2, 5, 3][: len(counts)])
    labels, _ = assert_agrees(path, [noise(60, 1, 4)])
    assert len(np.unique(labels)) > 1


def test_regressors_and_norms(tmp_path):
    graph = """(float[2,4] x) => (float[2,1] y, float[2,1] inside, int64[2] label, float[2,2] p,
            float[2,4] scaled) {
        y = SVMRegressor(x) inside = SVMRegressor(x) label, p = LinearClassifier(x)
        unit = LpNormalization<p=1, axis=0>(x) scaled = Normalizer(unit) }"""
    attributes = {
        "y": machine("SIGMOID", [9, 0], n_supports=9),
        "inside": machine("RBF", [9, 0], n_supports=9, one_class=1),
        "label": {"coefficients": noise(4), "intercepts": [0.2], "classlabels_ints": [4, 2]}
        | LOGISTIC,
        "scaled": {"norm": "MAX"},
    }
    assert_agrees(model(tmp_path / "m.onnx", graph, attributes), [noise(40, 2, 4)])


def test_a_one_class_machine_agrees_at_its_margin(tmp_path):
    vectors, weights = noise(300, 4), np.full(300, 0.9)
    kernels = np.exp(-0.01 * ((vectors - vectors[0]).astype("f8") ** 2).sum(axis=1))
    attributes = {"kernel_type": "RBF", "kernel_params": [0.01, 0.0, 3.0], "n_supports": 300}
    attributes |= {"support_vectors": vectors.ravel(), "coefficients": weights}
    graph = "(float[1,4] x) => (float[1,1] y) { y = SVMRegressor(x) }"
    path = model(tmp_path / "m.onnx", graph, {"y": attributes | {"rho": [-weights @ kernels]}})
    (scores,) = assert_agrees(path, [vectors[0] + noise(20, 1, 4) * F32(1e-3)])
    assert np.abs(scores).max() < 0.1


def test_an_early_label_encoder_matches_nan(tmp_path):
    graph = "(float[3] x) => (int64[3] y) { y = LabelEncoder(x) }"
    keys = {"keys_floats": [2.0, np.nan], "values_int64s": [10, 20]}
    path = model(tmp_path / "m.onnx", graph, {"y": keys}, version=2)
    assert assert_agrees(path, [F32([[np.nan, 2, 0]])])[0].tolist() == [[20, 10, -1]]


def test_other_names_for_the_classes_change_a_blobs_layout(tmp_path):
    def layout(classes, gain=1.0):
        weights = {"coefficients": gain * noise(12), "intercepts": [0.5] * 3}
        path = classifier(tmp_path / "m.onnx", "LinearClassifier", weights, classes)
        return tk.compile(path, updatable=True).manifest["blob"]["layout_id"]

    assert layout(NAMES) == layout(NAMES, gain=2.0)
    assert len({layout(NAMES), layout(NAMES[::-1]), layout([*NAMES[:2], "sit"])}) == 3


def test_nearest_neighbours(tmp_path):
    graph = """(float[N,20] x) => (string[N,3] near) {
        same, squares = Scan<num_scan_inputs=1, body=b (float[?,20] q, float[20] row)
                => (float[?,20] next, float[?] out) <int64[1] axis={1}> {
            next = Identity(q) d = Sub(q, row) out = ReduceSumSquare<keepdims=0>(d, axis)
        }>(x, samples)
        rows = Transpose(squares) lengths = Sqrt(rows) least, at = TopK<largest=0>(lengths, k)
        near = ArrayFeatureExtractor(names, at) }"""
    constants = {
        "samples": noise(300, 20),
        "k": np.array([3]),
        "names": np.array(NAMES * 100, object),
    }
    path = model(tmp_path / "m.onnx", graph, {"near": {}}, **constants)
    assert len(np.unique(assert_agrees(path, [noise(30, 1, 20)]))) == 3
    assert tk.load(path).bundle.arena_bytes < 2 * 300 * 4  # the differences are not stored


def test_distances_by_onnx_runtimes_own_operator(tmp_path):
    graph = """(float[2,4] x) => (float[2,9] y) { some = ArrayFeatureExtractor(x, at)
        y = com.microsoft.CDist<metric="euclidean">(some, samples) }"""
    path = model(tmp_path / "m.onnx", graph, {"some": {}}, samples=noise(9, 2), at=np.array([3, 0]))
    proto = onnx.load(path)
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path)
    assert_agrees(path, [noise(5, 2, 4)])


def test_the_docs_lines_export_a_forest(tmp_path, monkeypatch):
    pytest.importorskip("skl2onnx", reason="it comes with the extra `benchmarks`")
    from sklearn.ensemble import RandomForestClassifier

    samples = noise(60, 4)
    fitted = RandomForestClassifier(10, random_state=0).fit(samples, NAMES * 20)
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/classical-models.md", "py"), {"forest": fitted, "samples": samples})
    labels, _ = assert_agrees(tmp_path / "forest.onnx", [samples[:, None]])
    assert fitted.classes_[labels.ravel()].tolist() == fitted.predict(samples).tolist()


def test_an_isolation_forest_becomes_one_layer(tmp_path):
    nodes, attributes = "", {}
    for i in range(3):
        tree = forest("target", 1, 4, lambda *_: {0: 0}, noise(30), seed=i + 7)
        leaves = tree["target_nodeids"]
        attributes[f"leaf{i}"] = tree | {"n_targets": 1, "target_weights": F32(leaves)}
        attributes[f"size{i}"] = {
            "keys_int64s": leaves[1:],
            "values_floats": noise(len(leaves) - 1) + 3,
        }
        nodes += f"""own{i} = Gather<axis=1>(x, order) leaf{i} = TreeEnsembleRegressor(own{i})
            id{i} = Cast<to=7>(leaf{i}) size{i} = LabelEncoder(id{i})
            column{i} = Reshape(size{i}, shape) most{i} = Max(column{i}, two) log{i} = Log(most{i})
            depth{i} = Mul(log{i}, leaf{i}) """
    graph = f"(float[N,4] x) => (float[N,1] y) {{ {nodes} y = Sum(depth0, depth1, depth2) }}"
    constants = {"order": np.array([2, 0, 3, 1]), "shape": np.array([-1, 1]), "two": F32([2])}
    path = model(tmp_path / "m.onnx", graph, attributes, **constants)
    assert len(np.unique(assert_agrees(path, [noise(99, 1, 4)]))) > 9
    assert len(tk.load(path).bundle.manifest["layers"]) == 1


def test_encoders_of_numbers_and_of_names(tmp_path):
    graph = """(string[2] name, float[2] x) => (float[2,3] hot, string[2] word, int64[2] rank) {
        hot = OneHotEncoder(name) word = LabelEncoder(x) rank = LabelEncoder(word) }"""
    attributes = {
        "hot": {"cats_strings": NAMES},
        "word": {"keys_floats": [2.0, np.nan, -1.0], "values_strings": NAMES},
        "rank": {"keys_strings": NAMES[::-1], "values_int64s": [10, 20, 30]},
    }
    path = model(tmp_path / "m.onnx", graph, attributes, version=4)
    inputs = [np.array([[0, 1], [2, 9]]), F32([[2, np.nan], [-1, 0]])]
    assert assert_agrees(path, inputs)[2].tolist() == [[30, 20], [10, -1]]


def test_an_unknown_category_fails_the_run_if_the_encoder_says_so(tmp_path):
    graph = "(int64[1] x) => (float[1,2] y) { y = OneHotEncoder(x) }"
    f = tk.load(model(tmp_path / "m.onnx", graph, {"y": {"cats_int64s": [4, 6], "zeros": 0}}))
    assert f(np.array([6])).tolist() == [[0, 1]]
    with pytest.raises(CallError, match="index"):
        f(np.array([5]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "leads back into itself"),
        ({"nodes_truenodeids": [8, 0, 0]}, "leads to no node"),
        ({"nodes_featureids": [4, 0, 0]}, "reads feature 4, but gets 4"),
        ({"nodes_values": [1.0]}, "differ in length"),
        ({"target_ids": [0, 1]}, "a score that it lacks"),
        ({"aggregate_function": "MAX"}, "only the sum and the average"),
        ({"post_transform": "PROBIT"}, "PROBIT is not supported"),
    ],
)
def test_a_broken_tree_is_refused(tmp_path, change, reason):
    stump = forest("target", 1, 1, lambda *_: {0: 1}, [0.5]) | {"n_targets": 1}
    graph = "(float[1,4] x) => (float[1,1] y) { y = TreeEnsembleRegressor(x) }"
    with pytest.raises(UnsupportedError, match=reason):
        tk.compile(model(tmp_path / "m.onnx", graph, {"y": stump | change}))


def test_arithmetic_on_names_is_refused(tmp_path):
    graph = "(int64[1] x) => (bool[1] y) { name = Gather(names, x) y = Equal(name, name) }"
    with pytest.raises(UnsupportedError, match=r"(?s)computes on strings.*#1 Equal"):
        tk.compile(onnx_model(tmp_path / "m.onnx", graph, 19, names=np.array(NAMES, object)))
