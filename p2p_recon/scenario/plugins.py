"""From a scenario's keys to its plug-ins: their classes, their options, and whether they fit."""

import dataclasses
import importlib
import importlib.metadata
import inspect
import re
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

from pydantic import TypeAdapter, ValidationError

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.plugins import (
    KINDS,
    LEARNERS,
    METRICS,
    PROTOCOLS,
    WORKLOADS,
    Kind,
    name_of,
    traits_of,
)
from p2p_recon.scenario.fields import as_list, first_problem, setting_at, value_at, with_value
from p2p_recon.scenario.schema import Scenario, check_scenario, with_implied_keys

Finder: TypeAlias = Callable[[Kind, Any], Any]
"""A finder returns the class that a scenario gives, or None if it isn't to be loaded yet."""

_TRAITS = {
    "means": ("a learner that shares prototypes", LEARNERS.key),
    "weights": ("a learner that trains a model at each mission", LEARNERS.key),
    "rounds": ("a learner that trains models in rounds", LEARNERS.key),
    "embeddings": ("a learner that is given embeddings", LEARNERS.key),
    "batch means": ("a learner that sends each batch's mean, as prototypes does", LEARNERS.key),
    "domain matching": ("a learner for domains, such as domain-prototypes", LEARNERS.key),
    "contributions": ("a protocol that keeps each client's contributions", PROTOCOLS.key),
    "batches": ("a protocol that sends the learner's batches", PROTOCOLS.key),
    "merge rule": ("an aggregator that merges by the learner's rule", PROTOCOLS.key),
    "classes": ("missions of new classes beside base classes", WORKLOADS.key),
    "domains": ("one domain after another", WORKLOADS.key),
    "domain labels": ("data with domains, named or as all", "data.domains"),
    "variance": ("each class's variance", "gossip.variance"),
    "trainable backbone": ("a backbone that isn't frozen", "backbone.name"),
}
"""This maps each word that built-in plug-ins need to its meaning and the key that decides it."""
_PLAIN = Scenario()


class Chosen(NamedTuple):
    """This is one plug-in of a run."""

    key: str
    name: str
    kind: Any
    """This is the plug-in's class."""
    options_key: str
    options: Any = None
    """This is an instance of the class's `Options`, if it has any."""


@dataclasses.dataclass(frozen=True)
class Plugins:
    """These are the classes that a run is made of, with their options."""

    learner: Chosen
    protocol: Chosen
    head: Chosen
    codec: Chosen
    workload: Chosen
    metrics: tuple[Chosen, ...]

    def __iter__(self) -> Iterator[Chosen]:
        return iter(
            (self.learner, self.protocol, self.head, self.codec, self.workload, *self.metrics)
        )

    def give(self, trait: str) -> bool:
        return any(trait in traits_of(each.kind).gives for each in self)

    def spelt_keys(self) -> set[str]:
        """Return the scenario keys that are other spellings of these plug-ins' options."""
        fields = (field for each in self for field in _fields_of(each.kind).values())
        return {key for field in fields if (key := field.metadata.get("key"))}

    def stored_options(self) -> dict[str, dict[str, Any]]:
        """Return, by key, the values of the options that have no key of their own."""
        return {each.options_key: values for each in self if (values := _as_stored(each))}


def given_in(document: dict[str, Any], kind: Kind) -> list[Any]:
    """Return the names or classes that a document gives for one interface."""
    if kind is METRICS:
        return list(as_list(value_at(document, kind.key)))
    return [value_at(document, kind.key, next(iter(kind.built_in)))]


def names_a_module(given: object) -> bool:
    return isinstance(given, str) and ":" in given


def find_class(kind: Kind, given: Any) -> Any:
    """Return a class by its built-in name, an installed package's name for it, or its path."""
    if isinstance(given, str) and given in kind.built_in:
        return kind.built_in_class(given)
    if not isinstance(given, str | type):
        return None  # The schema reports this mistake.
    found = _imported(kind, given) if isinstance(given, str) else given
    if not (isinstance(found, type) and issubclass(found, kind.base)):
        cause = f"{found!r} is not a subclass of p2p_recon.{kind.base.__name__}"
        raise InputError(cause, key=kind.key)
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{found.__name__} lacks the method {missing}", key=kind.key)
    return found


def find_without_importing(kind: Kind, given: Any) -> Any:
    """Find a class unless it is in a user's module, since importing that runs their code."""
    return None if names_a_module(given) else find_class(kind, given)


def _imported(kind: Kind, given: str) -> object:
    if ":" not in given:
        installed = importlib.metadata.entry_points(group=kind.group)
        paths = sorted({each.value for each in installed if each.name == given})
        if len(paths) > 1:
            cause = f"two installed packages offer {given}; write {' or '.join(paths)}"
            raise InputError(cause, key=kind.key)
        if not paths:
            hint = suggest(given, [*kind.built_in, *sorted(installed.names)])
            cause = f"must be a {kind.noun}'s name or module:Class; {hint} (got {given[:80]!r})"
            raise InputError(cause, key=kind.key)
        given = paths[0]
    module_name, _, class_name = given.partition(":")
    module_name = module_name.removesuffix(".py")
    if not all(part.isidentifier() for part in module_name.split(".")):
        cause = f"'{module_name}' is not a module's name; write mine:Class for mine.py"
        raise InputError(cause, key=kind.key)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if at.name == "<module>"]
        where = "".join(["\n"] * bool(frames) + traceback.format_list(frames)).rstrip()
        cause = f"can't import {module_name}: {type(error).__name__}: {error}{where}"
        raise InputError(cause, key=kind.key) from error
    try:
        return reduce(getattr, class_name.split("."), module)
    except AttributeError:
        cause = f"{getattr(module, '__file__', module_name)} has no class {class_name}"
        if module_name == "__main__" or "<locals>" in class_name:
            cause = f"{class_name} was defined in a script or a function; give the class again"
        raise InputError(cause, key=kind.key) from None


def choose(
    given: dict[str, Any], find: Finder = find_class, leftovers: Collection[str] = ()
) -> tuple[Scenario, Plugins | None]:
    """Check a document, with the defaults and the options of the classes that can be found.

    `leftovers` are the keys of options that were meant for a plug-in which has been replaced. They
    are dropped if the new one doesn't take them. There are `Plugins` only if every class was found.
    """
    document, chosen = given, []
    for kind in KINDS:
        if kind is WORKLOADS:
            document = with_implied_keys(document)
        for name in given_in(document, kind):
            options_key = kind.options_key + f".{_short(name)}" * (kind is METRICS)
            if found := find(kind, name):
                for key, value in traits_of(found).defaults.items():
                    document = with_value(document, key, value, overwrite=False)
            chosen.append(Chosen(kind.key, name_of(name), found, options_key))
    learner, protocol, *_ = chosen
    if not all(each.kind for each in chosen):
        return check_scenario(document), None
    chosen[1] = protocol._replace(kind=_variant(protocol.kind, learner.kind) or protocol.kind)
    spellings: dict[str, str] = {}
    for each in chosen:
        document = _with_options_sorted(document, given, each, leftovers, spellings)
    try:
        scenario = check_scenario(document)
    except InputError as error:
        if error.key not in spellings:
            raise
        raise InputError(str(error).partition(": ")[2], key=spellings[error.key]) from None
    listed = [_short(each.name) for each in chosen[5:]]
    for name in scenario.evaluation.metric_options.keys() - listed:
        if (key := f"{METRICS.options_key}.{name}") not in leftovers:
            raise InputError(f"is not among evaluation.metrics; {suggest(name, listed)}", key=key)
    learner, protocol, head, codec, workload, *metrics = (
        each._replace(options=_options(each, document, scenario)) for each in chosen
    )
    return scenario, Plugins(learner, protocol, head, codec, workload, tuple(metrics))


def _short(given: object) -> str:
    return re.split("[:.]", name_of(given))[-1]


def _variant(protocol: type, learner: type) -> type | None:
    """Return the protocol's class that carries what this learner shares."""
    shared = {"means", "weights", "rounds"}
    for kind in (protocol, *traits_of(protocol).variants):
        if shared.intersection(traits_of(kind).needs) <= set(traits_of(learner).gives):
            return kind
    return None


def _fields_of(plugin: type) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of a class's `Options`, by the names that a scenario gives them."""
    if not dataclasses.is_dataclass(options := getattr(plugin, "Options", None)):
        return {}
    fields = (field for field in dataclasses.fields(options) if field.init)
    return {_short(field.metadata.get("key") or field.name): field for field in fields}


def _with_options_sorted(
    document: Any, given: Any, plugin: Chosen, leftovers: Collection[str], spellings: dict[str, str]
) -> Any:
    """Refuse unknown options. Move one that has its own key there, and note that in `spellings`."""
    if not (isinstance(values := value_at(document, plugin.options_key), dict) and values):
        return document
    fields, kept = _fields_of(plugin.kind), {}
    for name, value in values.items():
        at = f"{plugin.options_key}.{name}"
        if name not in fields and at not in leftovers:
            none = "it has no nested dataclass Options with annotated fields"
            hint = suggest(name, fields) if fields else none
            raise InputError(f"not an option of {plugin.name}; {hint}", key=at)
        if name in fields and (key := fields[name].metadata.get("key")):
            usual = value_at(_PLAIN.model_dump(by_alias=True), key)
            if str(value_at(given, key, usual)) not in (str(usual), str(value)):
                raise InputError(f"is another spelling of {key}; give only one of them", key=at)
            document, spellings[key] = with_value(document, key, value), at
        elif name in fields:
            kept[name] = value
    return with_value(document, plugin.options_key, kept)


@lru_cache(maxsize=256)
def _adapter(options: type) -> TypeAdapter[Any]:
    return TypeAdapter(options)


def _options(plugin: Chosen, document: dict[str, Any], scenario: Scenario) -> Any:
    if not (fields := _fields_of(plugin.kind)):
        return None
    keys = {field.name: key for field in fields.values() if (key := field.metadata.get("key"))}
    values = {
        at: each for at, key in keys.items() if (each := setting_at(scenario, key)) is not None
    }
    if len(keys) == len(fields):
        return plugin.kind.Options(**values)  # The schema has checked them all.
    if not isinstance(given := value_at(document, plugin.options_key), dict | None):
        raise InputError(
            f"must hold keys, such as {{{next(iter(fields))}: ...}}", key=plugin.options_key
        )
    try:
        options = _adapter(plugin.kind.Options).validate_python(values | (given or {}))
        _as_stored(plugin._replace(options=options))
    except ValidationError as error:
        path = [plugin.options_key, *map(str, error.errors()[0]["loc"][:1])]
        problem = first_problem(error, path)
        problem.args = (f"{problem}, for {plugin.kind.__name__}.Options",)
        raise problem from None
    except (TypeError, ValueError, RuntimeError, NameError) as error:
        cause = f"{plugin.kind.__name__}.Options must have types that a scenario file can hold"
        raise InputError(
            f"{cause}: {str(error).splitlines()[0][:200]}", key=plugin.options_key
        ) from None
    return options


def _as_stored(plugin: Chosen) -> dict[str, Any]:
    names = {name for name, at in _fields_of(plugin.kind).items() if not at.metadata.get("key")}
    if not names:
        return {}
    return dict(
        _adapter(plugin.kind.Options).dump_python(plugin.options, mode="json", include=names)
    )


def check_fit(scenario: Scenario, plugins: Plugins) -> None:
    """Refuse a run in which a plug-in or a key needs what nothing gives."""
    of_keys = {
        "domain labels": scenario.data.domains is not None,
        "variance": scenario.gossip.variance,
        "trainable backbone": not scenario.backbone.is_frozen,
    }
    needs = [(at.key, at.name, word) for at in plugins for word in traits_of(at.kind).needs]
    for key, who, word in (*needs, *_needs_of_keys(scenario)):
        if not (of_keys.get(word) or plugins.give(word)):
            what, decider = _TRAITS.get(word, (f"something that gives {word!r}", key))
            given = {None: "null", False: "false"}.get(
                value := setting_at(scenario, decider), name_of(value)
            )
            cause = f"{who} needs {what}" + f", but {decider} is {given}" * (decider != key)
            if PROTOCOLS.key in (key, decider) and (
                others := _protocols_for(plugins.learner, word)
            ):
                cause += f"; try {' or '.join(others)}"
            raise InputError(cause, key=decider if key == LEARNERS.key or word in of_keys else key)
    for key, cause in (*plugins.learner.kind.conflicts(scenario), *_conflicts(scenario, plugins)):
        raise InputError(cause, key=key)


def _needs_of_keys(scenario: Scenario) -> Iterator[tuple[str, str, str]]:
    """Give each key that is set, what to call it, and a word that it needs."""
    gossip = scenario.gossip
    for key, is_set, words in (
        ("data.domains", scenario.data.domains is not None, ["domains"]),
        ("gossip.projection", gossip.projection is not None, ["means", "classes"]),
        ("gossip.variance", gossip.variance, ["means"]),
        ("gossip.merge", gossip.merge == "robust", ["contributions"]),
        ("privacy", scenario.privacy.is_on, ["means", "classes"]),
    ):
        yield from ((key, "it", word) for word in words if is_set)
    for number, fault in enumerate(scenario.faults):
        if fault.kind in ("noisy_vectors", "other_backbone"):
            yield f"faults.{number}.kind", fault.kind, "embeddings"


def _conflicts(scenario: Scenario, plugins: Plugins) -> Iterator[tuple[str, str]]:
    if scenario.privacy.is_on and scenario.gossip.variance:
        yield "gossip.variance", "can't be used with privacy, since it tells more than a mean does"
    peer = plugins.protocol.kind
    screens = all(
        at.is_sound is not PROTOCOLS.base.is_sound for at in (peer, peer.aggregator or peer)
    )
    for number, fault in enumerate(scenario.faults):
        if fault.kind == "garbled_messages" and not screens:
            cause = f"{plugins.protocol.name} needs a method is_sound, to drop garbled_messages"
            yield f"faults.{number}.kind", cause


def _protocols_for(learner: Chosen, word: str) -> list[str]:
    """List the built-in protocols that carry this learner and give the traits asked of them."""
    needed = {word, *traits_of(learner.kind).needs}
    wanted = {each for each in needed if _TRAITS.get(each, ("", ""))[1] == PROTOCOLS.key}
    kinds = {at: _variant(PROTOCOLS.built_in_class(at), learner.kind) for at in PROTOCOLS.built_in}
    return [name for name, kind in kinds.items() if kind and wanted <= set(traits_of(kind).gives)]
