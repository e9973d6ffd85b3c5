"""Downstream tasks: put a pretrained agent to work, in Crafter or Housekeep (Du et al., ICML 2023).

guided: a fresh agent learns the task, and the frozen pretrained policy supplies half of its exploratory actions.
direct: the pretrained weights go on learning. scratch: a fresh agent learns alone, as the control.
The learner is shown the task's current subgoal. No language model is asked anything here.

    python finetune_guided.py --checkpoint runs/first --task make-wood-sword
    python finetune_guided.py --checkpoint runs/first --task mine-stone --mode direct --layers heads
    python finetune_guided.py --task rearrange --mode scratch
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ellm_envs.frames import TILE, flatten_observations
from ellm_envs.housekeep.env import MAX_CODES
from ellm_envs.housekeep.home import SHELL
from ellm_envs.housekeep.odometry import GRID_SIDE, POSE_SIZE, compute_offsets, encode_pose, locate_cells
from ellm_envs.housekeep.physics import REACH, STRIDE, TILT, TURN, VIEW_SIZE
from ellm_envs.tasks import CrafterTask, RearrangeTask, Task, TaskProgress, has_adjacent_plants
from ellm_utils import simulators
from ellm_utils.acceleration import CapturedUpdate, CodeEmbedding, sum_vectors
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import require, require_memory
from ellm_utils.evaluation import Decision, Policy, compute_success_rate, evaluate_policy, get_world_seeds
from ellm_utils.pretrained import get_inherited_flags, load_guide, load_pretrained
from ellm_utils.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveFraction, PositiveInt
from ellm_utils.run import Run, parse_args

SCRIPT = "finetune_guided"
Info = dict[str, Any]
TABLE = ("chop tree", "place crafting table")
TASKS = {
    "place-table": Task(TABLE),
    "attack-cow": Task(("attack cow",)),
    "make-wood-sword": Task((*TABLE, "chop tree", "make wood sword")),
    "mine-stone": Task((*TABLE, "chop tree", "make wood pickaxe", "mine stone")),
    "deforestation": Task(("chop tree",) * 5),
    "plant-row": Task(("chop grass", "place plant") * 2, finished=has_adjacent_plants),
    "gardening": Task(("chop grass", "chop tree", "place plant"), in_order=True),
    "game": None,  # 1 for each new achievement
}


@dataclasses.dataclass
class Args:
    """Learn a downstream task. Some defaults differ for --task rearrange and for --mode direct."""

    task: str = "make-wood-sword"  # one of TASKS in Crafter, or rearrange in Housekeep
    checkpoint: str | None = None  # a pretraining run's directory or checkpoint; it sets the environment and network
    mode: Literal["guided", "direct", "scratch"] = "guided"  # how the pretrained agent is used
    guide_e: Fraction = 0.5  # guided: the share of exploratory actions that the pretrained policy selects
    layers: Literal["all", "heads", "last"] = "all"  # direct: train every weight, the last two layers, or the last
    eval_frequency: PositiveInt = 25_000  # steps between evaluations of the learner alone, on half of --eval-episodes
    idle_cost: Fraction = 0.01  # cost of an action that is no move and has no effect
    threshold: Fraction = 0.9  # a subgoal is shown with the phrases that are at least this similar, as in pretraining
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder's name or directory
    roam_e: Fraction = 0.02  # probability of starting to repeat a random move
    action_gap: Fraction = 0.8  # advantage learning: the share of an action's regret that is taken off its target
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    fade_to: Fraction = 0.2  # the learning rate and the exploration rates decay to this share (1: off)
    fade_steps: PositiveInt = 600_000  # steps over which they decay
    pose_input: bool = False  # show the policy the robot's position and heading
    memory: bool = False  # remember where things were seen and where the robot has been, and show the policy both

    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun", "stock"] = "verb-noun"  # the paper's 139 actions, or Crafter's 17
    scene: str | None = None  # a Housekeep scene, or a home's .toml file (default: the built-in model-labelled home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: str | None = None  # a directory with Housekeep's files at their upstream paths (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a grid of codes with the inventory, or the 64x64 frame
    num_envs: PositiveInt = 64  # environments that are stepped together

    total_timesteps: PositiveInt = 300_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 5e-4  # Adam's step size
    gamma: Fraction = 0.95  # discount factor
    n_step: PositiveInt = 3  # rewards summed before bootstrapping
    double_q: bool = True  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 250_000  # steps kept in the replay buffer
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 32  # steps between updates
    target_network_frequency: PositiveInt = 64  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.05  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 200_000  # steps over which epsilon decays

    seed: NonNegativeInt = 1  # seed of the worlds, the network and exploration
    exp_name: str | None = None  # names the run directory and the report's row
    run_dir: str | None = None  # directory for this run's files (default: a new one under runs/)
    resume: bool = False  # continue the run in --run-dir, or else the latest one under runs/ with these settings
    device: str = "cpu"  # cpu, cuda or cuda:N
    threads: PositiveInt = 1  # CPU threads of the learner and the simulator
    eval_episodes: PositiveInt = 100  # episodes of the final evaluation
    eval_e: Fraction = 0.01  # epsilon in evaluation (the paper: 0.001)
    capture_video: bool = False  # record an evaluation episode as video.mp4
    checkpoint_seconds: NonNegativeFloat = 120  # time between checkpoints
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "ellm"  # the project for --track
    wandb_entity: str | None = None  # the team for --track
    cache_dir: str = "~/.cache/ellm"  # where the models' answers are kept between runs


def get_defaults(args: Args) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(learning_rate=2e-5, start_e=0.5) if args.mode == "direct" else {}
    if args.task == "rearrange":
        defaults.update(total_timesteps=320_000, num_envs=32, gamma=0.98, n_step=5, roam_e=0.06, threshold=0.999)
        defaults.update(exploration_steps=50_000, fade_steps=256_000, pose_input=True, memory=True)
    return defaults | get_inherited_flags(args)


def check_args(args: Args) -> None:
    tasks = [*TASKS, "rearrange"]
    require(args.task in tasks, f"there is no task {args.task}; the tasks are {', '.join(tasks)}")
    require(args.checkpoint or args.mode == "scratch", f"--mode {args.mode} needs a --checkpoint")
    require(args.layers == "all" or args.mode == "direct", "--layers goes only with --mode direct")


def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Any:
    envs = simulators.make_envs(args, num_envs, evaluation)
    return RearrangeTask(envs, args.memory) if args.task == "rearrange" else CrafterTask(envs, TASKS[args.task])


# Captioning
Caption = tuple[str, ...]
TEMPLATES = dict(visible="You see {}.", target="You face {}.", carried="You have {}.", feelings="You feel {}.")
TEXT_SIZE = 48  # numbers in the policy's view of a text


def get_facts(info: Info, subjects: dict[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Each sentence that a caption can hold, with a mask of the environments in which it is true."""
    facts: dict[str, np.ndarray] = {}
    for kind, names in subjects.items():
        facts.update(zip(map(TEMPLATES[kind].format, names), info[kind].T, strict=True))
    return facts


def caption_states(info: Info, subjects: dict[str, Sequence[str]]) -> list[Caption]:
    facts = get_facts(info, subjects)
    return [tuple(itertools.compress(facts, mask)) for mask in np.array(list(facts.values()), bool).T.tolist()]


def fit_projection(embeddings: Tensor) -> Tensor:
    """The principal directions, half whitened: similar texts stay similar, and their differences are easy to read."""
    variances, directions = torch.linalg.eigh(embeddings.T @ embeddings)
    projection = (directions / variances.clamp(min=0.01) ** 0.25)[:, -TEXT_SIZE:]
    return projection / (embeddings @ projection).norm(dim=1).mean()


class TextEncoder:
    """The frozen sentence encoder and a projection. Any text works; a text outside `vocabulary` is embedded on use."""

    state_names = ("projection",)

    def __init__(self, args: Args, vocabulary: Sequence[str], state: dict[str, Tensor] | None) -> None:
        self.encoder = SentenceEncoder(args.encoder, args.cache_dir)
        self.indices = {text: index for index, text in enumerate(vocabulary)}
        self.embeddings = self.encoder.embed(vocabulary)  # (len(vocabulary), embedding size)
        self.projection = (state["projection"] if state else fit_projection(Tensor(self.embeddings))).numpy().copy()
        self.features = self.embeddings @ self.projection  # (len(vocabulary), TEXT_SIZE)

    @functools.lru_cache(2**12)
    def embed(self, text: str) -> np.ndarray:
        return self.embeddings[self.indices[text]] if text in self.indices else self.encoder.embed([text])[0]

    def encode_sums(self, captions: list[Caption]) -> np.ndarray:
        return sum_vectors(captions, lambda text: self.embed(text) @ self.projection, TEXT_SIZE)


# Memory. It is built from the robot's odometry and from what its camera has seen in this episode; there is no map.
PROBES = np.repeat([0.75, 1.75], 8), np.tile(np.arange(8) * np.pi / 4, 2)  # distances and angles of cells around
PLACED_SIZE = 12  # inputs that say which objects are placed; more objects share them
MEMORY_SIZE = 12 + 1 + len(PROBES[0]) + PLACED_SIZE


def estimate_steps(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The steps to a metre from each point if there were no walls, with turns and tilts at half weight."""
    distances, turns, tilts = compute_offsets(poses, points)
    return distances.clip(min=1) / STRIDE + 0.5 * (abs(turns) / TURN + abs(tilts) / TILT)


class SpatialMemory:
    """Where each thing was seen, and which floor cells were visited."""

    state_names = ("was_seen", "positions", "visit_counts")

    def __init__(self, args: Args, envs: Any) -> None:
        self.args, self.env_indices, self.place_count = args, np.arange(envs.num_envs)[:, None], len(envs.places)
        self.was_seen = np.zeros((envs.num_envs, len(envs.places) + len(envs.objects)), bool)
        self.positions = np.zeros((*self.was_seen.shape, 3), np.float32)
        self.visit_counts = np.zeros((envs.num_envs, GRID_SIDE, GRID_SIDE), np.uint8)
        self.object_codes = 2 * np.eye(PLACED_SIZE)[np.arange(len(envs.objects)) % PLACED_SIZE]

    def update(self, info: Info, targets: np.ndarray) -> None:
        """Record this state, and select the nearest of the `targets`. Furniture keeps its point nearest the robot."""
        self.was_seen[info["step"] == 0] = self.visit_counts[info["step"] == 0] = 0
        envs, things = info["visible"].nonzero()
        poses, points = info["pose"][envs], info["positions"][envs, things]
        is_nearer = compute_offsets(poses, points)[0] < compute_offsets(poses, self.positions[envs, things])[0]
        is_stored = is_nearer | ~self.was_seen[envs, things] | (things >= self.place_count)
        self.positions[envs[is_stored], things[is_stored]] = points[is_stored]
        self.was_seen |= info["visible"]
        cells = self.env_indices, *locate_cells(info["pose"])
        self.visit_counts[cells] = self.visit_counts[cells].clip(max=254) + 1

        step_counts = np.full(targets.shape, np.inf)
        step_counts[targets] = estimate_steps(info["pose"][targets.nonzero()[0]], self.positions[targets])
        self.has_target = targets.any(axis=1)
        self.target_points = self.positions[self.env_indices[:, 0], step_counts.argmin(axis=1)]

    def encode(self, info: Info, targets: np.ndarray, was_placed: np.ndarray) -> list[np.ndarray]:
        """Update. Return the pose, a compass to the nearest target, nearby visits, and the placed objects."""
        self.update(info, targets)
        distances, turns, tilts = compute_offsets(info["pose"], self.target_points)
        compass = [np.ones_like(distances), np.log1p(distances), 1 / (0.5 + distances), distances < REACH]
        compass += [np.sin(turns), np.cos(turns), np.tanh(3 * turns), np.tanh(10 * turns), abs(turns) < TURN / 2]
        compass += [np.tanh(3 * tilts), np.tanh(10 * tilts), abs(tilts) < TILT / 2]
        here = np.log(self.visit_counts[self.env_indices, *locate_cells(info["pose"])], dtype=np.float32) / 2
        around = self.visit_counts[self.env_indices, *locate_cells(info["pose"], *PROBES)] > 0
        features = [np.multiply(compass, self.has_target).T, here, around, was_placed @ self.object_codes]
        return ([encode_pose(info["pose"])] if self.args.pose_input else []) + (features if self.args.memory else [])


def count_features(args: Args) -> int:
    return 2 * TEXT_SIZE + POSE_SIZE * args.pose_input + MEMORY_SIZE * args.memory


class InputEncoder:
    """The policy's inputs, as the ELLM script of this environment builds them, with subgoals in place of goals."""

    def __init__(self, args: Args, envs: Any, checkpoint: dict[str, Any]) -> None:
        self.args, self.subjects = args, envs.subjects
        self.memory = SpatialMemory(args, envs) if args.task == "rearrange" else None
        facts = list(get_facts(envs.reset(seed=0)[1], envs.subjects))
        self.caption_encoder = TextEncoder(args, facts, checkpoint.get("caption_encoder"))
        self.phrase_encoder = TextEncoder(args, envs.phrases, checkpoint.get("phrase_encoder"))

    @functools.lru_cache(2**14)
    def encode_subgoals(self, subgoals: tuple[str, ...]) -> np.ndarray:
        embeddings = self.phrase_encoder.embeddings
        cosines = (embeddings[[self.phrase_encoder.indices[goal] for goal in subgoals]] @ embeddings.T).round(5)
        features = cosines.max(axis=0, initial=0, where=cosines >= self.args.threshold) @ self.phrase_encoder.features
        return features / max(len(subgoals), 1) ** 0.5 if self.args.task == "rearrange" else features

    def build_inputs(self, obs: np.ndarray, info: Info, flags: dict[str, Any] | None = None) -> tuple[Tensor, Tensor]:
        """A pretrained policy is shown only the inputs that its `flags` gave it."""
        flags = flags or dict(caption_input=True, goal_input=True, goal_marks=self.args.task == "rearrange")
        text, device = np.zeros((len(obs), 2 * TEXT_SIZE), np.float32), self.args.device
        if flags["caption_input"]:
            text[:, :TEXT_SIZE] = self.caption_encoder.encode_sums(caption_states(info, self.subjects))
        if flags.get("goal_input"):
            text[:, TEXT_SIZE:] = list(map(self.encode_subgoals, info["subgoals"]))
        if flags.get("goal_input") and flags.get("goal_marks") and self.args.obs == "symbolic":
            view, rest = np.hsplit(obs, [VIEW_SIZE])
            is_target = np.take_along_axis(np.pad(info["subgoal_targets"], [(0, 0), (len(SHELL), 0)]), view, axis=1)
            obs = np.hstack([np.where(is_target, MAX_CODES, view), rest])
        if self.memory:
            text = np.hstack([text, *self.memory.encode(info, info["subgoal_targets"], info["is_placed"])])
        return torch.tensor(flatten_observations(obs)).to(device), torch.tensor(text).half().to(device)


# Replay
class ReplayBuffer:
    """A ring of steps on the device. Each observation is stored once: its successor is `num_envs` rows further."""

    state_names = ("step_count", "filled_columns")

    def __init__(self, args: Args, obs: Tensor, feature_count: int = 2 * TEXT_SIZE) -> None:
        self.args, self.step_count = args, 0
        self.capacity = args.buffer_size // args.num_envs * args.num_envs
        require(self.capacity > args.num_envs * args.n_step, "--buffer-size must exceed --num-envs times --n-step")
        require_memory(self.capacity * (obs[0].nbytes + 2 * feature_count + 14), "--buffer-size", args.device)
        allocate = functools.partial(torch.empty, self.capacity, device=args.device)
        self.obs, self.text = allocate(obs.shape[1], dtype=obs.dtype), allocate(feature_count, dtype=torch.float16)
        self.actions, self.rewards = allocate(dtype=torch.int64), allocate(dtype=torch.float32)
        self.terminations, self.truncations = allocate(dtype=torch.int8), allocate(dtype=torch.int8)
        self.columns = self.obs, self.text, self.actions, self.rewards, self.terminations, self.truncations

    @property
    def filled_columns(self) -> list[Tensor]:
        return [column[: self.step_count] for column in self.columns]

    def add(self, *values: Any) -> None:
        start = self.step_count % self.capacity
        for column, value in zip(self.columns, values, strict=True):
            column[start : start + self.args.num_envs] = torch.as_tensor(value)
        self.step_count += self.args.num_envs

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        """Uniform rows. --rare-share of them become rows shortly before the best rewards in 16 further batches."""
        args, oldest = self.args, max(0, self.step_count - self.capacity)
        draws = rng.integers(oldest, self.step_count - args.num_envs * args.n_step, 17 * args.batch_size)
        rows, candidates = torch.as_tensor(draws, device=args.device).tensor_split([args.batch_size])
        count = int(args.batch_size * args.rare_share)
        lags = torch.as_tensor(args.num_envs * rng.integers(2 * args.n_step, size=count), device=args.device)
        best = candidates[self.rewards[candidates % self.capacity].topk(count).indices]
        rows[:count] = (best - lags).clip(min=oldest)
        return rows % self.capacity

    def sample(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """N-step transitions. A sum includes a terminal step. It omits a truncated one, which has no successor here."""
        args, stride, rows = self.args, self.args.num_envs, self.sample_rows(rng)
        offsets = torch.arange(args.n_step, device=args.device)
        window = (rows[:, None] + stride * offsets) % self.capacity  # (batch_size, n_step)
        terminations = self.terminations[window]
        is_summed = terminations.cumsum(1) - terminations + self.truncations[window].cumsum(1) == 0
        returns = (self.rewards[window] * is_summed * args.gamma**offsets).sum(1)
        discounts = args.gamma ** is_summed.sum(1) * (1 - (terminations * is_summed).sum(1))
        next_rows = (rows + stride * is_summed.sum(1)) % self.capacity
        inputs = [column.index_select(0, index) for index in (rows, next_rows) for column in (self.obs, self.text)]
        return *inputs, self.actions[rows], returns, discounts, is_summed[:, 0]


# Network
CELL_SIZE = 16  # numbers that describe one cell of the view


def build_pooling_matrix(shape: tuple[int, int], fovea: int) -> Tensor:
    """Weights that sum the view's cells: each near cell alone, then the four sides and the four corners."""
    i, j = np.indices(shape).reshape(2, -1) - np.array(shape)[:, None] // 2
    distance = abs(i) + abs(j)
    sides = [offset.clip(min=0) / distance.clip(min=1) ** 1.5 for offset in (i, -i, j, -j)]
    quadrants = [(a > 0) & (b > 0) & (distance > fovea) for a in (i, -i) for b in (j, -j)]
    corners = [1.5 * quadrant / distance.clip(min=1) for quadrant in quadrants]
    return torch.tensor(np.vstack([np.eye(len(i))[distance <= fovea], sides, corners]), dtype=torch.float32)


class QNetwork(nn.Module):
    """Encodes every cell with the same weights, then the view, the rest and the text with a duelling MLP."""

    def __init__(self, args: Args, envs: Any, feature_count: int = 2 * TEXT_SIZE) -> None:
        super().__init__()
        self.is_pixels, self.cell_count, width = envs.is_pixels, envs.cell_count, args.hidden_size
        view_shape = envs.view_shape[::-1] if self.is_pixels else envs.view_shape
        self.pooling = nn.Buffer(build_pooling_matrix(view_shape, args.fovea), persistent=False)
        if self.is_pixels:
            self.cell: Any = nn.Sequential(nn.Linear(TILE * TILE, 32), nn.ReLU(inplace=True), nn.Linear(32, CELL_SIZE))
            rest_size = (9 * 9 - self.cell_count) * CELL_SIZE
        else:
            self.cell = CodeEmbedding(envs.code_count, CELL_SIZE)
            self.cell.weight.data *= 0.2
            self.cell.weight.data[envs.background] = 0  # the commonest cell would dominate the pooled sums
            rest_size = envs.single_observation_space.shape[0] - self.cell_count
        self.body = nn.Sequential(
            *(nn.Linear(len(self.pooling) * CELL_SIZE + rest_size + feature_count, width), nn.LayerNorm(width)),
            *(nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
        )
        self.head = nn.Linear(width, 1 + int(envs.single_action_space.n))
        self.head.weight.data *= 0.01
        self.head.bias.data *= 0

    def forward(self, obs: Tensor, text: Tensor) -> Tensor:
        if self.is_pixels:
            tiles = obs.view(-1, TILE * TILE).float().sub_(80).div_(40)  # to about [-2, 4]
            view, rest = self.cell(tiles).view(len(obs), -1, CELL_SIZE).tensor_split([self.cell_count], dim=1)
        else:
            view, rest = self.cell(obs[:, : self.cell_count].long()), obs[:, self.cell_count :].float().log1p()
        output = self.head(self.body(torch.cat([(self.pooling @ view).flatten(1), rest.flatten(1), text], dim=1)))
        value, advantages = output[:, :1], output[:, 1:] / 4  # scaled down, as Adam's steps are large for rare actions
        return advantages + (value - advantages.mean(dim=1, keepdim=True))


@torch.no_grad()
def select_actions(q_network: QNetwork, obs: Tensor, text: Tensor) -> Tensor:
    return q_network(obs, text).argmax(dim=1)


def load_pretrained_weights(args: Args, network: QNetwork, pretrained: dict[str, Any]) -> None:
    """Start from the pretrained weights, and freeze those that --layers leaves out."""
    network.load_state_dict(pretrained["target_network"])
    network.requires_grad_(False)
    layers = {"all": network, "heads": nn.Sequential(network.body[3:], network.head), "last": network.head}
    layers[args.layers].requires_grad_(True)


# Exploration
def compute_schedules(args: Args, step: int) -> tuple[float, float]:
    """The factor of everything that decays to --fade-to, and epsilon."""
    decay = float(np.interp(step, [0, args.fade_steps], [1, args.fade_to]))
    return decay, float(np.interp(step, [0, args.exploration_steps], [args.start_e, decay * args.end_e]))


class Explorer:
    """Epsilon-greedy actions, and random moves that are repeated for 2 to 11 steps."""

    state_names = ("repeated_moves", "remaining_steps")

    def __init__(self, envs: Any, rng: np.random.Generator) -> None:
        self.envs, self.rng = envs, rng
        self.repeated_moves, self.remaining_steps = np.zeros((2, envs.num_envs), np.int64)

    def sample_random_actions(self, actions: np.ndarray, epsilon: float) -> np.ndarray:
        random_actions = self.rng.integers(self.envs.single_action_space.n, size=len(actions))
        return np.where(self.rng.random(len(actions)) < epsilon, random_actions, actions)

    def sample_repeated_moves(self, actions: np.ndarray, probability: float) -> np.ndarray:
        starts = (self.remaining_steps == 0) & (self.rng.random(len(actions)) < probability)
        self.repeated_moves[starts] = self.rng.choice(self.envs.moves, starts.sum())
        self.remaining_steps[starts] = self.rng.integers(2, 12, starts.sum())
        is_repeating = self.remaining_steps > 0
        self.remaining_steps[is_repeating] -= 1
        return np.where(is_repeating, self.repeated_moves, actions)


# Update
def update_q_network(args: Args, q_network: Any, target_network: Any, optimizer: Any, batch: Any) -> dict[str, Tensor]:
    """One step of DQN. With --double-q, the target network values the next action but does not select it."""
    obs, text, next_obs, next_text, actions, returns, discounts, is_valid = batch
    q_values = q_network(obs, text)
    q_taken = q_values.gather(1, actions[:, None])[:, 0]
    with torch.no_grad():
        next_q_values = target_network(next_obs, next_text)
        next_actions = (q_network(next_obs, next_text) if args.double_q else next_q_values).argmax(dim=1)
        td_target = returns + discounts * next_q_values.gather(1, next_actions[:, None])[:, 0]
        td_target -= args.action_gap * (q_values.amax(dim=1) - q_taken)  # advantage learning
    loss = (is_valid * F.huber_loss(q_taken, td_target, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"losses/td_loss": loss.detach(), "losses/q_values": q_taken.detach().mean()}


@torch.no_grad()
def update_target_network(target_network: QNetwork, q_network: QNetwork, tau: float) -> None:
    for target, online in zip(target_network.parameters(), q_network.parameters(), strict=True):
        target.lerp_(online, tau)


# Evaluation and training


def load_policy(args: Args, checkpoint: dict[str, Any], num_envs: int) -> tuple[Any, Policy]:
    envs = make_envs(args, num_envs, evaluation=True)
    encoder, subjects = InputEncoder(args, envs, checkpoint), envs.subjects
    q_network = QNetwork(args, envs, count_features(args)).to(args.device)
    q_network.load_state_dict(checkpoint["target_network"])

    def decide(obs: np.ndarray, info: Info) -> Decision:
        return Decision(q_network(*encoder.build_inputs(obs, info)), caption_states(info, subjects), info["subgoals"])

    return envs, decide


def main(args: Args) -> dict[str, Any]:
    with Run(SCRIPT, args, f"{args.task}_{args.mode}") as run:
        check_args(args)
        rng, progress = np.random.default_rng(args.seed), TaskProgress()
        envs = make_envs(args, args.num_envs)
        pretrained = load_pretrained(args, envs, run.checkpoint)
        encoder = InputEncoder(args, envs, run.checkpoint or pretrained)
        obs, info = envs.reset(seed=get_world_seeds(args.seed, range(args.num_envs)))
        replay_buffer = ReplayBuffer(args, torch.as_tensor(flatten_observations(obs)), count_features(args))
        q_network = QNetwork(args, envs, count_features(args)).to(args.device)
        if args.mode == "direct":
            load_pretrained_weights(args, q_network, pretrained)
        guide, guide_components = load_guide(args, pretrained, q_network, encoder.build_inputs)
        target_network = copy.deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        update = CapturedUpdate(update_q_network, args, q_network, target_network, optimizer)  # a CUDA graph on a GPU
        explorer = Explorer(envs, rng)
        components = dict(q_network=q_network, target_network=target_network, optimizer=optimizer, rng=rng, task=envs)
        components.update(replay_buffer=replay_buffer, explorer=explorer, task_progress=progress)
        components.update(caption_encoder=encoder.caption_encoder, phrase_encoder=encoder.phrase_encoder)
        run.start(envs, components | guide_components | dict(memory=encoder.memory), guide=pretrained)
        obs, info = envs.get_observation()
        losses: dict[str, Tensor] = {}

        while run.global_step < args.total_timesteps and not run.stop_requested:
            # As in the paper, a guided agent waits for its first reward. One without a guide would wait for ever.
            is_waiting = args.mode == "guided" and not progress.first_reward_step
            start_step = progress.first_reward_step if args.mode == "guided" else 0
            decay, epsilon = compute_schedules(args, 0 if is_waiting else run.global_step - start_step)
            inputs = encoder.build_inputs(obs, info)
            actions = select_actions(q_network, *inputs).cpu().numpy()
            exploratory = explorer.sample_random_actions(actions, epsilon=1)
            if args.mode == "guided":
                exploratory = explorer.sample_random_actions(guide(obs, info).cpu().numpy(), epsilon=1 - args.guide_e)
            actions = np.where(rng.random(args.num_envs) < epsilon, exploratory, actions)
            actions = explorer.sample_repeated_moves(actions, decay * args.roam_e)
            next_obs, rewards, terminations, truncations, next_info = envs.step(actions)
            is_idle = ~next_info["final_info"]["action"]["took_effect"] & ~np.isin(actions, envs.moves)
            replay_buffer.add(*inputs, actions, rewards - args.idle_cost * is_idle, terminations, truncations)
            progress.record_rewards(rewards, replay_buffer.step_count)

            if replay_buffer.step_count > max(args.learning_starts, args.num_envs * args.n_step) and not is_waiting:
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    losses = update(replay_buffer.sample(rng))
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    update_target_network(target_network, q_network, args.tau)

            if run.count_period_crossings(args.eval_frequency):
                success_rate = compute_success_rate(args, functools.partial(load_policy, args, run.build_checkpoint()))
                progress.evaluations.append([replay_buffer.step_count, success_rate])
                run.writer.add_scalar("charts/evaluation_success_rate", success_rate, replay_buffer.step_count)
            if run.finish_iteration(rewards, rewards, next_info):  # true every 10,000 steps
                for tag, value in ({"charts/epsilon": epsilon} | losses | run.pop_episode_charts()).items():
                    run.writer.add_scalar(tag, value, run.global_step)
            obs, info = next_obs, next_info

        results = evaluate_policy(args, functools.partial(load_policy, args, run.finish_training()), run.directory)
        return run.write_summary(results | progress.summarize(args.task, results["success_rate"]))


if __name__ == "__main__":
    main(parse_args(Args, get_defaults=get_defaults))
