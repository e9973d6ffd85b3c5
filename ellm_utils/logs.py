"""A run's logs: episodes.jsonl, TensorBoard, Weights & Biases and the progress bar."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ellm_envs.statistics import EpisodeStatistics
from ellm_utils.cli import fail, require
from ellm_utils.identity import compute_digest


class Logs(contextlib.ExitStack):
    def __init__(self, num_envs: int, measure: Callable) -> None:
        super().__init__()
        self.statistics = EpisodeStatistics(num_envs, measure)

    def open(self, args: Any, directory: Path, name: str, progress: dict[str, Any]) -> None:
        """Open the logs at `progress`. What they hold beyond it is dropped, as those steps will be played again."""
        self.episode_file = self.enter_context((directory / "episodes.jsonl").open("ab"))
        is_complete = self.episode_file.tell() >= progress["log_bytes"]
        require(is_complete, f"{self.episode_file.name} is shorter than when the checkpoint was written")
        self.episode_file.truncate(progress["log_bytes"])
        if args.track:
            self.start_tracking(args, directory.resolve(), name, progress["start_time"])
        self.progress, step = progress, progress["global_step"]
        self.writer = self.enter_context(SummaryWriter(directory, purge_step=step + 1))
        bar = tqdm(total=args.total_timesteps, initial=step, unit="step", unit_scale=True, mininterval=1)
        self.bar = self.enter_context(bar)

    def start_tracking(self, args: Any, directory: Path, name: str, start_time: str) -> None:
        import wandb
        from wandb.integration.tensorboard import unpatch

        try:
            run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                dir=directory,
                name=name,
                id=compute_digest(f"{directory}{start_time}"),
                resume="allow",
                config=vars(args),
                sync_tensorboard=True,
            )
        except wandb.Error as error:
            fail("--track cannot start Weights & Biases", error)
        self.push(lambda error_type, *_: run.finish(exit_code=int(error_type is not None)))
        self.callback(unpatch)

    def record_step(self, info: dict, *rewards: Any) -> None:
        """Write the episodes that this step ended. `rewards` are as in `EpisodeStatistics.record_step`."""
        for record in self.statistics.record_step(info, *rewards):
            self.episode_file.write(json.dumps({"step": self.progress["global_step"]} | record).encode() + b"\n")
        self.bar.update(len(info["step"]))

    def pop_charts(self) -> dict[str, float]:
        """TensorBoard scalars: the speed, and the means of the episodes that ended since the last call."""
        charts = self.statistics.pop_charts()
        self.bar.set_postfix({tag.partition("/")[2]: charts[tag] for tag in list(charts)[:1]}, refresh=False)
        return charts | {"charts/SPS": self.progress["global_step"] / self.progress["seconds"]}

    def log_sample(self, captions: list, goals: list, transition_captions: list, rewards: Any) -> None:
        """Show the step with the highest reward in TensorBoard, indented so that it is not rendered as Markdown."""
        index = rewards.argmax()
        sample = {
            "Caption": " ".join(captions[index]),
            "Goals": ", ".join(goals[index]),
            "Just did": transition_captions[index] or "-",
            "Reward": rewards[index],
        }
        text = "\n".join(f"    {key}: {' '.join(str(value).split())}" for key, value in sample.items())
        self.writer.add_text("sample", text, self.progress["global_step"])

    def flush(self) -> int:
        """Write everything to disk, and return the size of episodes.jsonl."""
        self.writer.flush()
        self.episode_file.flush()
        os.fsync(self.episode_file.fileno())
        return os.fstat(self.episode_file.fileno()).st_size
