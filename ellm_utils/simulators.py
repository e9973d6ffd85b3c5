"""What a script that plays both simulators needs to treat them alike."""

from typing import Any

from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTION_NAMES
from ellm_envs.housekeep.env import HousekeepVectorEnv
from ellm_utils.cli import exit_on_error, format_flag, require
from ellm_utils.identity import get_env_name

ENV_OPTIONS = {"crafter": ("rules", "actions"), "housekeep": ("scene", "episode", "episodes", "data_dir")}
HOUSEKEEP_INPUTS = ("pose_input", "memory")


@exit_on_error(ValueError)
def make_envs(args: Any, num_envs: int, evaluation: bool = False) -> Any:
    env_name = get_env_name(vars(args))
    for owner, names in ENV_OPTIONS.items():
        for name in names + (HOUSEKEEP_INPUTS if owner == "housekeep" else ()):
            is_default = getattr(args, name, None) == getattr(type(args), name, None)
            message = f"{format_flag(name)} is an option of {owner}, and this run plays {env_name}"
            require(owner == env_name or is_default, message)
    options = {name: getattr(args, name) for name in ("obs", "threads", *ENV_OPTIONS[env_name])}
    if env_name == "crafter":
        return CrafterVectorEnv(num_envs, render_mode="rgb_array", **options)
    options["end_on_success"] = evaluation or hasattr(args, "task")  # pretraining must not learn of the labels
    return HousekeepVectorEnv(num_envs, held_out=evaluation, render_mode="rgb_array", **options)


def caption_transitions(info: dict[str, Any], envs: Any) -> list[tuple[str, ...]]:
    """The caption, if any, that the ELLM script of this simulator gives to each environment's last step."""
    action = info["action"]
    captions: list[tuple[str, ...]] = [()] * len(info["step"])
    if isinstance(envs, HousekeepVectorEnv):
        for index in action["took_effect"].nonzero()[0]:
            name, place = envs.objects[action["object"][index]], action["place"][index]
            captions[index] = (f"pick up {name}" if place < 0 else f"place {name} on {envs.places[place]}",)
    else:
        for index in (action["took_effect"] | (action["aimed"] & ~action["has_rule"])).nonzero()[0]:
            if action["name"][index] >= ACTION_NAMES.index("sleep"):  # the moves come before it
                captions[index] = (ACTION_NAMES[action["name"][index]],)
    return captions
