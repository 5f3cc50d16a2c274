"""A workload's drift: the periods of a run, each with its own labels and test rows."""

import operator

import numpy as np

from p2p_recon.core.arrays import Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.registry import WORKLOADS
from p2p_recon.core.units import FOREVER
from p2p_recon.core.workload import Period, PlannedMission, Workload

MAX_PERIODS = 1_000


def periods_of(
    workload: Workload, missions: list[PlannedMission], test_rows: Integers
) -> list[Period]:
    """Check a workload's changes, and return them in order after the first period."""
    setup, periods = workload.setup, [Period(0, workload.setup.labels, test_rows)]
    field_classes = setup.dataset.field_classes

    def refusal(wanted: str) -> InputError:
        return InputError(f"{type(workload).__name__}.drift must give {wanted}", key=WORKLOADS.key)

    for given in workload.drift() or ():
        try:
            time_us, *arrays = given
            labels, rows = (np.array(each).astype(np.int64, casting="same_kind") for each in arrays)
            periods.append(Period(operator.index(time_us), labels, rows))
        except (TypeError, ValueError):
            raise refusal(f"integers (time_us, labels, test_rows), not {given!r:.80}") from None
        if not 0 <= time_us < FOREVER or len(periods) > MAX_PERIODS + 1:
            raise refusal(f"times from 0, and at most {MAX_PERIODS:,} of them")
        is_sound = labels.shape == setup.labels.shape and np.all(
            (labels == setup.labels)
            | ((labels >= 0) & (np.maximum(labels, setup.labels) < field_classes))
        )
        if not is_sound:
            raise refusal("a label for every row, changed only from one field class to another")
        if rows.ndim != 1 or not np.all((rows >= 0) & (rows < len(labels))):
            raise refusal(f"a flat array of test rows from 0 to {len(labels) - 1}")
    if len(periods) > 1:
        tested = np.concatenate([each.test_rows for each in periods])
        if len(leaked := np.intersect1d(tested, np.concatenate([each.rows for each in missions]))):
            raise refusal(f"no test row that a mission holds, such as {leaked[0]}")
    return sorted(periods, key=lambda period: period.start_us)
