"""ELLM on Housekeep: pretrain a DQN robot to tidy a home as a language model would (Du et al., ICML 2023).

The model is asked where each object belongs. The goals are to pick up what it finds misplaced, and to place it there.
The robot is rewarded when the caption of what it just did matches a goal, once for each object. It never sees where
things really belong; that only measures it.

    python ellm_dqn_housekeep.py --seed 1
    python ellm_dqn_housekeep.py --seed 1 --scene Benevolence_1_int --episode 15 --capture-video
    python ellm_dqn_housekeep.py --seed 1 --scene Benevolence_1_int --episodes 50 --goals oracle
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ellm_envs.audit import HousekeepAudit
from ellm_envs.frames import TILE, flatten_observations
from ellm_envs.housekeep.env import MAX_CODES, HousekeepVectorEnv
from ellm_envs.housekeep.home import SHELL, split_place
from ellm_envs.housekeep.odometry import GRID_SIDE, POSE_SIZE, compute_offsets, encode_pose, locate_cells
from ellm_envs.housekeep.physics import GRAB, REACH, STRIDE, TILT, TURN, VIEW_SIZE
from ellm_utils.acceleration import CapturedUpdate, CodeEmbedding, sum_vectors
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error, require, require_memory
from ellm_utils.evaluation import Decision, Policy, evaluate_policy, get_world_seeds
from ellm_utils.goals_file import Scores, load_scores
from ellm_utils.language_model import LanguageModel
from ellm_utils.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveFraction, PositiveInt
from ellm_utils.run import Run, parse_args

SCRIPT = "ellm_dqn_housekeep"
Info = dict[str, Any]


@dataclasses.dataclass
class Args:
    """Pretrain a Housekeep robot on goals from a language model, without the true reward."""

    # ELLM, as in the paper
    goals: Literal["llm", "oracle", "novelty"] = "llm"  # who says where things belong; with novelty, every move pays
    llm: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # a model's name or directory, or its name on the server
    min_score: Fraction = 0.75  # an object belongs on a receptacle whose score is at least this; the best has 1
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder's name or directory
    threshold: Fraction = 0.999  # a transition's caption matches a goal when their cosine is at least this
    once_per_episode: bool = True  # pay only an object's first pick, and drop its goals once it is placed as suggested
    miss_cost: Fraction = 0.1  # cost of a pick or placement that was no goal, against 1 for a goal
    idle_cost: Fraction = 0.08  # cost of any other grab or release that earns nothing
    goal_input: bool = True  # show the policy the goals' embedding
    caption_input: bool = True  # show the policy the caption's embedding

    # Additions to the paper's inputs and exploration; 0 switches each off, unless stated
    goal_marks: bool = True  # with --goal-input, also mark what the goals name in the symbolic view
    pose_input: bool = True  # show the policy the robot's position and heading
    memory: bool = True  # remember where things were seen and where the robot has been, and show the policy both
    progress_reward: Fraction = 0.02  # for each step by which the straight line to a goal's thing gets shorter
    visit_reward: Fraction = 0.3  # for a floor cell that is new in the episode, over the root of its visits in all
    sight_reward: Fraction = 0.03  # for each thing that is seen for the first time in the episode
    stall_steps: NonNegativeInt = 250  # a training episode is truncated after this many steps without a goal's reward
    aim_e: Fraction = 0.5  # probability of a grab or release while facing a thing that a goal names
    roam_e: Fraction = 0.06  # probability of starting to repeat a random move
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    fade_to: Fraction = 0.2  # the learning rate and the exploration rates decay to this share (1: off)
    fade_steps: PositiveInt = 2_000_000  # steps over which they decay

    # Environment
    scene: str | None = None  # a Housekeep scene, or a home's .toml file (default: the built-in model-labelled home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: str | None = None  # a directory with Housekeep's files at their upstream paths (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a 9x9 view of codes and depths, or a 64x64 frame
    num_envs: PositiveInt = 256  # environments that are stepped together

    # DQN
    total_timesteps: PositiveInt = 3_000_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 7e-4  # Adam's step size
    gamma: Fraction = 0.98  # discount factor
    n_step: PositiveInt = 5  # rewards summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 1_000_000  # steps kept in the replay buffer
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.05  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 200_000  # steps over which epsilon decays

    # The run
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
    goals_file: str | None = None  # read the scores from this goals.json, and load no language model
    llm_base_url: str | None = None  # ask this OpenAI-compatible server; the key is read from OPENAI_API_KEY


def check_args(args: Args) -> None:
    has_model_flags = args.goals_file or args.llm_base_url
    require(args.goals == "llm" or not has_model_flags, f"--goals {args.goals} takes no --goals-file or --llm-base-url")


@exit_on_error(ValueError)
def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Any:
    """Only evaluation ends when the home is tidy: in training, that would pass the labels to the learner."""
    home = args.scene, args.episode, args.data_dir, args.obs, args.episodes
    options: dict[str, Any] = dict(held_out=evaluation, end_on_success=evaluation, threads=args.threads)
    return HousekeepVectorEnv(num_envs, *home, render_mode="rgb_array", **options)


# Captioning: the simulator reports facts, and these functions turn them into words.

Caption = tuple[str, ...]
TEMPLATES = dict(visible="You see {}.", target="You face {}.", carried="You have {}.")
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


def list_phrases(envs: Any) -> np.ndarray:
    """Every caption that a transition can get. Shape (objects, 1 + places): the pick, then each placement."""
    rows = [[f"pick up {name}", *(f"place {name} on {place}" for place in envs.places)] for name in envs.objects]
    return np.array(rows, object)


def caption_transitions(info: Info, phrases: np.ndarray) -> np.ndarray:
    """What the robot just did, or "" after a move and after a grab or release that failed."""
    action = info["action"]
    return np.where(action["took_effect"], phrases[action["object"], 1 + action["place"]], "")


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


# Prompting. The examples' objects and places are from outside Housekeep, so that they give away no answer.
ROOM_PROMPT = """Where things are kept in a tidy home.

violin: music room
raincoat: porch
wine: cellar
"""
FURNITURE_PROMPT = """Where things are put away in a tidy home.

violin: trunk
raincoat: wardrobe
wine: rack
"""
PURPOSE_PROMPT = """What things in a home are for.

bench: sitting
cupboard: storage
radiator: heating
kettle: cooking
bookcase: storage
curtain: decoration
"""
YES_NO_QUESTION = '{}\n\nIs "{}" a sensible way to complete the last line? Answer yes or no.'  # for servers


def score_goals(llm: LanguageModel, objects: Sequence[str], places: Sequence[str]) -> Scores:
    """Ask for each object's room, then its furniture, and which furniture is for storage. The best place scores 1."""
    rooms, kinds = zip(*map(split_place, places), strict=True)
    room_names, kind_names = sorted(set(rooms) - {""}), sorted(set(kinds))
    ask = functools.partial(llm.compute_likelihoods, question=YES_NO_QUESTION)
    with llm.exclusive():
        room_scores = ask([f"{ROOM_PROMPT}{name}:" for name in objects], room_names)  # (objects, rooms)
        kind_scores = ask([f"{FURNITURE_PROMPT}{name}:" for name in objects], kind_names)  # (objects, kinds)
        storage_scores = ask([f"{PURPOSE_PROMPT}{kind}:" for kind in kind_names], ["storage"])[:, 0]  # (kinds,)
    room_factors = np.column_stack([room_scores, room_scores.min(axis=1, initial=1)])  # the last is for "no room"
    kind_factors = kind_scores**0.25 * storage_scores.clip(min=0.3) ** 4  # the floor lets a pan go on the stove
    room_indices = [room_names.index(room) if room else -1 for room in rooms]
    kind_indices = [kind_names.index(kind) for kind in kinds]
    table = room_factors[:, room_indices] * kind_factors[:, kind_indices]  # (objects, places)
    table /= table.max(axis=1, keepdims=True).clip(min=1e-30)
    rows = [{places[i]: float(f"{row[i]:.2g}") for i in np.argsort(-row, kind="stable")} for row in table]
    return dict(zip(objects, rows, strict=True))


def get_accepted_receptacles(args: Args, envs: Any, scores: Scores) -> np.ndarray | None:
    """Where the model says that each object belongs, shape (objects, places). None for the other goal sources."""
    if args.goals != "llm":
        return None
    source = args.goals_file or args.llm
    for name in envs.objects:
        require(name in scores, f"{source} has no entry for {name}")
        for place in scores[name]:
            require(place in envs.places, f"{source} names {place!r}; the places here are {', '.join(envs.places)}")
    table = np.array([[scores[name].get(place, -1) for place in envs.places] for name in envs.objects])
    require(table.max() >= args.min_score, f"{source} gives no usable goal: no place reaches --min-score")
    return table >= args.min_score


# Goals and reward
class Goals(NamedTuple):
    texts: list[tuple[str, ...]]  # for each environment
    targets: np.ndarray  # the things that they name: (num_envs, places + objects)


class GoalReward:
    """ELLM's goals, and its reward: the highest cosine between a transition's caption and the goals."""

    state_names = ("seen_places", "lies_on", "was_picked", "was_placed", "goal_texts", "unpaid_steps")

    def __init__(self, args: Args, envs: Any, phrase_encoder: TextEncoder, accepted: np.ndarray | None) -> None:
        self.args, self.phrase_encoder, self.accepted_receptacles = args, phrase_encoder, accepted
        self.phrases = list_phrases(envs)
        self.seen_places = np.zeros((envs.num_envs, len(envs.places)), bool)  # in this episode
        self.was_picked = np.zeros((envs.num_envs, len(envs.objects)), bool)
        self.was_placed = np.zeros((envs.num_envs, len(envs.objects)), bool)  # as suggested
        self.lies_on = np.full((envs.num_envs, len(envs.objects)), -1)  # the place where each object was last seen
        self.goal_texts: list[tuple[str, ...]] = []
        self.unpaid_steps = np.zeros(envs.num_envs, np.int64)  # since the last reward

    def get_beliefs(self, info: Info) -> np.ndarray:
        """Where each object belongs, shape (num_envs, objects, places). Only the oracle reads the ground truth."""
        if self.args.goals == "oracle":
            return info["truth"]["correct"]
        accepted = True if self.accepted_receptacles is None else self.accepted_receptacles
        return np.broadcast_to(accepted, (*self.was_picked.shape, self.seen_places.shape[1]))

    def suggest_goals(self, info: Info) -> Goals:
        """Empty-handed: pick up each object that was seen misplaced. Else: put it in any right place seen so far."""
        beliefs, (env_count, place_count) = self.get_beliefs(info), self.seen_places.shape
        self.seen_places |= info["visible"][:, :place_count]
        held = info["carried"].argmax(axis=1)
        is_holding = info["carried"].any(axis=1, keepdims=True)
        is_remembered = self.args.memory & (info["lies_on"] < 0) & ~info["carried"]
        self.lies_on = np.where(is_remembered, self.lies_on, info["lies_on"])
        is_misplaced = ~np.take_along_axis(beliefs, self.lies_on[..., None], axis=2)[..., 0]
        picks = (self.lies_on >= 0) & (is_misplaced | (self.args.goals == "novelty"))
        picks &= ~is_holding & ~self.was_placed
        placements = beliefs[np.arange(env_count), held] & self.seen_places
        placements &= (info["carried"] & ~self.was_placed).any(axis=1, keepdims=True)
        targets = np.hstack([placements, picks])
        candidates = np.hstack([self.phrases[held, 1:], np.broadcast_to(self.phrases[:, 0], picks.shape)])
        self.goal_texts = [tuple(row[mask].tolist()) for row, mask in zip(candidates, targets, strict=True)]
        return Goals(self.goal_texts, targets)

    @functools.lru_cache(2**10)
    def match_goals(self, goals: tuple[str, ...]) -> np.ndarray:
        """Each phrase's highest cosine to a goal, or 0 below --threshold."""
        embeddings = self.phrase_encoder.embeddings
        cosines = (embeddings[[self.phrase_encoder.indices[goal] for goal in goals]] @ embeddings.T).round(5)
        return cosines.max(axis=0, initial=0, where=cosines >= self.args.threshold).astype(np.float32)

    @functools.lru_cache(2**14)
    def encode_goals(self, goals: tuple[str, ...]) -> np.ndarray:
        return self.match_goals(goals) @ self.phrase_encoder.features / max(len(goals), 1) ** 0.5

    def compute_rewards(self, transition_captions: np.ndarray, info: Info) -> np.ndarray:
        """Pay for the goals from before the step, and apply the once-per-episode filter. A repeat is free."""
        rewards = np.zeros(len(transition_captions), np.float32)
        for index in transition_captions.nonzero()[0]:
            phrase = self.phrase_encoder.indices[transition_captions[index]]
            similarity = self.match_goals(self.goal_texts[index])[phrase]
            was_done = self.was_placed[index] if info["action"]["place"][index] >= 0 else self.was_picked[index]
            moved_object = info["action"]["object"][index]
            if similarity == 0:
                rewards[index] = -self.args.miss_cost
            elif not was_done[moved_object]:
                rewards[index] = similarity
                was_done[moved_object] = self.args.once_per_episode
        self.unpaid_steps = np.where(rewards > 0, 0, self.unpaid_steps + 1)
        return rewards

    def end_episodes(self, dones: np.ndarray) -> None:
        for array in (self.seen_places, self.was_picked, self.was_placed, self.unpaid_steps):
            array[dones] = 0
        self.lies_on[dones] = -1


def mark_targets(args: Args, obs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Give whatever a goal names one special code in the symbolic view, so that one skill serves every goal."""
    if not (args.goal_input and args.goal_marks and args.obs == "symbolic"):
        return obs
    view, rest = np.hsplit(obs, [VIEW_SIZE])
    is_target = np.take_along_axis(np.pad(targets, [(0, 0), (len(SHELL), 0)]), view, axis=1)
    return np.hstack([np.where(is_target, MAX_CODES, view), rest])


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


class SearchReward:
    """Reasons to move when no goal is within reach: progress to a remembered target, new ground and new sights."""

    state_names = ("episode_counts",)

    def __init__(self, args: Args) -> None:
        self.args = args
        # Episodes that visited each cell, by how many objects were placed and by whether one was held.
        self.episode_counts = np.ones((PLACED_SIZE, 2, GRID_SIDE, GRID_SIDE), np.float32)

    def compute_rewards(self, memory: SpatialMemory, info: Info, next_info: Info, was_placed: np.ndarray) -> np.ndarray:
        before, after = (estimate_steps(each["pose"], memory.target_points) for each in (info, next_info))
        rewards = self.args.progress_reward * memory.has_target * (before - after)
        cells = locate_cells(next_info["pose"])[..., 0]
        is_new_cell = memory.visit_counts[memory.env_indices[:, 0], *cells] == 0
        keys = was_placed.sum(axis=1) % PLACED_SIZE, next_info["carried"].sum(axis=1), *cells
        rewards += self.args.visit_reward * is_new_cell / np.sqrt(self.episode_counts[keys])
        np.add.at(self.episode_counts, keys, is_new_cell)
        return rewards + self.args.sight_reward * (next_info["visible"] & ~memory.was_seen).sum(axis=1)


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


def build_inputs(args: Args, obs: np.ndarray, captions: Any, goals: Any, *others: Any) -> tuple[Tensor, Tensor]:
    """The observations, and the features of captions, goals and `others`. An input that is switched off is zeroed."""
    text = np.hstack([np.multiply(captions, args.caption_input), np.multiply(goals, args.goal_input), *others])
    return torch.as_tensor(flatten_observations(obs), device=args.device), torch.tensor(text).half().to(args.device)


@torch.no_grad()
def select_actions(q_network: QNetwork, obs: Tensor, text: Tensor) -> Tensor:
    return q_network(obs, text).argmax(dim=1)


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

    def sample_goal_actions(self, actions: np.ndarray, info: Info, goals: Goals, probability: float) -> np.ndarray:
        """Replace some actions by a grab or release, where the thing faced is one that a goal names."""
        faces_target = (info["target"] & goals.targets).any(axis=1)
        return np.where(faces_target & (self.rng.random(len(actions)) < probability), GRAB, actions)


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
    """Evaluation environments, and the checkpoint's agent for one episode in each: steps 1 to 3 of `main`."""
    envs = make_envs(args, num_envs, evaluation=True)
    facts, phrases = list(get_facts(envs.reset(seed=0)[1], envs.subjects)), list_phrases(envs)
    caption_encoder = TextEncoder(args, facts, checkpoint["caption_encoder"])
    phrase_encoder = TextEncoder(args, phrases.ravel().tolist(), checkpoint["phrase_encoder"])
    goal_reward = GoalReward(args, envs, phrase_encoder, get_accepted_receptacles(args, envs, checkpoint["scores"]))
    memory, q_network = SpatialMemory(args, envs), QNetwork(args, envs, count_features(args)).to(args.device)
    q_network.load_state_dict(checkpoint["target_network"])

    def decide(obs: np.ndarray, info: Info) -> Decision:
        transition_captions = caption_transitions(info, phrases)
        goal_reward.compute_rewards(transition_captions, info)  # for its once-per-episode filter
        goal_reward.end_episodes(info["step"] == 0)
        captions, goals = caption_states(info, envs.subjects), goal_reward.suggest_goals(info)
        features = caption_encoder.encode_sums(captions), list(map(goal_reward.encode_goals, goals.texts))
        navigation = memory.encode(info, goals.targets & args.goal_input, goal_reward.was_placed)
        inputs = build_inputs(args, mark_targets(args, obs, goals.targets), *features, *navigation)
        return Decision(q_network(*inputs), captions, goals.texts, transition_captions)

    vars(decide).update(goal_reward=goal_reward, memory=memory)  # a fine-tuning run saves these with its guide
    return envs, decide


def main(args: Args) -> dict[str, Any]:
    with Run(SCRIPT, args, f"housekeep_{args.goals}") as run:
        check_args(args)
        rng = np.random.default_rng(args.seed)
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=get_world_seeds(args.seed, range(args.num_envs)))
        replay_buffer = ReplayBuffer(args, torch.as_tensor(flatten_observations(obs)), count_features(args))
        q_network = QNetwork(args, envs, count_features(args)).to(args.device)
        target_network = copy.deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        update = CapturedUpdate(update_q_network, args, q_network, target_network, optimizer)  # a CUDA graph on a GPU
        explorer = Explorer(envs, rng)

        facts, phrases = list(get_facts(info, envs.subjects)), list_phrases(envs)
        scores = load_scores(args.goals_file, run.checkpoint)
        caption_encoder = TextEncoder(args, facts, run.checkpoint.get("caption_encoder"))
        phrase_encoder = TextEncoder(args, phrases.ravel().tolist(), run.checkpoint.get("phrase_encoder"))
        llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device)
        if scores is None:
            scores = score_goals(llm, envs.objects, envs.places) if args.goals == "llm" else {}
        accepted = get_accepted_receptacles(args, envs, scores)
        require(run.checkpoint or not np.all(accepted), "every place reaches --min-score, so no object is misplaced")
        goal_reward = GoalReward(args, envs, phrase_encoder, accepted)
        memory, search_reward = SpatialMemory(args, envs), SearchReward(args)
        audit = HousekeepAudit(goal_reward.accepted_receptacles)

        components = dict(q_network=q_network, target_network=target_network, optimizer=optimizer, rng=rng, llm=llm)
        components.update(replay_buffer=replay_buffer, explorer=explorer, goal_reward=goal_reward, audit=audit)
        components.update(caption_encoder=caption_encoder, phrase_encoder=phrase_encoder)
        components.update(memory=memory, search_reward=search_reward)
        run.start(envs, components, audit.measure, scores=scores)  # restores them if resuming, and saves them
        obs, info = envs.get_observation()
        losses: dict[str, Tensor] = {}

        while run.global_step < args.total_timesteps and not run.stop_requested:
            # 1-3. Caption the states, get their goals, and drop those that this episode has achieved.
            captions = caption_states(info, envs.subjects)
            goals = goal_reward.suggest_goals(info)
            caption_features = caption_encoder.encode_sums(captions)
            goal_features = list(map(goal_reward.encode_goals, goals.texts))
            navigation = memory.encode(info, goals.targets & args.goal_input, goal_reward.was_placed)
            marked_obs = mark_targets(args, obs, goals.targets)
            inputs = build_inputs(args, marked_obs, caption_features, goal_features, *navigation)

            # Act and explore.
            decay, epsilon = compute_schedules(args, run.global_step)
            actions = select_actions(q_network, *inputs).cpu().numpy()
            actions = explorer.sample_random_actions(actions, epsilon)
            actions = explorer.sample_repeated_moves(actions, decay * args.roam_e)
            actions = explorer.sample_goal_actions(actions, info, goals, decay * args.aim_e)
            is_stalled = (goal_reward.unpaid_steps >= args.stall_steps) & (args.stall_steps > 0)
            next_obs, env_rewards, terminations, truncations, next_info = envs.step(actions, truncate=is_stalled)

            # 4. Caption the transitions, and reward those that match a goal from before the step.
            transition_captions = caption_transitions(next_info["final_info"], phrases)
            rewards = goal_reward.compute_rewards(transition_captions, next_info["final_info"])
            bonuses = search_reward.compute_rewards(memory, info, next_info["final_info"], goal_reward.was_placed)
            goal_reward.end_episodes(terminations | truncations)
            idle_costs = np.where((rewards == 0) & ~np.isin(actions, envs.moves), args.idle_cost, 0)
            replay_buffer.add(*inputs, actions, rewards + bonuses - idle_costs, terminations, truncations)

            # 5. Learn with DQN.
            if replay_buffer.step_count > max(args.learning_starts, args.num_envs * args.n_step):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    losses = update(replay_buffer.sample(rng))
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    update_target_network(target_network, q_network, args.tau)

            audit.record(goals.texts, transition_captions, rewards)
            if run.finish_iteration(env_rewards, rewards, next_info):  # true every 10,000 steps
                scalars = {"charts/epsilon": epsilon, "llm/queries": llm.query_count, "llm/cache_hits": llm.hit_count}
                for tag, value in (scalars | losses | run.pop_episode_charts()).items():
                    run.writer.add_scalar(tag, value, run.global_step)
                run.log_sample(captions, goals.texts, transition_captions, rewards)
            obs, info = next_obs, next_info

        policy_loader = functools.partial(load_policy, args, run.finish_training())
        results = evaluate_policy(args, policy_loader, run.directory, audit.measure)
        results |= audit.summarize(make_envs(args, 1, evaluation=True))
        return run.write_summary(results | {"llm_queries": llm.query_count})


if __name__ == "__main__":
    main(parse_args(Args))
