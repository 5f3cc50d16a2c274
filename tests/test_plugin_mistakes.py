"""Plug-ins as people first write them either work, or get a message that says what is wrong."""

import math
import typing
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pytest
from helpers import in_domains, small
from interruptions import always_rolling_back, interrupted

from p2p_recon import (
    Beat,
    Codec,
    Head,
    InputError,
    Learner,
    Logits,
    Metric,
    ModelLearner,
    Peer,
    Prototypes,
    RoundLearner,
    RunError,
    Saved,
    open_run,
    option,
    run,
)

pytestmark = pytest.mark.usefixtures("without_report")

Seen = Saved[list[int]]


class Quiet(Peer):
    def prototypes(self):
        return Prototypes.of_rows({}, 8)


def mine(base, annotations=None, **members):
    return type("Mine", (base,), {"__annotations__": annotations or {}, **members})


def with_options(options, **given):
    """A metric with these options, and the list of the values that it is given."""
    seen = []
    kind = mine(
        Metric, Options=options, measure=lambda self, _: seen.append(self.setup.options) or {}
    )
    return {"evaluation.metrics": kind, "evaluation.metric_options.Mine": given}, seen


def test_an_option_with_no_default_must_be_given(blobs):
    class Wide(Quiet):
        @dataclass
        class Options:
            width: int

    with pytest.raises(InputError, match=r"gossip.options.width: Field required"):
        small(blobs, gossip={"protocol": Wide})
    assert run(small(blobs, gossip={"protocol": Wide, "width": 3})).summary["settled"]


def counting(self, *_):
    self.n += 1


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        ("learner.name", mine(Learner, n=0, observe=counting), "Mine.n isn't declared"),
        (
            "gossip.protocol",
            mine(Quiet, {"m": Saved[int]}, m=0, n=0, on_mission=counting),
            "Mine.n isn't declared",
        ),
        ("learner.name", mine(Learner, {"n": Saved[int]}, n=0.5), "Mine.n doesn't hold what"),
        (
            "gossip.protocol",
            mine(
                Quiet,
                {"beats": Saved[dict[int, Beat]]},
                __init__=lambda self, setup: vars(self).update(setup=setup, beats={}),
                on_link_up=lambda self, _, to: self.beats.update({to: Beat(self.setup)}),
            ),
            "Mine.beats can't restore",
        ),
    ],
)
def test_state_that_would_be_lost_is_told_at_once(blobs, tmp_path, capsys, key, kind, message):
    with always_rolling_back(20):
        run(small(blobs).replace({key: kind}), out=tmp_path / "out", progress=True)
    assert message in " ".join(capsys.readouterr().err.split())


def test_saved_is_found_in_a_mixin_and_behind_an_alias_and_a_deque_keeps_its_length():
    class Mixin:
        latest: Saved[deque[int]]

    class Both(Mixin, Learner):
        seen: "Seen"
        other: "OnlyForTypeCheckers"  # noqa: F821

        def __init__(self):
            self.seen, self.latest = [], deque(maxlen=2)

    old, new = Both(), Both()
    old.seen.append(3)
    old.latest.extend([1, 2])
    new.restore(old.state())
    new.latest.append(4)
    assert (new.seen, list(new.latest)) == ([3], [2, 4])


def test_a_shared_or_vague_saved_attribute_is_refused():
    with pytest.raises(TypeError, match=r"Mine.seen would be shared by all clients"):
        mine(Learner, {"seen": Seen}, seen=[])
    with pytest.raises(TypeError, match=r"Mine.seen must say what it holds"):
        mine(Learner, {"seen": Saved[typing.List]})  # noqa: UP006


@dataclass
class Inner:
    rate: float = 1


@dataclass
class Rich:
    most: float = math.inf
    bits: Literal[1, 2] = 1
    names: frozenset[str] = frozenset("abcdef")
    sizes: list[int] = option([1, 2])
    table: dict[str, int] = field(default_factory=dict)
    inner: Inner = field(default_factory=Inner)


def test_unusual_options_are_set_stored_and_read_back(blobs, tmp_path):
    keys, seen = with_options(Rich, bits="2")
    run(small(blobs).replace(keys), out=tmp_path / "out")
    stored = open_run(tmp_path / "out").summary["options"]["evaluation.metric_options.Mine"]
    assert stored["names"] == list("abcdef")
    keys, again = with_options(Rich, **stored)
    run(small(blobs).replace(keys))
    assert seen[0] == again[0] == Rich(bits=2)


def test_a_resume_refuses_a_changed_dict(blobs, tmp_path):
    scenario = small(blobs).replace(with_options(Rich, table={"a": 1})[0])
    with interrupted(100):
        run(scenario, out=tmp_path / "out")
    changed = scenario.replace({"evaluation.metric_options.Mine.table.b": 1})
    with pytest.raises(InputError, match=r"Mine.table: is .* can't be resumed"):
        run(changed, out=tmp_path / "out", resume=True)


def post_init(method):
    @dataclass
    class Options:
        p: float = 50

        def __post_init__(self):
            method(self)

    return Options


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        (mine(object, {"p": int}, p=1), {}, "Mine.Options needs the decorator @dataclass"),
        (mine(Inner, {"p": int}, p=1), {}, "Mine.Options needs the decorator @dataclass"),
        (dataclass(mine(Inner, p=1)), {}, "needs a type for p, as in p: int = 1"),
        (Rich, {"inner": {"rat": 2}}, "Mine.inner.rat: Unexpected"),
        (post_init(lambda self: setattr(self, "p", self.p / 100)), {}, "changes a value each time"),
        (post_init(lambda self: self.p + "a"), {}, "__post_init__ raised TypeError"),
    ],
)
def test_options_that_would_mislead_are_refused(blobs, options, given, message):
    with pytest.raises(InputError, match=message):
        run(small(blobs).replace(with_options(options, **given)[0]))


def codec(pack):
    def unpack(self, packed):
        return np.frombuffer(packed, "<f4").reshape(-1, self.dimension)

    return mine(Codec, pack=pack, unpack=unpack)


def observing(**changes):
    def observe(self, mission, known):
        return replace(mission, **{at: to(getattr(mission, at)) for at, to in changes.items()})

    return mine(Learner, observe=observe)


def test_a_codec_may_change_its_input_and_a_learner_may_give_other_types(blobs):
    def pack(self, rows):
        packed = rows.astype("<f4").tobytes()
        rows[:] = 0
        return packed

    plain = run(small(blobs, gossip={"protocol": "average"}))
    learner = observing(embeddings=np.float64, classes=list)
    for keys in ({"gossip.codec": codec(pack)}, {"learner.name": learner}):
        found = run(plain.scenario.replace(keys))
        np.testing.assert_array_equal(found.prototypes["means"], plain.prototypes["means"])


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        ("gossip.codec", codec(lambda _, at: at.astype("<f4").tobytes("F")), "one row after"),
        ("learner.name", observing(classes=lambda at: at + 8), "classes from 0 to 7"),
        ("learner.name", observing(ids=lambda at: at[1:]), "class and id for each"),
        ("learner.name", observing(embeddings=lambda at: at[:, 1:]), "embeddings of 8 numbers"),
        (
            "learner.name",
            mine(ModelLearner, train=lambda _, at, *__: replace(at, weights={"w": np.ones(2)})),
            "Mine.train must give a Model whose weights",
        ),
        (
            "head",
            mine(Head, classify=lambda *_: Logits(np.arange(2), np.full((66, 2), np.nan))),
            "Mine.classify gave NaN",
        ),
    ],
)
def test_a_wrong_result_is_named(blobs, key, kind, message):
    with pytest.raises(RunError, match=message):
        run(small(blobs, gossip={"protocol": "central"}).replace({key: kind}))


def test_a_round_that_gives_nothing_is_named(shifted):
    with pytest.raises(RunError, match=r"Mine.learn must give a Model, not NoneType"):
        run(in_domains(shifted, mine(RoundLearner, learn=lambda *_: None)))


def test_a_wrong_signature_is_one_message(blobs):
    class Short(Quiet):
        def on_mission(self, mission):
            pass

    with pytest.raises(InputError, match=r"Short.on_mission must take .*: self, step, mission"):
        small(blobs, gossip={"protocol": Short})
