"""Turning a script's objects into plain data for a checkpoint, and restoring them from it."""

import copy
import functools
import json
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import fail
from ellm_utils.flags import RunArgs

SCALAR_TYPES = (type(None), bool, int, float, str, bytes)
EXTERNAL_TYPES = (RunArgs, gym.vector.VectorEnv, SentenceEncoder, type(functools.cache(id)))  # these are not state


def cache_method(method: Callable) -> Any:
    """`functools.lru_cache` for a method. Each object has its own cache, which is freed with it and is never saved."""
    return functools.cached_property(lambda self: functools.lru_cache(2**16)(method.__get__(self)))


class Stateful:
    """A checkpoint saves every attribute of such an object, unless its name starts with an underscore."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, load_state(getattr(self, name, None), value))


class EpisodeState(Stateful):
    """The state of live episodes. It is saved for resuming, but evaluation and exported agents start without it."""


class PartialState(dict):
    """A migrated `state_dict` of a module. The entries that it lacks keep their initial values."""


def get_attribute_states(attributes: dict[str, Any], seen: dict[int, Any]) -> dict[str, Any]:
    """The state of each attribute. An object that several owners share is saved once, by the outermost."""
    own = {
        name: value
        for name, value in attributes.items()
        if id(value) not in seen and not isinstance(value, EXTERNAL_TYPES)
    }
    seen |= {id(value): value for value in own.values() if not isinstance(value, (*SCALAR_TYPES, tuple))}
    states = {}
    for name, value in own.items():
        try:
            states[name] = get_state(value, seen)
        except TypeError as error:
            advice = "derive its class from Stateful, or start its name with an underscore to leave it out"
            fail(f"a checkpoint cannot save `{name}`; {advice}", error)
    return states


def get_state(value: Any, seen: dict[int, Any]) -> Any:
    """`value` as containers, scalars and tensors, which `torch.load` reads without unpickling any class."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, Stateful):
        return get_attribute_states(value.state_dict(), seen)
    if isinstance(value, np.random.Generator):
        return {"state": json.dumps(value.bit_generator.state)}
    if hasattr(value, "state_dict"):
        return get_state(value.state_dict(), seen)
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)  # so that a slice is saved without the whole storage behind it
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.asarray(value, order="C"))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return dict(get_state(item, seen) for item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(get_state(item, seen) for item in value)
    raise TypeError(f"it holds a {type(value).__name__}")


def load_state(current: Any, saved: Any) -> Any:
    """Restore `current`, in place if it is an object or a container, and return it. `saved` is only copied."""
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = json.loads(saved["state"])
    elif isinstance(saved, PartialState):
        current.load_state_dict(current.state_dict() | saved)
    elif hasattr(current, "load_state_dict"):
        current.load_state_dict(copy.deepcopy(saved) if isinstance(current, torch.optim.Optimizer) else saved)
    elif isinstance(saved, dict):
        current = current if isinstance(current, dict) else {}
        items = {key: load_state(current.get(key), value) for key, value in saved.items()}
        current.clear()
        current |= items
    elif isinstance(saved, list):
        current = current if isinstance(current, list) else []
        current[:] = map(load_state, current + [None] * len(saved), saved)
    elif isinstance(saved, tuple):
        return tuple(load_state(list(current or ()), list(saved)))
    elif torch.is_tensor(saved):
        return saved.to(current.device, copy=True) if torch.is_tensor(current) else saved.numpy().copy()
    else:
        return saved
    return current


def restore_agent(agent: Any, checkpoint: dict[str, Any]) -> Any:
    """Restore the attributes that acting needs, and return `agent`. Its `EpisodeState` stays new."""
    return load_state(agent, {name: checkpoint[name] for name in checkpoint["agent_keys"] if hasattr(agent, name)})
