"""Evaluate a trained agent and record a video, without training and without the language model.

python tools/enjoy.py results/agent.pt
python tools/enjoy.py runs/first --export agent.pt
"""

import dataclasses
from pathlib import Path

import tyro

from ellm_utils.agent import load_agent
from ellm_utils.checkpoint import export_agent, read_checkpoint, write_checkpoint
from ellm_utils.cli import exit_on_error, require, validate_args
from ellm_utils.evaluation import evaluate_policy, record_video


@dataclasses.dataclass
class Args:
    """The run's own files are only read."""

    checkpoint: tyro.conf.Positional[Path]
    """a run directory, its checkpoint.pt, or an exported agent"""
    video: Path | None = None
    """the .mp4 file to create (default: video.mp4, or video-2.mp4 and so on if that exists)"""
    eval_episodes: int = 100
    """episodes to evaluate"""
    eval_e: float | None = None
    """epsilon (default: the run's)"""
    seed: int | None = None
    """seed of the evaluation's worlds (default: the run's)"""
    export: Path | None = None
    """only write the agent to this new file, without its replay buffer and optimizer"""
    script: Path | None = None
    """the edited script that trained the agent, if it is neither installed nor in the working directory"""
    scene: str | None = None
    """the home's .toml file, if it has moved or the agent was exported"""
    encoder: str | None = None
    """the sentence encoder's directory, likewise"""
    data_dir: str | None = None
    """a directory with Housekeep's files (default: the run's; an exported agent downloads them)"""


def find_unused_video_path() -> Path:
    path, number = Path("video.mp4"), 1
    while path.exists():
        number += 1
        path = Path(f"video-{number}.mp4")
    return path


@exit_on_error(OSError)
def main(args: Args) -> None:
    output = args.export or args.video or find_unused_video_path()
    require(not output.exists(), f"{output} exists already")
    require(output.parent.is_dir(), f"there is no directory {output.parent}")
    suffix = ".pt" if args.export else ".mp4"
    require(output.suffix.lower() == suffix, f"{output} must end in {suffix}")
    if args.export:
        write_checkpoint(output, export_agent(read_checkpoint(args.checkpoint, vars(args))))
    else:
        names = ("eval_episodes", "eval_e", "seed", "scene", "encoder", "data_dir")
        flags = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
        agent = load_agent(args.checkpoint, args.script, capture_video=False, **flags)
        validate_args(agent.args)
        evaluate_policy(agent.args, agent.load_policy, output.parent)
        record_video(agent.args, agent.load_policy, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main(tyro.cli(Args))
