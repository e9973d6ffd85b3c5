"""Reading the pretrained agent that `finetune_guided.py --checkpoint` names."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from ellm_utils.agent import build_args, find_script, import_script
from ellm_utils.checkpoint import PRETRAINING_SCRIPTS, Checkpoint, export_agent, load_file, read_checkpoint
from ellm_utils.cli import format_flag, require
from ellm_utils.identity import get_env_name
from ellm_utils.simulators import HOUSEKEEP_INPUTS

# The pretrained weights fit only these settings.
INHERITED_FLAGS = (
    "rules",
    "actions",
    "scene",
    "episode",
    "episodes",
    "obs",
    "encoder",
    "threshold",
    "hidden_size",
    "fovea",
)


def read_pretrained(args: Any) -> Checkpoint:
    """The agent in `args.checkpoint`, if it was trained, and on the environment of `args.task`."""
    agent = export_agent(read_checkpoint(args.checkpoint, PRETRAINING_SCRIPTS, args.data_dir))
    env_name, step_count = get_env_name(agent["args"]), agent["progress"]["global_step"]
    message = f"{args.checkpoint} was trained on {env_name}, which has no task {args.task}"
    require(env_name == get_env_name(vars(args)), message)
    message = f"{args.checkpoint} is untrained: it was saved at step {step_count}, before its first update"
    require(step_count > agent["args"]["learning_starts"], message)
    return agent


def get_inherited_flags(args: Any) -> dict[str, Any]:
    settings = load_file(args.checkpoint, PRETRAINING_SCRIPTS, verify=False)["args"] if args.checkpoint else {}
    return select_inherited_flags(args, settings) | {name: settings[name] for name in settings.keys() & {"data_dir"}}


def select_inherited_flags(args: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Of a pretrained agent's `settings`, those that its weights need. A guide has its own navigation inputs."""
    inputs = {name: settings.get(name, False) for name in HOUSEKEEP_INPUTS} if args.mode == "direct" else {}
    return {name: settings[name] for name in INHERITED_FLAGS if name in settings} | inputs


def load_pretrained(args: Any, envs: Any, checkpoint: Checkpoint) -> Checkpoint:
    """The agent that the resumed `checkpoint` holds, or else that of `args.checkpoint`; empty if there is none."""
    source = checkpoint["guide"] if checkpoint else read_pretrained(args) if args.checkpoint else {}
    if not source:
        return {}
    for name, value in select_inherited_flags(args, source["args"]).items():
        message = f"{args.checkpoint} was trained with {format_flag(name)} {value}, not {getattr(args, name)}"
        require(value == getattr(args, name), message)
    message = f"the files that describe the world have changed since {args.checkpoint} was trained"
    require(source["identity"]["world"] == envs.fingerprint[:16], message)
    return export_agent(source)


def load_guide(args: Any, agent: Checkpoint, learner: Any, build_inputs: Callable) -> tuple[Any, dict[str, Any]]:
    """With `--mode guided`: the frozen agent's greedy actions as a function of (obs, info), and its state to save.

    It runs as its own script evaluates it, with its own goals and memory, and so never sees the oracle's. An ELLM
    agent in Crafter gets the task's subgoal instead, as in the paper; so does a guide that format 1 stored without
    its script. Those have the architecture of `learner`, and inputs from `build_inputs`.
    """
    if args.mode != "guided":
        return None, {}
    if agent["script"] not in ("ellm_dqn_housekeep", "rnd_dqn", "apt_dqn", "noveld_dqn"):
        network = copy.deepcopy(learner).requires_grad_(False)
        network.load_state_dict(agent["target_network"])
        return lambda obs, info: network(*build_inputs(obs, info, agent["args"])).argmax(dim=1), {}
    script = import_script(find_script(agent))
    flags = {name: getattr(args, name) for name in ("device", "cache_dir", "data_dir")}
    policy = script.load_policy(build_args(script, agent, flags), agent, args.num_envs)[1]
    components = {f"guide_{name}": component for name, component in vars(policy).items()}
    return torch.no_grad()(lambda obs, info: policy(obs, info).q_values.argmax(dim=1)), components
