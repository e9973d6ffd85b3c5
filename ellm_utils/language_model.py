"""A language model behind the answer cache, run locally or on a server."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ellm_utils.cache import AnswerCache, list_model_files
from ellm_utils.cli import fail, require

Messages = list[dict[str, str]]
ALL_THREADS = torch.get_num_threads()  # before a script limits the learner's
CONCURRENT_REQUESTS = 8
POLL_SECONDS = 0.2


def remove_reasoning(reply: str) -> str:
    return re.sub(r"<think>.*", "", reply.rpartition("</think>")[2], flags=re.DOTALL).strip()


class LanguageModel:
    """The model is loaded, and its libraries are imported, only when an answer is missing from the cache."""

    is_waiting = False  # whether the main thread waits for an answer, in which case a signal may interrupt it

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        cache_dir: str | None = None,
        device: str = "cpu",
        chat_budget: float = math.inf,
    ) -> None:
        """`chat` raises ConnectionError when a query would take `query_count` beyond `chat_budget`."""
        message = "--llm-base-url is saved with the run, so it may not hold a login or query; use OPENAI_API_KEY"
        require(not set(base_url or "") & set("@?"), message)
        self.name, self.base_url, self.device, self.chat_budget = name, base_url, device, chat_budget
        self.cache = AnswerCache(cache_dir)
        self.query_count = 0
        self.hit_count = 0

    def __getstate__(self) -> dict:
        """A copy, as in another process, loads the model again if it needs it."""
        return {name: value for name, value in vars(self).items() if name != "backend"}

    def state_dict(self) -> dict:
        return {"query_count": self.query_count}

    def load_state_dict(self, state: dict) -> None:
        self.query_count = state["query_count"]

    @functools.cached_property
    def version(self) -> Any:
        """A local model's files, or a hub model's commit unless it is the first that this cache has seen."""
        if self.base_url or Path(self.name).exists():
            return list_model_files(self.name)
        import huggingface_hub

        try:
            commit = Path(huggingface_hub.hf_hub_download(self.name, "config.json")).parent.name
        except Exception as error:  # the hub's client has error classes of its own
            fail(f"cannot load --llm {self.name}", error)
        return [] if self.cache.put(["first commit", self.name], commit) == commit else commit

    @functools.cached_property
    def backend(self) -> Any:
        if self.base_url:
            from ellm_utils.server_model import ServerModel

            return ServerModel(self.name, self.base_url)
        from ellm_utils.local_model import LocalModel

        return LocalModel(self.name, self.device)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Runs that start together wait here for the first one's answers. The model is released on exit."""
        with self.cache.lock:
            yield
            vars(self).pop("backend", None)

    def get_key(self, question: list) -> list:
        return [self.name, self.version, [self.base_url, *question]]

    def get_cached_answer(self, question: list) -> Any:
        """The cached answer, or None. A reply without text is unusable, and is evicted so that it can be replaced."""
        key = self.get_key(question)
        answer = self.cache.get(key)
        if isinstance(answer, str) and not remove_reasoning(answer):
            self.cache.delete(key)
            return None
        return answer

    def answer(self, questions: Sequence[list], ask: Callable[[list], Iterable], budget: float = math.inf) -> list[Any]:
        """Cached answers, after passing the missing questions to `ask`. Each answer is stored as it arrives."""
        missing = [question for question in questions if self.get_cached_answer(question) is None]
        self.hit_count += len(questions) - len(missing)
        affordable = missing[: int(min(max(budget - self.query_count, 0), len(missing)))]
        threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
        try:
            LanguageModel.is_waiting = True
            torch.set_num_threads(ALL_THREADS)
            torch.set_float32_matmul_precision("highest")
            answers = ask(affordable) if affordable else []
            progress = tqdm(affordable, "asking the model", delay=5, leave=False)
            for question, answer in zip(progress, answers, strict=True):
                self.cache.put(self.get_key(question), answer)
                self.query_count += 1
        finally:
            LanguageModel.is_waiting = False
            torch.set_num_threads(threads)
            torch.set_float32_matmul_precision(precision)
        if len(affordable) < len(missing):
            raise ConnectionError(f"the budget of {budget} queries is spent; raise --llm-budget")
        return list(map(self.get_cached_answer, questions))

    def ask_each(self, ask: Callable[..., Any], questions: list) -> Iterator[Any]:
        """Ask a server several questions at a time, or a local model one by one."""
        self.backend  # noqa: B018 (created once, before any thread needs it)
        if self.base_url:
            # Unlike ThreadPoolExecutor, this pool has daemon threads, so an interrupt never waits for a request.
            with ThreadPool(CONCURRENT_REQUESTS) as pool:
                for result in [pool.apply_async(ask, question) for question in questions]:
                    while not result.ready():
                        result.wait(POLL_SECONDS)  # on Windows, Ctrl-C does not interrupt a wait
                    yield result.get()
        else:
            yield from itertools.starmap(ask, questions)

    def score_continuations(self, prompt: str, continuations: Sequence[str]) -> list[float]:
        """The log-probability of each continuation, as in a plain forward pass over `prompt + continuation`."""
        return self.score_batch([prompt], continuations)[0]

    def score_batch(self, prompts: Sequence[str], continuations: Sequence[str]) -> list[list[float]]:
        """`score_continuations` for several prompts, whose common prefix is read only once per forward pass."""
        require(not self.base_url, "a server cannot score continuations; it can only chat and answer yes or no")
        return self.answer(
            [["continuations", prompt, list(continuations)] for prompt in prompts],
            lambda missing: self.backend.score_continuations([question[1:] for question in missing]),
        )

    def compute_likelihoods(
        self, prompts: Iterable[str], phrases: Sequence[str], question: str, end: str = ""
    ) -> list[dict[str, float]]:
        """For each prompt, the probability that each phrase, followed by `end`, completes it.

        A server cannot score given text, so it gives the probability of yes to `question.format(prompt, phrase)`.
        """
        if self.base_url:
            log_odds = self.score_yes([question.format(prompt, phrase) for prompt in prompts for phrase in phrases])
            table = 1 / (1 + np.exp(-np.reshape(log_odds, (-1, len(phrases) or 1))))
        else:
            table = np.exp(self.score_batch(list(prompts), [f" {phrase}{end}" for phrase in phrases]))
        return [dict(zip(phrases, row, strict=True)) for row in table.tolist()]

    def require_decisive(self, probabilities: dict[str, float]) -> dict[str, float]:
        """Return a server's probabilities of yes. Exit if all are near 0.5, which further questions would not mend."""
        is_decisive = any(abs(probability - 0.5) > 0.25 for probability in probabilities.values())
        require(is_decisive, f"--llm {self.name} cannot judge goals: it says yes to every phrase with about 0.5")
        return probabilities

    def complete_lines(self, prompts: Iterable[str], min_probability: float) -> list[dict[str, float]]:
        """Every end of each prompt's last line that a local model gives at least `min_probability`."""
        return self.answer(
            [["lines", prompt, min_probability] for prompt in prompts],
            lambda missing: self.backend.complete_lines([question[1] for question in missing], min_probability),
        )

    def score_yes(self, questions: Sequence[str]) -> list[float]:
        """The log-odds of yes against no as the first word of a server's reply to each question."""
        ask = functools.partial(self.ask_each, lambda _, question: self.backend.score_yes(question))
        return self.answer([["yes or no", question] for question in questions], ask)

    def chat(self, conversations: Sequence[Messages], max_tokens: int) -> list[str]:
        """The greedy reply to each conversation, without its reasoning. An empty reply is an error."""

        def ask(messages: Messages, *_: Any) -> str:
            reply, finish_reason = self.backend.chat(messages, max_tokens)
            is_filtered = finish_reason == "content_filter"
            text = remove_reasoning(reply.rpartition("\n")[0] if is_filtered else reply)  # drop the filtered line
            if not text:
                raise ConnectionError(f"{self.name} gave no answer: {reply[:100]!r}, finish_reason {finish_reason!r}")
            return text.rsplit("\n", 1)[0] if finish_reason == "length" else text  # drop an unfinished line

        questions = [[messages, max_tokens] for messages in conversations]
        replies = self.answer(questions, functools.partial(self.ask_each, ask), self.chat_budget)
        return [remove_reasoning(reply) for reply in replies]

    def chat_few_shot(
        self, instruction: str, examples: dict[str, str], questions: Iterable[str], suffix: str = ""
    ) -> dict[str, str]:
        """A short reply to each distinct question, after the `instruction` and the `examples` with their replies.

        `suffix` is appended to each question, in the examples too.
        """
        messages = [{"role": "system", "content": instruction}]
        for question, reply in examples.items():
            messages += [{"role": "user", "content": question + suffix}, {"role": "assistant", "content": reply}]
        conversations = {text: [*messages, {"role": "user", "content": text + suffix}] for text in questions}
        return dict(zip(conversations, self.chat([*conversations.values()], max_tokens=48), strict=True))
