"""ELLM on Crafter with a learned captioner in place of the simulator's (Du et al., ICML 2023).

    python baselines/ellm_learned_captioner.py --seed 1
    python baselines/ellm_learned_captioner.py --seed 1 --labels 5000
    python baselines/ellm_learned_captioner.py --seed 1 --total-timesteps 1

Frames are collected by random play from scattered starts, and the simulator's captions label them. A small network
learns to read the state's facts from a frame, and the transition from two frames and the action. ELLM then runs as
in ellm_dqn_crafter.py, on what that network reads. The simulator's captions only measure it from then on.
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

from ellm_envs.audit import GoalAudit
from ellm_envs.controls import shuffle_goals
from ellm_envs.crafter.caption_audit import CaptionAudit
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter.scattered_play import FRAMES_PER_WORLD, NAMES_THING, play_scattered
from ellm_envs.crafter_names import ACTION_NAMES, ACTIONS, PHRASES, SUBJECTS, THINGS, VERBS
from ellm_envs.frames import TILE, TILE_PIXELS
from ellm_envs.vector import SimulatorWrapper
from ellm_utils.acceleration import embed_and_pool, to_tensors
from ellm_utils.buffers import RingBuffer
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import require_defaults, require_memory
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
from ellm_utils.goals_file import GoalTable, Scores, parse_list
from ellm_utils.language_model import LanguageModel
from ellm_utils.run import Run, parse_args
from ellm_utils.state import EpisodeState, Stateful, cache_method, restore_agent
from ellm_utils.text_features import TEXT_SIZE, TextProjection


@dataclass
class Args(RunArgs):
    """Pretrain a Crafter agent on goals from a language model and captions that are learned from pixels."""

    # The captioner
    labels: PositiveInt = 50_000  # frames that the simulator captions for it to learn from
    captioner_updates: PositiveInt = 6000  # its updates, each on 64 pairs of frames

    # ELLM
    goals: Literal["llm", "oracle", "novelty"] = "llm"  # who suggests goals; with novelty, every phrase is a goal
    llm: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # a model's name or directory, or its name on the server
    llm_base_url: Operational[str | None] = None  # ask this OpenAI-compatible server, with the key in OPENAI_API_KEY
    llm_budget: Operational[NonNegativeInt] = 2000  # most uncached queries for generated goals; then the run stops
    goals_file: InputFile = None  # read the model's answers from this goals.json, and load no language model
    encoder: NameOrPath[str] = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder
    threshold: Fraction = 0.9  # a transition's caption matches a goal from this cosine on (the paper: 0.99)
    once_per_episode: bool = True  # drop the goals that this episode has achieved
    goal_input: bool = True  # show the policy the goals' embedding
    caption_input: bool = True  # show the policy the caption's embedding

    # Additions to the paper's prompting and reward; 0 switches one off, unless stated
    ask: Literal["score", "generate-per-fact", "generate"] = "score"  # generate is the paper's: a query per caption
    min_score: Fraction = 0.25  # a goal is suggested when its score is at least this
    grounding_threshold: Fraction = 0.7  # a goal also matches its nearest phrase from this cosine on (1: off)
    repeats: NonNegativeInt = 8  # times that a goal is rewarded again in an episode, if it acts on the thing faced
    repeat_reward: Fraction = 0.1  # the reward for a repeat, against 1 for the first time
    rarity: Fraction = 0.5  # a reward is divided by the goal's recent achievement rate, to this power
    idle_cost: Fraction = 0.03  # the cost of an action that is no move and earns nothing

    # Additions to the paper's exploration and learner
    goal_e: Fraction = 0.1  # the probability of trying the action that a goal names
    aim_e: Fraction = 0.5  # the probability of trying a rarely achieved goal while facing the thing that it names
    roam_e: Fraction = 0.02  # the probability of starting to repeat a random move
    rare_share: Fraction = 0.1  # the share of a batch that is drawn from the steps before the highest rewards
    action_gap: Fraction = 0.5  # advantage learning: the share of an action's regret that is taken off its target
    fade_to: Fraction = 0.1  # the learning rate and the exploration rates decay linearly to this share (1: off)
    fade_steps: PositiveInt = 2_600_000  # the steps over which they decay

    # Controls
    shuffle_scores: bool = False  # replace each goal by another, drawn once for the run

    # Environment
    rules: Literal["paper", "stock"] = "paper"  # the ELLM paper's rules, or Crafter's own
    actions: Literal["verb-noun"] = "verb-noun"  # the paper's 139 actions, whose names are the transitions' captions
    obs: Literal["pixels"] = "pixels"  # the 64x64 frame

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
    end_e: Fraction = 0.05  # epsilon after --exploration-steps
    exploration_steps: PositiveInt = 50_000  # the steps over which epsilon decays


def check_args(args: Args) -> None:
    """Refuse flags that would have no effect, but would be recorded as if they had one."""
    if args.goals != "llm" or args.ask == "generate":
        require_defaults(args, "goals_file shuffle_scores", "needs --goals llm and a fixed table of scores")
    if args.goals != "llm" or args.goals_file:
        require_defaults(args, "llm llm_base_url ask", "has no effect with --goals or --goals-file, which ask no model")


def make_envs(args: Args, num_envs: int) -> Envs:
    return CrafterVectorEnv(num_envs, args.rules, args.actions, args.obs, "rgb_array", threads=args.threads)


# Captioning: the simulator reports facts, and these functions turn them into words.

Caption = tuple[str, ...]  # one sentence for each fact that holds
Goals = dict[str, float]  # each goal's text, with the model's score or, after `filter_goals`, with its weight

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

    @cache_method
    def match(self, goal: str, caption: str) -> float:
        """The cosine between the two texts if they match, and otherwise 0."""
        cosine = self.encoder.compute_cosine(goal, caption)
        is_match = cosine >= self.args.threshold or caption == self.ground_goal(goal)
        return cosine * is_match

    @cache_method
    def ground_goal(self, goal: str, phrases: tuple = PHRASES) -> str:
        """Addition, nearest-neighbour grounding: the phrase that means `goal`, as "attack cow" means "kill cow".

        Nouns dominate the cosines, so the cosine between the two verbs counts twice on top. "" if no phrase is near.
        """
        cosine = self.encoder.compute_cosine
        verb = goal.split(" ")[0]
        nearest = max(phrases, key=lambda phrase: cosine(goal, phrase) + 2 * cosine(verb, phrase.split()[0]))
        min_cosine = min(self.args.threshold, self.args.grounding_threshold)
        return nearest if cosine(goal, nearest) >= min_cosine else ""


# The learned captioner

FACT_COUNTS = [len(names) for names in SUBJECTS.values()]  # things seen, things faced, items, feelings
VIEW_CELLS = 9 * 7
INVENTORY_CELLS = 9 * 2
PLAYER_CELL = VIEW_CELLS // 2
ADJACENT_CELLS = PLAYER_CELL + np.array([-1, 1, -9, 9])
ACTION_VERBS = [name.split()[0] for name in ACTIONS["verb-noun"]]


class FrameFeatures(NamedTuple):
    logits: Tensor  # of each fact
    player: Tensor  # the features of the player's cell
    inventory: Tensor  # the pixels of the inventory's cells


class Captioner(nn.Module):
    """Reads the facts from a frame, and whether an action earns a caption from the frames before and after it."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Sequential(
            nn.Linear(TILE**2, 64),
            nn.ReLU(),
            nn.Linear(64, 32),
            nn.ReLU(),
        )
        self.thing = nn.Linear(32, len(THINGS))
        self.facing = nn.Linear(32, len(ADJACENT_CELLS))
        self.inventory = nn.Linear(INVENTORY_CELLS * 32, sum(FACT_COUNTS[2:]))

        # An action is known by its verb, by the thing that it names, and by a learned vector.
        verbs = "sleep", *VERBS
        self.verbs = nn.Buffer(Tensor(np.equal.outer(ACTION_VERBS, verbs)))
        self.nouns = nn.Buffer(Tensor(NAMES_THING))
        self.action = nn.Parameter(torch.zeros(len(ACTION_VERBS), 64))
        frame_size = sum(FACT_COUNTS[1:]) + 32 + 1
        self.change = nn.Linear(len(verbs) + INVENTORY_CELLS + 2 * frame_size, 64)
        self.transition_head = nn.Sequential(
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def read_states(self, tiles: ndarray) -> FrameFeatures:
        """A thing is seen if any cell shows it, and faced if the cell that the player is turned to does."""
        pixels = torch.tensor(tiles) / 40 - 2
        cells = self.cell(pixels)
        player = cells[:, PLAYER_CELL]
        things = self.thing(cells[:, :VIEW_CELLS])  # (batch, cells, things)
        directions = self.facing(player).softmax(1)
        faced = torch.einsum("bc,bct->bt", directions, things[:, ADJACENT_CELLS])
        items_and_feelings = self.inventory(cells[:, VIEW_CELLS:].flatten(1))
        logits = torch.hstack([things.amax(1), faced, items_and_feelings])
        return FrameFeatures(logits, player, pixels[:, VIEW_CELLS:])

    def read_transitions(self, before: FrameFeatures, actions: Any, after: FrameFeatures) -> Tensor:
        """The logit of a caption, from the verb, whether the noun is faced, and which inventory cells changed."""
        is_cell_changed = (before.inventory != after.inventory).any(2)
        features = [self.verbs[actions], is_cell_changed]
        for frame in before, after:
            facts = frame.logits.detach().sigmoid()[:, len(THINGS) :]  # from the things faced on
            faces_noun = facts[:, : len(THINGS)] * self.nouns[actions]
            features += [facts, frame.player, faces_noun.sum(1, keepdim=True)]
        hidden = self.change(torch.hstack(features)) + self.action[actions]
        return self.transition_head(hidden)[:, 0]


class LearnedCaptions(SimulatorWrapper):
    """Replaces the facts in `info` by those read from the frames. The simulator's go under "truth", for measuring."""

    def __init__(self, env: Envs, captioner: Captioner) -> None:
        super().__init__(env)
        self.captioner = captioner

    @torch.no_grad()
    def read_frames(self, obs: ndarray, true_info: Info, actions: Any = None) -> Info:
        """With `actions`, also read the transitions from the previous frames."""
        features = self.captioner.read_states(PixelEncoder.preprocess(obs))
        logits = dict(zip(SUBJECTS, features.logits.split(FACT_COUNTS, 1)))
        info: Info = {kind: logits[kind].numpy() > 0 for kind in logits}
        info["target"] &= (logits["target"] == logits["target"].amax(1, keepdim=True)).numpy()  # at most one thing

        is_captioned = is_aimed = np.zeros(len(obs), bool)
        if actions is not None:
            is_captioned = self.captioner.read_transitions(self.features, actions, features).numpy() > 0
            is_aimed = (self.targets & NAMES_THING[actions]).any(1)
        self.features: FrameFeatures = features
        self.targets: ndarray = info["target"]

        # With `has_rule` set, `took_effect` alone decides on a caption.
        has_rule = np.ones_like(is_aimed)
        info["action"] = dict(true_info["action"], took_effect=is_captioned, aimed=is_aimed, has_rule=has_rule)
        info["truth"] = true_info["truth"] | {kind: true_info[kind] for kind in info}
        return dict(info, step=true_info["step"])

    def get_observation(self) -> tuple:
        obs, true_info = self.env.get_observation()  # type: ignore[attr-defined]
        return obs, self.read_frames(obs, true_info)

    def reset(self, **options: Any) -> tuple:
        self.env.reset(**options)
        return self.get_observation()

    def step(self, actions: ndarray) -> tuple:
        obs, *outcome, true_info = self.env.step(actions)
        dones = true_info["_final_info"]
        final_info = self.read_frames(true_info["final_obs"], true_info["final_info"], actions)
        info = self.read_frames(obs, true_info) if dones.any() else dict(final_info)
        action = final_info["action"]
        info["action"] = dict(action, took_effect=action["took_effect"] & ~dones)
        return obs, *outcome, dict(info, final_obs=true_info["final_obs"], final_info=final_info, _final_info=dones)


def train_captioner(args: Args, captioner: Captioner) -> None:
    require_memory(3 * args.labels * TILE_PIXELS.size, "--labels")
    envs = make_envs(args, -(-args.labels // FRAMES_PER_WORLD))
    steps = []
    for obs, info in play_scattered(envs, args.seed):
        facts = np.hstack([info[kind] for kind in SUBJECTS])
        is_captioned = np.array(caption_transitions(info), bool)
        steps.append((PixelEncoder.preprocess(obs), info["action"]["name"], facts, is_captioned))
    frames, actions, facts, is_captioned = (np.concatenate(column)[: args.labels] for column in zip(*steps))

    outcomes = 2 * actions + is_captioned
    weights = Tensor(np.bincount(outcomes)[outcomes] ** -0.5)  # rare outcomes are drawn more often
    batches = weights.multinomial(64 * args.captioner_updates, replacement=True).view(-1, 64)
    optimizer = Adam(captioner.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, max(len(batches) + 1, 20), pct_start=0.1)
    compute_loss = nn.BCEWithLogitsLoss()
    for rows in batches.numpy():
        with torch.no_grad():
            before = captioner.read_states(frames[rows - envs.num_envs])
        after = captioner.read_states(frames[rows])
        caption_logits = captioner.read_transitions(before, actions[rows], after)
        loss = 5 * compute_loss(after.logits, Tensor(facts[rows]))
        loss += compute_loss(caption_logits, Tensor(is_captioned[rows]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def audit_scattered_play(args: Args, captioner: Captioner) -> CaptionAudit:
    envs = LearnedCaptions(make_envs(args, args.eval_episodes), captioner)
    audit = CaptionAudit(caption_states, caption_transitions)
    for _, info in play_scattered(envs, args.seed, evaluation=True):
        audit.compare("scattered", info)
    return audit


# Prompting. The examples use nouns from outside the game, so that they give away no answer.
# Several functions from here on take the `Agent`, which is defined near the end and holds the parts that they share.

CHAT_PROMPT = """You advise a player of a survival game like Minecraft. List a few things to do next, one per line. \
Each is a verb (mine, eat, attack, chop, drink, place, make, sleep) and a noun."""
CHAT_EXAMPLES = {
    "You see bamboo. You see chicken. You see wolf. You face bamboo.": "- chop bamboo\n- eat chicken\n- attack wolf",
    "You see gold. You see milk. You have copper. You have torch.": (
        "- mine gold\n- drink milk\n- make copper axe\n- place torch"
    ),
}


def generate_goals(llm: LanguageModel, situations: list) -> Scores:
    """Open-ended asking, as in the paper: the model reads each situation and writes a list of goals."""
    replies = llm.chat_few_shot(CHAT_PROMPT, CHAT_EXAMPLES, situations)
    return {text: dict.fromkeys(parse_list(replies[text]), 1.0) for text in situations}


def suggest_goals(agent: "Agent", captions: list[Caption], info: Info) -> list[Goals]:
    """The goals of each state. `agent.scores` holds the model's answers, for whole captions or for single facts."""
    args = agent.args
    if args.goals == "oracle":  # the only use of the game's ground truth
        masks = info["truth"]["feasible"]
        return [dict.fromkeys(itertools.compress(PHRASES, mask), 1.0) for mask in masks]
    if args.goals == "novelty":
        return [dict.fromkeys(PHRASES, 1.0)] * len(captions)
    if args.ask == "generate" and agent.llm:
        agent.scores |= generate_goals(agent.llm, agent.scores.list_missing(captions))
    return [agent.scores.look_up(caption, args.min_score) for caption in captions]


# Small models write goals badly and score them well, so by default the model scores PHRASES, the verb-noun pairs.
# It is asked once for each fact, and not for each caption, so 34 queries serve a run of any length.

VERB_PROMPT = """Things to do in a survival game like Minecraft:
- attack wolf
- mine gold
- make copper axe
- eat chicken
- place torch
- chop bamboo
- drink milk
- place chest
- make leather helmet
-"""
FACT_PROMPT = """Minecraft tips. What you see, you can gather or fight. \
What you have, you can craft into tools and workstations, or build with.

You see wolf. Go and attack wolf
You have wool. Use it to make bed
You see gold. Go and mine gold
You have clay. Use it to place kiln
You see bamboo. Go and chop bamboo
You have string. Use it to make loom
You feel cold. Go and drink tea
You have copper. Use it to make copper axe
You see chicken. Go and eat chicken
You have blaze rod. Use it to make brewing stand
You see anvil. Go and make gold helmet
You have brick. Use it to place brick
"""
LEAD_INS = {"visible": "Go and", "carried": "Use it to", "feelings": "Go and"}
YES_NO_QUESTION = '{}\n\nIs "{}" a sensible way to complete the last line? Answer yes or no.'  # for servers


def compute_verb_share(phrase: str, likelihoods: Goals) -> float:
    """The probability of the phrase's verb, given its noun. "sleep" has no noun, and competes with every phrase."""
    noun = phrase.partition(" ")[2]
    return likelihoods[phrase] / sum(likelihoods[other] for other in likelihoods if other.endswith(noun))


def ask_verb_priors(llm: LanguageModel) -> Goals:
    """Without any context, how well each phrase's verb suits its noun: high for "chop tree", low for "eat tree"."""
    (likelihoods,) = llm.compute_likelihoods([VERB_PROMPT], PHRASES, YES_NO_QUESTION, end="\n")
    if llm.base_url:  # a server gives the probability of yes, which is a prior already
        return llm.require_decisive(likelihoods)
    return {phrase: compute_verb_share(phrase, likelihoods) if " " in phrase else 1 for phrase in PHRASES}


def score_per_fact(llm: LanguageModel, prompts: dict, candidates: list) -> list[Goals]:
    """Closed-form asking: after each fact's prompt, the likelihood of each candidate phrase."""
    return llm.compute_likelihoods(prompts.values(), candidates, YES_NO_QUESTION)


def generate_per_fact(llm: LanguageModel, prompts: dict, candidates: list) -> list[Goals]:
    """Open-ended asking: after each fact's prompt, every likely line that the model would write, as free text."""
    if llm.base_url:
        return [*generate_goals(llm, [*prompts]).values()]
    return llm.complete_lines(prompts.values(), min_probability=0.003)


def compute_phrase_probabilities(matcher: GoalMatcher, answer: Goals, candidates: list) -> Goals:
    """A distribution over the candidates. Each goal of `answer` adds its likelihood to the phrase that it means."""
    sums = dict.fromkeys(candidates, 1e-30)  # the two tiny terms keep later divisions defined if nothing matches
    for goal, likelihood in answer.items():
        phrase = matcher.ground_goal(goal)
        if phrase in sums:
            sums[phrase] += likelihood
    total = sum(sums.values()) + 1e-20
    return {phrase: sums[phrase] / total for phrase in sums}


def ask_per_fact(agent: "Agent") -> Scores:
    """Addition, calibrated scoring: the goals of each fact, with a score from 0 to 1.

    A goal scores high if its verb suits its noun, and if the fact makes it likely. A model favours common phrases in
    any context, so the probability is divided by a reference: the phrase's highest probability after any of the
    simulator's own facts. That list is fixed, so a fact's goals do not change when other facts are added.
    """
    verb_priors = ask_verb_priors(agent.llm)
    candidates = [phrase for phrase in PHRASES if verb_priors[phrase] >= agent.args.min_score]  # it bounds the score
    reference_facts = [TEMPLATES[kind].format(name) for kind in LEAD_INS for name in SUBJECTS.get(kind, ())]

    # Ask about each fact that starts like one of the kinds in LEAD_INS.
    prompts = {
        fact: f"{FACT_PROMPT}{fact} {LEAD_INS[kind]}"
        for kind in LEAD_INS
        for fact in reference_facts + agent.facts
        if fact.startswith(TEMPLATES[kind].removesuffix("{}."))
    }
    ask = score_per_fact if agent.args.ask == "score" else generate_per_fact
    answers = dict(zip(prompts, ask(agent.llm, prompts, candidates)))
    probabilities = {fact: compute_phrase_probabilities(agent.matcher, answers[fact], candidates) for fact in answers}

    scores: Scores = {fact: {} for fact in agent.facts if fact in answers}
    for fact in scores:
        for goal in answers[fact]:
            phrase = agent.matcher.ground_goal(goal)
            if phrase in candidates:
                verb_fit = verb_priors[phrase] * compute_verb_share(phrase, probabilities[fact]) ** 0.5
                reference = max(probabilities[other][phrase] for other in reference_facts)
                context_fit = min(probabilities[fact][phrase] / reference, 1)
                scores[fact][goal] = round(verb_fit * context_fit, 2)
    return scores


# Reward


class GoalReward(EpisodeState):
    """ELLM's reward: the highest cosine between a transition's caption and the goals that are not yet achieved."""

    def __init__(self, agent: "Agent") -> None:
        self.args = agent.args
        self.matcher = agent.matcher
        self.rates = agent.achievement_rates
        self.counts: list = [{} for _ in range(agent.envs.num_envs)]  # how often this episode has achieved each goal

    def filter_goals(self, goals: list[Goals]) -> list[Goals]:
        """The goals that can still be rewarded in this episode, each with its weight."""
        for goal in set().union(*goals):  # a goal that is new to the run starts without a bonus for rarity
            self.rates.setdefault(goal, 1.0)
        return [
            {goal: weight for goal in env_goals if (weight := self.get_weight(counts.get(goal, 0)))}
            for env_goals, counts in zip(goals, self.counts)
        ]

    @cache_method
    def get_weight(self, count: float) -> float:
        """The once-per-episode filter. Without it, the agent would repeat a few easy goals for ever.

        Addition, repeat rewards: in the paper a repeat has weight 0, which leaves no reason to fetch a second log.
        """
        if count == 0 or not self.args.once_per_episode:
            return 1
        return self.args.repeat_reward if count <= self.args.repeats else 0

    def compute_rewards(self, goals: list[Goals], transition_captions: list) -> ndarray:
        rewards = np.zeros(len(goals))
        for index in np.flatnonzero(transition_captions):
            for goal, weight in goals[index].items():
                if similarity := self.matcher.match(goal, transition_captions[index]):
                    reward = similarity * weight * self.compute_rarity(goal)
                    rewards[index] = max(rewards[index], reward)
        return rewards

    def mark_achieved(self, transition_captions: list, info: Info) -> None:
        """Count the goals that each caption matches.

        Only actions on the thing faced may repeat, as repeated making and placing would waste the inventory.
        """
        for index in np.flatnonzero(transition_captions):
            counts = self.counts[index]
            increment = 1 if info["action"]["aimed"][index] else np.inf  # infinity uses up every repeat
            for goal in self.rates:  # every goal so far, even if it is not suggested in this state
                if self.matcher.match(goal, transition_captions[index]):
                    counts[goal] = counts.get(goal, 0) + increment

    def compute_rarity(self, goal: str) -> float:
        """Addition, a count-based bonus: a goal that few episodes achieve is worth up to 4.5 times as much."""
        return (0.05 + 0.95 * self.rates[goal]) ** -self.args.rarity

    def end_episodes(self, dones: ndarray) -> None:
        for index in np.flatnonzero(dones):
            for goal, rate in self.rates.items():
                was_achieved = goal in self.counts[index]
                self.rates[goal] += 0.01 * (was_achieved - rate)  # a moving average
            self.counts[index] = {}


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


def try_goal(agent: "Agent", actions: ndarray, index: int, goal: str) -> None:
    """Select the action whose name means `goal`, if there is one. No rule of the game is consulted."""
    names = agent.envs.action_names
    if name := agent.matcher.ground_goal(goal, names):
        actions[index] = names.index(name)


def sample_goal_actions(agent: "Agent", actions: ndarray, goals: list[Goals], probability: float) -> None:
    """Addition, goal-directed exploration: one action in 139 is seldom drawn in a state where it works.

    A goal is drawn in proportion to its reward.
    """
    for index in select_envs(agent, probability):
        if goals[index]:
            rewards = [weight * agent.goal_reward.compute_rarity(goal) for goal, weight in goals[index].items()]
            choice = agent.rng.multinomial(1, np.divide(rewards, sum(rewards))).argmax()
            try_goal(agent, actions, index, [*goals[index]][choice])


def sample_aimed_actions(agent: "Agent", actions: ndarray, goals: list[Goals], info: Info) -> None:
    """Addition, goal-directed exploration: try a goal while facing the thing it names, the more the rarer it is."""
    for index in select_envs(agent, agent.args.aim_e):
        faced = tuple(itertools.compress(agent.envs.subjects["target"], info["target"][index]))
        for goal, weight in goals[index].items():
            if goal.endswith(faced):
                reward = weight * agent.goal_reward.compute_rarity(goal)
                if agent.rng.random() < reward * (1 - agent.achievement_rates[goal]):
                    try_goal(agent, actions, index, goal)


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
        self.captioner = envs.captioner
        self.rng = np.random.default_rng(args.seed)
        self.llm = llm  # without one, the agent makes do with the answers that it has
        self.scores = GoalTable()
        self.achievement_rates: Goals = {}  # for each goal so far, the share of recent episodes that achieved it

        encoder = SentenceEncoder(args.encoder, args.cache_dir)
        self.facts = [*get_facts(envs.get_observation()[1], envs.subjects)]
        self.caption_encoder = TextProjection(encoder, self.facts)
        self.phrase_encoder = TextProjection(encoder, PHRASES)
        self.matcher = GoalMatcher(args, encoder)
        self.goal_reward = GoalReward(self)
        self.target_network = QNetwork(args, envs, 2 * TEXT_SIZE).to(args.device)

    @cache_method
    def match_phrases(self, goal: str, weight: float) -> ndarray:
        """The goal's match with each of PHRASES, times its weight."""
        return weight * np.array([self.matcher.match(goal, phrase) for phrase in PHRASES], np.float32)

    @cache_method
    def weight_phrases(self, *goals: tuple) -> ndarray:
        """Each phrase's highest weighted match to one of the (text, weight) `goals`, so paraphrases count once."""
        matches = [self.match_phrases(*goal) for goal in goals]
        return functools.reduce(np.maximum, matches, np.zeros(len(PHRASES), np.float32))

    def build_inputs(self, obs: ndarray, captions: list[Caption], goals: list[Goals]) -> Inputs:
        """The policy sees the observation, and the summed embeddings of the caption's sentences and of the goals."""
        caption_features = self.caption_encoder.encode_sums(captions)
        weights = [self.weight_phrases(*env_goals.items()) for env_goals in goals]  # (num_envs, phrases)
        goal_features = self.phrase_encoder.encode_weighted(weights)
        text = np.hstack([caption_features * self.args.caption_input, goal_features * self.args.goal_input])
        return Inputs(self.target_network.preprocess(obs), text.astype(np.float16))

    def __call__(self, obs: ndarray, info: Info) -> Decision:
        """Steps 1 to 3 of `main`, for evaluation."""
        transition_captions = caption_transitions(info)
        self.goal_reward.mark_achieved(transition_captions, info)
        self.goal_reward.end_episodes(info["step"] == 0)
        captions = caption_states(info, self.envs.subjects)
        goals = info.get("subgoals")  # a downstream task brings its own
        if goals is None:
            goals = self.goal_reward.filter_goals(suggest_goals(self, captions, info))
        inputs = self.build_inputs(obs, captions, goals)
        return Decision(
            self.target_network(inputs),
            captions,
            goals,
            transition_captions,
            self.matcher,
            self.goal_reward.compute_rewards,
            inputs,
        )


def load_policy(args: Args, checkpoint: dict, num_envs: int, llm: Any = None) -> Agent:
    """The checkpoint's agent, in evaluation environments of its own. Every tool loads an agent through this."""
    envs = LearnedCaptions(make_envs(args, num_envs), Captioner())
    envs.reset(seed=0)
    return restore_agent(Agent(args, envs, llm), checkpoint)


def main(args: Args) -> dict:
    with Run(args, "crafter", f"captioner_{args.goals}") as run:
        if not args.resume:
            check_args(args)
        envs = LearnedCaptions(make_envs(args, args.num_envs), Captioner())
        obs, info = envs.reset(seed=run.world_seeds)
        llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device, args.llm_budget)
        agent = Agent(args, envs, llm)
        goal_reward = agent.goal_reward
        target_network = agent.target_network
        q_network = copy.deepcopy(target_network)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        replay_buffer = ReplayBuffer(args, q_network.preprocess(obs), 2 * TEXT_SIZE)
        plans: dict = {}  # of `sample_repeated_moves`
        audit = GoalAudit(agent, PHRASES)  # it only measures

        if args.goals == "llm":
            if args.ask != "generate":
                agent.scores |= run.load_scores(args.goals_file, ask_per_fact, agent, agent.facts)
            if args.shuffle_scores:
                shuffle_goals(agent.scores, PHRASES, args.seed)
            if not args.resume:
                audit.check_goals(caption_transitions)
        if not args.resume:
            train_captioner(args, agent.captioner)

        # This restores the agent and the other components if the run is resumed, and saves them from now on.
        obs, info = run.start(
            agent,
            q_network=q_network,
            optimizer=optimizer,
            replay_buffer=replay_buffer,
            plans=plans,
            llm=llm,
            audit=audit,
        )

        while run.is_training():
            # 1. Caption the states. 2. Get their goals. 3. Drop the goals that this episode has achieved.
            captions = caption_states(info, envs.subjects)
            goals = goal_reward.filter_goals(suggest_goals(agent, captions, info))
            inputs = agent.build_inputs(obs, captions, goals)

            epsilon, decay = compute_schedules(args, run.global_step)
            with torch.no_grad():
                actions = q_network(inputs).argmax(1).numpy(force=True)
            sample_random_actions(agent, actions, epsilon)
            sample_repeated_moves(agent, actions, plans, decay * args.roam_e)
            sample_goal_actions(agent, actions, goals, decay * args.goal_e)
            sample_aimed_actions(agent, actions, goals, info)
            obs, env_rewards, terminations, truncations, next_info = envs.step(actions)

            # 4. Caption the transitions, and reward those that match a goal from before the step.
            final_info = next_info["final_info"]  # from before any autoreset
            transition_captions = caption_transitions(final_info)
            rewards = goal_reward.compute_rewards(goals, transition_captions)
            idle_costs = compute_idle_costs(agent, actions, rewards > 0)
            total_rewards = rewards - idle_costs
            goal_reward.mark_achieved(transition_captions, final_info)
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

            audit.record(goals, info, transition_captions, rewards)
            info = next_info
            if run.finish_iteration(info, env_rewards, total_rewards, goal_reward=rewards, idle_cost=idle_costs):
                for tag, value in (charts | run.pop_charts()).items():  # every 10,000 steps
                    run.writer.add_scalar(tag, value, run.global_step)
                run.log_sample(captions, goals, transition_captions, rewards)

        run.finish_training()
        caption_audit = audit_scattered_play(args, agent.captioner)
        results = run.evaluate(load_policy, audit.observe_evaluation, caption_audit.observe_evaluation, llm=llm)
        results["captioner"] = caption_audit.report(run.directory / "confusion.png")
        return run.write_summary(results | audit.summarize())


if __name__ == "__main__":
    main(parse_args(Args))
