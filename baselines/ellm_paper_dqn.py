"""ELLM's published Crafter agent, with none of this project's additions (Du et al., ICML 2023).

    python baselines/ellm_paper_dqn.py --goals-file results/goals.json
    python baselines/ellm_paper_dqn.py --goals oracle --device cuda
    python baselines/ellm_paper_dqn.py --llm-base-url http://localhost:8000/v1 --llm NAME --llm-budget 100000

This is DQN as on Atari, with another reward. The state is captioned, and a language model lists goals for that
caption. The agent is rewarded when the caption of what it just did is close, in sentence-embedding space, to a goal
that it has not yet achieved in this episode. The five numbered steps in `main` are the whole method.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Adam

from ellm_envs.audit import GoalAudit
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTION_NAMES, PHRASES
from ellm_utils.acceleration import to_tensors
from ellm_utils.buffers import RingBuffer
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import require_defaults
from ellm_utils.evaluation import Decision, Envs, Info
from ellm_utils.flags import (
    Fraction,
    InputFile,
    NameOrPath,
    NonNegativeInt,
    Operational,
    PositiveFloat,
    PositiveInt,
    RunArgs,
)
from ellm_utils.goals_file import GoalTable, parse_list
from ellm_utils.language_model import LanguageModel
from ellm_utils.run import Run, parse_args
from ellm_utils.state import EpisodeState, Stateful, restore_agent


@dataclass
class Args(RunArgs):
    """Pretrain the paper's Crafter agent. The paper has another model, and --total-timesteps 5000000."""

    # ELLM
    goals: Literal["llm", "oracle", "novelty"] = "llm"  # who suggests goals; with novelty, every phrase is a goal
    llm: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # a model's name or directory, or its name on the server
    llm_base_url: Operational[str | None] = None  # ask this OpenAI-compatible server, with the key in OPENAI_API_KEY
    llm_budget: Operational[NonNegativeInt] = 2000  # most uncached queries; then the run is saved, and stops
    goals_file: InputFile = None  # read the model's answers from this goals.json, and load no language model
    min_score: Fraction = 0.25  # a goal of that file is suggested when its score is at least this
    encoder: NameOrPath[str] = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder
    threshold: Fraction = 0.99  # a transition's caption matches a goal from this cosine on
    once_per_episode: bool = True  # drop the goals that this episode has achieved
    goal_input: bool = True  # show the policy the goals' embedding
    caption_input: bool = True  # show the policy the caption's embedding

    # Environment, under the paper's rules. A downstream task reads the first two flags from its guide.
    actions: Literal["verb-noun"] = "verb-noun"  # the paper's 139 actions
    obs: Literal["pixels"] = "pixels"  # the 64x64 frame
    num_envs: PositiveInt = 16  # environments that are stepped together (the paper: 1)

    # DQN
    hidden_size: PositiveInt = 512  # the width of the network's linear layers
    learning_rate: PositiveFloat = 6.25e-5  # Adam's step size
    gamma: Fraction = 0.99  # the discount factor
    n_step: PositiveInt = 3  # rewards that are summed before bootstrapping
    buffer_size: PositiveInt = 1_000_000  # steps that the replay buffer holds, at 5.6 kB each (the paper: all)
    batch_size: PositiveInt = 64  # transitions in one update
    train_frequency: PositiveInt = 4  # steps between updates
    target_network_frequency: PositiveInt = 8000  # steps between copies to the target network
    learning_starts: NonNegativeInt = 5000  # steps before the first update
    end_e: Fraction = 0.01  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 1_000_000  # the steps over which epsilon decays from 1
    eval_e: Fraction = 0.001  # epsilon in evaluation
    checkpoint_seconds: Operational[PositiveFloat] = 900  # the time between checkpoints, which hold the buffer


def make_envs(args: Args, num_envs: int) -> Envs:
    return CrafterVectorEnv(num_envs, obs="pixels", render_mode="rgb_array")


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


def caption_transitions(info: Info) -> list:
    """What each agent just did, as any text, or None if nothing happened. Here the text is the action's name.

    A real action that failed has no caption. Nonsense that is aimed at the thing it names ("eat zombie") has one.
    If it had none, the game would filter out bad goals for free, and no language model would be needed.
    """
    action = info["action"]
    is_aimed_nonsense = action["aimed"] & ~action["has_rule"]
    is_captioned = action["took_effect"] | is_aimed_nonsense
    return [ACTION_NAMES[name] if has_caption else None for name, has_caption in zip(action["name"], is_captioned)]


@dataclass
class GoalMatcher(Stateful):
    """Compares texts by their embeddings. This is the only link between goals, captions and actions."""

    args: Args
    encoder: SentenceEncoder

    def match(self, goal: str, caption: str) -> float:
        """The cosine between the two texts if they match, and otherwise 0."""
        cosine = self.encoder.compute_cosine(goal, caption)
        return cosine if cosine >= self.args.threshold else 0


# Prompting. As in the paper, the prompt lists the verbs and no nouns, and its two examples name real goals.

CHAT_PROMPT = """The verbs of this game are mine, eat, attack, chop, drink, place, make and sleep.
You play the game. From what is in view and what you carry, list the most useful things to do, one per line. \
Use no other verbs, and name only things that exist in the game."""
CHAT_EXAMPLES = {
    "You see cow. You see tree. You see zombie. You face zombie.": "- attack zombie\n- eat cow\n- chop tree",
    "You see grass. You see iron. You see skeleton. You see water. You face water. You have plant.": (
        "- drink water\n- chop grass\n- place plant\n- attack skeleton"
    ),
}
OMITTED_FACTS = {"You feel hurt.", "You feel hungry.", "You feel thirsty."}  # the paper's prompt leaves these out


def generate_goals(llm: LanguageModel, situations: list) -> dict:
    """Open-ended asking: the model reads each situation and writes a list of goals."""
    replies = llm.chat_few_shot(CHAT_PROMPT, CHAT_EXAMPLES, situations, " What do you do next?")
    return {text: dict.fromkeys(parse_list(replies[text]), 1.0) for text in situations}


def suggest_goals(agent: "Agent", captions: list, info: Info) -> list:
    """The goals of each state. `agent.scores` holds the model's answers, so a situation is asked about only once."""
    args = agent.args
    if args.goals == "oracle":  # the only use of the game's ground truth
        return [itertools.compress(PHRASES, mask) for mask in info["truth"]["feasible"]]
    if args.goals == "novelty":
        return [PHRASES] * len(captions)

    situations = [tuple(fact for fact in caption if fact not in OMITTED_FACTS) for caption in captions]
    if agent.llm and not agent.has_goals_file:
        agent.scores |= generate_goals(agent.llm, agent.scores.list_missing(situations))
    return [agent.scores.look_up(situation, args.min_score) for situation in situations]


# Reward


class GoalReward(EpisodeState):
    """ELLM's reward: the highest cosine between a transition's caption and the goals that are not yet achieved."""

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.goals: list = []  # for each environment, the goals from before the step
        self.achieved: list = [set() for _ in range(agent.envs.num_envs)]

    def filter_goals(self, goals: list, info: Info) -> list:
        """The goals that can still be rewarded. Without this filter, the agent would repeat a few easy ones."""
        for index, achieved in enumerate(self.achieved):
            if info["step"][index] == 0 or not self.agent.args.once_per_episode:
                achieved.clear()
            goals[index] = [goal for goal in goals[index] if goal not in achieved]
        self.goals = goals
        return goals

    def compute_rewards(self, transition_captions: list) -> ndarray:
        """The reward of each environment. The goals that match are marked as achieved."""
        rewards = np.zeros(len(transition_captions))
        for index in np.flatnonzero(transition_captions):
            for goal in self.goals[index]:
                if similarity := self.agent.matcher.match(goal, transition_captions[index]):
                    rewards[index] = max(rewards[index], similarity)
                    self.achieved[index].add(goal)
        return rewards


# Network

STACK_SIZE = 4  # frames that the network sees at once


class Inputs(NamedTuple):
    frames: ndarray  # (batch, STACK_SIZE, 64, 64), grey, with the newest last
    text: ndarray  # the caption's embedding and the goals' embedding


class FrameStack(EpisodeState):
    """The last frames of each environment. An episode starts with copies of its first frame."""

    def __init__(self, num_envs: int) -> None:
        self.frames = np.zeros((num_envs, STACK_SIZE, 64, 64), np.uint8)

    def push(self, obs: ndarray, info: Info) -> ndarray:
        newest = obs.mean(3).astype(np.uint8)[:, None]  # grey
        is_first = info["step"] == 0
        self.frames[is_first] = newest[is_first]
        self.frames = np.hstack([self.frames[:, 1:], newest])
        return self.frames


def build_stream(width: int, output_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, output_size),
    )


class QNetwork(nn.Module):
    """The Nature CNN, whose features are joined with the text, and a duelling head."""

    def __init__(self, width: int, text_size: int, action_count: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Upsample(84, mode="bilinear"),  # frames are enlarged only here, to keep the replay buffer small
            nn.Conv2d(STACK_SIZE, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.image_layer = nn.Linear(64 * 7 * 7, width)
        self.joint_layer = nn.Linear(width + text_size, width)
        self.value = build_stream(width, 1)
        self.advantage = build_stream(width, action_count)
        for parameter in self.parameters():
            initialize = nn.init.orthogonal_ if parameter.ndim > 1 else nn.init.zeros_
            initialize(parameter)

    def forward(self, inputs: Inputs) -> Tensor:
        frames, text = to_tensors(self, *inputs)
        image = nn.functional.normalize(self.convolutions(frames / 255))  # to unit length, as the embeddings are
        features = torch.hstack([self.image_layer(image), text])
        hidden = self.joint_layer(features).relu()
        advantages = self.advantage(hidden)
        return self.value(hidden) + advantages - advantages.mean(1, keepdim=True)


# Replay


class Batch(NamedTuple):
    inputs: Inputs
    next_inputs: Inputs
    actions: ndarray
    returns: ndarray  # the discounted sum of up to --n-step rewards
    discounts: ndarray  # the factor of the value that follows those rewards, which is 0 after a termination


class ReplayBuffer(RingBuffer):
    """Each frame is stored once. The same environment's next frame is `num_envs` steps further."""

    history_length = STACK_SIZE - 1  # a step is drawn only if this many earlier steps are stored

    def get_inputs(self, rows: ndarray) -> Inputs:
        """The inputs of the steps in `rows`, with their frames stacked as `FrameStack` stacks them."""
        frames, text, *_, terminated, truncated = self.get_columns()
        history = [rows]
        for _ in range(STACK_SIZE - 1):
            previous_rows = (history[0] - self.args.num_envs) % self.capacity
            is_first = terminated[previous_rows] | truncated[previous_rows]
            history.insert(0, np.where(is_first, history[0], previous_rows))
        return Inputs(frames[np.transpose(history)], text[rows])

    def sample(self) -> Batch:
        """A uniform batch of n-step transitions."""
        args = self.args
        *_, actions, rewards, terminated, truncated = self.get_columns()

        # What follows a time limit is another episode. So that step is not learned from, and a sum stops before it.
        rows = self.draw_steps(args.batch_size) % self.capacity
        rows = next_rows = rows[~truncated[rows]]
        returns = np.zeros(len(rows))
        discounts = np.ones(len(rows))
        for _ in range(args.n_step):
            is_summed = ~truncated[next_rows]  # at a time limit, `next_rows` stays where it is
            returns += is_summed * discounts * rewards[next_rows]
            discounts[is_summed] *= args.gamma
            discounts[terminated[next_rows]] = 0
            next_rows = (next_rows + is_summed * args.num_envs) % self.capacity
        return Batch(self.get_inputs(rows), self.get_inputs(next_rows), actions[rows], returns, discounts)


# Update


def update_q_network(q_network: QNetwork, target_network: QNetwork, optimizer: Adam, batch: Batch) -> Tensor:
    """One step of double DQN: the online network selects the next action, and the target network values it."""
    actions, returns, discounts = to_tensors(q_network, batch.actions, batch.returns, batch.discounts)
    rows = torch.arange(len(actions))
    with torch.no_grad():
        next_actions = q_network(batch.next_inputs).argmax(1)
        td_target = returns + discounts * target_network(batch.next_inputs)[rows, next_actions]
    loss = nn.functional.huber_loss(q_network(batch.inputs)[rows, actions], td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


# The agent, and training


class Agent(Stateful):
    """Everything that acting needs. A checkpoint saves each attribute."""

    def __init__(self, args: Args, envs: Envs, llm: Any = None) -> None:
        self.args = args
        self.envs = envs
        self.llm = llm  # without one, the agent makes do with the answers that it has
        self.has_goals_file = bool(args.goals_file)  # saved, as a resumed run needs no such flag
        self.scores = GoalTable()
        self.encoder = SentenceEncoder(args.encoder, args.cache_dir)
        self.matcher = GoalMatcher(args, self.encoder)
        self.goal_reward = GoalReward(self)
        self.frame_stack = FrameStack(envs.num_envs)
        self.q_network = QNetwork(args.hidden_size, 2 * self.encoder.size, len(envs.action_names)).to(args.device)

    def build_inputs(self, obs: ndarray, info: Info, captions: list, goals: list) -> Inputs:
        """The policy sees the last frames, the caption embedded as one text, and all goals embedded as one text."""
        caption_features = self.encoder.embed_joined(captions, " ") * self.args.caption_input
        goal_features = self.encoder.embed_joined(goals, ", ") * self.args.goal_input
        return Inputs(self.frame_stack.push(obs, info), np.hstack([caption_features, goal_features]))

    def __call__(self, obs: ndarray, info: Info) -> Decision:
        """Steps 1 to 3 of `main`, for evaluation."""
        transition_captions = caption_transitions(info)
        rewards = self.goal_reward.compute_rewards(transition_captions)
        captions = caption_states(info, self.envs.subjects)
        goals = self.goal_reward.filter_goals(suggest_goals(self, captions, info), info)
        goals = info.get("subgoals", goals)  # a downstream task replaces them by its own
        q_values = self.q_network(self.build_inputs(obs, info, captions, goals))
        return Decision(q_values, captions, goals, transition_captions, self.matcher, rewards)


def load_policy(args: Args, checkpoint: dict, num_envs: int, llm: Any = None) -> Agent:
    """The checkpoint's agent, in evaluation environments of its own. Every tool loads an agent through this."""
    envs = make_envs(args, num_envs)
    envs.reset(seed=0)
    return restore_agent(Agent(args, envs, llm), checkpoint)


def main(args: Args) -> dict:
    with Run(args, "crafter", f"paper_{args.goals}") as run:
        if args.goals != "llm":
            require_defaults(args, "llm llm_base_url goals_file", "needs --goals llm")
        envs = make_envs(args, args.num_envs)
        obs, info = envs.reset(seed=run.world_seeds)
        llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device, args.llm_budget)
        agent = Agent(args, envs, llm)
        audit = GoalAudit(agent, PHRASES)  # it only measures
        if args.goals_file:
            require_defaults(args, "llm llm_base_url", "has no effect with --goals-file, which asks no model")
            agent.scores |= run.load_scores(args.goals_file, facts=get_facts(info, envs.subjects))
            audit.check_goals(caption_transitions)

        q_network = agent.q_network
        target_network = copy.deepcopy(q_network)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        replay_buffer = ReplayBuffer(args, agent.frame_stack.frames[:, 0], 2 * agent.encoder.size)
        rng = np.random.default_rng(args.seed)

        # This restores the agent and the other components if the run is resumed, and saves them from now on.
        obs, info = run.start(
            agent,
            target_network=target_network,
            optimizer=optimizer,
            replay_buffer=replay_buffer,
            rng=rng,
            llm=llm,
            audit=audit,
        )

        while run.is_training():
            # 1. Caption the states. 2. Get their goals. 3. Drop the goals that this episode has achieved.
            captions = caption_states(info, envs.subjects)
            goals = agent.goal_reward.filter_goals(suggest_goals(agent, captions, info), info)
            inputs = agent.build_inputs(obs, info, captions, goals)

            epsilon = np.interp(run.global_step, [0, args.exploration_steps], [1, args.end_e])
            with torch.no_grad():
                actions = q_network(inputs).argmax(1).numpy(force=True)
            is_random = rng.random(args.num_envs) < epsilon
            actions[is_random] = rng.choice(len(envs.action_names), is_random.sum())
            obs, env_rewards, terminations, truncations, next_info = envs.step(actions)

            # 4. Caption the transitions, and reward those that match a goal from before the step.
            transition_captions = caption_transitions(next_info["final_info"])  # from before any autoreset
            rewards = agent.goal_reward.compute_rewards(transition_captions)
            replay_buffer.add(inputs.frames[:, -1], inputs.text, actions, rewards, terminations, truncations)

            # 5. Learn with DQN.
            charts: dict = {"charts/epsilon": epsilon}
            if replay_buffer.holds_more_than(args.learning_starts):
                for _ in range(run.count_period_crossings(args.train_frequency)):
                    batch = replay_buffer.sample()
                    charts["losses/td_loss"] = update_q_network(q_network, target_network, optimizer, batch)
                if run.count_period_crossings(args.target_network_frequency):
                    target_network.load_state_dict(q_network.state_dict())

            audit.record(goals, info, transition_captions, rewards)
            info = next_info
            if run.finish_iteration(info, env_rewards, rewards):
                for tag, value in (charts | run.pop_charts()).items():  # every 10,000 steps
                    run.writer.add_scalar(tag, value, run.global_step)

        return run.write_summary(run.evaluate(load_policy, llm=llm) | audit.summarize())


if __name__ == "__main__":
    main(parse_args(Args))
