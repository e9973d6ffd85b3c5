"""Running a causal language model from `transformers`. Importing this module takes seconds."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jinja2
import torch
import transformers
from torch.nn.utils import parametrize
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ellm_utils.cli import fail, require, require_memory
from ellm_utils.memory import get_available_memory

Tokens = tuple[int, ...]
# Architectures in which tokens interact only through attention that obeys a custom mask and positions.
PACKABLE_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}
MAX_PACKED_TOKENS = 1024
ACTIVATION_BYTES = 500_000_000
MAX_LINE_TOKENS = 8


class Upcast(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def compute_in_float32(model: torch.nn.Module) -> None:
    """Keep matrices in their stored precision, and upcast each one only while it is used."""
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim < 2:
                parameter.data = parameter.data.float()
            elif parameter.dtype in (torch.float16, torch.bfloat16):
                parametrize.register_parametrization(module, name, Upcast(), unsafe=True)


def is_packable(config: Any) -> bool:
    """Whether a token tree in one sequence gives the same logits as its branches one by one."""
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    window = getattr(config, "sliding_window", None)
    return config.model_type in PACKABLE_MODEL_TYPES and not window and rope_type in ("default", "llama3")


class LocalModel:
    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name, self.device = name, device
        options: dict[str, Any] = {"trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(name, **options)
            if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
                raise ValueError(f"{config.model_type} is an encoder, not a causal language model")
            dtype = config.dtype or torch.float32
            with torch.device("meta"):
                parameter_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            text_config = config.get_text_config()  # the upcast output matrix and the logits are held at once
            output_bytes = 4 * text_config.vocab_size * (text_config.hidden_size + MAX_PACKED_TOKENS)
            require_memory(parameter_count * dtype.itemsize + output_bytes + ACTIVATION_BYTES, f"--llm {name}", device)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
            with torch.random.fork_rng([]):
                model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
                    name, dtype=dtype, output_loading_info=True, **options
                )
            if missing_keys := loading_info["missing_keys"]:
                raise ValueError(f"its files lack the weights {min(missing_keys)}")
        except Exception as error:  # each file format has error classes of its own
            fail(f"cannot load --llm {name}", error)
        self.model = model.requires_grad_(False).to(device)
        compute_in_float32(model)
        self.is_packable = is_packable(config)
        # `generate` fills every unset option from this config, so penalties and beams in it would change the reply.
        stored = model.generation_config
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=stored.eos_token_id, pad_token_id=stored.pad_token_id
        )

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text))

    def run_packed(self, contexts: list[Tokens]) -> torch.Tensor:
        """Next-token logits from one pass over the tree of all prefixes, where a token attends to its ancestors."""
        prefixes = sorted({context[:length] for context in contexts for length in range(1, len(context) + 1)})
        positions = {prefix: position for position, prefix in enumerate(prefixes)}
        attention_mask = torch.full((len(prefixes), len(prefixes)), -math.inf)
        for prefix, position in positions.items():
            if len(prefix) > 1:
                attention_mask[position] = attention_mask[positions[prefix[:-1]]]
            attention_mask[position, position] = 0
        return self.model(
            torch.tensor([[prefix[-1] for prefix in prefixes]], device=self.device),
            attention_mask=attention_mask[None, None].to(self.device),
            position_ids=torch.tensor([[len(prefix) - 1 for prefix in prefixes]], device=self.device),
            logits_to_keep=torch.tensor([positions[context] for context in contexts], device=self.device),
            use_cache=False,
        ).logits[0]

    def run_plain(self, contexts: list[Tokens]) -> torch.Tensor:
        """Next-token logits of contexts that are all prefixes of the last one."""
        logits = self.model(torch.tensor([contexts[-1]], device=self.device), use_cache=False).logits[0]
        return logits[[len(context) - 1 for context in contexts]]

    def group_contexts(self, contexts: set[Tokens]) -> Iterator[list[Tokens]]:
        """Split the contexts into those of each forward pass."""
        group: list[Tokens] = []
        token_count = 0
        for context in sorted(contexts):
            shared_count = count_shared_tokens(group[-1], context) if group else 0
            is_full = token_count + len(context) - shared_count > MAX_PACKED_TOKENS
            if group and (is_full if self.is_packable else shared_count < len(group[-1])):
                yield group
                group, token_count, shared_count = [], 0, 0
            group.append(context)
            token_count += len(context) - shared_count
        if group:
            yield group

    @torch.no_grad()
    def read_next_tokens(self, contexts: set[Tokens], read: Callable[[Tokens, torch.Tensor], Any]) -> dict[Tokens, Any]:
        """`read(context, next-token log-probabilities)` for each context."""
        results = {}
        for group in tqdm(list(self.group_contexts(contexts)), "asking the model", delay=1, leave=False):
            logits = self.run_packed(group) if self.is_packable else self.run_plain(group)
            for context, row in zip(group, logits.cpu(), strict=True):
                results[context] = read(context, row.float().log_softmax(0))
        return results

    def score_continuations(self, questions: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """For each prompt and continuation, the log-probability of the whole text's tokens beyond the prompt's."""
        targets: dict[Tokens, set[int]] = defaultdict(set)

        def list_steps(prompt: str, continuation: str) -> list[tuple[Tokens, int]]:
            tokens = self.encode(prompt + continuation)
            start = max(count_shared_tokens(tokens, self.encode(prompt)), 1)
            steps = [(tokens[:index], tokens[index]) for index in range(start, len(tokens))]
            for context, token in steps:
                targets[context].add(token)
            return steps

        steps = [[list_steps(prompt, text) for text in continuations] for prompt, continuations in questions]
        scores = self.read_next_tokens(set(targets), lambda context, row: {t: row[t].item() for t in targets[context]})
        return [[math.fsum(scores[context][token] for context, token in each) for each in row] for row in steps]

    def complete_lines(self, prompts: Sequence[str], min_probability: float) -> list[dict[str, float]]:
        """Every end of each prompt's last line that has at least `min_probability`, by breadth-first search."""
        starts = [self.encode(prompt) for prompt in prompts]
        lines: list[dict[str, float]] = [{} for _ in prompts]
        frontier = [(index, start, 1.0) for index, start in enumerate(starts)]

        def list_likely_tokens(_: Tokens, row: torch.Tensor) -> list[tuple[int, float]]:
            return [
                (token, row[token].exp().item()) for token in (row.exp() >= min_probability).nonzero()[:, 0].tolist()
            ]

        for _ in range(MAX_LINE_TOKENS):
            if not frontier:
                break
            likely_tokens = self.read_next_tokens({tokens for _, tokens, _ in frontier}, list_likely_tokens)
            children = [
                (index, (*tokens, token), probability * token_probability)
                for index, tokens, probability in frontier
                for token, token_probability in likely_tokens[tokens]
                if probability * token_probability >= min_probability
            ]
            frontier = []
            for index, tokens, probability in children:
                text = self.tokenizer.decode(tokens[len(starts[index]) :], skip_special_tokens=True)
                if "\n" in text or tokens[-1] == self.tokenizer.eos_token_id:
                    line = text.partition("\n")[0].strip()
                    lines[index][line] = lines[index].get(line, 0) + probability
                else:
                    frontier.append((index, tokens, probability))
        return lines

    def chat(self, messages: list[dict[str, str]], max_tokens: int) -> tuple[str, str]:
        """The greedy reply, and why it ended."""
        require(self.tokenizer.chat_template, f"--llm {self.name} has no chat template; use a chat model")
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_tensors": "pt"}
        try:
            encoding = self.tokenizer.apply_chat_template(messages, **options).to(self.device)
        except jinja2.TemplateError:  # it has no system role, so the instruction opens the first user message
            system, first, *rest = messages
            merged = first | {"content": f"{system['content']}\n\n{first['content']}"}
            encoding = self.tokenizer.apply_chat_template([merged, *rest], **options).to(self.device)
        # Upcasting costs several times as much as one token's products, so the copies are kept if they fit easily.
        has_room = self.device == "cpu" and 4 * self.model.num_parameters() < get_available_memory() / 2
        with parametrize.cached() if has_room else contextlib.nullcontext():
            output = self.model.generate(**encoding, max_new_tokens=max_tokens)
        reply = output[0, encoding["input_ids"].shape[1] :]
        return self.tokenizer.decode(reply, skip_special_tokens=True), "length" if len(reply) == max_tokens else "stop"


def count_shared_tokens(first: Tokens, second: Tokens) -> int:
    mismatches = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(mismatches, min(len(first), len(second)))
