"""Callbacks get the rows of metrics.csv while the run goes on, once each."""

import math
import traceback

import numpy as np
import pytest
from callback_checks import assert_are_the_rows, assert_rows_come_early
from helpers import CHECKOUT, read_csv, save_scenario, small
from interruptions import always_rolling_back, interrupted, lasting

from p2p_recon import InputError, Scenario, run
from p2p_recon.cli import main

pytestmark = pytest.mark.usefixtures("without_report")


def test_rows_are_those_of_the_file_and_change_nothing(blobs, tmp_path):
    scenario, rows = small(blobs, evaluation={"metrics": ["classes-known"], "trace": True}), []
    result = run(scenario, out=tmp_path / "run", callbacks=[dict.clear, rows.append])
    stored = read_csv(tmp_path / "run/metrics.csv")
    np.testing.assert_equal(
        rows, [{name: float(cell or math.nan) for name, cell in row.items()} for row in stored]
    )
    assert_are_the_rows(rows, (plain := run(scenario)).metrics)
    assert lasting(result.summary) == lasting(plain.summary)
    np.testing.assert_equal(result.messages, plain.messages)


@pytest.mark.parametrize(
    "runtime",
    [
        {"until": "1000h"},
        {"actors": 4},
        {"actors": 4, "clock": "wall", "speed": 20},
    ],
    ids=["one long window", "an idle host", "wall clock"],
)
def test_rows_come_during_the_run_even_if_a_host_is_idle(blobs, tmp_path, runtime):
    assert_rows_come_early(blobs, tmp_path, runtime)


def test_a_rollback_repeats_no_row(blobs):
    scenario, rows = small(blobs, runtime={"actors": 2}), []
    with always_rolling_back(300):
        result = run(scenario, callbacks=[rows.append])
    assert result.summary["recoveries"]["rollbacks"] > 1
    assert_are_the_rows(rows, run(scenario).metrics)


def test_an_error_keeps_the_checkpoint_and_a_resume_gives_every_row(blobs, tmp_path):
    def broken(row):
        return 1 / (row["time"] < 5)

    scenario, out = small(blobs), tmp_path / "run"
    with interrupted():
        run(scenario, out=out)
    with pytest.raises(ZeroDivisionError, match="in the callback broken") as failure:
        run(scenario, out=out, resume=True, callbacks=[broken])
    assert traceback.extract_tb(failure.tb)[-1].name == "broken"
    for _ in ("unfinished", "finished"):
        result = run(scenario, out=out, resume=True, callbacks=[(rows := []).append])
        assert result.summary["recoveries"]["resumes"] == 1
        assert_are_the_rows(rows, run(scenario).metrics)


def test_rows_have_the_name_of_the_tasks_measure(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    scenario = Scenario(
        data={"source": (inputs, inputs.sum(axis=1)), "task": "regression"},
        missions={"mode": "static"},
        learner={"name": "dpsgd", "rounds": 2, "options": {"reference_epochs": 0}},
        evaluation={"points": 2},
        runtime={"engine": "local"},
    )
    for _ in ("new", "finished"):
        run(scenario, out=tmp_path / "run", resume=True, callbacks=[(rows := []).append])
        assert list(rows[0]) == list(read_csv(tmp_path / "run/metrics.csv")[0])
        assert "r2_mean" in rows[0]


@pytest.mark.parametrize("given", [print, "mine:log", [3]])
def test_what_is_not_a_list_of_functions_is_refused(blobs, given):
    with pytest.raises(InputError, match=r"^callbacks: "):
        run(small(blobs), callbacks=given)


def test_the_command_takes_a_callback_beside_the_scenario(blobs, tmp_path, capsys):
    (tmp_path / "logger.py").write_text("def log(row):\n    print('row', row['time'])\n")
    path = save_scenario(tmp_path / "mine.yaml", blobs, missions__count=1)
    command = ["run", str(path), "--out", str(tmp_path / "run"), "--callback"]
    assert main([*command, "logger:nothing"]) == 2
    assert main([*command, "logger:log"]) == 0
    printed = [line[4:] for line in capsys.readouterr().out.splitlines() if line[:4] == "row "]
    assert printed == [row["time"] for row in read_csv(tmp_path / "run/metrics.csv")]


def test_tensorboard_reads_back_what_the_manual_logs(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    page = (CHECKOUT / "docs/logging.md").read_text(encoding="utf-8")
    exec(page.split("```python\n")[1].split("```")[0], names := {})
    events = EventAccumulator("logs/dpsgd").Reload().Scalars("accuracy_mean")
    metrics = names["result"].metrics
    np.testing.assert_allclose([each.value for each in events], metrics["accuracy_mean"], 1e-6)
    assert [each.step for each in events] == [round(1000 * time) for time in metrics["time"]]
