"""How a reasoning model marks its thought, and the parting of that from its answer."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The first two are what opens and closes a thought. The others come in the headers of harmony's messages.
HARMONY = (
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|constrain|>",
)
_STYLES = HARMONY, ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")
# A byte from here up stands in for each special token among those. UTF-8 has none, so no text passes for one.
FIRST_STAND_IN = 0xF8
_STAND_INS = re.compile("[\udcf8-\udcff]")
MOST_BREAKS = 2  # line breaks between a thought and an answer under a grammar
_ROLE = re.compile(r"^\s*(assistant|model)(:|\n|$)", re.I)  # at the start of its turn
_ENDING = 16  # tokens of a prompt that hold any opening
StandIns = tuple[tuple[int, str, str], ...]  # each special token's id, name and stand-in


class Marks(NamedTuple):
    style: tuple[str, ...]
    stand_ins: StandIns
    begun: str = ""  # what the prompt has written of a thought's opening

    def with_stand_ins(self, text: str) -> str:
        for _, name, stand_in in self.stand_ins:
            text = text.replace(name, stand_in)
        return text


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@functools.lru_cache(16)
def _added_tokens(tokenizer: "PreTrainedTokenizerBase", size: int) -> tuple[dict[str, int], list[Marks]]:
    """And the marks of each style. `size` tells a tokenizer from itself with more tokens."""
    added, every = tokenizer.added_tokens_decoder, []
    for style in _STYLES:
        ids = [i for i, x in added.items() if x.special and any(mark.startswith(x.content) for mark in style)]
        stand_ins = ((i, added[i].content, chr(0xDC00 + FIRST_STAND_IN + n)) for n, i in enumerate(ids))
        every.append(Marks(style, tuple(stand_ins)))
    return {token.content: i for i, token in added.items()}, every


def marks_after(
    prompt: Sequence[int], tokenizer: "PreTrainedTokenizerBase", opens_turn: bool
) -> Marks | None:
    """None if the model has no way to think, or the prompt ends where no thought begins or goes on.

    With `opens_turn` it is known to end in a chat template's opening of the assistant's turn.
    """

    def text_from(start: int) -> str:
        return str(tokenizer.decode(list(prompt[start:]), clean_up_tokenization_spaces=False))

    (added, every), ending = _added_tokens(tokenizer, len(tokenizer)), text_from(-_ENDING).rstrip()
    template = str(tokenizer.chat_template)
    for marks in every:
        opening, closing = marks.style[:2]
        known = ["<|channel|>"] if marks.style == HARMONY else [opening, closing]
        if ending.endswith(opening):
            return marks._replace(begun=opening)
        if any(mark in added or mark in template for mark in known):
            # Only the last turn counts: a user may write of "<think>" too.
            others = {i for name, i in added.items() if not any(x.startswith(name) for x in marks.style)}
            start = next((at for at in range(len(prompt), 0, -1) if prompt[at - 1] in others), 0)
            if marks.style == HARMONY:
                begun = _begun_message(text_from(start))
            else:
                said, has_role = _ROLE.subn("", text_from(start))
                # A role may be a special token, but the first token only starts the text.
                begun = _begun_thought(said.strip(), opening, closing) if has_role or start > 1 else None
                begun = begun or ("" if opens_turn and not ending.endswith(closing) else begun)
            return None if begun is None else marks._replace(begun=begun)
    return None


def _begun_thought(said: str, opening: str, closing: str) -> str | None:
    if said.startswith(opening) and closing not in said:
        return opening
    return None if said else ""


def _begun_message(turn: str) -> str | None:
    message = "".join(turn.rpartition("<|end|>")[2].rpartition("<|start|>")[1:])
    header, has_begun, _ = message.partition("<|message|>")
    if has_begun:
        return HARMONY[0] if _is_thought(header, "<|channel|>") else None
    begun = header[max(0, header.find("<|channel|>")) :]
    if begun.startswith(("<|start|>", "<|channel|>")):
        return begun
    return None if turn.rpartition("<|end|>")[2] else ""


def _is_thought(header: str, channel: str) -> bool:
    return channel in header and f"{channel}final" not in header and " to=" not in header


class Thought:
    """Takes the start of what a model writes, until the answer begins.

    If it `is_strict`, it passes over no more than a grammar's automaton does.
    """

    def __init__(self, marks: Marks, is_strict: bool) -> None:
        self.phase: Literal["opening", "header", "thought", "gap", "answer"] = "opening"
        self.stand_ins = {token: stand_in for token, _, stand_in in marks.stand_ins}
        self.closing, self.is_closed = marks.style[1], False
        self._marks, self._is_strict = [marks.with_stand_ins(mark) for mark in marks.style], is_strict
        self._written: str | None = None
        self._held = ""  # it may yet turn out to be a mark
        self.answer_in(marks.with_stand_ins(marks.begun))

    @property
    def text(self) -> str | None:
        return self._written and _STAND_INS.sub("", self._written).strip()

    def answer_in(self, new: str, is_last: bool = False, is_cut: bool = False) -> str:
        """Gives the part that is of the answer. The last piece `is_cut` if no end token came."""
        self._held += new
        while self.phase != "answer" and self._advance():
            pass
        if is_last and self.phase == "thought":
            self._think(len(self._held))
        elif is_last and self.phase == "header" and not is_cut:  # words after a header that never ended
            header = re.escape(self._marks[2]) + "assistant|" + re.escape(self._marks[3]) + r"\w*\s*"
            self._held = re.sub(header, "", self._held)
            self.phase = "answer"
        elif is_last and self.phase == "opening":
            self.phase = "answer"
        return _STAND_INS.sub("", self._held) if self.phase == "answer" else ""

    def _think(self, count: int) -> None:
        self._written, self._held = (self._written or "") + self._held[:count], self._held[count:]

    def _advance(self) -> bool:
        """To the next phase, if the text so far settles it."""
        before, (opening, closing, *harmony) = self.phase, self._marks
        if self.phase == "opening":
            start, openings = self._held if self._is_strict else self._held.lstrip(), harmony[:2] or [opening]
            if any(map(start.startswith, openings)):
                self.phase, self._held = ("header", start) if harmony else ("thought", start[len(opening) :])
            elif not any(each.startswith(start) for each in openings):
                self.phase = "answer"
        elif self.phase == "header":
            header, has_ended, rest = self._held.partition(harmony[2])
            if has_ended and _is_thought(header, harmony[1]):
                self.phase, self._held = "thought", "\n\n" + rest
            elif has_ended:  # a tool's name is in the header alone
                self.phase, self._held = "answer", " ".join([*re.findall(r"to=[\w.-]+", header), rest])
        elif self.phase == "thought":
            if (at := self._held.find(closing)) >= 0:
                self._think(at)
                self.phase, self._held = "header" if harmony else "gap", self._held[len(closing) :]
                self.is_closed = True
            else:
                self._think(max(0, len(self._held) - len(closing) + 1))
        elif rest := re.sub(f"^\n{{0,{MOST_BREAKS}}}" if self._is_strict else r"^\s*", "", self._held):
            self.phase, self._held = "answer", rest
        return self.phase != before
