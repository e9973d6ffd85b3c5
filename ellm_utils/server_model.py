"""Calling a language model on an OpenAI-compatible server."""

import math
import os
import time
from typing import Any

import openai

MAX_REPLY_TOKENS = 1024  # leaves room for a reasoning block
RATE_LIMIT_DELAYS = (1, 2, 4, 8, 16, 24)  # seconds, after the client's own retries
OPTIONAL_PARAMETERS = ("max_tokens", "temperature")  # reasoning models reject them


class ServerModel:
    """Every failure is a ConnectionError that leaves out the server's message, which may quote the key."""

    def __init__(self, name: str, base_url: str) -> None:
        self.name = name
        self.description = f"{name} at {base_url}"
        self.client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY") or "none")
        self.rejected_parameters: set[str] = set()

    def request(self, **parameters: Any) -> Any:
        delays = list(RATE_LIMIT_DELAYS)
        while True:
            parameters = {name: value for name, value in parameters.items() if name not in self.rejected_parameters}
            try:
                return self.client.chat.completions.create(model=self.name, **parameters).choices[0]
            except Exception as error:  # a malformed reply raises built-in errors
                status = getattr(error, "status_code", "")
                named = [name for name in parameters if status == 400 and name in str(error)]
                if rejected := set(named) & set(OPTIONAL_PARAMETERS):
                    self.rejected_parameters |= rejected
                elif status == 429 and delays:
                    time.sleep(delays.pop(0))
                else:
                    cause = " ".join(map(str, [type(error).__name__, status, *named])).strip()
                    raise ConnectionError(f"no answer from {self.description} ({cause})") from None

    def chat(self, messages: list[dict[str, str]], max_tokens: int) -> tuple[str, str]:
        """The greedy reply, and why it ended. One that `max_tokens` cuts before a list starts may be reasoning.

        Only the prompt's own list marker counts, as reasoning often starts with a numbered list.
        """
        for token_limit in (max_tokens, MAX_REPLY_TOKENS):
            choice = self.request(messages=messages, temperature=0, max_tokens=token_limit)
            reply = getattr(choice.message, "content", None) or ""
            if choice.finish_reason != "length" or reply.lstrip().startswith("- "):
                break
        return reply, choice.finish_reason

    def score_yes(self, question: str) -> float:
        """The log-odds of yes against no as the reply's first token. An unlisted word counts as the least likely."""
        messages = [{"role": "user", "content": question}]
        choice = self.request(messages=messages, temperature=0, max_tokens=1, logprobs=True, top_logprobs=20)
        try:
            listed = [
                (entry.token.strip().lower(), float(entry.logprob)) for entry in choice.logprobs.content[0].top_logprobs
            ]
            first_token = max(listed, key=lambda entry: entry[1])[0]
        except (AttributeError, LookupError, TypeError, ValueError):
            message = f"{self.description} gives no log-probabilities; use a server that does, such as llama.cpp's"
            raise ConnectionError(message) from None
        if first_token not in ("yes", "no"):
            raise ConnectionError(f"{self.description} began its reply with {first_token!r}; expected yes or no")
        floor = min(value for _, value in listed)
        if len(listed) == 1:
            floor = math.log(max(-math.expm1(floor), 1e-9))
        yes, no = (max((value for token, value in listed if token == word), default=floor) for word in ("yes", "no"))
        return yes - no
