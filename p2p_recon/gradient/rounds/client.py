"""A client that follows the course's timetable, and one that does so alone.

It reads its place in the timetable from the time, so rounds that pass while it is down are missed.
"""

from abc import abstractmethod
from bisect import bisect_right

import numpy as np

from p2p_recon.basics.streams import derive_seed
from p2p_recon.gossip.isolated import IsolatedPeer
from p2p_recon.gossip.peer import Mission, PeerSetup, State, Step
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.rounds.member import Member


class Client(Member):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.work: Work | None = None
        """None between a task's end and the next."""
        self.round = -1
        self.ticks_us = [0]
        """When `on_tick` is called, from a round's start."""

    @abstractmethod
    def on_round(self, step: Step, is_active: bool) -> None:
        """A round of training has begun."""

    def on_closing(self, step: Step) -> None:
        """The stage's last round has begun. Call `finish` once the last average is in."""
        self.finish()

    def on_tick(self, step: Step, tick: int) -> None:
        """Called at each of a round's ticks, which count from 0."""

    def on_mission(self, step: Step, mission: Mission) -> None:
        assert mission._task is not None
        assert mission.images is not None
        self.finish()
        seed = derive_seed(self.setup.seed, "task", self.setup.address, mission._task.stage)
        work = Work(mission._task, mission.images, mission.classes, seed)
        if self.method.begin(work):
            self.counts += np.bincount(work.labels, minlength=len(self.counts))
            self.work, self.round = work, -1
            self._keep_time(step, work)

    def on_timer(self, step: Step, tag: int) -> None:
        if self.work is not None and tag == _tag_of(self.work):
            self._keep_time(step, self.work)

    def _keep_time(self, step: Step, work: Work) -> None:
        course, ticks = self.course, len(self.ticks_us)
        number, within_us = divmod(step.now_us - course.start_us(work.task.stage), course.every_us)
        last = (course.rounds + 1) * ticks - 1
        passed = min(last, number * ticks + bisect_right(self.ticks_us, within_us) - 1)
        number, tick = divmod(passed, ticks)
        if number > self.round:
            self.round = number
            if number < course.rounds:
                self.on_round(step, len(work) > 0 and number in work.task.active)
            else:
                self.on_closing(step)
        self.on_tick(step, tick)
        if passed < last:
            number, tick = divmod(passed + 1, ticks)
            at_us = course.start_us(work.task.stage, number) + self.ticks_us[tick]
            step.set_timer(at_us, _tag_of(work))

    def learn(self) -> Classifier:
        assert self.work is not None
        seed = derive_seed(self.work.seed, self.round)
        return self.method.learn(self.work, seed, self.round / self.course.rounds)

    def finish(self) -> None:
        if self.work is not None:
            self.method.finish(self.work)
        self.work = None

    def state(self) -> State:
        work = None if self.work is None else self.work.state()
        return super().state() | {"work": work, "round": self.round}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.work, self.round = state["work"] and Work.restored(state["work"]), state["round"]


def _tag_of(work: Work) -> int:
    """A beat's is 0."""
    return 1 + work.task.stage


class LoneClient(Client):
    needs_two_way_links = False
    ignores = IsolatedPeer.ignores

    def on_round(self, step: Step, is_active: bool) -> None:
        if is_active:
            self.method.adopt(self.learn())
