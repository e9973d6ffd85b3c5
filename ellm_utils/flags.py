"""The flags that every script has, and the types with which a script declares a flag's range and role."""

import dataclasses
import enum
import typing
from typing import Annotated, TypeVar

from pydantic import Field

# Ranges. A flag of a plain type has none.
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveInt = Annotated[int, Field(gt=0, lt=2**63)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]

# Roles. A flag without one is a setting: it tells runs apart, and it cannot change on resuming.
Role = enum.Enum("Role", "OPERATIONAL INPUT_FILE NAME_OR_PATH")
T = TypeVar("T")
Operational = Annotated[T, Role.OPERATIONAL]  # it changes no result, and is left out of an exported agent
InputFile = Annotated[str | None, Role.OPERATIONAL, Role.INPUT_FILE]  # the checkpoint keeps what is read from it
NameOrPath = Annotated[T, Role.NAME_OR_PATH]  # if it is a file or directory, its content is the setting

RESUMABLE_SETTINGS = {"total_timesteps", "eval_episodes", "eval_e"}


@dataclasses.dataclass
class RunArgs:
    """The base class of each script's `Args`, which may declare any of these again with another default."""

    seed: NonNegativeInt = 1  # the seed of the worlds, the network and exploration
    total_timesteps: PositiveInt = 1_000_000  # environment steps, rounded up to a multiple of --num-envs
    num_envs: PositiveInt = 256  # environments that are stepped together
    eval_episodes: PositiveInt = 100  # episodes of the final evaluation
    eval_e: Fraction = 0.01  # epsilon in evaluation (the paper: 0.001)
    exp_name: str | None = None  # names the run directory and the report's row
    run_dir: Operational[str | None] = None  # the directory for this run's files (default: a new one under runs/)
    resume: Operational[bool] = False  # continue the run in --run-dir, or else the one under runs/ with these settings
    device: Operational[str] = "cpu"  # cpu, cuda or cuda:N
    threads: Operational[PositiveInt] = 1  # CPU threads of the learner and the simulator
    capture_video: Operational[bool] = False  # record an evaluation episode as video.mp4
    checkpoint_seconds: Operational[NonNegativeFloat] = 120  # the time between checkpoints
    track: Operational[bool] = False  # also log to Weights & Biases
    wandb_project_name: Operational[str] = "ellm"  # the project for --track
    wandb_entity: Operational[str | None] = None  # the team for --track
    cache_dir: Operational[str] = "~/.cache/ellm"  # where the models' answers are kept between runs


def list_flags(args_type: type, role: Role) -> list[str]:
    hints = typing.get_type_hints(args_type, include_extras=True)
    return [name for name, hint in hints.items() if role in getattr(hint, "__metadata__", ())]
