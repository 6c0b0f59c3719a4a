"""Chooses what is trained on and what is held out, before any answer is generated."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specjax.api.decoder import requests_for
from specjax.distill import given
from specjax.distill.batches import Example
from specjax.distill.config import DataOptions, EvalOptions, Recipe
from specjax.engine.request import Request
from specjax.inputs.prompt_sets import by_category, evenly_spaced
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError, suggestion
from specjax.utils.files import digest
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

SELF_WRITTEN, SELF_WRITTEN_TOKENS, ATTEMPTS = 512, 96, 4
OPENING_TOKENS = 64  # of a given text, when it is held out and serves as a prompt
OPENING_LETTERS = 128  # about as far: texts that agree for so long count as duplicates
UNCATEGORISED = "uncategorised"


class Entry(NamedTuple):
    content: Any  # a prompt, or a `given.Document`
    where: str
    category: str = UNCATEGORISED
    is_given: bool = False

    @property
    def fingerprints(self) -> list[str]:
        """One for each of a chat's questions. Case, spacing and punctuation make no difference."""
        content = self.content
        if isinstance(content, str):
            return [digest(_letters(content)[: OPENING_LETTERS if self.is_given else None])]
        if isinstance(content[0], int):
            return [digest(content[: OPENING_TOKENS if self.is_given else None])]
        return [digest(_letters(message["content"])) for message in content if message["role"] == "user"]


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text.casefold())


@dataclass(frozen=True)
class Corpus:
    for_target: list[Request]
    for_student: list[Request]
    given: list[Example]
    held_out: list[Request]  # chooses the best checkpoint
    test: list[Request]  # judges it
    categories: list[str]  # of the test prompts


class Sources:
    """The recipe's files. Making one finds their mistakes, and needs no weights."""

    def __init__(self, recipe: Recipe, target: Checkpoint) -> None:
        self._recipe, self._target, data = recipe, target, recipe.data
        self._prompts = self._read(data.prompts) if data.prompts else []
        documents = given.read_documents(locate(data.given, recipe.folder)) if data.given else []
        self._given = [Entry(document, where, is_given=True) for where, document in documents]
        self._test, self._reserved = self._test_entries() if recipe.eval.prompts else ([], set())
        self.writes_prompts = not data.prompts and (not data.given or data.count is not None)
        if data.student_share and not self.writes_prompts and not data.prompts:
            raise SpecjaxError("data.student_share needs prompts to answer; set data.prompts or data.count")

    def digest(self) -> str:
        return digest([[each.content for each in part] for part in (self._prompts, self._given, self._test)])

    def _read(self, name: str, rename: dict[str, str] | None = None) -> list[Entry]:
        groups = by_category(name, self._recipe.folder, rename or {}).items()
        return [Entry(row.prompt, f"{name!r}: {row.where}", key) for key, rows in groups for _, row in rows]

    def _test_entries(self) -> tuple[list[Entry], set[str]]:
        """Those that are used, and the fingerprints of the whole file, none of which is trained on."""
        options = self._recipe.eval
        distinct = {digest(each.content): each for each in self._read(options.prompts or "", options.rename)}
        groups: dict[str, list[Entry]] = {}
        for each in distinct.values():
            groups.setdefault(each.category, []).append(each)
        if options.focus is not None and options.focus not in groups:
            raise SpecjaxError(f"eval.focus is {options.focus!r}; {suggestion(options.focus, groups):.300}")
        most = {category: None if category == options.focus else options.per_category for category in groups}
        chosen = [each for category in groups for each in evenly_spaced(groups[category], most[category])]
        return chosen, {each.fingerprints[0] for each in distinct.values()}

    def split(self, generate: Callable[[list[Request]], list[list[int]]] | None = None) -> Corpus:
        """`generate` answers with the target, and is needed if it writes the prompts."""
        recipe, wanted = self._recipe, self._recipe.eval.held_out * (1 if self._test else 2)
        prompts = self._prompts
        if generate and self.writes_prompts:
            prompts = self._self_written((recipe.data.count or SELF_WRITTEN) + wanted, generate)
        groups: dict[str, dict[str, Entry]] = {}
        for each in [*prompts, *self._given]:
            if self._reserved.isdisjoint(fingerprints := each.fingerprints):
                groups.setdefault(fingerprints[0], {}).setdefault(digest(each.content), each)
        # In order of a hash, so that a larger `count` only adds to a smaller one.
        order = sorted(groups, key=lambda fingerprint: digest([recipe.seed, fingerprint]))
        if len(order) <= wanted:
            raise SpecjaxError(
                f"there are {len(order)} distinct prompt(s) or text(s) to train on, and {wanted} are to be "
                "held out; give more, or lower eval.held_out"
            )
        aside = [next(iter(groups[fingerprint].values())) for fingerprint in order[:wanted]]
        others = [each for fingerprint in order[wanted:] for each in groups[fingerprint].values()]
        unseen = set(order[:wanted])
        kept = [each for each in others if unseen.isdisjoint(each.fingerprints)]
        seen: set[tuple[int, ...]] = set()
        test = self._evaluated(self._test or aside[recipe.eval.held_out :], "test", seen)
        held_out = self._evaluated(aside[: recipe.eval.held_out], "held-out", seen)
        return Corpus(
            *self._trained(kept),
            held_out=[request for _, request in held_out],
            test=[request for _, request in test],
            categories=[each.category for each, _ in test],
        )

    def _request(self, each: Entry, options: DataOptions | EvalOptions) -> Request | None:
        """None if the prompt fills the context."""
        prompt = self._opening(each) if each.is_given else each.content
        settings = {"max_new_tokens": options.max_new_tokens, "temperature": options.temperature}
        seed = int(digest([self._recipe.seed, prompt])[-15:], 16)
        try:
            return requests_for(self._target, [prompt], [each.where], seed=[seed], **settings)[0]
        except ContextError:
            return None

    def _opening(self, each: Entry) -> given.Document:
        """The prompt of a chat's first answer, or the start of a text."""
        for example in given.examples_of(each.content, self._target, self._target.config.context, each.where):
            half = min(OPENING_TOKENS, len(example.tokens) // 2)
            return example.tokens[: example.prompt_length if example.prompt_length > 1 else half]
        return each.content or list(self._target.end_tokens[:1] or [0])

    def _evaluated(self, entries: Sequence[Entry], kind: str, seen: set) -> list[tuple[Entry, Request]]:
        """A prompt that is in `seen` would count twice in an interval, or both choose and judge."""
        pairs = []
        for each in entries:
            request = self._request(each, self._recipe.eval)
            if request and tuple(request.prompt) not in seen:
                seen.add(tuple(request.prompt))
                pairs.append((each, request))
        cause = "fill the target's context or repeat another"
        if not pairs:
            raise SpecjaxError(f"all {kind} prompts {cause}; give others")
        if len(pairs) < len(entries):
            log.warning("Leaving out %d %s prompt(s) that %s", len(entries) - len(pairs), kind, cause)
        return pairs

    def _trained(self, entries: list[Entry]) -> tuple[list[Request], list[Request], list[Example]]:
        data, length = self._recipe.data, min(self._recipe.train.length, self._target.config.context - 1)
        prompts = [each for each in entries if not each.is_given][: data.count]
        asked = [self._request(each, data) for each in prompts]
        requests = [
            replace(request, budget=min(request.budget, length + 1 - len(request.prompt)))
            for request in asked
            if request and len(request.prompt) <= length
        ]
        texts = [given.examples_of(x.content, self._target, length, x.where) for x in entries if x.is_given]
        cause = f"no answer, or a prompt longer than train.length ({length} tokens)"
        if not requests and not any(texts):
            raise SpecjaxError(
                f"there is nothing to train on: every record has {cause}; mend one or the other"
            )
        if useless := len(prompts) - len(requests) + texts.count([]):
            log.warning("Leaving out %d record(s) with %s", useless, cause)
        share = data.student_share
        is_students = [math.floor((i + 1) * share) > math.floor(i * share) for i in range(len(requests))]
        return (
            [request for request, its in zip(requests, is_students, strict=True) if not its],
            [request for request, its in zip(requests, is_students, strict=True) if its],
            [example for text in texts for example in text],
        )

    def _self_written(self, count: int, generate: Callable[[list[Request]], list[list[int]]]) -> list[Entry]:
        """Given only the start of a user's turn, a chat model writes a prompt (Xu et al., 2024)."""
        target, tokenizer, mark = self._target, self._target.tokenizer, "\ue000"
        is_chat = bool(tokenizer and tokenizer.chat_template)
        start = list(target.end_tokens[:1] or [0])
        if is_chat:
            template = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
            start = tokenizer.encode(template.partition(mark)[0], add_special_tokens=False) or start
        budget = min(SELF_WRITTEN_TOKENS, self._recipe.train.length // 4)
        found: dict[str, Entry] = {}
        for attempt in range(ATTEMPTS):
            seed, missing = self._recipe.seed * ATTEMPTS + attempt, count - len(found)
            for tokens in generate(
                requests_for(target, [start] * missing, max_new_tokens=budget, temperature=1.0, seed=seed)
            ):
                tokens = [token for token in tokens if token not in target.end_tokens]
                prompt = tokenizer.decode(tokens, skip_special_tokens=True).strip() if is_chat else tokens
                if prompt:
                    each = Entry(prompt, "a prompt that the target wrote")
                    found.setdefault(each.fingerprints[0], each)
        if len(found) < count:
            log.warning("The target wrote %d distinct prompts, of %d wanted", len(found), count)
        return list(found.values())
