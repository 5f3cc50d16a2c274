"""Gossip SGD on a node, where rounds follow the clock and anyone may bring a new label.

A model can't have an output for each class of an open list. So it is trained, as a regression,
towards a fixed random code of each label, and the nearest code answers.
"""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.learner import BaseLearner, Deployment
from p2p_recon.core.on_device import Examples, content_ids
from p2p_recon.core.peer import Peer
from p2p_recon.core.scoring import UNKNOWN, Logits, Queries
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.tasks import Regression
from p2p_recon.core.units import FOREVER, format_duration
from p2p_recon.core.workload import Mission
from p2p_recon.families.on_device import FamilyOnDevice
from p2p_recon.families.sgd.client import Sgd
from p2p_recon.families.sgd.peers import Timetable, patience_of
from p2p_recon.families.sgd.training.building import BUILT_IN_MODELS
from p2p_recon.families.sgd.training.network import TRIAL_EXAMPLES
from p2p_recon.scenario.fields import value_at

CODE_BITS = 64
_SEEDING = threading.Lock()
"""The nodes of one process share torch's generator, which draws the first weights."""


def codes_of(classes: Integers) -> Floats:
    """Return a vector of length 1 for each class, whose signs are the bits of a hash."""
    hashes = np.array([derive_seed(each, "code") for each in classes.tolist()], "<u8")
    bits = np.unpackbits(hashes.view(np.uint8)).reshape(-1, CODE_BITS)
    codes: Floats = ((2.0 * bits - 1) / CODE_BITS**0.5).astype(np.float32)
    return codes


class SgdOnDevice(FamilyOnDevice):
    def _check(self, given: dict[str, Any]) -> None:
        scenario, learner = self.scenario, self.plugins.learner
        kind, options = learner.kind, learner.options
        has_images = not scenario.backbone.is_pretrained_here
        if value_at(given, "learner.loss") is not None:
            cause = "can't be chosen on a node, whose model learns its labels' codes by mse"
            raise InputError(cause, key="learner.loss")
        if options.standardise is True:
            cause = "can't be true on a node, which has no data set to fit it to"
            raise InputError(cause, key="learner.options.standardise")
        is_raw = has_images and kind.kind_of_input(scenario, options) == "raw"
        if is_raw or options.inputs == "pixels":
            raise InputError("must be embeddings on a node", key="learner.options.inputs")

    def _agreed(self) -> dict[str, Any]:
        options = self.plugins.learner.options
        return {
            "seed": self.scenario.seed,
            "gossip.every": format_duration(self.every_us),
            "learner.model": self.scenario.learner.model or "linear",
            "learner.hidden": options.hidden,
            "learner.optimiser": self.scenario.learner.optimiser,
            "learner.options.standardise": options.standardises,
            "learner.options.private": options.private,
        }

    def start(self, address: int, width: int) -> tuple[BaseLearner, Peer]:
        options, task = self.plugins.learner.options, Regression()
        options = replace(
            options, standardise=False, training_time_us=0, learning_rate=self._rate(width)
        )
        # The model is built and tried on made-up rows, which leave nothing in its weights.
        rows = np.arange(TRIAL_EXAMPLES)
        inputs = np.sin(np.arange(1, 1 + len(rows) * width, dtype=np.float32)).reshape(-1, width)
        columns = content_ids(inputs), rows, rows, rows < 0, rows
        targets: Any = {"targets": codes_of(rows), "target_names": tuple(range(CODE_BITS))}
        dataset = Dataset("", inputs, *columns, field_classes=len(rows), task=task, **targets)
        deployment = Deployment(dataset, inputs, None, options, self.scenario)
        # Nothing tells how long a message takes, so it is given half a beat, and a quarter more.
        waits_beats = patience_of(self.plugins.protocol.options) >= 1
        timetable = Timetable((self.every_us // 2,), FOREVER if waits_beats else self.every_us // 4)
        try:
            with _SEEDING:
                prepared = self.plugins.learner.kind.prepare(deployment)
        except InputError as error:
            error.args = (f"{error}. On a node, a model gives a code of {CODE_BITS} numbers",)
            raise
        return self._make(address, width, timetable, options, prepared)

    def _rate(self, width: int) -> float:
        """Return the given rate, or one at which a built-in model can't overshoot on any batch."""
        options = self.plugins.learner.options
        is_open = options.optimiser == "sgd" and self.scenario.learner.learning_rate is None
        if not (is_open and options.standardises and options.model in BUILT_IN_MODELS):
            return float(options.learning_rate)
        # This bounds the squared length of the last layer's inputs, with its bias.
        longest = 8 + options.hidden / width if options.model == "mlp" else 2
        return float((1 - options.momentum) * CODE_BITS / (Regression.curvature * longest))

    def _scaled(self, vectors: Floats) -> Floats:
        """Give each vector a length of 1, which needs no statistics that nodes would share."""
        if not self.plugins.learner.options.standardises:
            return vectors
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
        scaled: Floats = (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
        return scaled

    def mission(self, classes: Integers, examples: Examples, time_us: int) -> Mission:
        inputs: Any = self._scaled(examples.vectors)
        codes = codes_of(classes)
        return Mission(classes, examples.ids, inputs[:, :0], inputs, targets=codes, time_us=time_us)

    def _nearest(
        self, learner: Sgd, peer: Peer, vectors: Floats, classes: Integers
    ) -> tuple[Integers, Floats]:
        outputs = learner.predict(None, Queries(len(vectors), self._scaled(vectors)))
        best = np.full(len(vectors), UNKNOWN)
        if isinstance(outputs, Logits):  # Otherwise the model has diverged.
            best = classes[(outputs.values @ codes_of(classes).T).argmax(axis=1)]
        return best, np.full(len(vectors), np.nan)
