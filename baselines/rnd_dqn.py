"""RND, a baseline: pretrain a DQN agent with random network distillation (Burda et al., ICLR 2019).

    python baselines/rnd_dqn.py --seed 1
    python baselines/rnd_dqn.py --seed 1 --env housekeep

A predictor learns to imitate a frozen random network. Its error on the next observation is the reward.
The captions, network, replay and update are those of ellm_dqn_crafter.py, so only the reward is new here.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Adam

from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTION_NAMES
from ellm_envs.frames import TILE, TILE_PIXELS
from ellm_envs.housekeep.env import HousekeepVectorEnv
from ellm_envs.housekeep.odometry import POSE_SIZE, encode_pose
from ellm_utils.acceleration import embed_and_pool, to_tensors
from ellm_utils.buffers import RingBuffer
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error, require, require_defaults
from ellm_utils.evaluation import Decision, Envs, Info
from ellm_utils.flags import (
    Fraction,
    NameOrPath,
    NonNegativeInt,
    Operational,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    RunArgs,
)
from ellm_utils.run import Run, parse_args
from ellm_utils.running_statistics import RunningMeanStd
from ellm_utils.state import Stateful, restore_agent
from ellm_utils.text_features import TEXT_SIZE, TextProjection


@dataclass
class Args(RunArgs):
    """Pretrain an agent with RND, without the game's reward. With --env housekeep, some defaults differ."""

    # The reward
    bonus_scale: PositiveFloat = 0.003  # the bonus is multiplied by this
    bonus_learning_rate: PositiveFloat = 3e-2  # Adam's step size for the bonus networks
    language: bool = True  # add the same bonus on the embeddings of the state's and the transition's caption
    language_weight: PositiveFloat = 50.0  # its weight, against 1 for the bonus on the observation
    idle_cost: Fraction = 0.1  # the cost of an action that is no move and has no effect

    # The policy's inputs
    encoder: NameOrPath[str] = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder
    caption_input: bool = True  # show the policy the caption's embedding
    transition_input: bool = True  # show the policy the transition's caption, where ELLM has its goals
    pose_input: bool = False  # show the policy the robot's position and heading

    # The additions to exploration and to the learner that ELLM gets too
    roam_e: Fraction = 0.02  # the probability of starting to repeat a random move
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    fade_to: Fraction = 0.1  # the learning rate and the exploration rates decay linearly to this share (1: off)
    fade_steps: PositiveInt = 2_600_000  # the steps over which they decay

    # Environment
    env: Literal["crafter", "housekeep"] = "crafter"  # the next two flags are Crafter's, and four more Housekeep's
    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun", "stock"] = "verb-noun"  # the paper's 139 actions, or Crafter's 17
    scene: NameOrPath[str | None] = None  # a Housekeep scene, or a home's .toml file (default: the built-in home)
    episode: NonNegativeInt = 0  # an index into the scene's list; as in the paper, it is trained and evaluated on
    episodes: PositiveInt = 1  # above 1: take this many from --episode on, and hold out the last fifth for evaluation
    data_dir: Operational[str | None] = None  # a directory with Housekeep's files (default: download them)
    obs: Literal["symbolic", "pixels"] = "symbolic"  # a grid of codes with the inventory, or the 64x64 frame

    # DQN
    total_timesteps: PositiveInt = 2_800_000  # environment steps, rounded up to a multiple of --num-envs
    hidden_size: PositiveInt = 256  # the width of the network
    fovea: PositiveInt = 2  # cells within this distance are read one by one, and the rest are pooled
    learning_rate: PositiveFloat = 1e-3  # Adam's step size
    gamma: Fraction = 0.95  # the discount factor
    n_step: PositiveInt = 3  # rewards that are summed before bootstrapping
    double_q: bool = False  # the online network selects the next action, as in the paper; it costs a forward pass
    buffer_size: PositiveInt = 1_000_000  # steps that the replay buffer holds
    batch_size: PositiveInt = 256  # transitions in one update
    train_frequency: PositiveInt = 256  # steps between updates
    target_network_frequency: PositiveInt = 256  # steps between updates of the target network, which is evaluated
    tau: PositiveFraction = 0.04  # how far such an update moves it towards the online network (1: a copy)
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    start_e: Fraction = 1.0  # epsilon at first
    end_e: Fraction = 0.5  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 50_000  # the steps over which epsilon decays


HOUSEKEEP_DEFAULTS = dict(
    idle_cost=0.08,
    pose_input=True,
    roam_e=0.06,
    fade_to=0.2,
    fade_steps=2_000_000,
    total_timesteps=3_000_000,
    learning_rate=7e-4,
    gamma=0.98,
    n_step=5,
    end_e=0.05,
    exploration_steps=200_000,
)


def get_defaults(args: Args) -> dict:
    return HOUSEKEEP_DEFAULTS if args.env == "housekeep" else {}


@exit_on_error(ValueError)
def make_envs(args: Args, num_envs: int, evaluation: bool = False) -> Envs:
    """In Housekeep, only evaluation ends when the home is tidy: in training, that would pass on the labels."""
    if args.env == "crafter":
        require_defaults(args, "scene episode episodes data_dir pose_input", "is an option of housekeep")
        return CrafterVectorEnv(num_envs, args.rules, args.actions, args.obs, "rgb_array", threads=args.threads)
    require_defaults(args, "rules actions", "is an option of crafter")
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


def caption_transitions(info: Info, envs: Envs) -> list:
    """What each agent just did, in the words of the simulator's ELLM script: one sentence, or none."""
    action = info["action"]
    captions: list = [()] * envs.num_envs
    if isinstance(envs, HousekeepVectorEnv):
        for index in np.flatnonzero(action["took_effect"]):
            name = envs.objects[action["object"][index]]
            place = action["place"][index]
            captions[index] = (f"pick up {name}" if place < 0 else f"place {name} on {envs.places[place]}",)
    else:
        is_aimed_nonsense = action["aimed"] & ~action["has_rule"]
        for index in np.flatnonzero(action["took_effect"] | is_aimed_nonsense):
            captions[index] = (ACTION_NAMES[action["name"][index]],)
    return captions


# Reward


def build_mlp(input_size: int) -> nn.Module:
    mlp = nn.Sequential(
        nn.Linear(input_size, 128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
    )
    for layer in mlp[::2]:  # type: ignore[attr-defined]  # the linear ones
        nn.init.orthogonal_(layer.weight, 2**0.5)
    return mlp


class Bonus(nn.Module):
    """The predictor's squared error at the next state, over the standard deviation of the errors' discounted sums."""

    def __init__(self, args: Args, input_size: int) -> None:
        super().__init__()
        self.gamma = args.gamma
        self.input_statistics = RunningMeanStd(input_size)
        self.reward_statistics = RunningMeanStd()
        self.predictor = build_mlp(input_size)
        self.target = build_mlp(input_size).requires_grad_(False)
        self.returns = nn.Buffer(torch.zeros(args.num_envs))  # one sum for each environment, running over time

    def compute_errors(self, states: Tensor) -> Tensor:
        states = self.input_statistics.normalize(states)
        return (self.predictor(states) - self.target(states)).square().mean(1)

    def forward(self, next_states: Tensor) -> tuple:
        """The rewards, which are capped as the first sums have hardly any variance, and the predictor's loss."""
        self.input_statistics.update(next_states)
        errors = self.compute_errors(next_states)
        self.returns.mul_(self.gamma).add_(errors.detach())
        self.reward_statistics.update(self.returns)
        rewards = errors / (self.reward_statistics.variance + 1e-8).sqrt()
        return rewards.clamp(max=5), errors.mean()


CODE_SIZE = 8  # the codes of the symbolic view are categories, so each enters a bonus as a fixed random vector


class IntrinsicReward(nn.Module):
    """A bonus on the observation and, with --language, another on the captions."""

    def __init__(self, args: Args, envs: Envs, obs_size: int) -> None:
        super().__init__()
        self.args = args
        self.cell_count = 0 if envs.is_pixels else envs.cell_count
        self.text_size = (1 + args.transition_input) * TEXT_SIZE
        self.code_vectors = nn.Buffer(torch.randn(0 if envs.is_pixels else envs.code_count, CODE_SIZE))
        input_sizes = obs_size + (CODE_SIZE - 1) * self.cell_count, self.text_size
        self.bonuses = nn.ModuleList(Bonus(args, size) for size in input_sizes[: 1 + args.language])

    def encode(self, inputs: "Inputs") -> tuple:
        """What the observation's bonus reads, and what the captions' bonus reads."""
        obs, text = to_tensors(self, *inputs)
        codes, rest = obs.flatten(1).tensor_split([self.cell_count], 1)
        view = self.code_vectors[codes.long()].flatten(1)
        return torch.hstack([view, rest]), text[:, : self.text_size]

    def forward(self, *arguments: tuple) -> tuple:
        """The rewards and the loss. Each of `arguments` is a pair, with one value for each bonus."""
        outputs = [bonus(*values) for bonus, *values in zip(self.bonuses, *arguments)]
        (obs_rewards, *text_rewards), losses = zip(*outputs)
        rewards = self.args.bonus_scale * (obs_rewards + self.args.language_weight * sum(text_rewards))
        return rewards.numpy(force=True), sum(losses)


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

    def __init__(self, args: Args, envs: Envs) -> None:
        self.args = args
        self.envs = envs
        self.rng = np.random.default_rng(args.seed)
        encoder = SentenceEncoder(args.encoder, args.cache_dir)
        facts = get_facts(envs.get_observation()[1], envs.subjects)
        self.caption_encoder = TextProjection(encoder, facts)
        self.text_size = 2 * TEXT_SIZE + POSE_SIZE * args.pose_input
        self.target_network = QNetwork(args, envs, self.text_size).to(args.device)

    def build_inputs(self, obs: ndarray, info: Info) -> Inputs:
        """ELLM's inputs, with the last transition's caption in place of the goals."""
        captions = caption_states(info, self.envs.subjects)
        transitions = caption_transitions(info, self.envs)
        args = self.args
        features = [
            self.caption_encoder.encode_sums(captions) * args.caption_input,
            self.caption_encoder.encode_sums(transitions) * args.transition_input,
        ]
        if args.pose_input:
            features.append(encode_pose(info["pose"]))
        return Inputs(self.target_network.preprocess(obs), np.hstack(features).astype(np.float16))

    def __call__(self, obs: ndarray, info: Info) -> Decision:
        return Decision(self.target_network(self.build_inputs(obs, info)), caption_states(info, self.envs.subjects))


def load_policy(args: Args, checkpoint: dict, num_envs: int) -> Agent:
    """The checkpoint's agent, in evaluation environments of its own. Every tool loads an agent through this."""
    envs = make_envs(args, num_envs, evaluation=True)
    envs.reset(seed=0)
    return restore_agent(Agent(args, envs), checkpoint)


def main(args: Args) -> dict:
    with Run(args, args.env, f"{args.env}_rnd_dqn") as run:
        require(args.caption_input or not args.language, "--language needs the caption, so add --no-language")
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=run.world_seeds)
        agent = Agent(args, envs)
        target_network = agent.target_network
        q_network = copy.deepcopy(target_network)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        obs = q_network.preprocess(obs)
        replay_buffer = ReplayBuffer(args, obs, agent.text_size)
        plans: dict = {}  # of `sample_repeated_moves`
        intrinsic_reward = IntrinsicReward(args, envs, obs[0].size).to(args.device)
        bonus_optimizer = Adam(intrinsic_reward.parameters(), args.bonus_learning_rate, fused=True)

        # This restores the agent and the other components if the run is resumed, and saves them from now on.
        obs, info = run.start(
            agent,
            q_network=q_network,
            optimizer=optimizer,
            replay_buffer=replay_buffer,
            plans=plans,
            intrinsic_reward=intrinsic_reward,
            bonus_optimizer=bonus_optimizer,
        )

        while run.is_training():
            inputs = agent.build_inputs(obs, info)
            epsilon, decay = compute_schedules(args, run.global_step)
            with torch.no_grad():
                actions = q_network(inputs).argmax(1).numpy(force=True)
            sample_random_actions(agent, actions, epsilon)
            sample_repeated_moves(agent, actions, plans, decay * args.roam_e)
            obs, env_rewards, terminations, truncations, next_info = envs.step(actions)

            # Reward the next states, and train the bonus networks.
            final_info = next_info["final_info"]  # from before any autoreset
            next_states = intrinsic_reward.encode(agent.build_inputs(next_info["final_obs"], final_info))
            rewards, bonus_loss = intrinsic_reward(next_states)
            bonus_optimizer.zero_grad()
            bonus_loss.backward()
            bonus_optimizer.step()
            idle_costs = compute_idle_costs(agent, actions, final_info["action"]["took_effect"])
            total_rewards = rewards - idle_costs
            replay_buffer.add(*inputs, actions, total_rewards, terminations, truncations)

            # Learn with DQN.
            charts = {"charts/epsilon": epsilon}
            if replay_buffer.holds_more_than(args.learning_starts):
                optimizer.param_groups[0]["lr"] = decay * args.learning_rate
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    batch = replay_buffer.sample()
                    charts |= update_q_network(args, q_network, target_network, optimizer, batch)
                for _ in range(run.count_period_crossings(args.target_network_frequency)):
                    for target, online in zip(target_network.parameters(), q_network.parameters()):
                        target.data.lerp_(online.data, args.tau)

            info = next_info
            if run.finish_iteration(info, env_rewards, total_rewards, bonus=rewards, idle_cost=idle_costs):
                for tag, value in (charts | run.pop_charts()).items():  # every 10,000 steps
                    run.writer.add_scalar(tag, value, run.global_step)

        return run.write_summary(run.evaluate(load_policy))


if __name__ == "__main__":
    main(parse_args(Args, get_defaults))
