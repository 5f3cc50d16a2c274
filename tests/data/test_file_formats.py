"""Data as people keep it. Each run is compared with scikit-learn or pandas."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file
from sklearn.impute import SimpleImputer
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch.utils.data import TensorDataset

from p2p_recon import InputError, Scenario, open_run, run, run_sweep

pytestmark = pytest.mark.usefixtures("without_report")

RNG = np.random.default_rng(0)
Y = np.arange(60) % 3
TREES = np.array(["ash", "elm", "red oak"])[Y]
X = (2 * np.eye(3)[Y] + RNG.normal(size=(60, 3))).round(2)
X[X < -0.5] = 0
X[30] = X[0]  # A copy of the first row is no recurring header.
TRAIN = np.arange(60) < 45
FRAME = pd.DataFrame(X, columns=list("abc")).assign(label=TREES)
SOIL = np.array(["clay", "wet, sand", "ID"])[RNG.integers(3, size=60)].astype(object)
SOIL[50] = "peat"  # Only a test row has this.
GAPPY = FRAME.assign(soil=SOIL, b=FRAME.b.mask(np.arange(60) % 7 == 2))
GAPPY.loc[5, "soil"] = None


def static(source, **data):
    data = {"source": source, "standardise": False, "test_per_class": 5} | data
    keys = {"missions": {"mode": "static"}, "topology": "complete", "runtime": {"engine": "local"}}
    return Scenario(data=data, **keys)


def assert_is_nearest_centroid(result, inputs=X, labels=TREES, train=TRAIN):
    plain = NearestCentroid().fit(inputs[train], labels[train])
    assert result.prototypes["classes"].tolist() == plain.classes_.tolist()
    np.testing.assert_allclose(result.prototypes["means"][-1], plain.centroids_, atol=1e-5)
    accuracy = plain.score(inputs[~train], labels[~train])
    assert result.summary["accuracy"]["min"] == pytest.approx(accuracy)
    return plain.predict(inputs).tolist()


def answers(result, given):
    return [each.nearest for each in result.predict(given, unknown=0)]


def csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def arff(rows, more=""):
    numbers = "@ATTRIBUTE\ta\tREAL\n@attribute 'b' integer\n@attribute c numeric\n"
    return f"% Trees\n@relation 'my trees'\n\n{numbers}{more}@data\n% None is felled.\n{rows}"


KINDS = "@attribute kind {ash, elm, 'red oak'}\n"
SPARSE = "".join(
    "{" + ", ".join(f"{n} {cell!r}" for n, cell in enumerate(row) if cell not in (0, "ash")) + "}\n"
    for row in FRAME.to_numpy().tolist()
)
TEXTS = {
    "no header.csv": csv(header=False),
    "titled.csv": "Trees\n" + csv(header=False, sep=";", decimal=","),
    "uci.data": csv(header=False).replace(",", ", ") + "\n",
    "spaces.txt": csv(sep=" "),
    "from r.txt": csv(sep=" ", index=True, index_label=False, quoting=2),
    "aligned.dat": "".join(f'{a:7} {b:7} {c:7}\t"{tree}"\n' for a, b, c, tree in FRAME.to_numpy()),
    "commented.txt": "# " + csv(sep=" "),
    "dense.arff": arff(csv(header=False).replace("red oak", "'red oak'"), KINDS),
    "sparse.arff": arff(SPARSE, KINDS),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_table_keeps_every_row_and_is_predicted_in_its_own_form(name, tmp_path):
    (path := tmp_path / name).write_text(TEXTS[name])
    plain = assert_is_nearest_centroid(result := run(static(path)))
    assert answers(result, path) == answers(result, FRAME[list("abc")]) == plain


def test_columns_with_no_header_go_by_number_also_in_new_rows(tmp_path):
    (path := tmp_path / "wine.data").write_text(
        csv(FRAME.assign(label=Y)[["label", *"abc"]], header=False)
    )
    with pytest.raises(InputError, match=r"called 1 to 4: set data\.label_column"):
        run(static(path))
    run(static(path, label_column=1), out=tmp_path / "out")
    plain = assert_is_nearest_centroid(result := open_run(tmp_path / "out"), labels=Y)
    (unlabelled := tmp_path / "new.csv").write_text(csv(FRAME[list("abc")][:1], header=False))
    assert answers(result, unlabelled) == plain[:1]
    assert answers(result, pd.read_csv(path, header=None)) == plain


@pytest.mark.parametrize(("first", "labels"), [("400,410,420,species", TREES), ("0,1,2,3", Y)])
def test_a_first_row_that_could_be_either_is_asked_about(first, labels, tmp_path):
    whole = pd.DataFrame((X * 100).round().astype(int)).assign(label=labels)
    (path := tmp_path / "t.csv").write_text(f"{first}\n{csv(whole, header=False)}")
    with pytest.raises(InputError, match="could be a header or an example"):
        run(static(path))
    result = run(static(path, header=True, label_column=first.split(",")[-1]))
    assert_is_nearest_centroid(result, whole[[0, 1, 2]].to_numpy(), labels)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_alone_or_with_its_test_file(zero_based, tmp_path):
    (folder := tmp_path / "both").mkdir()
    for name, rows in {"all.txt": Y >= 0, "both/trees": TRAIN, "both/trees.t": ~TRAIN}.items():
        dump_svmlight_file(X[rows], Y[rows] - 1, str(tmp_path / name), zero_based=zero_based)
    assert_is_nearest_centroid(run(static(tmp_path / "all.txt")), labels=Y - 1)
    plain = assert_is_nearest_centroid(
        result := run(static(folder, test_per_class=1)), labels=Y - 1
    )
    assert answers(result, tmp_path / "all.txt") == plain
    (short := tmp_path / "short").write_text(f"0 {2 - zero_based}:5\n")
    assert answers(result, short) == answers(result, [0, 5, 0]) == [0]


def leaf(path, rows, users):
    path.parent.mkdir(parents=True, exist_ok=True)
    held = {f"u{user}": rows & (np.arange(60) % 4 == user) for user in users}
    data = {user: {"x": X[own].tolist(), "y": Y[own].tolist()} for user, own in held.items()}
    path.write_text(json.dumps({"users": list(data), "user_data": data}))
    return path


def test_leaf_gives_each_user_a_client(tmp_path):
    for split, rows in (("train", TRAIN), ("test", ~TRAIN)):
        leaf(tmp_path / f"data/{split}/all_0.json", rows, [0, 1, 2])
        last = leaf(tmp_path / f"data/{split}/all_1.json", rows, [3])
    result = run(static(tmp_path), out=tmp_path / "out")
    plain = assert_is_nearest_centroid(result, labels=Y)
    assert result.names == ["u0", "u1", "u2", "u3"]
    assert np.bincount(result.observations["client"]).tolist() == [12, 11, 11, 11]
    assert answers(result, last) == answers(open_run(tmp_path / "out"), last) == plain[47::4]
    alone = run(static(leaf(tmp_path / "one.json", Y >= 0, range(4)), test_per_class=0))
    assert np.bincount(alone.observations["client"]).tolist() == [15] * 4


@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "train_data train_labels val_data val_labels"]
)
def test_an_npz_with_train_and_test_arrays(names, tmp_path):
    arrays = dict(zip(names.split(), [X[TRAIN], Y[TRAIN, None], X[~TRAIN], Y[~TRAIN]], strict=True))
    np.savez(path := tmp_path / "keras.npz", **arrays)
    for source in (arrays, path):
        plain = assert_is_nearest_centroid(
            result := run(static(source, test_per_class=1)), labels=Y
        )
    assert answers(result, path) == plain[45:]


def plainly_encoded(frame, train, strategy="mean"):
    soil = make_pipeline(
        SimpleImputer(strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    steps = (SimpleImputer(strategy=strategy), list("abc")), (soil, ["soil"])
    frame = frame.astype({"soil": object}).fillna(np.nan)
    return make_column_transformer(*steps).fit(frame[train]).transform(frame)


@pytest.mark.parametrize(
    ("form", "fill"), [("csv", "mean"), ("arff", "median"), ("frame", "mean"), ("frames", "median")]
)
def test_categories_and_gaps_are_fitted_on_the_training_rows_and_stored(form, fill, tmp_path):
    source = new = GAPPY
    if form == "frames":
        source = GAPPY[TRAIN], GAPPY[~TRAIN]
    elif form == "csv":
        (source := (new := tmp_path / "t.csv")).write_text(csv(GAPPY, na_rep="?"))
    elif form == "arff":
        rows = csv(GAPPY, header=False, na_rep="?").replace("red oak", "'red oak'")
        more = KINDS.replace("kind", "class") + "@attribute soil {peat, clay, 'wet, sand', ID}\n"
        (source := (new := tmp_path / "t.arff")).write_text(arff(rows, more))
    result = run(static(source, categories=form != "arff", missing=fill), out=tmp_path / "out")
    plain = assert_is_nearest_centroid(result, inputs := plainly_encoded(GAPPY, TRAIN, fill))
    assert result.summary["features"] == [*"abc", "soil=ID", "soil=clay", "soil=wet, sand"]
    stored = open_run(tmp_path / "out")
    rows = GAPPY.drop(columns="label").to_numpy().tolist()
    assert answers(stored, new) == answers(stored, rows) == answers(result, inputs) == plain
    assert_is_nearest_centroid(run(tmp_path / "out/scenario.yaml"), inputs)


def test_a_split_that_is_drawn_anew_is_encoded_anew_also_in_a_sweep():
    scenario = static(GAPPY, categories="soil", missing="mean", resplit=True)
    train = np.isin(np.arange(60), (result := run(scenario)).observations["example"])
    assert (train != TRAIN).any()
    assert_is_nearest_centroid(result, plainly_encoded(GAPPY, train), train=train)
    assert run_sweep(scenario, seeds=1).table["accuracy"][0] == result.summary["accuracy"]["mean"]


def test_under_privacy_only_the_base_classes_decide_the_encoding():
    scenario = static(GAPPY, categories=True, missing="mean").replace(
        privacy={"min_examples": 2}, clients={"count": 1}
    )
    with pytest.raises(InputError, match=r"data\.categories: under privacy"):
        run(scenario)
    public = plainly_encoded(GAPPY, TRAIN & (Y == 0))
    means = run(scenario.replace({"data.base_classes": 1})).prototypes["means"][-1]
    np.testing.assert_allclose(means[0], public[TRAIN & (Y == 1)].mean(axis=0), atol=1e-5)


def test_dropped_rows_are_those_that_pandas_drops_and_the_rest_keep_their_numbers(tmp_path):
    frame = GAPPY.drop(columns="soil").assign(label=pd.Series(Y).mask(np.arange(60) == 0))
    (path := tmp_path / "t.csv").write_text(csv(frame, na_rep="NA"))
    kept = frame.dropna()
    train = (kept.groupby("label").cumcount(ascending=False) >= 5).to_numpy()
    result = run(static(path, missing="drop"))
    assert_is_nearest_centroid(result, X[kept.index], Y[kept.index], train)
    assert sorted(result.observations["example"]) == kept.index[train].tolist()
    with pytest.raises(InputError, match=r"line 4, column 'b' holds 'NA'.*the run filled no cells"):
        result.predict(path)


def test_an_arrays_nans_are_filled():
    inputs = GAPPY[list("abc")].to_numpy()
    filled = SimpleImputer().fit(inputs[TRAIN]).transform(inputs)
    plain = assert_is_nearest_centroid(
        result := run(static((inputs, TREES), missing="mean")), filled
    )
    assert answers(result, inputs) == plain


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", csv(GAPPY), "line 4, column 'b' is empty; data.missing: drop"),
        ("t.csv", csv(FRAME.assign(soil=SOIL)), "line 2, column 'soil'.*data.categories: true"),
        ("t.csv", csv().replace("label", "species"), "data.label_column: .*'species'"),
        ("t.arff", arff("1,2,3,ash\n1,?,3,elm\n", KINDS), "line 11, column 'b'.*data.missing"),
        ("t.arff", arff("1,2,3,5%\n", KINDS), "5% not found in nominal declaration, at line 10"),
        ("t.svm", "1 1:2\n0 1:x\n", "t.svm, line 2: not readable as LIBSVM"),
        ("t.svm", "1 1:2\n0 2000000000:1\n", "as a dense array is over the limit"),
        ("t.json", "[1]", "must be laid out as LEAF's"),
        ("t.json", '{"user_data": {"u": {"x": ["To be"], "y": [","]}}}', "user 'u': x holds text"),
        ("t.json", '{"user_data": {"u": {"x": [[1]], "y": []}}}', "x and y, of one length"),
        ("t.csv", "#DIV/0!,2,1,ash\n" + csv(header=False), "could be a header or an example"),
        ("t.xyz", csv(), "set data.format"),
    ],
)
def test_what_cannot_be_read_is_named(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run(static(tmp_path / name))


def trained(source, task, **data):
    learner = {"name": "dpsgd", "model": "linear", "rounds": 3, "options": {"reference_epochs": 0}}
    scenario = static(source, task=task, test_share=0.25, **data)
    return run(scenario.replace(learner=learner, clients={"count": 2}))


@pytest.mark.parametrize("form", ["arff", "libsvm", "multi-label libsvm"])
def test_a_file_gives_the_same_targets_as_arrays_do(form, tmp_path):
    task, targets, path = "regression", (X @ [1, -2, 0.5]).round(2), tmp_path / "rows"
    if form == "arff":
        rows = csv(FRAME.assign(label=targets), header=False) + "1,2,3,?\n"
        path.write_text(arff(rows, "@attribute height real\n"))
    else:
        if form == "multi-label libsvm":
            task, targets = "multi-label", (X > 0.5).astype(int)
        dump_svmlight_file(X, targets, str(path), multilabel=task == "multi-label")
    ours, plain = trained(path, task, missing="drop"), trained((X, targets), task)
    inputs = torch.tensor(X, dtype=torch.float32)
    torch.testing.assert_close(ours.model()(inputs), plain.model()(inputs))
    assert len(ours.predict(path if "libsvm" in form else FRAME)) == 60


def test_pairs_that_could_be_examples_or_clients_are_asked_about():
    with pytest.raises(InputError, match="could hold an example or a client in each pair"):
        trained([(np.ones((3, 4, 4)), np.ones(3))] * 9, "regression")


def data_set(rows):
    return TensorDataset(torch.tensor(X[rows]), torch.tensor(Y[rows]))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("make", [data_set, lambda rows: (X[rows], Y[rows])])
def test_each_client_may_have_its_own_train_and_test_set(make, count):
    own = [np.arange(60) // 3 % count == client for client in range(count)]
    pairs = [(make(rows & TRAIN), make(rows & ~TRAIN)) for rows in own]
    halves = {"train": [train for train, _ in pairs], "test": make(~TRAIN)}
    for source in (pairs, dict(zip("xyz", pairs, strict=False)), halves):
        assert_is_nearest_centroid(result := run(static(source, test_per_class=1)), labels=Y)
        sizes = [(rows & TRAIN).sum() for rows in own]
        assert np.bincount(result.observations["client"]).tolist() == sizes


def test_no_client_loses_all_its_rows_to_a_large_test_set():
    thirds = [data_set(np.arange(60) // 20 == client) for client in range(3)]
    held = np.bincount(run(static(thirds, test_per_class=14)).observations["client"])
    assert held.tolist() == pytest.approx([6, 6, 6], abs=1)


def test_a_list_of_two_is_asked_about_and_either_answer_works():
    sets = [data_set(TRAIN), data_set(~TRAIN)]
    with pytest.raises(InputError, match="could be two clients, or a train and a test set"):
        run(static(sets))
    assert_is_nearest_centroid(run(static({"train": sets[0], "test": sets[1]})), labels=Y)
    assert_is_nearest_centroid(run(static(sets).replace(clients={"count": 3})), labels=Y)
    clients = run(static(dict(enumerate(sets)), test_per_class=0))
    assert np.bincount(clients.observations["client"]).tolist() == [45, 15]


@pytest.mark.parametrize("in_one_column", [False, True])
def test_tokens_in_a_frame_stay_integers(in_one_column):
    tokens = 10 * Y[:, None] + RNG.integers(10, size=(60, 2))
    frame = pd.DataFrame(
        {"ids": list(tokens)} if in_one_column else dict(zip("ab", tokens.T, strict=True))
    )
    model = torch.nn.EmbeddingBag(30, 3)
    learner = {"name": "dpsgd", "model": model, "rounds": 3, "options": {"reference_epochs": 0}}
    ours, plain = (
        run(static((inputs, Y)).replace(learner=learner, clients={"count": 2}))
        for inputs in (frame, tokens)
    )
    assert torch.equal(ours.model()(torch.tensor(tokens)), plain.model()(torch.tensor(tokens)))
    assert answers(ours, frame) == answers(plain, tokens)


def test_a_time_may_have_a_decimal_comma(tmp_path):
    rows = "train;p;0;cat;0,5\ntrain;q;2,5;dog;3,5\ntest;;;cat;1\ntest;;;dog;3\n"
    (path := tmp_path / "t.csv").write_text(f"split;client;time;label;a\n{rows}")
    result = run(static(path, base_classes=0).replace({"missions.mode": "staggered"}))
    assert result.observations["time"].tolist() == [0, 2.5]


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_what_numpy_saves_by_default_has_whole_labels_and_plain_names(tmp_path, delimiter):
    path, header = tmp_path / "rows.txt", delimiter.join(["a", "b", "c", "label"])
    np.savetxt(path, np.c_[X, 5 * Y], delimiter=delimiter, header=header)
    result = run(static(path))
    assert result.summary["features"] == ["a", "b", "c"]
    assert answers(result, FRAME) == assert_is_nearest_centroid(result, labels=5 * Y)


@pytest.mark.parametrize("gap", ["", "NA"])
def test_a_gap_among_numbered_clients_changes_no_name(tmp_path, gap):
    clients = np.where(np.arange(60) < 55, np.array([2, 10])[np.arange(60) % 2], np.nan)
    frame = FRAME.assign(client=clients, split=np.where(TRAIN, "train", "test"))
    (path := tmp_path / "rows.csv").write_text(csv(frame, na_rep=gap))
    scenario = Scenario(
        data={"source": path}, missions={"mode": "static"}, runtime={"engine": "local"}
    )
    assert run(scenario).names == ["2", "10"]


def test_labels_that_a_frame_still_has_are_not_encoded_as_a_feature():
    frame = FRAME.rename(columns={"label": "tree"})
    result = run(static((frame, frame.tree), categories=True))
    assert result.summary["features"] == [*"abc"]
    assert_is_nearest_centroid(result)


def test_a_client_that_only_test_rows_name_is_named_in_a_note():
    clients = np.where(np.arange(60) % 2, "ann", "bob")
    clients[59] = "anm"
    result = run(static(FRAME.assign(client=clients, split=np.where(TRAIN, "train", "test"))))
    (note,) = (note for note in result.summary["notes"] if "no training row" in note)
    assert re.findall("'(.*?)'", note) == ["anm"]


def test_a_masked_cell_is_missing():
    is_masked = np.zeros(X.shape, bool)
    is_masked[3, 1] = True
    masked = np.ma.masked_array(np.where(is_masked, -9999, X), is_masked)
    with pytest.raises(InputError, match=r"row 3 .* data\.missing"):
        run(static((masked, TREES)))
    dropped = run(static((masked, TREES), missing="drop"))
    kept = ~is_masked.any(axis=1)
    assert_is_nearest_centroid(dropped, X[kept], TREES[kept], TRAIN[kept])
