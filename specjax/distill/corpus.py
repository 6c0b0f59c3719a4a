"""Chooses what is trained on and what is held out, before any answer is generated."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from specjax.api import chats
from specjax.api.prompts import encode, is_chat
from specjax.api.requests import requests_for
from specjax.distill import given
from specjax.distill.batches import Example
from specjax.distill.config import DataOptions, DistillConfig, EvalOptions
from specjax.engine.request import Request
from specjax.inputs.messages import essence, is_ids, messages_of
from specjax.inputs.prompt_files import (
    OFFER,
    FilePrompt,
    by_category,
    evenly_spaced,
    read_documents,
    read_set,
)
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs.parts import rendered_fields
from specjax.utils.errors import ContextError, SpecjaxError, suggestion
from specjax.utils.files import digest, digest_of_lists
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

SELF_WRITTEN, SELF_WRITTEN_TOKENS, ATTEMPTS = 512, 96, 4
OPENING_TOKENS = 64  # of a given text, when it is held out and serves as a prompt
OPENING_LETTERS = 128  # about as far: texts that agree for so long count as duplicates
UNCATEGORISED = "uncategorised"
# The losses are against the target's plain logits, and cover an answer's thought too.
_AS_WRITTEN: dict[str, Any] = {"use_generation_config": False, "separate_reasoning": False}
T = TypeVar("T")


class Entry(NamedTuple):
    row: FilePrompt  # a prompt, or a document that was given
    file: str
    category: str = UNCATEGORISED
    is_given: bool = False

    @property
    def digest(self) -> str:
        return digest(essence(self.row.prompt))

    @property
    def fingerprints(self) -> list[str]:
        """One for each of a chat's questions. Case, spacing and punctuation make no difference."""
        content = self.row.prompt
        if isinstance(content, str):
            return [digest(_letters(content)[: OPENING_LETTERS if self.is_given else None])]
        if is_ids(content):
            return [digest(content[: OPENING_TOKENS if self.is_given else None])]
        return [digest(_letters(each["content"])) for each in messages_of(content) if each["role"] == "user"]


def _letters(text: str) -> str:
    pieces = (text[start : start + given.PIECE] for start in range(0, len(text), given.PIECE))
    return "".join(re.sub(r"\W+", "", piece.casefold()) for piece in pieces)


@dataclass(frozen=True)
class Corpus:
    for_target: list[Request]
    for_student: list[Request]
    given: list[Example]
    held_out: list[Request]  # chooses the best checkpoint
    test: list[Request]  # judges it
    categories: list[str]  # of the test prompts


class Sources:
    """The config's files. Making one finds their mistakes, and needs no weights."""

    def __init__(self, config: DistillConfig, target: Checkpoint, date: str | None = None) -> None:
        """`date` is today's, for a chat template that writes it."""
        self._config, self._target, data = config, target, config.data
        self._variables = chats.fixed_date(target, date) if date else {}
        self._errors: list[str] = []  # of the records that the target cannot take
        self._prompts, self._given = self._read(data.prompts, data.column) if data.prompts else [], []
        if data.given:
            path = locate(data.given, config.folder)
            rows = read_documents(path, data.given_column, data.answer_column, data.on_error)
            self._given = [Entry(row, data.given, is_given=True) for row in rows]
        self._test, self._reserved = self._test_entries() if config.eval.prompts else ([], set())
        self.writes_prompts = not data.prompts and (not data.given or data.count is not None)
        if data.student_share and not self.writes_prompts and not data.prompts:
            raise SpecjaxError("data.student_share needs prompts to answer; set data.prompts or data.count")

    def digest(self) -> str:
        parts = self._prompts, self._given, self._test
        return digest_of_lists((essence(each.row.prompt) for each in part) for part in parts)

    def digest_of_fields(self) -> str:
        """Of what else in the records counts."""
        prompts = (each.row.prompt for part in (self._prompts, self._given, self._test) for each in part)
        fields = rendered_fields(prompts, getattr(self._target.tokenizer, "chat_template", None))
        return digest([fields, [each.category for each in (*self._prompts, *self._test)]])

    def _read(self, name: str, column: str | None, rename: dict[str, str] | None = None) -> list[Entry]:
        found = read_set(name, self._config.folder, column, self._config.data.on_error)
        groups = by_category(name, found, rename or {}).items()
        return [Entry(row, name, key) for key, rows in groups for _, row in rows]

    def _test_entries(self) -> tuple[list[Entry], set[str]]:
        """Those that are used, and the fingerprints of the whole file, none of which is trained on."""
        options = self._config.eval
        distinct = {x.digest: x for x in self._read(options.prompts or "", options.column, options.rename)}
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
        config, wanted = self._config, self._config.eval.held_out * (1 if self._test else 2)
        prompts = self._prompts
        if generate and self.writes_prompts:
            prompts = self._self_written((config.data.count or SELF_WRITTEN) + wanted, generate)
        groups: dict[str, dict[str, Entry]] = {}
        for each in [*prompts, *self._given]:
            if self._reserved.isdisjoint(fingerprints := each.fingerprints):
                groups.setdefault(fingerprints[0], {}).setdefault(each.digest, each)
        # In order of a hash, so that a larger `count` only adds to a smaller one.
        order = sorted(groups, key=lambda fingerprint: digest([config.seed, fingerprint]))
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
        test = self._evaluated(self._test or aside[config.eval.held_out :], "test", seen)
        held_out = self._evaluated(aside[: config.eval.held_out], "held-out", seen)
        trained = self._trained(kept)
        if self._errors:
            log.warning(
                "Skipped %d record(s) that the target cannot take. The first: %s",
                len(self._errors),
                self._errors[0],
            )
        return Corpus(
            *trained,
            held_out=[request for _, request in held_out],
            test=[request for _, request in test],
            categories=[each.category for each, _ in test],
        )

    def _attempt(self, each: Entry, work: Callable[[Any], T]) -> T | None:
        """None if the prompt fills the context, or the record is bad and is to be skipped."""
        try:
            return work(each.row.prompt)
        except ContextError:
            return None
        except SpecjaxError as error:
            self._errors.append(f"{each.file!r}: {each.row.where}: {error}")
            if self._config.data.on_error == "skip":
                return None
            raise SpecjaxError(f"{self._errors[-1]} {OFFER}") from None

    def _request(self, each: Entry, options: DataOptions | EvalOptions) -> Request | None:
        def request(content: Any) -> Request:
            prompt = self._opening(content) if each.is_given else content
            seed = int(digest([self._config.seed, essence(prompt)])[-15:], 16)
            settings = {"max_new_tokens": options.max_new_tokens, "temperature": options.temperature}
            tokens = encode(prompt, self._target, raw=False, variables=self._variables)
            made = requests_for(self._target, [tokens], (), seed=[seed], **settings, **_AS_WRITTEN)[0]
            is_asked = is_chat(content, self._target, raw=each.is_given)
            return made.with_params(eos_token_ids=self._target.chat_end_tokens) if is_asked else made

        return self._attempt(each, request)

    def _opening(self, document: Any) -> list[int]:
        """The prompt of a chat's first answer, or the start of a text."""
        target, is_text = self._target, isinstance(document, str) or is_ids(document)
        if not is_text:
            asked = given.first_question(document)
            if not getattr(target.tokenizer, "chat_template", None):
                asked = "".join(f"{message['content']}\n" for message in messages_of(asked))  # type: ignore[assignment]
            return encode(asked, target, raw=False, variables=self._variables)
        for example in given.examples_of(document, target, target.config.context, {}):
            return list(example.tokens[: min(OPENING_TOKENS, len(example.tokens) // 2)])
        return encode(document or list(target.end_tokens[:1] or [0]), target, raw=False)

    def _evaluated(self, entries: Sequence[Entry], kind: str, seen: set) -> list[tuple[Entry, Request]]:
        """A prompt that is in `seen` would count twice in an interval, or both choose and judge."""
        pairs, bad_before = [], len(self._errors)
        for each in entries:
            request = self._request(each, self._config.eval)
            if request and tuple(request.prompt) not in seen:
                seen.add(tuple(request.prompt))
                pairs.append((each, request))
        cause, bad = "fill the target's context or repeat another", len(self._errors) - bad_before
        if not pairs:
            raise SpecjaxError(self._errors[0] if bad else f"all {kind} prompts {cause}; give others")
        if useless := len(entries) - len(pairs) - bad:
            log.warning("Leaving out %d %s prompt(s) that %s", useless, kind, cause)
        return pairs

    def _trained(self, entries: list[Entry]) -> tuple[list[Request], list[Request], list[Example]]:
        data, length = self._config.data, min(self._config.train.length, self._target.config.context - 1)
        prompts = [each for each in entries if not each.is_given][: data.count]
        bad_before = len(self._errors)
        asked = [self._request(each, data) for each in prompts]
        requests = [
            request.with_params(max_new_tokens=min(request.budget, length + 1 - len(request.prompt)))
            for request in asked
            if request and len(request.prompt) <= length
        ]

        beyond: list[int] = []  # how many of each chat's later answers lie past `length`

        def examples(document: Any) -> list[Example]:
            found = list(given.examples_of(document, self._target, length, self._variables))
            beyond.append(max(given.answer_count(document) - len(found), 0) if found else 0)
            return found

        texts = [self._attempt(each, examples) or [] for each in entries if each.is_given]
        cause = f"no answer, or a prompt longer than train.length ({length} tokens)"
        if not requests and not any(texts):
            if self._errors:
                raise SpecjaxError(f"there is nothing to train on: {self._errors[0]}")
            raise SpecjaxError(
                f"there is nothing to train on: every record has {cause}; mend one or the other"
            )
        if useless := len(prompts) - len(requests) + texts.count([]) - len(self._errors) + bad_before:
            log.warning("Leaving out %d record(s) with %s", useless, cause)
        if any(beyond):
            log.warning("Leaving out %d later answer(s) past train.length (%d tokens)", sum(beyond), length)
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
        has_template = bool(tokenizer and tokenizer.chat_template)
        start = list(target.end_tokens[:1] or [0])
        if has_template:
            template = chats.render([{"role": "user", "content": mark}], target, self._variables, False)
            start = tokenizer.encode(template.partition(mark)[0], add_special_tokens=False) or start
        budget = min(SELF_WRITTEN_TOKENS, self._config.train.length // 4)
        ends = target.chat_end_tokens if has_template else target.end_tokens
        found: dict[str, Entry] = {}
        for attempt in range(ATTEMPTS):
            seed, missing = self._config.seed * ATTEMPTS + attempt, count - len(found)
            settings = {"max_new_tokens": budget, "temperature": 1.0, **_AS_WRITTEN}
            asked = requests_for(target, [start] * missing, seed=seed, **settings)
            for tokens in generate([each.with_params(eos_token_ids=ends) for each in asked]):
                tokens = [token for token in tokens if token not in ends]
                prompt = (
                    tokenizer.decode(tokens, skip_special_tokens=True).strip() if has_template else tokens
                )
                if prompt:
                    each = Entry(FilePrompt(prompt, "a prompt that it wrote"), target.name)
                    found.setdefault(each.fingerprints[0], each)
        if len(found) < count:
            log.warning("The target wrote %d distinct prompts, of %d wanted", len(found), count)
        return list(found.values())
