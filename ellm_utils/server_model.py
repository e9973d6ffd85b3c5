"""Calling a language model on an OpenAI-compatible server."""

import math
import os
import time
from collections import defaultdict
from typing import Any

import openai

MAX_REPLY_TOKENS = 1024  # leaves room for a reasoning block
RATE_LIMIT_DELAYS = (1, 2, 4, 8, 16, 24)  # seconds, after the client's own retries
OPTIONAL_PARAMETERS = {"max_tokens", "max_completion_tokens", "temperature"}  # reasoning models reject some
MIN_PROBABILITY = 1e-9  # keeps the log-odds finite


class ServerModel:
    """Every failure is a ConnectionError that leaves out the server's message, which may quote the key."""

    def __init__(self, name: str, base_url: str) -> None:
        self.name = name
        self.description = f"{name} at {base_url}"
        self.client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY") or "none")
        self.rejected_parameters: set[str] = set()
        self.top_logprobs = 20  # OpenAI's maximum, or else the last value that this server accepted

    def request(self, token_limit: int, **options: Any) -> tuple[str, Any]:
        """The reply's text and its choice. A rejected parameter is replaced, omitted or halved, and then retried."""
        delays = list(RATE_LIMIT_DELAYS)
        while True:
            limit_name = "max_completion_tokens" if "max_tokens" in self.rejected_parameters else "max_tokens"
            parameters = {limit_name: token_limit, "temperature": 0, **options}
            parameters = {name: value for name, value in parameters.items() if name not in self.rejected_parameters}
            try:
                choice = self.client.chat.completions.create(model=self.name, **parameters).choices[0]
                content: Any = getattr(choice.message, "content", None) or ""
                if not isinstance(content, str):
                    content = "".join(part["text"] for part in content if part["type"] == "text")
            except Exception as error:  # a malformed reply raises built-in errors
                status = getattr(error, "status_code", "")
                # `str(error)` omits most of the body. A server may call either token limit max_tokens.
                body = str(getattr(error, "body", "")).replace("max_tokens", limit_name)
                is_rejection = status in (400, 422)
                named = [name for name in parameters if is_rejection and name in body]
                if rejected := OPTIONAL_PARAMETERS.intersection(named):
                    self.rejected_parameters |= rejected
                elif is_rejection and options.get("top_logprobs", 1) > 1:  # not every server names this parameter
                    options["top_logprobs"] //= 2
                elif status == 429 and delays:
                    time.sleep(delays.pop(0))
                else:
                    cause = f"{type(error).__name__} {status} {' '.join(named)}".strip()
                    raise ConnectionError(f"no answer from {self.description} ({cause})") from None
            else:
                self.top_logprobs = options.get("top_logprobs", self.top_logprobs)
                return content, choice

    def chat(self, messages: list[dict[str, str]], max_tokens: int) -> tuple[str, str]:
        """The greedy reply, and why it ended. One that `max_tokens` cuts before a list starts may be reasoning.

        Only the prompt's own list marker counts, as reasoning often starts with a numbered list.
        """
        for token_limit in (max_tokens, MAX_REPLY_TOKENS):
            reply, choice = self.request(token_limit, messages=messages)
            if choice.finish_reason != "length" or reply.lstrip().startswith("- "):
                break
        return reply, choice.finish_reason

    def score_yes(self, question: str) -> float:
        """The log-odds of yes against no as the reply's first token, summed over the spellings of each word."""
        messages = [{"role": "user", "content": question}]
        _, choice = self.request(1, messages=messages, logprobs=True, top_logprobs=self.top_logprobs)
        probabilities: dict = defaultdict(float)  # by word
        try:
            generated = choice.logprobs.content[0]
            entries = generated.top_logprobs or []
            if all(entry.token != generated.token for entry in entries):  # some servers list only the alternatives
                entries.append(generated)
            for entry in entries:
                probabilities[entry.token.strip().lower()] += math.exp(entry.logprob)
        except (AttributeError, LookupError, TypeError):
            message = f"{self.description} gives no log-probabilities; use a server that does, such as llama.cpp's"
            raise ConnectionError(message) from None

        first_word = max(probabilities, key=probabilities.__getitem__)
        if first_word not in ("yes", "no"):
            raise ConnectionError(f"{self.description} began its reply with {first_word!r}; expected yes or no")

        # An unlisted word is at most as likely as any listed word, and as all unlisted tokens together.
        unlisted = min(*probabilities.values(), 1 - sum(probabilities.values()))
        yes, no = (max(probabilities.get(word, unlisted), MIN_PROBABILITY) for word in ("yes", "no"))
        return math.log(yes / no)
