"""The model "specjax" of lm-evaluation-harness. Importing this registers it, and running it is `lm-eval`."""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import GenerationConfig

from specjax.api import chats, generation_configs
from specjax.api.loading import load
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise SpecjaxError(f"{error.name} is not installed; install specjax[harness]") from None

Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # the harness' key, a context and a continuation
_SAMPLING = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers' defaults


@register_model("specjax")
class SpecjaxLM(TemplateLM):
    """Tokenizes, truncates and samples as the harness' `hf` model does. `options` go to `specjax.load`."""

    def __init__(
        self,
        pretrained: str,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        batch_size: int | str = 1,
        seed: int | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,  # the harness always passes one; JAX chooses its own
        trust_remote_code: bool = False,  # for a data set's sake; no checkpoint's code is run
        revision: str | None = None,
        dtype: str = "auto",
        add_bos_token: bool | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Json | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        rows = max_batch_size or 8 if str(batch_size).startswith("auto") else int(batch_size)
        name = pretrained if revision in (None, "main") else f"{pretrained}@{revision}"
        if dtype != "auto":
            options["dtype"] = dtype
        self.decoder = load(name, batch_size=rows, **options)
        if self.decoder.tokenizer is None:
            raise SpecjaxError(f"{pretrained!r} has no tokenizer; add tokenizer.json")
        self.tokenizer: Any = self.decoder.tokenizer
        ends = self.tokenizer.eos_token_id, *self.decoder._target.end_tokens
        self._ends = [token for token in dict.fromkeys(ends) if token is not None]
        if not self._ends:
            raise SpecjaxError(f"{pretrained!r} has no end token; set eos_token_id in its config")
        context = self.decoder._target.config.context
        self.max_length, self.max_gen_toks = min(max_length or context, context), max_gen_toks
        self._seeds, self._add_bos_token = None if seed is None else random.Random(seed), add_bos_token
        is_id = isinstance(think_end_token, str) and think_end_token.isdecimal()
        self._think_end = int(str(think_end_token)) if is_id else think_end_token
        self._variables = chats.checked_variables(chat_template_args, "chat_template_args")
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        if enable_thinking and think_end_token is None:
            cause = "with enable_thinking, a thought would be scored as the answer"
            raise SpecjaxError(f"{cause}; give think_end_token")

    @property
    def eot_token_id(self) -> int:
        return self._ends[0]

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode([self.prefix_token_id]))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[Json], add_generation_prompt: bool = True) -> str:
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        return chats.render(chat_history, self.decoder._target, variables, True)

    def _loglikelihood_tokens(self, requests: Sequence[Pair], **options: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _, context, continuation in requests:
            if (remaining := self.max_length + 1 - len(continuation)) < 1:
                raise SpecjaxError(f"a continuation has {len(continuation):,} tokens; raise max_length")
            pairs.append((context[-remaining:], continuation))
        answers = [(sum(scored.logprobs), scored.is_greedy) for scored in self.decoder._scored(pairs)]
        for (key, _, _), answer in zip(requests, answers, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self.tok_encode(*request.args)
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            pairs = [(None, context, scored) for context, scored in map(make_disjoint_window, windows)]
            totals.append(sum(total for total, _ in self._loglikelihood_tokens(pairs)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        for indices in alike.values():
            options: Json = dict(normalize_gen_kwargs(requests[indices[0]].args[1], self.max_gen_toks))
            stop, budget = [x for x in options.pop("until") if x], options.pop("max_gen_toks")
            if (remaining := self.max_length - budget) < 1:
                raise SpecjaxError(f"max_gen_toks is {budget}, which leaves no room for a prompt; lower it")
            prompts = [self.tok_encode(requests[index].args[0])[-remaining:] for index in indices]
            total = options.pop("max_length", None)
            budgets = [budget if total is None else max(0, total - len(prompt)) for prompt in prompts]
            options = self._as_in_transformers(options)
            if self._think_end is None:  # or they would cut the thought short
                options["stop"] = [*stop, *options["stop"]]
            results = self.decoder.generate(prompts, budgets, **options)
            for index, result in zip(indices, results, strict=True):
                texts[index] = self._answer_in(result.tokens, stop)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _as_in_transformers(self, asked: Json) -> dict[str, Any]:
        """A task's settings go over the model's generation config. Any other is an option of `generate`."""
        known, temperature = vars(GenerationConfig()), float(asked.get("temperature", 0))
        stated = {key: x for key, x in self.decoder._target.generation_config.items() if x is not None}
        config = _SAMPLING | stated | asked
        try:
            options = generation_configs.options_of(config, tuple(self._ends), temperature > 0)
        except SpecjaxError as error:
            raise SpecjaxError(f"{error}; set that to None in --gen_kwargs") from None
        if temperature:
            options |= {key: config[key] for key in _SAMPLING if config[key] is not None}
        stop = options["stop"]
        options |= {"temperature": temperature, "stop": [stop] if isinstance(stop, str) else stop}
        options |= {"seed": self._next_seed(), "eos_token_ids": asked.get("eos_token_id", self._ends)}
        options |= {"separate_reasoning": False, "use_generation_config": False}
        return options | {key: value for key, value in asked.items() if key not in known}

    def _next_seed(self) -> int:
        """The harness tells a model no seed: its `--seed` sets those of Python, NumPy and PyTorch."""
        if self._seeds:
            return self._seeds.getrandbits(53)
        of_torch = sys.modules["torch"].initial_seed() if "torch" in sys.modules else 0
        return random.getrandbits(53) ^ int(np.random.randint(2**31)) ^ of_torch

    def _answer_in(self, tokens: list[int], stop: list[str]) -> str:
        end = self._think_end
        if isinstance(end, int) and end in tokens:
            tokens = tokens[len(tokens) - tokens[::-1].index(end) :]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if isinstance(end, int):
            return postprocess_generated_text(text.lstrip(), stop, None)
        return postprocess_generated_text(text, stop, end)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except SpecjaxError as mistake:
        sys.exit(f"specjax: {mistake}")
