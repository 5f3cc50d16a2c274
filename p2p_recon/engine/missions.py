"""A workload's missions: checking them, fitting them to the faults, and what each one holds."""

import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.registry import WORKLOADS
from p2p_recon.core.units import FOREVER
from p2p_recon.core.workload import PlannedMission, Task, Workload
from p2p_recon.data.workloads import MAX_OBSERVATIONS
from p2p_recon.network.fault_schedule import FaultSchedule
from p2p_recon.scenario.data import SOURCE_KEY


def checked_missions(workload: Workload) -> tuple[list[PlannedMission], Integers]:
    """Check and return a workload's missions, in order of time, and its test rows."""
    setup, name, missions, size = workload.setup, type(workload).__name__, [], 0
    if not len(setup.rows):
        raise InputError(f"{setup.dataset.title} has no field class to train on", key=SOURCE_KEY)

    def refusal(method: str, wanted: str) -> InputError:
        return InputError(f"{name}.{method} must give {wanted}", key=WORKLOADS.key)

    for given in workload.missions() or ():
        try:
            time_us, client, rows, task = PlannedMission(*given)
            rows = np.asarray(rows).astype(np.int64, casting="same_kind" if len(rows) else "unsafe")
            mission = PlannedMission(operator.index(time_us), operator.index(client), rows, task)
        except (TypeError, ValueError):
            wanted = "integers (time_us, client, rows)"
            raise refusal("missions", f"{wanted}, not {given!r:.80}") from None
        if rows.ndim != 1 or not (0 <= time_us < FOREVER and 0 <= client < setup.clients):
            wanted = f"a time from 0, a client from 0 to {setup.clients - 1}"
            raise refusal("missions", f"{wanted} and a flat list of rows, not {given!r:.80}")
        if (size := size + max(1, len(rows))) > 2 * MAX_OBSERVATIONS:
            raise refusal("missions", f"at most {MAX_OBSERVATIONS:,} observations")
        missions.append(mission)
    if not missions:
        raise refusal("missions", "at least one mission")
    seen = np.concatenate([each.rows for each in missions])
    test_rows = np.asarray(workload.test_rows())
    if len(strays := seen[~np.isin(seen, setup.rows)]):
        raise refusal("missions", f"only rows that setup.rows has, and not {strays[0]}")
    is_rows = test_rows.ndim == 1 and test_rows.dtype.kind in "iu"
    if not (is_rows and np.all((test_rows >= 0) & (test_rows < len(setup.labels)))):
        raise refusal("test_rows", f"a flat array of rows from 0 to {len(setup.labels) - 1}")
    if len(leaked := test_rows[np.isin(test_rows, seen)]):
        raise refusal("test_rows", f"no row that a mission holds, such as {leaked[0]}")
    return sorted(missions, key=lambda mission: mission.time_us), test_rows


def given_at_each_start(drawn: list[PlannedMission], faults: FaultSchedule) -> list[PlannedMission]:
    """Put off each mission until its client runs, and repeat it after each loss of memory."""
    missions = []
    for mission in drawn:
        if faults.is_running(mission.client, mission.time_us):
            missions.append(mission)
        for start_us, end_us, loses_memory in faults.stops.get(mission.client, ()):
            if mission.time_us < end_us < FOREVER and (loses_memory or start_us <= mission.time_us):
                missions.append(mission._replace(time_us=end_us))
    return sorted(missions, key=lambda mission: mission.time_us)


class MissionInput(NamedTuple):
    """This is a mission before it is embedded."""

    time_us: int
    classes: Integers
    ids: Ids
    inputs: NDArray[Any]
    """These are the mission's images, its vectors, or the numbers of its rows."""
    task: Task | None = None


MissionInputs: TypeAlias = dict[int, list[MissionInput]]
"""This lists each client's missions in order of time."""


def mission_inputs_of(
    missions: list[PlannedMission], dataset: Dataset, inputs: NDArray[Any]
) -> MissionInputs:
    """Gather each client's missions. `inputs` has the image, vector or number of every row."""
    inputs_of: MissionInputs = {}
    for time_us, client, rows, task in missions:
        seen = MissionInput(time_us, dataset.labels[rows], dataset.ids[rows], inputs[rows], task)
        inputs_of.setdefault(client, []).append(seen)
    return inputs_of
