"""ELLM on Housekeep: pretrain a DQN robot to tidy a home as a language model would (Du et al., ICML 2023).

    python ellm_dqn_housekeep.py --seed 1
    python ellm_dqn_housekeep.py --seed 1 --scene Benevolence_1_int --episode 15 --capture-video
    python ellm_dqn_housekeep.py --seed 1 --scene Benevolence_1_int --episodes 50 --goals oracle

The model is asked where each object belongs. The goals are to pick up what it finds misplaced, and to place it there.
The robot is rewarded when the caption of what it just did matches a goal, once for each object. It never sees where
things really belong; that only measures it.

Start with the loop in `main`. The network, replay and update are those of ellm_dqn_crafter.py. Whatever we add to
the paper's method has a docstring that starts with "Addition", and can be skipped.
"""

import copy
import functools
import itertools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Adam

from ellm_envs.audit import HousekeepAudit
from ellm_envs.frames import TILE, TILE_PIXELS
from ellm_envs.housekeep.env import MAX_CODES, HousekeepVectorEnv
from ellm_envs.housekeep.home import SHELL, split_place
from ellm_envs.housekeep.memory import EpisodeMemory
from ellm_envs.housekeep.odometry import (
    GRID_SIDE,
    POSE_SIZE,
    TARGET_SIZE,
    encode_pose,
    encode_target,
    estimate_steps,
    locate_cells,
)
from ellm_envs.housekeep.physics import GRAB, VIEW_SIZE
from ellm_utils.acceleration import embed_and_pool, to_tensors
from ellm_utils.buffers import RingBuffer
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error, require, require_defaults
from ellm_utils.evaluation import Decision, Envs, Info
from ellm_utils.flags import (
    Fraction,
    InputFile,
    NameOrPath,
    NonNegativeInt,
    Operational,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    RunArgs,
)
from ellm_utils.goals_file import Scores
from ellm_utils.language_model import LanguageModel
from ellm_utils.run import Run, parse_args
from ellm_utils.state import EpisodeState, Stateful, cache_method, restore_agent
from ellm_utils.text_features import TEXT_SIZE, TextProjection


@dataclass
class Args(RunArgs):
    """Pretrain a Housekeep robot on goals from a language model, without the true reward."""

    # ELLM
    goals: Literal["llm", "oracle", "novelty"] = "llm"  # who says where things belong; with novelty, anything is a goal
    llm: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # a model's name or directory, or its name on the server
    llm_base_url: Operational[str | None] = None  # ask this OpenAI-compatible server, with the key in OPENAI_API_KEY
    goals_file: InputFile = None  # read the model's answers from this goals.json, and load no language model
    encoder: NameOrPath[str] = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder
    min_score: Fraction = 0.75  # an object belongs in a place whose score is at least this; its best place has 1
    threshold: Fraction = 0.999  # a transition's caption matches a goal from this cosine on
    once_per_episode: bool = True  # reward only an object's first pick, and drop its goals once it is placed
    miss_cost: Fraction = 0.1  # the cost of a pick or placement that was no goal, against 1 for a goal
    idle_cost: Fraction = 0.08  # the cost of any other grab or release that earns nothing
    goal_input: bool = True  # show the policy the goals' embedding
    caption_input: bool = True  # show the policy the caption's embedding

    # Additions to the paper's inputs and reward; 0 switches one off
    goal_marks: bool = True  # with --goal-input, also mark what the goals name in the symbolic view
    pose_input: bool = True  # show the policy the robot's position and heading
    memory: bool = True  # remember where things were seen and where the robot has been, and show the policy both
    progress_reward: Fraction = 0.02  # for each step by which the straight line to a goal's target gets shorter
    visit_reward: Fraction = 0.3  # for a floor cell that is new in the episode, divided by the root of its visits
    sight_reward: Fraction = 0.03  # for each thing that is seen for the first time in the episode
    stall_steps: NonNegativeInt = 250  # a training episode is truncated after this many steps without a goal's reward

    # Additions to the paper's exploration and learner
    aim_e: Fraction = 0.5  # the probability of a grab or release while facing a thing that a goal names
    roam_e: Fraction = 0.06  # the probability of starting to repeat a random move
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    fade_to: Fraction = 0.2  # the learning rate and the exploration rates decay linearly to this share (1: off)
    fade_steps: PositiveInt = 2_000_000  # the steps over which they decay

    # Environment
    scene: NameOrPath[str | None] = None  # a Housekeep scene, or a home's .toml file (default: the built-in home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: Operational[str | None] = None  # a directory with Housekeep's files (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a 9x9 view of codes and depths, or a 64x64 frame

    # DQN
    total_timesteps: PositiveInt = 3_000_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # the width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 7e-4  # Adam's step size
    gamma: Fraction = 0.98  # the discount factor
    n_step: PositiveInt = 5  # rewards that are summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 1_000_000  # steps that the replay buffer holds
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.05  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 200_000  # the steps over which epsilon decays


def check_args(args: Args) -> None:
    """Refuse flags that would have no effect, but would be recorded as if they had one."""
    if args.goals != "llm":
        require_defaults(args, "goals_file", "needs --goals llm")
    if args.goals != "llm" or args.goals_file:
        require_defaults(args, "llm llm_base_url", "has no effect with --goals or --goals-file, which ask no model")


@exit_on_error(ValueError)
def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    """Only evaluation ends when the home is tidy: in training, that would pass the labels to the learner."""
    return HousekeepVectorEnv(
        num_envs,
        args.scene,
        args.episode,
        args.data_dir,
        args.obs,
        args.episodes,
        held_out=evaluation,
        render_mode="rgb_array",
        threads=args.threads,
        end_on_success=evaluation,
    )


# Captioning: the simulator reports facts, and these functions turn them into words.

Caption = tuple[str, ...]  # one sentence for each fact that holds

TEMPLATES = dict(
    visible="You see {}.",
    target="You face {}.",
    carried="You have {}.",
    feelings="You feel {}.",
)


def get_facts(info: Info, subjects: dict) -> dict:
    """Each sentence that a caption can hold, with a mask of the environments in which it is true.

    `info[kind]` has a row for each environment, and `subjects[kind]` names its columns.
    """
    facts = {}
    for kind, names in subjects.items():
        for name, mask in zip(names, info[kind].T):
            facts[TEMPLATES[kind].format(name)] = mask
    return facts


def caption_states(info: Info, subjects: dict) -> list[Caption]:
    """The true sentences of each environment, such as ("You see tree.", "You have wood.")."""
    facts = get_facts(info, subjects)
    masks = np.transpose([*facts.values()]).tolist()  # (num_envs, facts)
    return [tuple(itertools.compress(facts, mask)) for mask in masks]


@functools.cache
def list_phrases(objects: tuple, places: tuple) -> ndarray:
    """Everything that the robot can do. Shape (objects, 1 + places): an object's pick, then each of its placements."""
    rows = [[f"pick up {name}"] + [f"place {name} on {place}" for place in places] for name in objects]
    return np.array(rows, object)


def caption_transitions(info: Info, envs: Envs) -> list:
    """What each robot just did, as any text. None after a move, and after a grab or release that failed."""
    action = info["action"]
    phrases = list_phrases(envs.objects, envs.places)
    texts = phrases[action["object"], 1 + action["place"]]  # a pick has place -1
    return [text if took_effect else None for text, took_effect in zip(texts, action["took_effect"])]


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


def ask_each(llm: LanguageModel, prompt: str, subjects: list, answers: list) -> Scores:
    """For each subject, the likelihood of each answer on a further line of `prompt`, as in "mug: kitchen"."""
    prompts = [f"{prompt}{subject}:" for subject in subjects]
    return dict(zip(subjects, llm.compute_likelihoods(prompts, answers, YES_NO_QUESTION)))


def score_goals(llm: LanguageModel, objects: list, places: list) -> Scores:
    """Addition, factored scoring: how well each place suits each object, relative to the object's best place.

    A place is a room and a kind of furniture. The model is asked for the object's room, for its furniture, and
    which furniture is for storage. The exponents that combine the three were tuned against Housekeep's labels.
    """
    rooms, kinds = zip(*map(split_place, places))
    kind_names = sorted(set(kinds))
    room_scores = ask_each(llm, ROOM_PROMPT, objects, sorted(set(rooms) - {""}))
    kind_scores = ask_each(llm, FURNITURE_PROMPT, objects, kind_names)
    purposes = ask_each(llm, PURPOSE_PROMPT, kind_names, ["storage"])

    scores = {}
    for name in objects:
        lowest_room_score = min(room_scores[name].values(), default=1)  # for a place without a known room
        products = {}
        for place, room, kind in zip(places, rooms, kinds):
            room_factor = room_scores[name].get(room, lowest_room_score)
            kind_factor = kind_scores[name][kind] ** 0.25
            storage_factor = max(purposes[kind]["storage"], 0.3) ** 4  # the minimum lets a pan go on the stove
            products[place] = room_factor * kind_factor * storage_factor
        ranking = sorted(places, key=lambda place: -products[place])  # noqa: B023
        best_product = max(products[ranking[0]], 1e-30)
        scores[name] = {place: float(f"{products[place] / best_product:.2g}") for place in ranking}
    return scores


def ask_model(agent: "Agent") -> Scores:
    return score_goals(agent.llm, agent.envs.objects, agent.envs.places)


def get_accepted_places(args: Args, envs: Envs, scores: Scores) -> ndarray:
    """Where the model says that each object belongs. Shape (objects, places)."""
    source = args.goals_file or args.llm
    accepted = np.zeros((len(envs.objects), len(envs.places)), bool)
    for row, name in zip(accepted, envs.objects):
        require(name in scores, f"{source} has no entry for {name}")
        for place, score in scores[name].items():
            require(place in envs.places, f"{source} names {place!r}; the places here are {', '.join(envs.places)}")
            row[envs.places.index(place)] = score >= args.min_score
    require(accepted.any(), f"{source} gives no usable goal: no place reaches --min-score")
    return accepted


# Goals


class Goals(NamedTuple):
    texts: list  # for each environment, a tuple such as ("pick up mug", "pick up hat")
    targets: ndarray  # a mask of the things that those name: (num_envs, places + objects)


def list_goals(agent: "Agent", info: Info, accepted: ndarray, is_finished: ndarray) -> Goals:
    """Empty-handed: pick up any unfinished object that was seen. Otherwise: put it in any accepted place seen so far.

    `accepted` says where things belong, with shape (num_envs, objects, places). `is_finished` masks objects.
    """
    carried = info["carried"]  # (num_envs, objects)
    picks = (agent.memory.lies_on >= 0) & ~is_finished
    picks[carried.any(1)] = False

    held = carried.argmax(1)
    placements = accepted[agent.envs.all_indices, held] & agent.memory.get_seen_places()
    placements[~(carried & ~is_finished).any(1)] = False

    phrases = list_phrases(agent.envs.objects, agent.envs.places)
    texts = [
        (*phrases[row, 1:][place_mask], *phrases[:, 0][object_mask])
        for row, place_mask, object_mask in zip(held, placements, picks)
    ]
    return Goals(texts, np.hstack([placements, picks]))


def suggest_goals(agent: "Agent", info: Info) -> Goals:
    """The goals of each state, without those of the objects that this episode has placed as suggested."""
    agent.memory.update(info)
    is_oracle = agent.args.goals == "oracle"  # the only use of the ground truth
    accepted = info["truth"]["correct"] if is_oracle else agent.get_accepted_places()
    is_finished = agent.goal_reward.was_placed
    if agent.args.goals != "novelty":
        is_finished = is_finished | agent.memory.find_objects_on(accepted)
    return list_goals(agent, info, accepted, is_finished)


def mark_targets(obs: ndarray, targets: ndarray) -> ndarray:
    """Addition, goal marks: whatever a goal names gets one special code in the view, so one skill serves every goal."""
    is_target_code = np.pad(targets, [(0, 0), (len(SHELL), 0)])  # the first codes are walls, floor and ceiling
    obs = obs.copy()
    view = obs[:, :VIEW_SIZE]
    view[np.take_along_axis(is_target_code, view, 1)] = MAX_CODES
    return obs


# Reward


@dataclass
class GoalMatcher(Stateful):
    """Compares texts by their embeddings. This is the only link between goals, captions and actions."""

    args: Args
    encoder: SentenceEncoder

    def match(self, goal: str, caption: str) -> float:
        """The cosine between the two texts if they match, and otherwise 0."""
        cosine = self.encoder.compute_cosine(goal, caption)
        return cosine if cosine >= self.args.threshold else 0


class GoalReward(EpisodeState):
    """ELLM's reward: the highest cosine between a transition's caption and the goals from before the step."""

    def __init__(self, args: Args, envs: Envs, matcher: GoalMatcher) -> None:
        self.args = args
        self.matcher = matcher
        self.was_picked = np.zeros((envs.num_envs, len(envs.objects)), bool)
        self.was_placed = self.was_picked.copy()  # as suggested
        self.steps_since_reward = np.zeros(envs.num_envs, int)
        self.latest_goals: list = []  # only `Agent.__call__` needs them

    def compute_rewards(self, goals: list, transition_captions: list, info: Info) -> ndarray:
        """It also applies the once-per-episode filter, under which a repeat earns nothing and costs nothing."""
        rewards = np.zeros(len(transition_captions))
        for index in np.flatnonzero(transition_captions):
            cosines = [self.matcher.match(goal, transition_captions[index]) for goal in goals[index]]
            was_done = self.was_placed if info["action"]["place"][index] >= 0 else self.was_picked
            moved_object = info["action"]["object"][index]
            if not any(cosines):
                rewards[index] = -self.args.miss_cost
            elif not was_done[index, moved_object]:
                rewards[index] = max(cosines)
                was_done[index, moved_object] = self.args.once_per_episode
        self.steps_since_reward = np.where(rewards > 0, 0, self.steps_since_reward + 1)
        return rewards

    def end_episodes(self, dones: ndarray) -> None:
        self.was_picked[dones] = False
        self.was_placed[dones] = False
        self.steps_since_reward[dones] = 0


def compute_idle_costs(agent: "Agent", actions: ndarray, was_useful: ndarray) -> ndarray:
    """Addition, an action penalty: most actions do nothing, and a greedy policy would get stuck on them."""
    is_move = np.isin(actions, agent.envs.moves)
    return np.where(is_move | was_useful, 0, agent.args.idle_cost)


# Memory. `EpisodeMemory` holds what the robot has seen in this episode, and where it has been. There is no map.

NEIGHBOR_DISTANCES = np.repeat([0.75, 1.75], 8)  # in metres: two rings of eight floor cells around the robot
NEIGHBOR_ANGLES = np.arange(16) % 8 * np.pi / 4
PLACED_SIZE = 12  # the inputs that say which objects are placed; more objects share them
MEMORY_SIZE = TARGET_SIZE + 1 + len(NEIGHBOR_ANGLES) + PLACED_SIZE


def locate_nearest_targets(memory: EpisodeMemory, poses: ndarray, targets: ndarray) -> ndarray:
    """For each robot, the remembered position of the target that it could reach in the fewest steps."""
    step_counts = np.full(targets.shape, np.inf)
    step_counts[targets] = estimate_steps(poses[targets.nonzero()[0]], memory.positions[targets])
    return memory.positions[memory.envs.all_indices, step_counts.argmin(1)]


def encode_memory(agent: "Agent", poses: ndarray, targets: ndarray, was_placed: ndarray) -> list:
    """Addition, episodic memory as input: the pose, the nearest target, nearby visits, and the placed objects."""
    memory = agent.memory
    features = [encode_pose(poses)] if agent.args.pose_input else []
    if agent.args.memory:
        target_features = encode_target(poses, locate_nearest_targets(memory, poses, targets))
        target_features[~targets.any(1)] = 0
        log_visit_count = np.log(memory.count_visits(poses), dtype=np.float32) / 2
        neighbor_visits = memory.count_visits(poses, NEIGHBOR_DISTANCES, NEIGHBOR_ANGLES) > 0
        object_codes = np.resize(2 * np.eye(PLACED_SIZE), (was_placed.shape[1], PLACED_SIZE))
        features += [target_features, log_visit_count, neighbor_visits, was_placed @ object_codes]
    return features


def count_features(args: Args) -> int:
    return 2 * TEXT_SIZE + POSE_SIZE * args.pose_input + MEMORY_SIZE * args.memory


def compute_progress_rewards(memory: EpisodeMemory, targets: ndarray, info: Info, final_info: Info) -> ndarray:
    """Addition, potential-based shaping (Ng et al., ICML 1999): the steps gained towards the nearest target."""
    points = locate_nearest_targets(memory, info["pose"], targets)
    progress = estimate_steps(info["pose"], points) - estimate_steps(final_info["pose"], points)
    return progress * targets.any(1)


def compute_sight_rewards(memory: EpisodeMemory, final_info: Info) -> ndarray:
    """Addition, an episodic novelty bonus: the number of things that are seen for the first time in this episode."""
    return (final_info["visible"] & ~memory.was_seen).sum(1)


class VisitBonus(Stateful):
    """Addition, a count-based bonus: 1 / sqrt(n) on first entering a floor cell, where n counts such episodes."""

    def __init__(self) -> None:
        # The counts are kept apart by the number of placed objects, and by whether one is held.
        self.episode_counts = np.ones((PLACED_SIZE, 2, GRID_SIDE, GRID_SIDE), np.float32)

    def compute_rewards(self, agent: "Agent", final_info: Info) -> ndarray:
        cells = locate_cells(final_info["pose"])[..., 0]
        is_new_cell = agent.memory.count_visits(final_info["pose"])[:, 0] == 0
        placed_counts = agent.goal_reward.was_placed.sum(1) % PLACED_SIZE
        keys = placed_counts, final_info["carried"].sum(1), *cells
        rewards = is_new_cell / np.sqrt(self.episode_counts[keys])
        np.add.at(self.episode_counts, keys, is_new_cell)
        return rewards


# Network. The paper has a Nature CNN on four grey frames. This one reads a single view cell by cell, for speed.

CELL_SIZE = 16  # the numbers that describe one cell of the view


class Inputs(NamedTuple):
    obs: ndarray  # from `QNetwork.preprocess`
    text: ndarray  # the embeddings


def build_pooling(shape: tuple, fovea: int) -> Tensor:
    """Addition, foveated pooling: what is learned about one far cell then holds for its neighbours too.

    Returns the weights with which each region sums the view's cells. Shape (regions, cells).
    """
    center = np.array(shape)[:, None] // 2
    x, y = np.indices(shape).reshape(2, -1) - center  # each cell's offset from the agent
    distance = np.maximum(abs(x) + abs(y), 1)

    regions = [*np.eye(len(x))[distance <= fovea]]  # each near cell alone
    for offset in x, -x, y, -y:  # the four sides, in which nearer cells count more
        regions.append(offset.clip(0) / distance**1.5)
    for column, row in itertools.product((x, -x), (y, -y)):  # the four far corners
        is_inside = (column > 0) & (row > 0) & (distance > fovea)
        regions.append(1.5 * is_inside / distance)
    return nn.Buffer(Tensor(np.array(regions)), persistent=False)


class SymbolicEncoder(nn.Module):
    """Embeds the code of each cell in view. The numbers after the view are counts, such as the inventory."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.pooling = build_pooling(envs.view_shape, args.fovea)
        self.cell = nn.Embedding(envs.code_count, CELL_SIZE)
        self.cell.weight.data *= 0.2
        self.cell.weight.data[envs.background] = 0  # the commonest cell would dominate the pooled sums

    def forward(self, obs: Tensor) -> Tensor:
        codes, counts = obs.tensor_split([self.pooling.shape[1]], 1)  # split after the view's cells
        regions = embed_and_pool(self.cell, codes, self.pooling)  # a fast `self.pooling @ self.cell(codes)`
        return torch.hstack([regions.flatten(1), counts.float().log1p()])


class PixelEncoder(nn.Module):
    """Encodes each 7x7 tile of the frame with the same small MLP. The tiles after the view show the inventory."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.pooling = build_pooling(envs.view_shape[::-1], args.fovea)
        self.cell = nn.Sequential(
            nn.Linear(TILE**2, 32),
            nn.ReLU(),
            nn.Linear(32, CELL_SIZE),
        )

    @staticmethod
    def preprocess(frames: ndarray) -> ndarray:
        """Addition, colour subsampling: one colour of each pixel is enough, and replay needs a third of the memory."""
        channels = np.indices((TILE, TILE)).sum(0).ravel() % 3  # red, green and blue in diagonal stripes
        return frames.reshape(len(frames), -1).take(3 * TILE_PIXELS + channels, axis=1)  # (batch, tiles, pixels)

    def forward(self, tiles: Tensor) -> Tensor:
        cells = self.cell(tiles / 40 - 2)  # the pixels are scaled to about [-2, 4]
        view, inventory = cells.tensor_split([self.pooling.shape[1]], 1)
        return torch.hstack([self.pooling @ view, inventory]).flatten(1)


class QNetwork(nn.Module):
    """A duelling MLP on the encoded observation and the text."""

    def __init__(self, args: Args, envs: Envs, text_size: int) -> None:
        super().__init__()
        self.encoder = PixelEncoder(args, envs) if envs.is_pixels else SymbolicEncoder(args, envs)
        self.preprocess = getattr(self.encoder, "preprocess", np.asarray)  # applied before replay stores the input
        example = self.preprocess(envs.get_observation()[0])
        feature_count = self.encoder(torch.tensor(example)).shape[1]

        width = args.hidden_size
        self.body = nn.Sequential(
            nn.Linear(feature_count + text_size, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, 1 + len(envs.action_names))
        self.head.weight.data *= 0.01  # so that every Q-value starts near 0

    def forward(self, inputs: Inputs) -> Tensor:
        obs, text = to_tensors(self, *inputs)
        features = torch.hstack([self.encoder(obs), text])
        output = self.head(self.body(features))
        value = output[:, :1]
        advantages = output[:, 1:] / 4  # scaled down, as Adam's steps are large for rare actions
        return advantages + (value - advantages.mean(1, keepdim=True))


# Replay

CANDIDATE_BATCHES = 16  # `insert_rare_steps` searches this many batches of steps


class Batch(NamedTuple):
    inputs: Inputs
    next_inputs: Inputs
    actions: ndarray
    returns: ndarray  # the discounted sum of up to --n-step rewards
    discounts: ndarray  # the factor of the value that follows those rewards, which is 0 after a termination


class ReplayBuffer(RingBuffer):
    """Each observation is stored once, as the same environment's next one is `num_envs` steps further."""

    def sample(self) -> Batch:
        """A batch of n-step transitions."""
        args = self.args
        obs, text, actions, rewards, terminated, truncated = self.get_columns()
        steps = self.draw_steps(args.batch_size)  # uniformly
        self.insert_rare_steps(steps, rewards)

        # What follows a time limit is another episode. So that step is not learned from, and a sum stops before it.
        rows = steps % self.capacity
        rows = next_rows = rows[~truncated[rows]]
        returns = np.zeros(len(rows))
        discounts = np.ones(len(rows))
        for _ in range(args.n_step):
            is_summed = ~truncated[next_rows]  # at a time limit, `next_rows` stays where it is
            returns += is_summed * discounts * rewards[next_rows]
            discounts[is_summed] *= args.gamma
            discounts[terminated[next_rows]] = 0
            next_rows = (next_rows + is_summed * args.num_envs) % self.capacity

        inputs = Inputs(obs[rows], text[rows])
        next_inputs = Inputs(obs[next_rows], text[next_rows])
        return Batch(inputs, next_inputs, actions[rows], returns, discounts)

    def insert_rare_steps(self, steps: ndarray, rewards: ndarray) -> None:
        """Addition, reward-prioritised replay: a step is replayed about once, so a rare success would teach little.

        Replaces --rare-share of `steps` by steps shortly before the highest rewards among many uniform candidates.
        """
        count = int(len(steps) * self.args.rare_share)
        candidates = self.draw_steps(CANDIDATE_BATCHES * len(steps))
        ranking = np.argsort(-rewards[candidates % self.capacity])
        lags = self.args.num_envs * self.rng.integers(2 * self.args.n_step, size=count)
        steps[:count] = np.maximum(candidates[ranking[:count]] - lags, self.get_oldest_step())


# Exploration. Each `sample_` function replaces some of the greedy actions, in place. Evaluation uses none of them.


def compute_schedules(args: Args, step: int) -> tuple:
    """Epsilon, and (addition, linear decay) the factor that lowers the learning rate and the exploration rates."""
    decay = np.interp(step, [0, args.fade_steps], [1, args.fade_to])
    epsilon = np.interp(step, [0, args.exploration_steps], [args.start_e, decay * args.end_e])
    return epsilon, decay


def select_envs(agent: "Agent", probability: float) -> ndarray:
    """The indices of the environments that explore in this step, each with this probability."""
    return np.flatnonzero(agent.rng.random(agent.envs.num_envs) < probability)


def sample_random_actions(agent: "Agent", actions: ndarray, epsilon: float) -> None:
    """Epsilon-greedy, which is all that the paper uses."""
    indices = select_envs(agent, epsilon)
    actions[indices] = agent.rng.integers(len(agent.envs.action_names), size=len(indices))


def sample_repeated_moves(agent: "Agent", actions: ndarray, plans: dict, probability: float) -> None:
    """Addition, temporally extended epsilon-greedy (Dabney et al., ICLR 2021): single random steps seldom lead far.

    `plans` maps the index of an environment to the rest of its 2 to 11 equal moves.
    """
    for index in select_envs(agent, probability):
        move = agent.rng.choice(agent.envs.moves)
        plans[index] = [move] * agent.rng.integers(2, 12)
    for index, moves in plans.items():
        if moves:
            actions[index] = moves.pop()


def sample_aimed_actions(agent: "Agent", actions: ndarray, goals: Goals, info: Info, probability: float) -> None:
    """Addition, goal-directed exploration: grab or release while facing a thing that a goal names."""
    for index in select_envs(agent, probability):
        if (info["target"][index] & goals.targets[index]).any():
            actions[index] = GRAB


# Update


def update_q_network(args: Args, q_network: QNetwork, target_network: QNetwork, optimizer: Adam, batch: Batch) -> dict:
    """One step of DQN. With --double-q, the online network selects the next action."""
    actions, returns, discounts = to_tensors(q_network, batch.actions, batch.returns, batch.discounts)
    rows = torch.arange(len(actions))
    q_values = q_network(batch.inputs)  # (batch, actions)
    q_taken = q_values[rows, actions]
    with torch.no_grad():
        next_q_values = target_network(batch.next_inputs)
        selector_values = q_network(batch.next_inputs) if args.double_q else next_q_values
        td_target = returns + discounts * next_q_values[rows, selector_values.argmax(1)]
        # Addition, advantage learning (Bellemare et al., AAAI 2016): it widens the gap to the second-best action.
        td_target -= args.action_gap * (q_values.amax(1) - q_taken)
    loss = nn.functional.huber_loss(q_taken, td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"losses/td_loss": loss.item(), "losses/q_values": q_taken.mean().item()}


# The agent, and training


class Agent(Stateful):
    """Everything that acting needs. A checkpoint saves each attribute."""

    def __init__(self, args: Args, envs: Envs, llm: Any = None) -> None:
        self.args = args
        self.envs = envs
        self.rng = np.random.default_rng(args.seed)
        self.llm = llm
        self.scores: Scores = {}

        encoder = SentenceEncoder(args.encoder, args.cache_dir)
        facts = get_facts(envs.get_observation()[1], envs.subjects)
        self.caption_encoder = TextProjection(encoder, facts)
        self.phrase_encoder = TextProjection(encoder, list_phrases(envs.objects, envs.places).flat)
        self.matcher = GoalMatcher(args, encoder)
        self.goal_reward = GoalReward(args, envs, self.matcher)
        self.memory = EpisodeMemory(envs, args.memory)
        self.target_network = QNetwork(args, envs, count_features(args)).to(args.device)

    @cache_method
    def get_accepted_places(self) -> ndarray:
        """Where each object belongs, for each environment. With --goals novelty, that is anywhere."""
        envs = self.envs
        accepted = get_accepted_places(self.args, envs, self.scores) if self.args.goals == "llm" else True
        return np.broadcast_to(accepted, (envs.num_envs, len(envs.objects), len(envs.places)))

    @cache_method
    def encode_goals(self, goals: tuple) -> ndarray:
        """The summed embeddings of the phrases that the goals match, divided by the root of the number of goals."""
        cosines = self.phrase_encoder.compute_cosines(goals)  # (goals, phrases)
        weights = cosines.max(0, initial=0, where=cosines >= self.args.threshold)
        return self.phrase_encoder.encode_weighted(weights) / max(len(goals), 1) ** 0.5

    def build_inputs(self, obs: ndarray, info: Info, captions: list[Caption], goals: Goals) -> Inputs:
        """The policy sees the observation, the embeddings of the caption and of the goals, and its memory."""
        args = self.args
        caption_features = self.caption_encoder.encode_sums(captions) * args.caption_input
        goal_features = np.array([*map(self.encode_goals, goals.texts)]) * args.goal_input
        shown_targets = goals.targets & args.goal_input
        memory_features = encode_memory(self, info["pose"], shown_targets, self.goal_reward.was_placed)
        if args.goal_input and args.goal_marks and args.obs == "symbolic":
            obs = mark_targets(obs, goals.targets)
        text = np.hstack([caption_features, goal_features, *memory_features])
        return Inputs(self.target_network.preprocess(obs), text.astype(np.float16))

    def __call__(self, obs: ndarray, info: Info) -> Decision:
        """Steps 1 to 3 of `main`, for evaluation."""
        transition_captions = caption_transitions(info, self.envs)
        rewards = self.goal_reward.compute_rewards(self.goal_reward.latest_goals, transition_captions, info)
        self.goal_reward.end_episodes(info["step"] == 0)
        captions = caption_states(info, self.envs.subjects)
        goals = suggest_goals(self, info)
        self.goal_reward.latest_goals = goals.texts
        inputs = self.build_inputs(obs, info, captions, goals)
        return Decision(self.target_network(inputs), captions, goals.texts, transition_captions, self.matcher, rewards)


def load_policy(args: Args, checkpoint: dict, num_envs: int) -> Agent:
    """The checkpoint's agent, in evaluation environments of its own. Every tool loads an agent through this."""
    envs = make_envs(args, num_envs, evaluation=True)
    envs.reset(seed=0)
    return restore_agent(Agent(args, envs), checkpoint)


def main(args: Args) -> dict:
    with Run(args, "housekeep", f"housekeep_{args.goals}") as run:
        if not args.resume:
            check_args(args)
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=run.world_seeds)
        llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device)
        agent = Agent(args, envs, llm)
        goal_reward = agent.goal_reward
        target_network = agent.target_network
        q_network = copy.deepcopy(target_network)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        replay_buffer = ReplayBuffer(args, q_network.preprocess(obs), count_features(args))
        plans: dict = {}  # of `sample_repeated_moves`
        visit_bonus = VisitBonus()

        audit = HousekeepAudit()  # it only measures
        if args.goals == "llm":
            agent.scores |= run.load_scores(args.goals_file, ask_model, agent)
            audit = HousekeepAudit(agent.get_accepted_places()[0])
            if not args.resume:
                audit.check_goals(envs)

        # This restores the agent and the other components if the run is resumed, and saves them from now on.
        obs, info = run.start(
            agent,
            audit.measure,
            q_network=q_network,
            optimizer=optimizer,
            replay_buffer=replay_buffer,
            plans=plans,
            visit_bonus=visit_bonus,
            llm=llm,
            audit=audit,
        )

        while run.is_training():
            # 1. Caption the states. 2. Get their goals. 3. Drop the goals that this episode has achieved.
            captions = caption_states(info, envs.subjects)
            goals = suggest_goals(agent, info)
            inputs = agent.build_inputs(obs, info, captions, goals)

            epsilon, decay = compute_schedules(args, run.global_step)
            with torch.no_grad():
                actions = q_network(inputs).argmax(1).numpy(force=True)
            sample_random_actions(agent, actions, epsilon)
            sample_repeated_moves(agent, actions, plans, decay * args.roam_e)
            sample_aimed_actions(agent, actions, goals, info, decay * args.aim_e)
            is_stalled = (goal_reward.steps_since_reward >= args.stall_steps) & (args.stall_steps > 0)
            obs, env_rewards, terminations, truncations, next_info = envs.step(actions, truncate=is_stalled)

            # 4. Caption the transitions, and reward those that match a goal from before the step.
            final_info = next_info["final_info"]  # from before any autoreset
            transition_captions = caption_transitions(final_info, envs)
            rewards = goal_reward.compute_rewards(goals.texts, transition_captions, final_info)
            idle_costs = compute_idle_costs(agent, actions, rewards != 0)
            progress = compute_progress_rewards(agent.memory, goals.targets, info, final_info)
            bonuses = dict(
                progress_reward=args.progress_reward * progress,
                visit_reward=args.visit_reward * visit_bonus.compute_rewards(agent, final_info),
                sight_reward=args.sight_reward * compute_sight_rewards(agent.memory, final_info),
            )
            total_rewards = rewards - idle_costs + sum(bonuses.values())
            goal_reward.end_episodes(terminations | truncations)
            replay_buffer.add(*inputs, actions, total_rewards, terminations, truncations)

            # 5. Learn with DQN.
            charts = {"charts/epsilon": epsilon}
            if replay_buffer.holds_more_than(args.learning_starts):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    batch = replay_buffer.sample()
                    charts |= update_q_network(args, q_network, target_network, optimizer, batch)
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    for target, online in zip(target_network.parameters(), q_network.parameters()):
                        target.data.lerp_(online.data, args.tau)

            audit.record(goals.texts, transition_captions, rewards)
            info = next_info
            terms = dict(bonuses, goal_reward=rewards, idle_cost=idle_costs)
            if run.finish_iteration(info, env_rewards, total_rewards, **terms):
                for tag, value in (charts | run.pop_charts()).items():  # every 10,000 steps
                    run.writer.add_scalar(tag, value, run.global_step)
                run.log_sample(captions, goals.texts, transition_captions, rewards)

        results = run.evaluate(load_policy)
        return run.write_summary(results | audit.summarize(make_envs(args, 1, evaluation=True)))


if __name__ == "__main__":
    main(parse_args(Args))
