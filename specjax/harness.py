"""The model "specjax" of lm-evaluation-harness. Importing this registers it, and running it is `lm-eval`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from specjax.api import chats
from specjax.api.loading import load
from specjax.utils.errors import SpecjaxError

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise SpecjaxError(f"{error.name} is not installed; install specjax[harness]") from None

Pair = tuple[tuple[str, str] | None, list[int], list[int]]  # the harness' key, a context and a continuation


@register_model("specjax")
class SpecjaxLM(TemplateLM):
    """Tokenizes and truncates as the harness' `hf` model does. `options` are those of `specjax.load`."""

    def __init__(
        self,
        pretrained: str,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        batch_size: int | str = 1,
        seed: int = 0,
        max_batch_size: int | None = None,
        device: str | None = None,  # the harness always passes one; JAX chooses its own
        **options: Any,
    ) -> None:
        super().__init__()
        rows = max_batch_size or 8 if str(batch_size).startswith("auto") else int(batch_size)
        self.decoder = load(pretrained, batch_size=rows, **options)
        if self.decoder.tokenizer is None:
            raise SpecjaxError(f"{pretrained!r} has no tokenizer; add tokenizer.json")
        self.tokenizer: Any = self.decoder.tokenizer
        ends = self.tokenizer.eos_token_id, *self.decoder._target.end_tokens
        self._ends = [token for token in dict.fromkeys(ends) if token is not None]
        if not self._ends:
            raise SpecjaxError(f"{pretrained!r} has no end token; set eos_token_id in its config")
        context = self.decoder._target.config.context
        self.max_length, self.max_gen_toks, self._seed = (
            min(max_length or context, context),
            max_gen_toks,
            seed,
        )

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
            add_special_tokens = not string.startswith(self.tokenizer.decode([self.prefix_token_id]))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return chats.render(
            chat_history, self.decoder._target, {"add_generation_prompt": add_generation_prompt}, True
        )

    def _loglikelihood_tokens(self, requests: Sequence[Pair], **options: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _, context, continuation in requests:
            if (room := self.max_length + 1 - len(continuation)) < 1:
                raise SpecjaxError(f"a continuation has {len(continuation):,} tokens; raise max_length")
            pairs.append((context[-room:], continuation))
        answers = [(sum(scored.logprobs), scored.is_greedy) for scored in self.decoder._scorer(pairs)]
        for (key, _, _), answer in zip(requests, answers, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            windows = get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
            answers = self._loglikelihood_tokens(
                [(None, x, y) for x, y in map(make_disjoint_window, windows)]
            )
            totals.append(sum(total for total, _ in answers))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        for indices in alike.values():
            options: dict[str, Any] = dict(
                normalize_gen_kwargs(requests[indices[0]].args[1], self.max_gen_toks)
            )
            stop, budget = [x for x in options.pop("until") if x], options.pop("max_gen_toks")
            del options["do_sample"]  # it has set the temperature
            if (room := self.max_length - budget) < 1:
                raise SpecjaxError(f"max_gen_toks is {budget}, which leaves no room for a prompt; lower it")
            prompts = [self.tok_encode(requests[index].args[0])[-room:] for index in indices]
            options = {"seed": self._seed, "eos_token_ids": self._ends, **options}
            results = self.decoder.generate(prompts, budget, stop=stop, **options)
            for index, result in zip(indices, results, strict=True):
                texts[index] = result.text
                self.cache_hook.add_partial("generate_until", requests[index].args, result.text)
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except SpecjaxError as mistake:
        sys.exit(f"specjax: {mistake}")
