"""Reading a pretrained agent for a run that builds on it."""

from typing import Any

from ellm_utils.agent import load_script
from ellm_utils.checkpoint import Checkpoint, export_agent, read_checkpoint
from ellm_utils.cli import fail, format_flag, require
from ellm_utils.flags import Role, list_flags
from ellm_utils.identity import describe_guide, list_changed_settings


def get_inherited_flags(path: str | None, args: Any, names: str) -> dict[str, Any]:
    """Those of the space-separated flags `names` that the agent at `path` was trained with."""
    flags = read_checkpoint(path, vars(args), verify=False)["args"] if path else {}
    return {name: flags[name] for name in names.split() if name in flags}


def read_pretrained(path: str | None, run: Any, envs: Any, inherited_flags: str) -> Checkpoint:
    """The agent that a resumed `run` holds, or else the one at `path`, which must fit the run. Empty without either."""
    if run.checkpoint:
        is_same_path = path in (None, run.checkpoint["args"].get("checkpoint"))
        require(is_same_path, f"cannot resume {run.directory} with another pretrained agent, {path}")
    source = run.checkpoint.get("guide") if run.checkpoint else path and read_checkpoint(path, vars(run.args))
    if not source:
        return {}
    require(source["env"] == run.header["env"], f"{path} was trained on {source['env']}, not on {run.header['env']}")
    step = source["progress"]["global_step"]
    require(run.checkpoint or source["is_trained"], f"{path} is untrained: it had no update by step {step}")
    for name in (
        set(list_changed_settings(run.args, source["settings"])) & set(inherited_flags.split()) & set(source["args"])
    ):
        flag = f"{format_flag(name)} {source['args'][name]}"
        fail(f"{path} was trained with {flag}; give that value, or a file with the same content")
    is_same_world = source["identity"]["world"] == envs.fingerprint[:16]
    require(is_same_world, f"the files that describe the world have changed since {path} was trained")
    run.identity["guide"] = describe_guide(source)
    return export_agent(source)


def load_pretrained_policy(agent: Checkpoint, script_path: str | None, learner: Any, parts: str = "") -> Any:
    """The agent's policy, from the script that trained it, with the device, directories and batch size of `learner`.

    Exit unless the policy has the space-separated attributes `parts`, which direct fine-tuning takes over.
    """
    args = learner.args
    names = {*list_flags(type(args), Role.OPERATIONAL), *list_flags(type(args), Role.NAME_OR_PATH)}
    flags = {name: getattr(args, name) for name in names.difference(list_flags(type(args), Role.INPUT_FILE))}
    script, script_args = load_script(agent, script_path, flags)
    policy = script.load_policy(script_args, agent, learner.envs.num_envs)
    missing_parts = " and ".join(name for name in parts.split() if not hasattr(policy, name))
    require(not missing_parts, f"--mode direct needs a policy with {missing_parts}; {agent['script']} can only guide")
    return policy
