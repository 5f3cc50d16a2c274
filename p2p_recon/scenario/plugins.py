"""From a scenario's keys to its plug-ins: their classes, their options, and whether they fit."""

import dataclasses
import importlib
import importlib.metadata
import json
import pkgutil
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Set
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias, cast

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from p2p_recon.core.errors import InputError, RunError, suggest
from p2p_recon.core.plugins import is_built_in, name_of, traits_of
from p2p_recon.core.registry import (
    KINDS,
    LEARNERS,
    METRICS,
    PROTOCOLS,
    SGD_METHODS,
    VARIANTS,
    WORKLOADS,
    Kind,
)
from p2p_recon.migrations.earlier_defaults import (
    defaults_of,
    is_earlier,
    with_earlier_keys,
    with_earlier_options,
)
from p2p_recon.scenario.data import PYTHON
from p2p_recon.scenario.fields import as_list, first_problem, setting_at, value_at, with_value
from p2p_recon.scenario.schema import CODE_KEYS, Scenario, check_scenario, with_implied_keys

Finder: TypeAlias = Callable[[Kind, Any], Any]
"""A finder returns the class that a scenario gives, or None if it isn't to be loaded yet."""

_TRAITS = {
    "means": ("a learner that shares prototypes", LEARNERS.key),
    "weights": ("a learner that trains a model at each mission", LEARNERS.key),
    "rounds": ("a learner that trains models in rounds", LEARNERS.key),
    "gradients": ("a learner of gossip SGD, such as sgd", LEARNERS.key),
    "embeddings": ("a learner that is given embeddings", LEARNERS.key),
    "batch means": ("a learner that sends each batch's mean, as prototypes does", LEARNERS.key),
    "domain matching": ("a learner for domains, such as domain-prototypes", LEARNERS.key),
    "contributions": ("a protocol that keeps each client's contributions", PROTOCOLS.key),
    "scatter": ("a protocol that shares a scatter matrix", PROTOCOLS.key),
    "batches": ("a protocol that sends the learner's batches", PROTOCOLS.key),
    "merge rule": ("an aggregator that merges by the learner's rule", PROTOCOLS.key),
    "classes": ("missions of new classes beside base classes", WORKLOADS.key),
    "domains": ("one domain after another", WORKLOADS.key),
    "domain data": ("missions.mode: domains or static", WORKLOADS.key),
    "domain labels": ("data with domains, named or as all", "data.domains"),
    "variance": ("each class's variance", "gossip.variance"),
    "trainable backbone": ("a backbone that isn't frozen", "backbone.name"),
}
"""This maps each word that built-in plug-ins need to its meaning and the key that decides it."""
_PLAIN = Scenario()
ADAMW_DECAY = 0.01
"""This is torch's default."""


class Chosen(NamedTuple):
    """This is one plug-in of a run."""

    key: str
    name: str
    kind: Any
    """This is the plug-in's class."""
    options_key: str
    options: Any = None
    """This is an instance of the class's `Options`, if it has any."""

    def code_options(self) -> dict[str, str]:
        """Return, by scenario key, the names of the options that may hold a user's code."""
        keys = {at.metadata.get("key"): at.name for at in _fields_of(self.kind).values()}
        return {key: keys[key] for key in CODE_KEYS if key in keys}

    def code(self) -> dict[str, Any]:
        """Return the model, the loss and the optimiser that are a user's, by scenario key."""
        found = {key: getattr(self.options, name) for key, name in self.code_options().items()}
        return {key: each for key, each in found.items() if callable(each)}

    def with_code_imported(self) -> "Chosen":
        named = ((key, at, getattr(self.options, at)) for key, at in self.code_options().items())
        found = {at: find_code(key, given) for key, at, given in named if names_a_module(given)}
        return self._replace(options=dataclasses.replace(self.options, **found)) if found else self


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
        cause = (
            f"{found!r} is not a subclass of p2p_recon.{kind.base.__name__.removeprefix('Base')}"
        )
        raise InputError(cause, key=kind.key)
    missing = sorted(found.__abstractmethods__)  # type: ignore[attr-defined]
    if kind is PROTOCOLS and "means" in traits_of(found).needs and not hasattr(found, "prototypes"):
        missing.append("prototypes")
    if missing:
        raise InputError(f"{found.__name__} lacks the method {', '.join(missing)}", key=kind.key)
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
    return _attribute(given, kind.key, "class")


def find_code(key: str, given: str) -> Any:
    """Import the model, the loss or the optimiser that a key gives as `module:callable`."""
    if given.startswith(PYTHON):
        raise InputError(f"{given} was given from Python; give it again", key=key)
    if not callable(found := _attribute(given, key, "callable")):
        raise InputError(f"{given} is {type(found).__name__}, and can't be called", key=key)
    return found


def _attribute(given: str, key: str, noun: str) -> object:
    module_name, _, class_name = given.partition(":")
    module_name = module_name.removesuffix(".py")
    if not all(part.isidentifier() for part in module_name.split(".")):
        cause = f"'{module_name}' is not a module's name; write mine:Class for mine.py"
        raise InputError(cause, key=key)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if at.name == "<module>"]
        where = "".join(["\n"] * bool(frames) + traceback.format_list(frames)).rstrip()
        cause = f"can't import {module_name}: {type(error).__name__}: {error}{where}"
        raise InputError(cause, key=key) from error
    try:
        return reduce(getattr, class_name.split("."), module)
    except AttributeError:
        cause = f"{getattr(module, '__file__', module_name)} has no {noun} {class_name}"
        if module_name == "__main__" or "<locals>" in class_name:
            cause = f"{class_name} was defined in a script or a function; give the {noun} again"
        raise InputError(cause, key=key) from None


def choose(
    given: dict[str, Any], find: Finder = find_class, leftovers: Collection[str] = ()
) -> tuple[Scenario, Plugins | None]:
    """Check a document, with the defaults and the options of the classes that can be found.

    `leftovers` are the keys of options that were meant for a plug-in which has been replaced. They
    are dropped if the new one doesn't take them. There are `Plugins` only if every class was found.
    """
    document, chosen = _with_method(with_earlier_keys(given)), []
    if value_at(document, "learner.optimiser") == "adamw" and not is_earlier(document):
        document = with_value(document, "learner.weight_decay", ADAMW_DECAY, overwrite=False)
    for kind in KINDS:
        if kind is WORKLOADS:
            document = with_implied_keys(document)
        for name in given_in(document, kind):
            options_key = kind.options_key + f".{_short(name)}" * (kind is METRICS)
            own = "sgd" if _is_fedavg_by_sgd(kind, document) else name
            document = with_earlier_options(document, kind.key, name_of(own))
            if found := find(kind, own):
                for key, value in defaults_of(traits_of(found), document).items():
                    document = with_value(document, key, value, overwrite=False)
            chosen.append(Chosen(kind.key, name_of(name), found, options_key))
    learner, protocol, head, *_ = chosen
    if not all(each.kind for each in chosen):
        return check_scenario(document), None
    variant = _variant(protocol.name, protocol.kind, learner.kind, traits_of(head.kind).needs)
    chosen[1] = protocol._replace(kind=variant or protocol.kind)
    spellings: dict[str, str] = {}
    for each in chosen:
        document = _with_options_sorted(document, given, each, leftovers, spellings, chosen[:2])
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


def _is_fedavg_by_sgd(kind: Kind, document: dict[str, Any]) -> bool:
    """Say whether `fedavg` is the star of gossip SGD here, and not the baseline for domains."""
    if kind is not LEARNERS or value_at(document, LEARNERS.key) != "fedavg":
        return False
    mode = value_at(document, WORKLOADS.key)
    has_model = value_at(document, "learner.model") is not None
    return has_model or mode in ("static", "staggered", "rounds")


def _with_method(document: dict[str, Any]) -> dict[str, Any]:
    """Add the protocol that the name of a method of gossip SGD stands for."""
    name = name_of(value_at(document, LEARNERS.key))
    if name not in SGD_METHODS and not _is_fedavg_by_sgd(LEARNERS, document):
        return document
    own = "central" if name == "fedavg" else name
    if (given := value_at(document, PROTOCOLS.key, own)) not in (own, "isolated"):
        cause = f"is {name_of(given)}, but the learner {name} is sgd over {own}"
        raise InputError(f"{cause}; leave it out, or use learner.name: sgd", key=PROTOCOLS.key)
    return dict(with_value(document, PROTOCOLS.key, given))


def _short(given: object) -> str:
    return re.split("[:.]", name_of(given))[-1]


def _variant(name: str, protocol: type, learner: type, wanted: Collection[str]) -> type | None:
    """Return the protocol's class that carries what this learner shares, and gives most wanted."""
    gives, shared = set(traits_of(learner).gives), {"means", "weights", "rounds", "gradients"}
    for word, path in VARIANTS.get(name, {}).items() if "means" not in gives else ():
        if word is None or word in gives:
            return cast(type, pkgutil.resolve_name(f"p2p_recon.{path}"))
    others = traits_of(protocol).variants
    kinds = (protocol, *(pkgutil.resolve_name(at) if isinstance(at, str) else at for at in others))
    fitting = (kind for kind in kinds if shared.intersection(traits_of(kind).needs) <= gives)
    return max(fitting, key=lambda at: len({*wanted} & {*traits_of(at).gives}), default=None)


def _fields_of(plugin: type) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of a class's `Options`, by the names that a scenario gives them."""
    if not dataclasses.is_dataclass(options := getattr(plugin, "Options", None)):
        return {}
    fields = (field for field in dataclasses.fields(options) if field.init)
    return {_short(field.metadata.get("key") or field.name): field for field in fields}


def _with_options_sorted(
    document: Any,
    given: Any,
    plugin: Chosen,
    leftovers: Collection[str],
    spellings: dict[str, str],
    others: list[Chosen],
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
            for other in (other for other in others if name in _fields_of(other.kind)):
                hint = f"did you mean {other.options_key}.{name}?"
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
    """Return an adapter of a tuple that holds the options, since only that can be configured."""
    config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")
    holder: Any = tuple.__class_getitem__((options,))
    return TypeAdapter(holder, config=config)


class _Unusable:
    """This stands for a protocol's options that can't be made, and says why once one is read.

    A protocol may have a class named `Options` for a purpose of its own, and never read these.
    """

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RunError(self._problem)


def _options(plugin: Chosen, document: dict[str, Any], scenario: Scenario) -> Any:
    given = value_at(document, plugin.options_key)
    try:
        return _checked_options(plugin, given, scenario)
    except InputError as error:
        if given or plugin.key != PROTOCOLS.key or is_built_in(plugin.kind):
            raise
        return _Unusable(str(error))


def _checked_options(plugin: Chosen, given: Any, scenario: Scenario) -> Any:
    if (kind := getattr(plugin.kind, "Options", None)) is None:
        return None
    fields, who, at = _fields_of(plugin.kind), f"{plugin.kind.__name__}.Options", plugin.options_key
    keys = {field.name: key for field in fields.values() if (key := field.metadata.get("key"))}
    if problem := _declaration_problem(kind):
        raise InputError(f"{who} {problem}", key=at)
    values = {
        name: each for name, key in keys.items() if (each := setting_at(scenario, key)) is not None
    }
    if len(keys) == len(fields):
        return kind(**values)  # The schema has checked them all.
    if not isinstance(given, dict | None):
        raise InputError(f"must hold keys, such as {{{next(iter(fields))}: ...}}", key=at)
    try:
        options = _validated(kind, values | (given or {}))
        stored = _as_stored(plugin._replace(options=options))
        again = _as_stored(plugin._replace(options=_validated(kind, values | stored)))
    except ValidationError as error:
        found = error.errors()[0]
        path = found["loc"][1:] if found["type"].startswith("unexpected") else found["loc"][1:2]
        refusal = first_problem(error, [at, *map(str, path)])
        refusal.args = (f"{refusal}, for {who}",)
        raise refusal from None
    except Exception as error:
        said = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        if any(each.name == "__post_init__" for each in traceback.extract_tb(error.__traceback__)):
            raise InputError(f"{who}.__post_init__ raised {said}", key=at) from error
        cause = f"{who} must have types that a scenario file can hold: {said}"
        raise InputError(cause, key=at) from None
    if again != stored:
        cause = f"{who}.__post_init__ changes a value each time, so the run couldn't be repeated"
        raise InputError(cause, key=at)
    return options


def _declaration_problem(kind: Any) -> str | None:
    """Find a value in a class of options that is no field, and so could never be set."""
    own = vars(kind) if isinstance(kind, type) else {}
    is_decorated = "__dataclass_fields__" in own
    if not dataclasses.is_dataclass(kind) or (own.get("__annotations__") and not is_decorated):
        return "needs the decorator @dataclass"
    for name, value in own.items():
        is_value = not (name.startswith("_") or hasattr(value, "__get__") or callable(value))
        if is_value and name not in own.get("__annotations__", ()):
            return f"needs a type for {name}, as in {name}: {type(value).__name__} = {value!r:.40}"
    return None


def _validated(kind: type, values: dict[str, Any]) -> Any:
    """Check values. A file's are all text, which pydantic doesn't match with `Literal[1, 2]`."""
    try:
        return _adapter(kind).validate_python([values])[0]
    except ValidationError as error:
        choices = {
            str(each["loc"][1]): yaml.safe_load(each["input"])
            for each in error.errors()
            if each["type"] in ("literal_error", "enum")
            and re.fullmatch(r"-?[\d.]+|true|false", str(each["input"]))
            and isinstance(each["input"], str)
            and values.get(str(each["loc"][1])) == each["input"]
        }
        return _adapter(kind).validate_python([values | choices])[0]


def _as_stored(plugin: Chosen) -> dict[str, Any]:
    names = {name for name, at in _fields_of(plugin.kind).items() if not at.metadata.get("key")}
    if not names or isinstance(plugin.options, _Unusable):
        return {}
    text = _adapter(plugin.kind.Options).dump_json((plugin.options,), include={0: names})
    return {
        name: sorted(value, key=repr) if isinstance(getattr(plugin.options, name), Set) else value
        for name, value in json.loads(text)[0].items()
    }


def check_fit(scenario: Scenario, plugins: Plugins) -> None:
    """Refuse a run in which a plug-in or a key needs what nothing gives."""
    of_keys = {
        "domain labels": scenario.data.domains is not None,
        "domain data": plugins.give("domains"),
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
            is_deciders = key == LEARNERS.key or (word in of_keys and word != "domain data")
            raise InputError(cause, key=decider if is_deciders else key)
    own = plugins.learner.kind.conflicts(scenario) or ()
    for key, cause in (*own, *_conflicts(scenario, plugins)):
        raise InputError(cause, key=key)


def _needs_of_keys(scenario: Scenario) -> Iterator[tuple[str, str, str]]:
    """Give each key that is set, what to call it, and a word that it needs."""
    gossip = scenario.gossip
    for key, is_set, words in (
        ("data.domains", scenario.data.domains is not None, ["domain data"]),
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
    if plugins.head.kind.reads_scatter:
        for key, is_set, reason in (
            ("privacy", scenario.privacy.is_on, "it doesn't cover the scatter matrix"),
            ("gossip.variance", scenario.gossip.variance, "the scatter matrix has the variances"),
            ("gossip.merge", scenario.gossip.merge == "robust", "the scatter matrix isn't robust"),
        ):
            if is_set:
                yield key, f"can't be used with the head {plugins.head.name}, since {reason}"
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
    kinds = {
        at: _variant(at, PROTOCOLS.built_in_class(at), learner.kind, wanted)
        for at in PROTOCOLS.built_in
    }
    return [name for name, kind in kinds.items() if kind and wanted <= set(traits_of(kind).gives)]
