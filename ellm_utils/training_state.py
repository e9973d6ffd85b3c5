"""The objects that a run saves and restores: its agent, the agent's environments, and the script's other components."""

from typing import Any

import torch

from ellm_utils.state import EpisodeState, get_attribute_states, load_state


class TrainingState:
    def __init__(self, agent: Any, components: dict[str, Any]) -> None:
        """The first optimizer among `components` is the Q-network's."""
        self.agent, self.components = agent, components
        self.optimizer = self.list_components(torch.optim.Optimizer)[0]

    def list_components(self, component_type: type) -> list[Any]:
        return [value for value in self.components.values() if isinstance(value, component_type)]

    def is_trained(self) -> bool:
        return bool(self.optimizer.state)

    def is_finite(self) -> bool:
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        moments = [moment for state in self.optimizer.state.values() for moment in state.values()]
        return all(tensor.isfinite().all() for tensor in weights + moments if torch.is_tensor(tensor))

    def save(self) -> dict[str, Any]:
        """The state of each object under its name, and as `agent_keys` the names of those that acting needs."""
        others = self.components | {"envs": self.agent.envs.state_dict()}
        attributes = self.agent.state_dict() | others
        states = get_attribute_states(attributes, {id(self.agent): self.agent})
        agent_keys = [name for name in states if name not in others and not isinstance(attributes[name], EpisodeState)]
        return states | {"agent_keys": agent_keys, "is_trained": self.is_trained()}

    def restore(self, saved: dict[str, Any]) -> None:
        """An object that `saved` lacks stays new."""
        others = self.components | {"envs": self.agent.envs}
        for name in others.keys() & saved.keys():
            load_state(others[name], saved[name])
        agent_names = self.agent.state_dict().keys() & saved.keys() - {"args", *others}
        load_state(self.agent, {name: saved[name] for name in agent_names})
