"""The missions of a table that says who saw each image, or when."""

import numpy as np

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.streams import Stream
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.missions import PlannedMission, mission_times
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.missions import Missions


def replay_missions(
    settings: Missions, dataset: Dataset, clients: list[str], seed: int
) -> list[PlannedMission]:
    """In order of time. Where the table gives no client, one is drawn for each row."""
    diary = dataset.diary
    assert diary is not None
    diary = diary.only(np.isin(diary.rows, dataset.training_rows(field=True)))
    if not len(diary.rows):
        cause = f"{dataset.title} has no observation of a field class left to replay"
        raise InputError(cause, key=SOURCE_KEY)
    if diary.times_us is not None and settings.mode == "rounds":
        raise InputError(f"can't be rounds, since {dataset.title} gives times", key="missions.mode")
    if diary.clients is None:
        luck = Stream(seed, "observers")
        observers = [luck.below(len(clients)) for _ in diary.rows]
    else:
        number_of = {name: number for number, name in enumerate(clients)}
        observers = [number_of[name] for name in diary.clients.tolist()]

    if diary.times_us is None:
        size = settings.classes * settings.examples
        timers = {client: mission_times(settings, seed, client) for client in set(observers)}
        counts, latest_us, times_us = dict.fromkeys(timers, 0), dict.fromkeys(timers, 0), []
        for client in observers:
            if not counts[client] % size:
                latest_us[client] = next(timers[client])
            counts[client] += 1
            times_us.append(latest_us[client])
    else:
        times_us = diary.times_us.tolist()

    seen: dict[tuple[int, int], list[int]] = {}
    for time_us, client, row in zip(times_us, observers, diary.rows.tolist(), strict=True):
        seen.setdefault((time_us, client), []).append(row)
    return [PlannedMission(*at, np.array(rows)) for at, rows in sorted(seen.items())]
