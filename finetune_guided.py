"""Downstream tasks: put a pretrained agent to work, in Crafter or Housekeep (Du et al., ICML 2023).

    python finetune_guided.py --checkpoint runs/first --task make-wood-sword
    python finetune_guided.py --checkpoint runs/first --task mine-stone --mode direct --layers heads
    python finetune_guided.py --task rearrange --mode scratch

guided: a fresh agent learns the task, and the frozen pretrained policy supplies half of its exploratory actions.
direct: the pretrained network goes on learning. scratch: a fresh agent learns alone, as the control.
The learner is shown the task's current subgoal. No language model is asked anything here.
"""

import copy
import functools
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Adam

from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import PHRASES
from ellm_envs.frames import TILE, TILE_PIXELS
from ellm_envs.housekeep.env import MAX_CODES, HousekeepVectorEnv
from ellm_envs.housekeep.home import SHELL
from ellm_envs.housekeep.memory import EpisodeMemory
from ellm_envs.housekeep.odometry import POSE_SIZE, TARGET_SIZE, encode_pose, encode_target, estimate_steps
from ellm_envs.housekeep.physics import VIEW_SIZE
from ellm_envs.tasks import CrafterTask, Task, TaskProgress, has_adjacent_plants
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
from ellm_utils.pretrained import get_inherited_flags, load_pretrained_policy, read_pretrained
from ellm_utils.run import Run, parse_args
from ellm_utils.state import Stateful, cache_method, restore_agent
from ellm_utils.text_features import TEXT_SIZE, TextProjection

TABLE = ("chop tree", "place crafting table")
STONE_PICKAXE = (*TABLE, "chop tree", "chop tree", "make wood pickaxe", "mine stone", "make stone pickaxe")
TASKS = {
    "place-table": Task(TABLE),
    "attack-cow": Task(("attack cow",)),
    "make-wood-sword": Task((*TABLE, "chop tree", "make wood sword")),
    "mine-stone": Task((*TABLE, "chop tree", "make wood pickaxe", "mine stone")),
    "deforestation": Task(("chop tree",) * 5),
    "plant-row": Task(("chop grass", "place plant") * 2, finished=has_adjacent_plants),
    "gardening": Task(("chop grass", "chop tree", "place plant"), in_order=True),
    "make-stone-pickaxe": Task(STONE_PICKAXE),
    "mine-iron": Task((*STONE_PICKAXE, "mine iron")),
    "game": None,  # 1 for each new achievement
}


@dataclass
class Args(RunArgs):
    """Learn a downstream task. Some defaults differ for --task rearrange and for --mode direct."""

    # Transfer
    task: str = "make-wood-sword"  # one of TASKS in Crafter, or rearrange in Housekeep
    checkpoint: InputFile = None  # a pretraining run's directory or checkpoint; it sets the environment and network
    script: InputFile = None  # the script that trained it, if that is neither installed nor in the working directory
    mode: Literal["guided", "direct", "scratch"] = "guided"  # how the pretrained agent is used
    guide_e: Fraction = 0.5  # guided: the share of exploratory actions that the pretrained policy selects
    layers: Literal["all", "heads", "last"] = "all"  # direct: train every weight, the last two layers, or the last
    eval_frequency: PositiveInt = 50_000  # steps between evaluations of the learner alone, on half of --eval-episodes

    # The policy's inputs
    encoder: NameOrPath[str] = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder
    threshold: Fraction = 0.9  # a subgoal is shown with the phrases that are at least this similar, as in pretraining
    own_goals: bool = True  # game: a pretrained ELLM agent keeps its own goals, and is not shown the missing skills
    pose_input: bool = False  # show the policy the robot's position and heading
    memory: bool = False  # remember where things were seen and where the robot has been, and show the policy both

    # The additions that pretraining has too
    idle_cost: Fraction = 0.005  # the cost of an action that is no move and has no effect
    roam_e: Fraction = 0.02  # the probability of starting to repeat a random move
    rare_share: Fraction = 0.5  # the share of a batch that is drawn from the steps that led to a reward
    action_gap: Fraction = 0.8  # advantage learning: the share of an action's regret that is taken off its target
    fade_to: Fraction = 0.2  # the learning rate and the exploration rates decay linearly to this share (1: off)
    fade_steps: PositiveInt = 400_000  # the steps over which they decay

    # Environment
    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun", "stock"] = "verb-noun"  # the paper's 139 actions, or Crafter's 17
    scene: NameOrPath[str | None] = None  # a Housekeep scene, or a home's .toml file (default: the built-in home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: Operational[str | None] = None  # a directory with Housekeep's files (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a grid of codes with the inventory, or the 64x64 frame

    # DQN
    total_timesteps: PositiveInt = 400_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # the width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 2e-3  # Adam's step size
    gamma: Fraction = 0.97  # the discount factor
    n_step: PositiveInt = 5  # rewards that are summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 400_000  # steps that the replay buffer holds
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.16  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.2  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 100_000  # the steps over which epsilon decays


DIRECT_DEFAULTS = dict(learning_rate=2e-4, start_e=0.5, memory=False)
REARRANGE_DEFAULTS = dict(threshold=0.999, pose_input=True, memory=True, roam_e=0.06, num_envs=64)


# These flags must be as in pretraining. A guide has a network and inputs of its own, so it leaves the learner's free.
INHERITED_FLAGS = "rules actions scene episode episodes obs encoder"


def list_inherited_flags(args: Args) -> str:
    return (
        f"{INHERITED_FLAGS} threshold hidden_size fovea pose_input memory" if args.mode == "direct" else INHERITED_FLAGS
    )


def get_defaults(args: Args) -> dict:
    defaults = REARRANGE_DEFAULTS if args.task == "rearrange" else {}
    if args.mode == "direct":
        defaults = defaults | DIRECT_DEFAULTS
    return defaults | get_inherited_flags(args.checkpoint, args, f"{list_inherited_flags(args)} data_dir")


def check_args(args: Args) -> None:
    require(args.checkpoint or args.resume or args.mode == "scratch", f"--mode {args.mode} needs a --checkpoint")
    if args.mode != "direct":
        require_defaults(args, "layers", "goes only with --mode direct")
    if args.task == "rearrange":
        require_defaults(args, "rules actions", "is an option of crafter")
    else:
        require(args.task in TASKS, f"there is no task {args.task}; the tasks are {', '.join(TASKS)}, rearrange")
        require_defaults(args, "scene episode episodes data_dir pose_input memory", "is an option of housekeep")


@exit_on_error(ValueError)
def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    if args.task in TASKS:
        envs = CrafterVectorEnv(num_envs, args.rules, args.actions, args.obs, "rgb_array", threads=args.threads)
        return CrafterTask(envs, TASKS[args.task], args.own_goals)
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


# Housekeep's subgoals are the goals of ellm_dqn_housekeep.py, from the true labels. Crafter's come with each task.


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


def mark_targets(obs: ndarray, targets: ndarray) -> ndarray:
    """Addition, goal marks: whatever a goal names gets one special code in the view, so one skill serves every goal."""
    is_target_code = np.pad(targets, [(0, 0), (len(SHELL), 0)])  # the first codes are walls, floor and ceiling
    obs = obs.copy()
    view = obs[:, :VIEW_SIZE]
    view[np.take_along_axis(is_target_code, view, 1)] = MAX_CODES
    return obs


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


# Reward: the task's own, and this cost.


def compute_idle_costs(agent: "Agent", actions: ndarray, was_useful: ndarray) -> ndarray:
    """Addition, an action penalty: most actions do nothing, and a greedy policy would get stuck on them."""
    is_move = np.isin(actions, agent.envs.moves)
    return np.where(is_move | was_useful, 0, agent.args.idle_cost)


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

MEAN_LAG = 30  # `insert_rare_steps` draws steps this far before a reward, on average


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
        """Addition, success replay: a task may be rewarded once in 10,000 steps, so a uniform batch would miss it.

        Replaces --rare-share of `steps` by steps that led to a reward. Pretraining, whose rewards are frequent,
        searches only a sample of the buffer for them, and goes back only a few steps.
        """
        count = int(len(steps) * self.args.rare_share)
        rewarded_steps = self.find_steps(rewards > 0)
        if rewarded_steps.size:
            lags = self.args.num_envs * (self.rng.geometric(1 / MEAN_LAG, count) - 1)
            steps[:count] = np.maximum(self.rng.choice(rewarded_steps, count) - lags, self.get_oldest_step())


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


def sample_guided_actions(agent: "Agent", actions: ndarray, guide_q_values: Tensor, epsilon: float) -> None:
    """The paper's guided exploration: the pretrained policy selects --guide-e of the exploratory actions."""
    exploratory_actions = guide_q_values.argmax(1).numpy(force=True)
    sample_random_actions(agent, exploratory_actions, 1 - agent.args.guide_e)
    indices = select_envs(agent, epsilon)
    actions[indices] = exploratory_actions[indices]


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


def freeze_layers(network: nn.Module, layers: str) -> None:
    """Leave only the last layer trainable, or the last two, or all. Each layer starts with its weight matrix."""
    weights = [*network.parameters()]
    layer_starts = [index for index, weight in enumerate(weights) if weight.ndim > 1]
    first_layer = dict(all=0, heads=-2, last=-1)[layers]
    for weight in weights[: layer_starts[first_layer]]:
        weight.requires_grad = False


# The agent, and training


class Agent(Stateful):
    """The learner. `guide` is the pretrained agent's checkpoint, which is saved with it."""

    def __init__(self, args: Args, envs: Envs, guide: dict) -> None:
        self.args = args
        self.envs = envs
        self.guide = guide
        self.rng = np.random.default_rng(args.seed)

        encoder = SentenceEncoder(args.encoder, args.cache_dir)
        facts = get_facts(envs.get_observation()[1], envs.subjects)
        phrases = PHRASES
        if args.task == "rearrange":
            phrases = list_phrases(envs.objects, envs.places).flat  # type: ignore[assignment]
            self.memory = EpisodeMemory(envs, args.memory)
        self.caption_encoder = TextProjection(encoder, facts)
        self.phrase_encoder = TextProjection(encoder, phrases)
        self.target_network = QNetwork(args, envs, count_features(args)).to(args.device)

        self._pretrained = None
        if args.mode == "direct" and guide:  # the pretraining script supplies the network and the captions
            self._pretrained = load_pretrained_policy(guide, args.script, self, "target_network caption_encoder")
            self.target_network = self._pretrained.target_network
            self.caption_encoder = self._pretrained.caption_encoder
            self.phrase_encoder = getattr(self._pretrained, "phrase_encoder", self.phrase_encoder)

    @cache_method
    def encode_goals(self, goals: tuple) -> ndarray:
        """The summed embeddings of the phrases that the goals match, scaled as the pretraining script scales them."""
        cosines = self.phrase_encoder.compute_cosines(goals)  # (goals, phrases)
        weights = cosines.max(0, initial=0, where=cosines >= self.args.threshold)
        scale = max(len(goals), 1) ** 0.5 if self.args.task == "rearrange" else 1
        return self.phrase_encoder.encode_weighted(weights) / scale

    def observe(self, obs: ndarray, info: Info) -> tuple:
        """The captions, the subgoals, and the inputs that ELLM would build with these subgoals as its goals."""
        if self._pretrained:
            decision = self._pretrained(obs, info)
            captions = decision.captions
            if decision.inputs and "subgoals" not in info:  # see --own-goals
                return captions, decision.goals, decision.inputs
        else:
            captions = caption_states(info, self.envs.subjects)

        memory_features = []
        if self.args.task == "rearrange":
            correct = info["truth"]["correct"]
            self.memory.update(info)
            is_tidy = self.memory.find_objects_on(correct)
            subgoals, targets = list_goals(self, info, correct, is_tidy)
            memory_features = encode_memory(self, info["pose"], targets, is_tidy)
            if self.args.obs == "symbolic":
                obs = mark_targets(obs, targets)
        else:
            subgoals = [*map(tuple, info["task_goals"])]

        caption_features = self.caption_encoder.encode_sums(captions)
        goal_features = [*map(self.encode_goals, subgoals)]
        text = np.hstack([caption_features, goal_features, *memory_features])
        return captions, subgoals, Inputs(self.target_network.preprocess(obs), text.astype(np.float16))

    def __call__(self, obs: ndarray, info: Info) -> Decision:
        captions, subgoals, inputs = self.observe(obs, info)
        return Decision(self.target_network(inputs), captions, subgoals)


def load_policy(args: Args, checkpoint: dict, num_envs: int) -> Agent:
    """The checkpoint's agent, in evaluation environments of its own. Every tool loads an agent through this."""
    envs = make_envs(args, num_envs, evaluation=True)
    envs.reset(seed=0)
    return restore_agent(Agent(args, envs, checkpoint.get("guide", {})), checkpoint)


def main(args: Args) -> dict:
    env_name = "crafter" if args.task in TASKS else "housekeep"
    with Run(args, env_name, f"{args.task}_{args.mode}") as run:
        check_args(args)
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=run.world_seeds)
        agent = Agent(args, envs, read_pretrained(args.checkpoint, run, envs, list_inherited_flags(args)))
        target_network = agent.target_network
        q_network = copy.deepcopy(target_network)
        freeze_layers(q_network, args.layers)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        replay_buffer = ReplayBuffer(args, q_network.preprocess(obs), count_features(args))
        plans: dict = {}  # of `sample_repeated_moves`
        progress = TaskProgress()

        # The guide runs in the script that trained it. In Crafter, an ELLM guide finds the subgoals in `info`, as in
        # the paper. Any other guide keeps its own goals and memory, and so never sees Housekeep's true labels.
        guide = None
        if args.mode == "guided":
            guide = load_pretrained_policy(agent.guide, args.script, agent)

        # This restores the agent and the other components if the run is resumed, and saves them from now on.
        obs, info = run.start(
            agent,
            q_network=q_network,
            optimizer=optimizer,
            replay_buffer=replay_buffer,
            plans=plans,
            task_progress=progress,
            guide_policy=guide,
        )

        while run.is_training():
            # As in the paper, a guided agent's learning and schedules start at its first reward.
            step = progress.count_steps_since_reward(run.global_step) if guide else run.global_step
            epsilon, decay = compute_schedules(args, step)
            with torch.no_grad():
                inputs = agent.observe(obs, info)[2]
                actions = q_network(inputs).argmax(1).numpy(force=True)
                if guide:
                    sample_guided_actions(agent, actions, guide(obs, info).q_values, epsilon)
                else:
                    sample_random_actions(agent, actions, epsilon)
            sample_repeated_moves(agent, actions, plans, decay * args.roam_e)
            obs, rewards, terminations, truncations, info = envs.step(actions)

            idle_costs = compute_idle_costs(agent, actions, info["final_info"]["action"]["took_effect"])
            total_rewards = rewards - idle_costs
            replay_buffer.add(*inputs, actions, total_rewards, terminations, truncations)
            step_count = replay_buffer.step_count
            progress.record_rewards(rewards, step_count)

            charts = {"charts/epsilon": epsilon}
            if step and replay_buffer.holds_more_than(args.learning_starts):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    batch = replay_buffer.sample()
                    charts |= update_q_network(args, q_network, target_network, optimizer, batch)
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    for target, online in zip(target_network.parameters(), q_network.parameters()):
                        target.data.lerp_(online.data, args.tau)

            if run.count_period_crossings(args.eval_frequency):
                success_rate = run.measure_success_rate(load_policy)
                progress.evaluations.append([step_count, success_rate])
                run.writer.add_scalar("charts/evaluation_success_rate", success_rate, step_count)
            if run.finish_iteration(info, rewards, total_rewards, idle_cost=idle_costs):
                for tag, value in (charts | run.pop_charts()).items():  # every 10,000 steps
                    run.writer.add_scalar(tag, value, run.global_step)

        return run.write_summary(progress.summarize(args.task, run.evaluate(load_policy)))


if __name__ == "__main__":
    main(parse_args(Args, get_defaults))
