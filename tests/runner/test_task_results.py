"""Targets as people keep them, what is refused, and how a task's results are named."""

import base64
import json
import re

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import p2p_recon
from p2p_recon import InputError, Scenario, run
from p2p_recon.cli import main
from p2p_recon.sweep.paper import paper_tables

pytestmark = pytest.mark.draws

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3)).round(3)
Y = (X @ RNG.normal(size=(3, 2)) * 1000 + 5000).round(1)
FLAGS = (X > 0).astype(int)
TAGS = [[name for name, flag in zip("abc", row, strict=True) if flag] for row in FLAGS]
COLUMNS = {"u": X[:, 0], "v": X[:, 1], "w": X[:, 2], "price": Y[:, 0], "rent": Y[:, 1]}


def scenario(source, task="regression", **data):
    return Scenario(
        data={"source": source, **({"task": task} if task else {}), **data},
        learner={"name": "dpsgd", "rounds": 10, "options": {"reference_epochs": 0}},
        clients={"count": 3},
        topology="ring",
        missions={"mode": "static"},
        evaluation={"points": 2},
        runtime={"engine": "local"},
    )


def table(path, columns, delimiter=",", mark="."):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("\n".join(delimiter.join(map(str, row)) for row in rows).replace(".", mark))
    return path


def test_every_form_of_targets_gives_the_same_run(tmp_path):
    import pyarrow

    np.savez(tmp_path / "arrays.npz", x=X, y=Y)
    both, frame = {"label_column": ["price", "rent"]}, pyarrow.table(COLUMNS)
    wanted = run(scenario((X, Y))).predict(X)
    for source, keys in [
        (tmp_path / "arrays.npz", {}),
        (table(tmp_path / "houses.csv", COLUMNS, ";", ","), both),
        (frame, both),
        ((frame.select(["u", "v", "w"]), frame.select(["price", "rent"])), {}),
        ({"x": X, "price": Y[:, 0], "rent": list(Y[:, 1])}, both),
        (TensorDataset(torch.tensor(X), torch.tensor(Y)), {}),
    ]:
        np.testing.assert_array_equal(run(scenario(source, **keys)).predict(X), wanted)


def test_every_form_of_label_sets_gives_the_same_run(tmp_path):
    tags = dict(zip("uvw", X.T, strict=True)) | {"tags": ["|".join(row) for row in TAGS]}
    wanted = run(scenario((X, FLAGS), "multi-label")).predict(X)
    assert (wanted == FLAGS).mean() > 0.6
    for source, keys in [
        ((X, TAGS), {}),
        (table(tmp_path / "tags.csv", tags), {"label_column": "tags"}),
    ]:
        result = run(scenario(source, "multi-label", **keys))
        np.testing.assert_array_equal(result.predict(X), wanted)
        assert result.summary["targets"] == result.model().targets == ["a", "b", "c"]


def test_a_missing_target_is_never_filled_in():
    gappy = np.where(np.arange(len(X))[:, None] == 7, np.nan, Y)
    with pytest.raises(InputError, match=r"row 7.*is missing"):
        run(scenario((X, gappy)))
    assert 7 not in run(scenario((X, gappy), missing="mean")).observations["example"]


@pytest.mark.parametrize(
    ("targets", "changes", "cause"),
    [
        (Y, {"learner.name": "prototypes"}, "data.task: .*only classifies"),
        (Y, {"learner.loss": "cross-entropy"}, "learner.loss: .*use mse"),
        (Y, {"learner.model": torch.nn.Linear(3, 1)}, "learner.model: .*which is 2"),
        (Y, {"evaluation.metrics": "worst-class"}, "evaluation.metrics: .*classification"),
        (Y, {"faults": [{"kind": "wrong_labels", "clients": [0]}]}, "faults.0.kind"),
        (Y, {"data.base_classes": 2}, "data.base_classes"),
        (Y, {"data.source": "glyphs"}, "data.task: regression needs"),
        (Y, {"data.task": "multi-label"}, "must hold 0 or 1"),
        (["cheap"] * len(X), {}, "must be a number"),
    ],
)
def test_what_doesnt_suit_a_task_is_refused(targets, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(scenario((X, targets)).replace(changes))


def test_targets_with_no_task_get_advice(tmp_path):
    path = table(tmp_path / "houses.csv", COLUMNS)
    for source, keys in [
        ((X, Y[:, 0]), {}),
        ((X, Y[:, 0].round()), {}),
        ((X, FLAGS), {}),
        ((X, TAGS), {}),
        (path, {"label_column": "price"}),
        (path, {"label_column": ["price", "rent"]}),
    ]:
        with pytest.raises(InputError, match=r"data\.task"):
            run(scenario(source, None, **keys))


def test_a_skew_gives_clients_other_ranges_of_the_target():
    def spread(**missions):
        seen = run(scenario((X, Y)).replace(missions=missions)).observations
        return np.std([Y[seen["example"][seen["client"] == n], 0].mean() for n in range(3)])

    assert spread(skew="classes", classes=4) > 2 * spread()


def all_text(folder):
    """Return the text of a folder's results, with the pictures in its report."""
    paths = [path for path in folder.rglob("*") if path.suffix in (".csv", ".html")]
    text = "".join(path.read_text() for path in paths)
    pictures = re.findall(r"svg\+xml;base64,([^\"]*)", text)
    return text + "".join(base64.b64decode(picture).decode() for picture in pictures)


def test_a_run_folder_names_the_measure_and_predicts_in_own_units(tmp_path, capsys):
    rows, folder = [], tmp_path / "run"
    given = scenario((X, Y), label_column=["price", "rent"], validation=0.2)
    keys = {"learner.options.reference_epochs": 1, "evaluation.local": True}
    result = run(given.replace(keys), out=folder, callbacks=[rows.append])
    opened = p2p_recon.open_run(folder)
    assert opened.summary == result.summary == json.loads((folder / "summary.json").read_text())
    assert list(rows[-1]) == list(result.metrics) == list(opened.metrics)
    assert rows[-1]["r2_mean"] == opened.summary["r2"]["mean"]
    assert "accura" not in (all_text(folder) + repr(opened)).lower()
    assert "class" not in "".join([*opened.observations, *opened.clients, repr(opened)])
    np.testing.assert_array_equal(run(folder / "scenario.yaml").predict(X), result.predict(X))

    exported = torch.export.load(result.export(tmp_path / "model.pt2")).module()
    np.testing.assert_allclose(exported(torch.tensor(X).float()), result.predict(X), rtol=1e-6)
    np.save(tmp_path / "new.npy", X[:2])
    capsys.readouterr()
    main(["predict", str(folder), str(tmp_path / "new.npy"), "--json"])
    values = [each["values"] for each in json.loads(capsys.readouterr().out)]
    np.testing.assert_allclose(values, result.predict(X[:2]), rtol=1e-6)


def test_a_sweep_names_the_measure():
    given = scenario((X, FLAGS), "multi-label")
    sweep = p2p_recon.run_sweep(given, {"learner.name": ["dpsgd", "fedavg"]}, 1)
    assert sweep.table["f1"][0] == run(given).summary["f1"]["mean"]
    assert {"f1", "f1_ci"} <= sweep.means.keys()
    latex = paper_tables(sweep._record, sweep._panels)["table.tex"]
    assert f"{sweep.table['f1'][0]:.4f}" in latex
    labels = [sweep.plot(kind).axes[0].get_ylabel() for kind in ("f1", "ascent")]
    assert labels == ["Final F1", "F1"]
    assert "accura" not in "".join([latex, repr(sweep), *sweep.table, *sweep.means]).lower()


def test_a_sweep_has_one_measure():
    with pytest.raises(InputError, match=r"data\.task"):
        p2p_recon.run_sweep(scenario((X, FLAGS)), {"data.task": ["regression", "multi-label"]}, 1)


def test_a_row_with_no_label_is_kept_when_cells_are_filled(tmp_path):
    tags = dict(zip("uvw", X.T, strict=True)) | {"tags": ["|".join(row) for row in TAGS]}
    given = scenario(table(tmp_path / "tags.csv", tags), "multi-label", label_column="tags")
    plain, filled = run(given), run(given.replace({"data.missing": "mean"}))
    assert [] in TAGS
    np.testing.assert_array_equal(filled.observations["example"], plain.observations["example"])


def test_only_a_true_copy_of_the_targets_is_left_out_of_a_frame():
    import pandas as pd

    unnamed = run(scenario((pd.DataFrame(X), pd.DataFrame(Y[:, 0]))))
    assert unnamed.summary["features"] == ["0", "1", "2"]
    frame = pd.DataFrame(COLUMNS).drop(columns="rent")
    frame.loc[7, "price"] = np.nan
    assert run(scenario((frame, frame.price), missing="mean")).summary["features"] == [*"uvw"]


def test_weight_decay_is_not_moved_to_whitened_features():
    plain = scenario((X, Y))
    for given, is_whitened in (plain, True), (plain.replace({"learner.weight_decay": 0.1}), False):
        assert any("whitened" in note for note in run(given).summary["notes"]) == is_whitened


def test_a_transformed_target_is_not_among_the_features():
    import pandas as pd

    frame = pd.DataFrame(COLUMNS).drop(columns="rent")
    summary = run(scenario((frame, np.cbrt(frame.price)))).summary
    assert summary["features"] == ["u", "v", "w"]
    assert any("'price' left out" in note for note in summary["notes"])
