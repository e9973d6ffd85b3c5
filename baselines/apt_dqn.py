"""APT, a baseline: pretrain a DQN agent to spread its states out (Liu and Abbeel, NeurIPS 2021).

A step earns more the further the next state lies from its nearest neighbours in replay, in contrastive features.

    python baselines/apt_dqn.py --seed 1
    python baselines/apt_dqn.py --seed 1 --env housekeep
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ellm_envs.frames import TILE, flatten_observations
from ellm_envs.housekeep.odometry import POSE_SIZE, encode_pose
from ellm_utils.acceleration import CapturedUpdate, CodeEmbedding, sum_vectors
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import require, require_memory
from ellm_utils.evaluation import Decision, Policy, evaluate_policy, get_world_seeds
from ellm_utils.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveFraction, PositiveInt
from ellm_utils.run import Run, parse_args
from ellm_utils.running_statistics import RunningMeanStd
from ellm_utils.simulators import caption_transitions, make_envs

SCRIPT = "apt_dqn"
Info = dict[str, Any]


@dataclasses.dataclass
class Args:
    """Pretrain an agent with APT, without the game's reward. With --env housekeep, some defaults differ."""

    language: bool = True  # add the same bonus on the embeddings of the state's and the transition's caption
    transition_input: bool = True  # the transition's caption takes the inputs that ELLM has for its goals
    language_weight: PositiveFloat = 50.0  # its weight, against 1 for the bonus on the observation
    bonus_scale: PositiveFloat = 0.02  # the bonus is multiplied by this
    bonus_learning_rate: PositiveFloat = 1e-4  # Adam's step size for the encoder
    particles: PositiveInt = 128  # past states drawn at each step, to train the encoder and to be neighbours
    neighbours: PositiveInt = 1  # how many of them count
    idle_cost: Fraction = 0.01  # cost of an action that is no move and has no effect
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder's name or directory
    caption_input: bool = True  # show the policy the caption's embedding
    roam_e: Fraction = 0.02  # probability of starting to repeat a random move
    pose_input: bool = False  # show the policy the robot's position and heading
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    fade_to: Fraction = 0.1  # the learning rate and the exploration rates decay to this share (1: off)
    fade_steps: PositiveInt = 2_600_000  # steps over which they decay
    env: Literal["crafter", "housekeep"] = "crafter"  # the next two flags are Crafter's, and four more Housekeep's
    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun", "stock"] = "verb-noun"  # the paper's 139 actions, or Crafter's 17
    scene: str | None = None  # a Housekeep scene, or a home's .toml file (default: the built-in model-labelled home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: str | None = None  # a directory with Housekeep's files at their upstream paths (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a grid of codes with the inventory, or the 64x64 frame
    num_envs: PositiveInt = 256  # environments that are stepped together
    total_timesteps: PositiveInt = 2_800_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 1e-3  # Adam's step size
    gamma: Fraction = 0.95  # discount factor
    n_step: PositiveInt = 3  # rewards summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 1_000_000  # steps kept in the replay buffer
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.5  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 50_000  # steps over which epsilon decays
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


HOUSEKEEP_DEFAULTS = dict(total_timesteps=3_000_000, exploration_steps=200_000, fade_steps=2_000_000, fade_to=0.2)
HOUSEKEEP_DEFAULTS |= dict(learning_rate=7e-4, gamma=0.98, n_step=5)
HOUSEKEEP_DEFAULTS |= dict(end_e=0.05, roam_e=0.06, idle_cost=0.08, pose_input=True)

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

    @functools.lru_cache(2**12)
    def embed(self, text: str) -> np.ndarray:
        return self.embeddings[self.indices[text]] if text in self.indices else self.encoder.embed([text])[0]

    def encode_sums(self, captions: list[Caption]) -> np.ndarray:
        return sum_vectors(captions, lambda text: self.embed(text) @ self.projection, TEXT_SIZE)


# Reward
def build_mlp(input_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))


class Bonus(nn.Module):
    """The rewards, log(1 + mean distance to the nearest past states) over its running mean; and the loss."""

    def __init__(self, args: Args, input_size: int) -> None:
        super().__init__()
        self.input_statistics, self.reward_statistics = RunningMeanStd(input_size), RunningMeanStd()
        self.encoder = nn.Sequential(build_mlp(input_size), nn.LayerNorm(64), nn.Tanh())
        self.projection, self.neighbour_count = build_mlp(64), args.neighbours

    def compute_contrastive_loss(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        """InfoNCE loss over two views with 20% input dropout."""
        is_kept = torch.as_tensor(rng.integers(5, size=(2, *states.shape), dtype=np.uint8) > 0, device=states.device)
        views = F.normalize(self.projection(self.encoder((states * is_kept).flatten(0, 1))))
        logits = (views @ views.T / 0.1).fill_diagonal_(-math.inf)
        return F.cross_entropy(logits, torch.arange(len(views), device=states.device).roll(len(states)))

    def forward(self, next_states: Tensor, past_states: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        self.input_statistics.update(next_states)
        next_states, past_states = map(self.input_statistics.normalize, (next_states, past_states))
        distances = torch.cdist(self.encoder(next_states).detach(), self.encoder(past_states).detach())
        rewards = distances.topk(self.neighbour_count, largest=False).values.mean(dim=1).log1p()
        self.reward_statistics.update(rewards)
        return rewards / (self.reward_statistics.mean + 1e-8), self.compute_contrastive_loss(past_states, rng)


class IntrinsicReward(nn.Module):
    """A bonus on the observation; with --language, another on the caption."""

    def __init__(self, args: Args, envs: Any, obs_size: int) -> None:
        super().__init__()
        self.args, self.cell_count = args, envs.cell_count if args.obs == "symbolic" else 0
        self.code_vectors = nn.Buffer(torch.randn(envs.code_count if self.cell_count else 0, 8))  # codes are categories
        self.sizes = obs_size + 7 * self.cell_count, (2 if args.transition_input else 1) * TEXT_SIZE
        self.bonuses = nn.ModuleList(Bonus(args, size) for size in self.sizes[: 2 if args.language else 1])

    def encode(self, obs: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        view = F.embedding(obs[:, : self.cell_count].long(), self.code_vectors).flatten(1)
        return torch.cat([view, obs[:, self.cell_count :]], dim=1), text[:, : self.sizes[1]].float()

    def pay_and_learn(self, optimizer: Any, *arguments: Any) -> np.ndarray:
        """Each of `arguments` is a pair: one for the observation's bonus, and one for the caption's."""
        outputs = [bonus(*inputs) for bonus, *inputs in zip(self.bonuses, *arguments, strict=False)]
        rewards, losses = zip(*outputs, strict=True)
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step()
        return self.args.bonus_scale * (rewards[0] + self.args.language_weight * sum(rewards[1:])).cpu().numpy()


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


def build_inputs(args: Args, envs: Any, encoder: TextEncoder, obs: np.ndarray, info: Info) -> tuple[Tensor, Tensor]:
    """ELLM's two inputs, with the last transition's caption in place of the goals."""
    captions = encoder.encode_sums(caption_states(info, envs.subjects)) * args.caption_input
    transitions = encoder.encode_sums(caption_transitions(info, envs)) * args.transition_input
    text = np.hstack([captions, transitions, *([encode_pose(info["pose"])] if args.pose_input else [])])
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


def load_policy(args: Args, checkpoint: dict[str, Any], num_envs: int) -> tuple[Any, Policy]:
    envs = make_envs(args, num_envs, evaluation=True)
    encoder = TextEncoder(args, list(get_facts(envs.reset(seed=0)[1], envs.subjects)), checkpoint["caption_encoder"])
    q_network = QNetwork(args, envs, 2 * TEXT_SIZE + POSE_SIZE * args.pose_input).to(args.device)
    q_network.load_state_dict(checkpoint["target_network"])

    def decide(obs: np.ndarray, info: Info) -> Decision:
        return Decision(q_network(*build_inputs(args, envs, encoder, obs, info)), caption_states(info, envs.subjects))

    return envs, decide


def main(args: Args) -> dict[str, Any]:
    with Run(SCRIPT, args, f"{args.env}_{SCRIPT}") as run:
        require(args.caption_input or not args.language, "--language needs the caption, so add --no-language")
        require(args.neighbours <= args.particles, "--neighbours must be at most --particles")
        rng = np.random.default_rng(args.seed)
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=get_world_seeds(args.seed, range(args.num_envs)))
        encoder = TextEncoder(args, list(get_facts(info, envs.subjects)), run.checkpoint.get("caption_encoder"))
        inputs = build_inputs(args, envs, encoder, obs, info)
        replay_buffer = ReplayBuffer(args, inputs[0], inputs[1].shape[1])
        q_network = QNetwork(args, envs, inputs[1].shape[1]).to(args.device)
        target_network = copy.deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True)
        update = CapturedUpdate(update_q_network, args, q_network, target_network, optimizer)  # a CUDA graph on a GPU
        explorer = Explorer(envs, rng)
        bonus = IntrinsicReward(args, envs, inputs[0].shape[1]).to(args.device)
        bonus_optimizer = torch.optim.Adam(bonus.parameters(), args.bonus_learning_rate, fused=True)
        components = dict(q_network=q_network, target_network=target_network, optimizer=optimizer, rng=rng)
        components.update(replay_buffer=replay_buffer, explorer=explorer, caption_encoder=encoder)
        run.start(envs, components | dict(intrinsic_reward=bonus, bonus_optimizer=bonus_optimizer))
        obs, info = envs.get_observation()
        losses: dict[str, Tensor] = {}

        while run.global_step < args.total_timesteps and not run.stop_requested:
            inputs = build_inputs(args, envs, encoder, obs, info)
            decay, epsilon = compute_schedules(args, run.global_step)
            actions = select_actions(q_network, *inputs).cpu().numpy()
            actions = explorer.sample_random_actions(actions, epsilon)
            actions = explorer.sample_repeated_moves(actions, decay * args.roam_e)
            next_obs, env_rewards, terminations, truncations, next_info = envs.step(actions)

            final_info = next_info["final_info"]  # from before any autoreset
            next_states = bonus.encode(*build_inputs(args, envs, encoder, next_info["final_obs"], final_info))
            past = replay_buffer.filled_columns[:2] if replay_buffer.step_count else inputs  # without the next state
            rows = torch.as_tensor(rng.integers(len(past[0]), size=args.particles), device=args.device)
            past_states = bonus.encode(*(column.index_select(0, rows) for column in past))
            rewards = bonus.pay_and_learn(bonus_optimizer, next_states, past_states, (rng, rng))
            is_idle = ~final_info["action"]["took_effect"] & ~np.isin(actions, envs.moves)
            replay_buffer.add(*inputs, actions, rewards - args.idle_cost * is_idle, terminations, truncations)

            if replay_buffer.step_count > max(args.learning_starts, args.num_envs * args.n_step):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    losses = update(replay_buffer.sample(rng))
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    update_target_network(target_network, q_network, args.tau)

            if run.finish_iteration(env_rewards, rewards, next_info):  # true every 10,000 steps
                for tag, value in ({"charts/epsilon": epsilon} | losses | run.pop_episode_charts()).items():
                    run.writer.add_scalar(tag, value, run.global_step)
            obs, info = next_obs, next_info

        policy_loader = functools.partial(load_policy, args, run.finish_training())
        return run.write_summary(evaluate_policy(args, policy_loader, run.directory))


if __name__ == "__main__":
    main(parse_args(Args, get_defaults=lambda args: HOUSEKEEP_DEFAULTS if args.env == "housekeep" else {}))
