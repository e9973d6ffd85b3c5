"""NovelD, a baseline: pretrain a DQN agent on rises in novelty (Zhang et al., NeurIPS 2021).

A state's novelty is the error of a predictor that imitates a frozen random network.
A step earns the new state's novelty less half the old one's, and only on the episode's first visit.
The learner and its inputs are ELLM's, less the goals.

    python baselines/noveld_dqn.py --seed 1
    python baselines/noveld_dqn.py --seed 1 --language --obs pixels
    python baselines/noveld_dqn.py --seed 1 --env housekeep
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import math
import os
import signal
import sqlite3
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import filelock
import imageio.v2 as imageio
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ellm_envs.crafter_env import ACHIEVEMENTS, CrafterEnv
from ellm_envs.housekeep_env import HousekeepEnv
from ellm_envs.text_panel import with_panel


@dataclasses.dataclass
class Args:
    """Pretrain an agent with NovelD, without the game's reward. With --env housekeep, some defaults are ELLM's there."""

    seed: int = 1
    """seed of the worlds, the network and exploration"""
    total_timesteps: int = 1_000_000
    """environment steps to train for, rounded up to a multiple of --num-envs"""
    run_dir: str | None = None
    """folder for this run's files (default: a new one under runs/)"""
    resume: bool = False
    """continue the run in --run-dir, or else the latest one under runs/ with these settings"""
    device: str = "cpu"
    """cpu, cuda or cuda:N"""
    threads: int = 1
    """CPU threads of the learner; more help only when they have cores to themselves"""
    eval_episodes: int = 100
    """episodes of the final evaluation"""
    eval_e: float = 0.01
    """share of random actions in evaluation (the paper: 0.001)"""
    capture_video: bool = False
    """record an evaluation episode as video.mp4"""
    checkpoint_seconds: float = 120
    """time between checkpoints"""

    # Environment
    env: Literal["crafter", "housekeep"] = "crafter"
    """the game; the next two flags are Crafter's, and the four after them are Housekeep's"""
    rules: Literal["paper", "stock"] = "paper"
    """the ELLM paper's rules, or Crafter's own"""
    actions: Literal["verb-noun", "stock"] = "verb-noun"
    """the paper's 139 actions, or Crafter's 17"""
    scene: str | None = None
    """a Housekeep scene, or a home's .toml file (default: the built-in model-labelled home)"""
    episode: int = 0
    """a position in the scene's list; as in the paper, this one episode is both trained and evaluated on"""
    episodes: int = 1
    """above 1: take this many from --episode on, train on four fifths and evaluate on the rest"""
    data_dir: str | None = None
    """a folder with Housekeep's files at their upstream paths (default: download them)"""
    obs: Literal["symbolic", "pixels"] = "symbolic"
    """a grid of codes, or a 64x64 frame"""
    num_envs: int = 64
    """games played side by side"""

    # Reward
    language: bool = False
    """add the same bonus on the caption's embedding"""
    language_weight: float = 0.5
    """its weight, against 1 for the bonus on the observation"""
    bonus_scale: float = 0.3
    """the bonus is multiplied by this"""
    bonus_learning_rate: float = 1e-4
    """Adam's step size for the predictor"""
    alpha: float = 0.5
    """the share of the old state's novelty that is taken off"""
    idle_cost: float = 0.03
    """cost of an action that is no move and has no effect"""

    # Learner
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"
    """the sentence encoder's name or folder"""
    cache_dir: str = "~/.cache/ellm"
    """where the captions' embeddings are kept between runs"""
    caption_input: bool = True
    """show the policy the caption's embedding"""
    hidden_size: int = 256
    """width of the network"""
    fovea: int = 2
    """cells within this distance are read one by one, and the rest only as sums (7: every cell)"""
    learning_rate: float = 5e-4
    """Adam's step size"""
    gamma: float = 0.95
    """discount factor"""
    n_step: int = 3
    """rewards summed before bootstrapping"""
    action_gap: float = 0.5
    """advantage learning: the share of an action's shortfall that is taken off its target (the paper: 0)"""
    buffer_size: int = 250_000
    """steps kept in replay"""
    batch_size: int = 256
    """transitions in one update"""
    train_frequency: int = 64
    """steps between updates"""
    target_network_frequency: int = 256
    """steps between updates of the target network, which is also the one that is evaluated"""
    tau: float = 0.04
    """how far such an update moves it towards the online network (the paper: 1, a copy)"""
    learning_starts: int = 5000
    """steps before the first update"""
    start_e: float = 1.0
    """share of random actions at first"""
    end_e: float = 0.05
    """share of random actions after --exploration-steps"""
    exploration_steps: int = 100_000
    """steps over which that share falls"""
    roam_e: float = 0.02
    """chance to hold a random move for several steps"""
    fade_to: float = 0.2
    """the learning rate, --end-e and --roam-e fall to this share of their values"""
    fade_steps: int = 600_000
    """steps over which they fall"""


SCRIPT = "noveld_dqn"
# These may change on --resume; the rest define the run.
RESUMABLE = {"total_timesteps", "run_dir", "resume", "device", "threads", "eval_episodes", "capture_video"}
RESUMABLE |= {"eval_e", "checkpoint_seconds", "cache_dir", "data_dir"}
FRACTIONS = {"eval_e", "idle_cost", "gamma", "action_gap", "tau", "start_e", "end_e", "roam_e", "fade_to", "alpha"}
MAY_BE_ZERO = {"seed", "checkpoint_seconds", "episode", "learning_starts"}
ENV_OPTIONS = {"crafter": ("rules", "actions"), "housekeep": ("scene", "episode", "episodes", "data_dir")}
HOUSEKEEP_DEFAULTS: dict[str, Any] = dict(
    total_timesteps=320_000,
    num_envs=32,
    idle_cost=0.08,
    gamma=0.98,
    n_step=5,
    exploration_steps=50_000,
    roam_e=0.06,
    fade_steps=256_000,
)


def fail(message: str, cause: BaseException | str = "") -> NoReturn:
    sys.exit(f"error: {message}" + (f" ({' '.join(str(cause).split())[:200]})" if str(cause) else ""))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_learner(args: Args) -> None:
    for name, value in vars(args).items():
        if name in FRACTIONS:
            if not 0 <= value <= 1:
                fail(f"{flag(name)} must be from 0 to 1, not {value}")
        elif type(value) in (int, float) and not (0 < value < 2**63 or (value == 0 and name in MAY_BE_ZERO)):
            fail(f"{flag(name)} must be {'0 or more' if name in MAY_BE_ZERO else 'above 0'} and below 2^63, not {value}")
    if args.tau == 0:
        fail("--tau must be above 0, or the target network never learns")
    if args.buffer_size < (least := args.num_envs * (args.n_step + 1)):
        fail(f"--buffer-size must be at least {least}: --n-step + 1 steps of each of --num-envs games")
    devices = ["cpu", *(name for i in range(torch.cuda.device_count()) for name in ("cuda", f"cuda:{i}"))]
    if args.device not in devices:
        fail(f"--device {args.device} is not available; this machine has {', '.join(dict.fromkeys(devices))}")


def check_env_options(args: Args, env: str) -> None:
    for other, names in ENV_OPTIONS.items():
        if other != env and (given := [name for name in names if getattr(args, name) != getattr(Args, name)]):
            fail(f"{flag(given[0])} is an option of {other}, and this run plays {env}")


def check(args: Args) -> None:
    check_learner(args)
    check_env_options(args, args.env)
    if args.language and not args.caption_input:
        fail("--language reads the caption, so it does not go with --no-caption-input")


def run_name(args: Args) -> str:
    return f"{args.env}_{SCRIPT}_seed{args.seed}"


def make_env(args: Args, evaluation: bool = False) -> Any:
    if args.env == "crafter":
        return CrafterEnv(args.rules, args.actions, args.obs, "rgb_array")
    return HousekeepEnv(args.scene, args.episode, args.data_dir, args.obs, args.episodes, evaluation, "rgb_array")


def world_seed(args: Args, number: int, evaluation: bool = False) -> int:
    """Training and evaluation never share a seed."""
    return (args.seed << 33) + 2 * number + evaluation


# Captioning: the simulator reports facts, and these turn them into words.

Caption = tuple[str, ...]
TEMPLATES = {"visible": "You see {}.", "target": "You face {}.", "carried": "You have {}.", "feelings": "You feel {}."}


@functools.lru_cache(2**12)
def sentences(kind: str, names: tuple[str, ...]) -> Caption:
    return tuple(TEMPLATES[kind].format(name) for name in names if name)


def caption_state(info: dict[str, Any]) -> Caption:
    """One sentence for each thing that is seen, faced, carried or felt."""
    names = {**info, "target": (info["target"],)}
    return sum([sentences(kind, names.get(kind, ())) for kind in TEMPLATES], ())


def all_facts(env: Any) -> Caption:
    """Every sentence that a caption can hold."""
    return sum([sentences(kind, names) for kind, names in env.subjects.items()], ())


class Cache:
    """Answers on disk, as JSON in SQLite, which keeps them whole through parallel runs and kills."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(folder / "model.lock")
        self.db = sqlite3.connect(folder / "answers.sqlite", timeout=600, isolation_level=None)
        self.db.execute("CREATE TABLE IF NOT EXISTS answers (question TEXT PRIMARY KEY, answer TEXT)")

    def answer(self, model: str, question: Any, ask: Callable[[], Any]) -> Any:
        """The stored answer of this model to this question; `ask` is called only if there is none."""
        files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in Path(model).glob("*"))
        key = hashlib.sha256(json.dumps([model, files, question]).encode()).hexdigest()
        while not (row := self.db.execute("SELECT answer FROM answers WHERE question = ?", [key]).fetchone()):
            self.db.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", [key, json.dumps(ask())])
        return json.loads(row[0])


TEXT_SIZE = 48  # numbers in the policy's view of a caption


def principal_components(embeddings: np.ndarray) -> np.ndarray:
    """The embeddings along their main directions, at equal variance: small to store, and easy to tell apart."""
    with threadpool_limits(1, "blas"):  # on a busy machine, more threads make this several times slower
        directions = np.linalg.svd(embeddings.astype(np.float64), full_matrices=False)[0][:, :TEXT_SIZE]
    directions = np.pad(directions, [(0, 0), (0, TEXT_SIZE - directions.shape[1])])
    return (directions / np.linalg.norm(directions, axis=1).mean()).astype(np.float32)


class Language:
    """Everything that needs the frozen sentence encoder. Sentences are few, so each is embedded once."""

    def __init__(self, args: Args, cache: Cache, facts: Sequence[str]) -> None:
        self.args, self.cache = args, cache
        self.fact_features = dict(zip(facts, principal_components(self.embed(facts)), strict=True))
        self.caption_features = functools.lru_cache(2**15)(self._caption_features)

    @functools.cached_property
    def encoder(self) -> Any:
        from sentence_transformers import SentenceTransformer

        try:
            return SentenceTransformer(self.args.encoder, device="cpu")
        except (OSError, ValueError) as error:
            fail(f"cannot load --encoder {self.args.encoder}", error)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        def encode() -> list[list[float]]:
            return self.encoder.encode(list(texts), normalize_embeddings=True).tolist()

        return np.array(self.cache.answer(self.args.encoder, texts, encode))

    def _caption_features(self, caption: Caption) -> np.ndarray:
        return sum((self.fact_features[fact] for fact in caption), np.zeros(TEXT_SIZE, np.float32))


# Reward

CODE_SIZE = 8  # random numbers that stand for a code of the symbolic view
FEATURE_SIZE = 64


class Moments(nn.Module):
    """The mean and variance of all rows so far."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))
        self.count = nn.Buffer(torch.tensor(0))

    def add(self, rows: torch.Tensor) -> None:
        self.count.add_(len(rows))
        mean = rows.mean(dim=0)
        share, shift = len(rows) / self.count, mean - self.mean
        self.variance.lerp_((rows - mean).square().mean(dim=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def whiten(self, rows: torch.Tensor) -> torch.Tensor:
        return ((rows - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-5, 5)


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, FEATURE_SIZE))


class Distillation(nn.Module):
    """A predictor that imitates a frozen random network. It is furthest off on the least familiar inputs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.seen, self.predictor, self.target = Moments(size), mlp(size), mlp(size).requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, 2**0.5)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The squared error for each row."""
        rows = self.seen.whiten(rows)
        return (self.predictor(rows) - self.target(rows)).square().mean(dim=1)


class Bonus(nn.Module):
    """max(n(s') - alpha n(s), 0) on a first visit to s', where n is the unsquared error."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.alpha, self.error = args.alpha, Distillation(size)

    def forward(self, now: torch.Tensor, later: torch.Tensor, first_visit: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rewards, and the loss to learn from."""
        self.error.seen.add(later)
        error = self.error(later)
        with torch.no_grad():
            rise = error.sqrt() - self.alpha * self.error(now).sqrt()
        return rise.clamp(min=0) * first_visit, error.mean()


class Episode:
    """One game in progress. Its seed and actions are all that a checkpoint needs to play it again."""

    def __init__(self, method: "Method", env: Any, seed: int) -> None:
        self.method, self.env, self.seed = method, env, seed
        self.obs, self.info = env.reset(seed=seed)
        self.actions: list[int] = []
        self.game_return, self.terminated, self.truncated = 0.0, False, False
        self.did: str | None = None
        self.visited: set[int] = set()
        self.visit()

    def visit(self) -> None:
        """Note whether the state is new to this episode, and whether its caption is. Night noise changes neither."""
        keys = hash(self.env.state_key()), hash(caption_state(self.info))
        self.first_visit = [key not in self.visited for key in keys]
        self.visited.update(keys)

    def step(self, action: int) -> None:
        self.obs, reward, self.terminated, self.truncated, self.info = self.env.step(action)
        self.actions.append(action)
        self.game_return += reward
        self.did = self.info["action"]["name"] if self.info["action"]["took_effect"] else None
        self.visit()


def step_together(episodes: list[Episode], actions: np.ndarray) -> None:
    for episode, action in zip(episodes, actions.tolist(), strict=True):
        episode.step(action)


class Method:
    """A bonus on the observation; with --language, another on the caption."""

    def __init__(self, args: Args, env: Any, saved: dict[str, Any]) -> None:
        self.args, self.language = args, Language(args, Cache(Path(args.cache_dir).expanduser()), all_facts(env))
        torch.set_num_threads(args.threads)  # so that the first weights do not depend on the machine's number of cores
        torch.manual_seed(args.seed + 2**32)  # other numbers than the Q-network's
        self.cells = math.prod(env.view_shape) if args.obs == "symbolic" else 0
        self.codes = torch.randn(env.code_count, CODE_SIZE).to(args.device)
        sizes = [stack([env.observation_space.sample()]).size + self.cells * (CODE_SIZE - 1), TEXT_SIZE]
        self.bonuses = nn.ModuleList([Bonus(args, size) for size in sizes[: 1 + args.language]]).to(args.device)
        self.optimizer = torch.optim.Adam(self.bonuses.parameters(), args.bonus_learning_rate, fused=True)
        if saved:
            self.bonuses.load_state_dict(saved["bonuses"])
            self.optimizer.load_state_dict(copy.deepcopy(saved["bonus_optimizer"]))

    def observe(self, episodes: list[Episode]) -> tuple[np.ndarray, np.ndarray]:
        """The policy's two inputs for each game. They are ELLM's, with zeros for the goals."""
        text = np.zeros((len(episodes), 2 * TEXT_SIZE), np.float16)
        if self.args.caption_input:
            text[:, :TEXT_SIZE] = [self.language.caption_features(caption_state(episode.info)) for episode in episodes]
        return stack([episode.obs for episode in episodes]), text

    def inputs(self, obs: np.ndarray, text: np.ndarray) -> list[torch.Tensor]:
        """What each bonus reads. Codes are names and not amounts, so each becomes a fixed random vector."""
        rows, captions = (torch.from_numpy(array).to(self.args.device) for array in (obs, text[:, :TEXT_SIZE]))
        view = self.codes[rows[:, : self.cells].long()].flatten(1)
        return [torch.cat([view, rows[:, self.cells :].float()], dim=1), captions.float()]

    def rewards(self, run: "Run", obs: np.ndarray, text: np.ndarray) -> np.ndarray:
        """Pay for each game's last step, which began at `obs` and `text`; then let the bonuses learn from it."""
        now, later = self.inputs(obs, text), self.inputs(*self.observe(run.episodes))
        first = torch.tensor([episode.first_visit for episode in run.episodes], device=self.args.device).T
        paid, losses = zip(*[bonus(now[i], later[i], first[i]) for i, bonus in enumerate(self.bonuses)], strict=True)
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()
        return self.args.bonus_scale * (paid[0] + self.args.language_weight * sum(paid[1:])).cpu().numpy()

    def describe(self, episode: Episode) -> dict[str, str]:
        return {"Caption": " ".join(caption_state(episode.info))}

    def state(self) -> dict[str, Any]:
        """The method's part of a checkpoint."""
        return {"bonuses": self.bonuses.state_dict(), "bonus_optimizer": self.optimizer.state_dict()}


# Replay

TILE = 7  # pixels along one side of a cell, in a frame of 9x9 cells
_row, _column, _y, _x = np.indices((9, 9, TILE, TILE)).reshape(4, -1)
MOSAIC = np.ravel_multi_index((_row * TILE + _y, _column * TILE + _x, (_y + _x) % 3), (64, 64, 3))


def stack(observations: list[np.ndarray]) -> np.ndarray:
    """A row of bytes for each. Frames go cell by cell, with one colour of each pixel, as a camera's sensor keeps it."""
    rows = np.array(observations).reshape(len(observations), -1)
    return rows.take(MOSAIC, axis=1) if observations[0].ndim == 3 else rows


class Replay:
    """A ring of time steps by games. Each observation is stored once: its successor is the next row."""

    def __init__(self, args: Args, obs_size: int) -> None:
        self.args, self.rows, self.added = args, args.buffer_size // args.num_envs, 0
        step = [("obs", "u1", obs_size), ("text", "f2", 2 * TEXT_SIZE), ("action", "u1"), ("reward", "f4")]
        dtype = np.dtype([*step, ("terminated", "?"), ("truncated", "?")], align=True)
        need, free = args.buffer_size * dtype.itemsize, psutil.virtual_memory().available
        if need > free:
            fail(f"--buffer-size {args.buffer_size} needs {need / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free")
        self.steps = np.zeros((self.rows, args.num_envs), dtype)

    def add(self, *columns: Any) -> None:
        for name, column in zip(self.steps.dtype.names or (), columns, strict=True):
            self.steps[name][self.added % self.rows] = column
        self.added += 1

    def filled(self) -> torch.Tensor:
        return torch.from_numpy(self.steps[: self.added].view(np.uint8))

    def sample(self, rng: np.random.Generator) -> list[torch.Tensor]:
        """Uniform n-step transitions that stay inside one episode.

        The row after a time limit is another world's, so a sum that meets the limit stops one step
        short of it and bootstraps from there; that last step itself has weight 0.
        """
        args, steps = self.args, self.steps
        first = rng.integers(max(0, self.added - self.rows), self.added - args.n_step, args.batch_size)
        game = rng.integers(args.num_envs, size=args.batch_size)
        window = (first[:, None] + np.arange(args.n_step)) % self.rows, game[:, None]
        died, timed_out = steps["terminated"][window], steps["truncated"][window]
        counted = (died.cumsum(axis=1) - died + timed_out.cumsum(axis=1)) == 0  # up to a death, or short of a time limit
        length = counted.sum(axis=1)
        reward = (steps["reward"][window] * counted) @ args.gamma ** np.arange(args.n_step)
        discount = args.gamma**length * ~(died & counted).any(axis=1)
        now, later = (first % self.rows, game), ((first + length) % self.rows, game)
        batch = [steps["obs"][now], steps["text"][now], steps["action"][now], steps["obs"][later], steps["text"][later]]
        batch += [column.astype(np.float32) for column in (reward, discount, length > 0)]
        return [torch.from_numpy(column).to(args.device) for column in batch]


# Network

CELL_SIZE = 16  # numbers that describe one cell of the view


def retina(shape: tuple[int, int], fovea: int) -> torch.Tensor:
    """Weights that sum the view's cells: each near cell alone, then the four sides and the four corners.

    What is learned about a tree far to the left then holds for every cell that is far to the left.
    """
    i, j = np.indices(shape).reshape(2, -1) - np.array(shape)[:, None] // 2
    distance = abs(i) + abs(j)
    sides = [offset.clip(min=0) / distance.clip(min=1) ** 1.5 for offset in (i, -i, j, -j)]
    corners = [1.5 * ((a > 0) & (b > 0) & (distance > fovea)) / distance.clip(min=1) for a in (i, -i) for b in (j, -j)]
    return torch.tensor(np.vstack([np.eye(len(i))[distance <= fovea], sides, corners]), dtype=torch.float32)


class QNetwork(nn.Module):
    """Reads every cell with the same weights, then the view, the rest (an inventory, say) and the text with a duelling MLP."""

    def __init__(self, args: Args, env: Any) -> None:
        super().__init__()
        self.pixels, self.cells, width = args.obs == "pixels", math.prod(env.view_shape), args.hidden_size
        self.retina = nn.Buffer(retina(env.view_shape[::-1] if self.pixels else env.view_shape, args.fovea), persistent=False)
        if self.pixels:
            self.cell: nn.Module = nn.Sequential(nn.Linear(TILE * TILE, 32), nn.ReLU(inplace=True), nn.Linear(32, CELL_SIZE))
            rest_size = (9 * 9 - self.cells) * CELL_SIZE
        else:
            self.cell = nn.Embedding(env.code_count, CELL_SIZE)
            self.cell.weight.data *= 0.2
            self.cell.weight.data[env.background] = 0  # the commonest cell would drown the others in the sums
            rest_size = env.observation_space.shape[0] - self.cells
        self.body = nn.Sequential(
            *(nn.Linear(len(self.retina) * CELL_SIZE + rest_size + 2 * TEXT_SIZE, width), nn.LayerNorm(width), nn.ReLU()),
            *(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
        )
        self.head = nn.Linear(width, 1 + int(env.action_space.n))
        self.head.weight.data *= 0.01
        self.head.bias.data *= 0

    def forward(self, obs: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        if self.pixels:
            tiles = obs.view(-1, TILE * TILE).float().sub_(80).div_(40)  # bytes, brought to about -2 to 4
            cells = self.cell(tiles).view(len(obs), -1, CELL_SIZE)
            view, rest = cells.tensor_split([self.cells], dim=1)
        else:
            view, rest = self.cell(obs[:, : self.cells].long()), obs[:, self.cells :].float().log1p()
        output = self.head(self.body(torch.cat([(self.retina @ view).flatten(1), rest.flatten(1), text.float()], dim=1)))
        value, advantage = output[:, :1], output[:, 1:] / 4  # scaled down, as Adam's steps are large for rare actions
        return advantage + (value - advantage.mean(dim=1, keepdim=True))


@torch.no_grad()
def act(q_network: QNetwork, obs: np.ndarray, text: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    device = q_network.head.weight.device
    q_values = q_network(torch.from_numpy(obs).to(device), torch.from_numpy(text).to(device)).cpu().numpy()
    return np.where(rng.random(len(obs)) < epsilon, rng.integers(q_values.shape[1], size=len(obs)), q_values.argmax(axis=1))


# Exploration, beyond random actions


def roam(run: "Run", actions: np.ndarray, fade: float) -> np.ndarray:
    """Replace some actions by one move, held for 2 to 11 steps."""
    (move, left), rng = run.walks, run.rng
    new = (left == 0) & (rng.random(len(left)) < fade * run.args.roam_e)
    move[new], left[new] = rng.choice(run.env.moves, new.sum()), rng.integers(2, 12, new.sum())
    actions = np.where(left > 0, move, actions)
    left -= left > 0
    return actions


# Update


def update(
    args: Args, q_network: QNetwork, target_network: QNetwork, optimizer: torch.optim.Optimizer, batch: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """One step of double DQN: the online network picks the next action, and the target network values it."""
    obs, text, action, next_obs, next_text, reward, discount, weight = batch
    q_values = q_network(obs, text)
    q_taken = q_values.gather(1, action.long()[:, None])[:, 0]
    with torch.no_grad():
        next_action = q_network(next_obs, next_text).argmax(dim=1, keepdim=True)
        td_target = reward + discount * target_network(next_obs, next_text).gather(1, next_action)[:, 0]
        td_target -= args.action_gap * (q_values.amax(dim=1) - q_taken)  # advantage learning
    loss = (weight * F.huber_loss(q_taken, td_target, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"losses/td_loss": loss.detach(), "losses/q_values": q_taken.detach().mean()}


@torch.no_grad()
def follow(target_network: QNetwork, q_network: QNetwork, tau: float) -> None:
    """Move the target network a share `tau` of the way to the online one."""
    for target, online in zip(target_network.parameters(), q_network.parameters(), strict=True):
        target.lerp_(online, tau)


def schedule(args: Args, step: int) -> tuple[float, float]:
    """The share that is left of everything that fades, and the share of random actions."""
    fade = float(np.interp(step, [0, args.fade_steps], [1, args.fade_to]))
    return fade, float(np.interp(step, [0, args.exploration_steps], [args.start_e, fade * args.end_e]))


# Measuring. The ground truth that is read here reaches neither the goals nor the agent.


def measure(episode: Episode) -> dict[str, float]:
    """The game's own part of a line of episodes.jsonl."""
    truth = episode.info["truth"]
    if episode.method.args.env == "housekeep":
        return {"success_rate": round(truth["success_rate"], 4)}
    return {f"achievement_{name}": count for name, count in truth["achievements"].items()}


def achievement_rates(lines: list[dict[str, float]]) -> np.ndarray:
    return np.mean([[line[f"achievement_{name}"] > 0 for name in ACHIEVEMENTS] for line in lines], axis=0)


def success_rates(lines: list[dict[str, float]]) -> dict[str, float]:
    return {name: round(float(np.mean([line[name] for line in lines])), 4) for name in lines[0] if name.endswith("success_rate")}


@dataclasses.dataclass
class Progress:
    """The counters that a checkpoint carries."""

    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    log_bytes: int = 0
    unlocked: list[float] = dataclasses.field(default_factory=lambda: [0] * len(ACHIEVEMENTS))  # episodes with each achievement

    def count(self, episode: Episode) -> None:
        self.episodes += 1
        if episode.method.args.env == "crafter":
            self.unlocked = (self.unlocked + achievement_rates([measure(episode)])).tolist()


def crafter_score(progress: Progress) -> float:
    """The benchmark's score over all training episodes, in percent: a geometric mean that favours rare achievements."""
    return float(np.expm1(np.log1p(100 * np.divide(progress.unlocked, max(progress.episodes, 1))).mean()))


def achievement_charts(run: "Run") -> dict[str, float]:
    rates = achievement_rates(run.recent)
    scalars = {"charts/achievements": rates.sum(), "charts/crafter_score": crafter_score(run.progress)}
    return scalars | {f"achievements/{name}": rate for name, rate in zip(ACHIEVEMENTS, rates, strict=True)}


def success_charts(run: "Run") -> dict[str, float]:
    return {f"charts/{name}": rate for name, rate in success_rates(run.recent).items()}


def charts(run: "Run") -> dict[str, float]:
    """For TensorBoard, from the episodes that ended since the last call. The progress bar shows the first."""
    return achievement_charts(run) if run.args.env == "crafter" else success_charts(run)


def report_achievements(run: "Run", lines: list[dict[str, float]]) -> dict[str, Any]:
    rates = dict(zip(ACHIEVEMENTS, achievement_rates(lines).round(4).tolist(), strict=True))
    for name in sorted(rates, key=lambda name: -rates[name]):
        print(f"{name:20}{rates[name]:6.0%}")
    total, score = round(sum(rates.values()), 4), round(crafter_score(run.progress), 3)
    print(f"{total:.2f} achievements per episode, over {len(lines)} unseen worlds")
    return {"achievements_per_episode": total, "crafter_score": score, "achievement_rates": rates}


def report_success(run: "Run", lines: list[dict[str, float]]) -> dict[str, Any]:
    args, summary = run.args, success_rates(lines)
    episodes = "held-out episodes" if args.episodes > 1 else "the episode that it trained on"
    print(f"Success rate {summary['success_rate']:.2f} in {args.scene or 'the built-in model-labelled home'}, on {episodes}")
    return summary


def evaluate(run: "Run") -> dict[str, Any]:
    report = report_achievements if run.args.env == "crafter" else report_success
    return {"llm_queries": 0, **report(run, run.play(run.args.eval_episodes))}


# The run: its folder, learner and games. None of this is particular to the method.

FORMAT_VERSION = 1
LOG_EVERY = 10_000  # steps


def write_atomically(path: Path, content: dict[str, Any]) -> None:
    temporary = path.with_suffix(".tmp")
    with temporary.open("wb") as file:
        if path.suffix == ".pt":
            torch.save(content, file)
        else:
            file.write(json.dumps(content, indent=2).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def read_checkpoint(path: Path, scripts: Sequence[str] = (SCRIPT,)) -> dict[str, Any]:
    """The checkpoint in this file or run folder, if one of these scripts wrote it."""
    path = path if path.is_file() else path / "checkpoint.pt"
    if not path.is_file():
        fail(f"no checkpoint: there is no {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch.load checks no checksums
                raise ValueError(f"{damaged} fails its checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        script, version = saved["script"], saved["format_version"]
    except Exception as error:
        fail(f"{path} is damaged, or is not a checkpoint", error)
    if script not in scripts or version != FORMAT_VERSION:
        fail(f"{path} is from {script} in format {version}; wanted is format {FORMAT_VERSION} from {', '.join(scripts)}")
    return saved


def find_run(args: Args) -> tuple[Path, dict[str, Any]]:
    """The run's folder, and its checkpoint when resuming."""
    settings = {name: value for name, value in vars(args).items() if name not in RESUMABLE}

    def changes(saved: dict[str, Any]) -> list[str]:
        before = vars(Args()) | saved["args"]
        return [f"{flag(name)} was {before[name]}, not {value}" for name, value in settings.items() if before[name] != value]

    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    run_dir = Path("runs", f"{run_name(args)}_{digest}_{time.strftime('%Y%m%d-%H%M%S')}")
    if args.run_dir:
        run_dir = Path(args.run_dir).expanduser()
    elif args.resume:
        configs = [
            path for path in Path("runs").glob(f"{run_name(args)}_*/config.json") if not changes(json.loads(path.read_bytes()))
        ]
        if not configs:
            fail("no run in runs/ has these settings; give --run-dir")
        run_dir = max(configs, key=lambda path: path.parent.name.rpartition("_")[2]).parent
    if not args.resume:
        if any(file.name not in ("run.lock", "checkpoint.tmp") for file in run_dir.glob("*")):
            fail(f"{run_dir} is not empty: add --resume to continue it, or choose another --run-dir")
        return run_dir, {}
    saved = read_checkpoint(run_dir)
    if changes(saved):
        fail(f"cannot resume {run_dir} with other settings: {'; '.join(changes(saved))}")
    return run_dir, saved


class Run:
    """The state of training, and the files that record it."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.dir, saved = find_run(args)
        try:
            self.env = make_env(args)  # it only describes the game; each episode has its own
        except ValueError as error:
            fail(str(error))
        self.replay = Replay(args, stack([self.env.observation_space.sample()]).size)
        self.dir.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.dir / "run.lock", blocking=False)
        self.lock.acquire()
        if saved and saved.get("world", "") != self.env.fingerprint:
            fail(f"cannot resume {self.dir}: the files that describe its world have changed")
        self.method = Method(args, self.env, saved)

        torch.manual_seed(args.seed)
        self.rng = np.random.default_rng(args.seed)
        self.q_network = QNetwork(args, self.env).to(args.device)
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), args.learning_rate, fused=True)
        self.progress = Progress(**saved.get("progress", {}))
        games = saved.get("games") or [(world_seed(args, i), []) for i in range(args.num_envs)]
        self.episodes = [Episode(self.method, make_env(args), seed) for seed, _ in games]
        self.returns = np.array(saved.get("returns", [0.0] * args.num_envs))
        self.walks = np.array(saved.get("walks", [[0] * args.num_envs] * 2))  # each game's move, and its steps left
        if saved:
            for name in ("q_network", "target_network", "optimizer"):
                getattr(self, name).load_state_dict(copy.deepcopy(saved[name]))
            for episode, (_, actions) in zip(self.episodes, games, strict=True):
                for action in actions:
                    episode.step(action)
            self.rng.bit_generator.state = json.loads(saved["rng"])
            self.replay.added = self.progress.step // args.num_envs
            self.replay.filled().copy_(saved.pop("replay"))
        else:
            self.write_checkpoint()

        self.log = (self.dir / "episodes.jsonl").open("ab")
        if self.log.tell() < self.progress.log_bytes:
            fail(f"{self.log.name} is shorter than when the checkpoint was written")
        self.log.truncate(self.progress.log_bytes)  # episodes after the checkpoint will be played again
        self.writer = SummaryWriter(self.dir, purge_step=self.progress.step + 1)
        packages = ["torch", "numpy", "crafter", "gymnasium", "transformers", "sentence-transformers"]
        versions = {name: importlib.metadata.version(name) for name in packages}
        write_atomically(self.dir / "config.json", {"script": SCRIPT, "args": vars(args), "versions": versions})
        self.recent: list[dict[str, float]] = []  # lines of episodes.jsonl that are not yet in a chart
        self.losses: dict[str, torch.Tensor] = {}
        self.epsilon = args.start_e

    def write_checkpoint(self) -> None:
        checkpoint = {name: getattr(self, name).state_dict() for name in ("q_network", "target_network", "optimizer")}
        checkpoint |= {"script": SCRIPT, "format_version": FORMAT_VERSION, "args": vars(self.args)}
        checkpoint |= {"progress": vars(self.progress), "rng": json.dumps(self.rng.bit_generator.state)}
        checkpoint |= {"world": self.env.fingerprint, "games": [(e.seed, e.actions) for e in self.episodes]}
        checkpoint |= {"returns": self.returns.tolist(), "walks": self.walks.tolist(), "replay": self.replay.filled()}
        checkpoint |= self.method.state()
        write_atomically(self.dir / "checkpoint.pt", checkpoint)
        # A table that cannot grow is written once, so that edits to it are not lost.
        if checkpoint.get("scores") and (vars(self.args).get("ask") == "generate" or not (self.dir / "goals.json").exists()):
            write_atomically(self.dir / "goals.json", checkpoint["scores"])

    def save(self) -> None:
        self.log.flush()
        os.fsync(self.log.fileno())
        self.progress.log_bytes = os.fstat(self.log.fileno()).st_size
        self.write_checkpoint()
        self.writer.flush()

    def due(self, period: int) -> int:
        """How many multiples of the period this round of steps passes."""
        return (self.progress.step + self.args.num_envs) // period - self.progress.step // period

    def rounds(self, stop: list[int]) -> Iterator[int]:
        """Yield the step that each round reaches. After the round, log it, replace finished episodes and save."""
        args, progress = self.args, self.progress
        clock = saved_at = time.monotonic()
        with tqdm(total=args.total_timesteps, initial=progress.step, unit="step", unit_scale=True, mininterval=1) as bar:
            while progress.step < args.total_timesteps and not stop:
                before = [self.method.describe(episode) for episode in self.episodes] if self.due(LOG_EVERY) else []
                yield progress.step + args.num_envs
                progress.step += args.num_envs
                now = time.monotonic()
                progress.seconds += now - clock
                clock = now
                if before:
                    self.write_charts(before, bar)
                for i, episode in enumerate(self.episodes):
                    if episode.terminated or episode.truncated:
                        self.finish_episode(i)
                bar.update(args.num_envs)
                if now - saved_at > args.checkpoint_seconds:
                    self.save()
                    saved_at = time.monotonic()

    def remember(self, obs: np.ndarray, text: np.ndarray, actions: np.ndarray, rewards: np.ndarray, vain: np.ndarray) -> None:
        """Store the round. `vain` marks the actions that came to nothing; those that are no moves have a cost."""
        self.rewards = rewards
        self.returns += rewards
        idle = vain & ~np.isin(actions, self.env.moves)
        ends = np.array([(episode.terminated, episode.truncated) for episode in self.episodes]).T
        self.replay.add(obs, text, actions, rewards - self.args.idle_cost * idle, *ends)

    def learn(self, fade: float) -> None:
        args = self.args
        if self.progress.step + args.num_envs > args.learning_starts and self.replay.added > args.n_step:
            self.optimizer.param_groups[0]["lr"] = fade * args.learning_rate
            for _ in range(self.due(args.train_frequency)):
                self.losses = update(args, self.q_network, self.target_network, self.optimizer, self.replay.sample(self.rng))
            for _ in range(self.due(args.target_network_frequency)):
                follow(self.target_network, self.q_network, args.tau)

    def finish_episode(self, i: int) -> None:
        """Record game i's episode, and start the next."""
        episode, progress = self.episodes[i], self.progress
        line = {"step": progress.step, "length": len(episode.actions), "reward": round(episode.game_return, 2)}
        self.recent.append(line | {"intrinsic_reward": round(self.returns[i], 3)} | measure(episode))
        self.log.write(json.dumps(self.recent[-1]).encode() + b"\n")
        self.episodes[i] = Episode(self.method, episode.env, world_seed(self.args, self.args.num_envs + progress.episodes))
        self.returns[i] = 0
        progress.count(episode)

    def write_charts(self, before: list[dict[str, str]], bar: tqdm) -> None:
        step, best = self.progress.step, self.rewards.argmax()
        scalars = {**self.losses, "charts/epsilon": self.epsilon, "charts/SPS": step / self.progress.seconds}
        if self.recent:
            measured = charts(self)
            scalars |= measured
            bar.set_postfix({tag.partition("/")[2]: measured[tag] for tag in list(measured)[:1]}, refresh=False)
            tags = {"reward": "episodic_return", "length": "episodic_length", "intrinsic_reward": "intrinsic_return"}
            scalars |= {f"charts/{tag}": np.mean([line[key] for line in self.recent]) for key, tag in tags.items()}
            self.recent = []
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        sample = {**before[best], "Did": self.episodes[best].did or "-", "Reward": f"{self.rewards[best]:.2f}"}
        # Indented, so that TensorBoard shows the model's words as text and not as Markdown.
        self.writer.add_text("sample", "\n".join(f"    {name}: {text}" for name, text in sample.items()), step)

    def play(self, count: int, watch: Callable[[Episode], None] = lambda episode: None) -> list[dict[str, float]]:
        """Play evaluation episodes to their ends, 100 side by side, and measure each."""
        args = self.args
        lines: list[dict[str, float]] = []
        for first in range(0, count, 100):
            rng, numbers = np.random.default_rng([args.seed, first]), range(count)[first : first + 100]
            live = played = [Episode(self.method, make_env(args, True), world_seed(args, i, True)) for i in numbers]
            while live:
                obs, text, *_ = self.method.observe(live)
                for episode in live:
                    watch(episode)
                step_together(live, act(self.target_network, obs, text, args.eval_e, rng))
                live = [episode for episode in live if not (episode.terminated or episode.truncated)]
            lines += map(measure, played)
        return lines

    def record_video(self) -> None:
        with imageio.get_writer(self.dir / "video.mp4", fps=self.env.metadata["render_fps"]) as video:

            def draw(episode: Episode) -> None:
                text = {"Just did": episode.did or "-", **self.method.describe(episode)}
                video.append_data(with_panel(episode.env.render(), text))

            self.play(1, draw)


def train(run: Run, stop: list[int]) -> None:
    for step in run.rounds(stop):
        obs, text = run.method.observe(run.episodes)

        fade, run.epsilon = schedule(run.args, step)
        actions = roam(run, act(run.q_network, obs, text, run.epsilon, run.rng), fade)
        step_together(run.episodes, actions)

        # The bonus is stored with its step, so that n-step sums hold it too.
        rewards = run.method.rewards(run, obs, text)
        run.remember(obs, text, actions, rewards, vain=np.array([not episode.did for episode in run.episodes]))
        run.learn(fade)


def main(args: Args) -> dict[str, Any]:
    check(args)
    torch.set_float32_matmul_precision("highest")  # cached answers are exact
    try:
        run = Run(args)
    except filelock.Timeout as error:
        fail(f"another process is using {Path(error.lock_file).parent}")
    except sqlite3.Error as error:
        fail(f"cannot use the cache in {args.cache_dir}", error)
    except OSError as error:
        fail(str(error))
    if vars(args).get("ask") != "generate":  # a generating model keeps every core, and its precision
        torch.set_num_threads(args.threads)
        torch.set_float32_matmul_precision("medium")  # bfloat16 products where the hardware has them

    stop: list[int] = []  # a signal is noted here, so that training stops between steps
    progress, to_go_on = run.progress, f"Saved; to go on: --resume --run-dir {run.dir}"
    with run.log, run.writer, contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, lambda number, _: stop.append(number)))
        try:
            if progress.step < args.total_timesteps:
                train(run, stop)
                run.save()
            handlers.close()  # everything is saved, so a signal may end the evaluation at once
            if stop:
                print(f"Stopped at step {progress.step}. {to_go_on}", file=sys.stderr)
                sys.exit(128 + stop[0])
            summary = {"steps": progress.step, "seconds": round(progress.seconds, 2)}
            summary |= {"steps_per_second": round(progress.step / progress.seconds, 1), **evaluate(run)}
            write_atomically(run.dir / "summary.json", summary)
            if args.capture_video:
                run.record_video()
            print(f"Files are in {run.dir}")
            return summary
        except ConnectionError as error:  # a server stopped answering, or the budget of queries is spent
            run.save()
            fail(f"{error}. {to_go_on}")
        finally:
            run.lock.release()


def parse(argv: list[str] | None = None) -> Args:
    """The command line. With --resume and --run-dir, flags that are left out keep the run's values."""
    args = tyro.cli(Args, args=argv)
    defaults = HOUSEKEEP_DEFAULTS if args.env == "housekeep" else {}
    if args.resume and args.run_dir:
        defaults = read_checkpoint(Path(args.run_dir).expanduser())["args"]
    return tyro.cli(Args, args=argv, default=Args(**defaults))


if __name__ == "__main__":
    try:
        main(parse())
    except KeyboardInterrupt:
        sys.exit(130)
