"""Writes docs/reference from the docstrings, the command line and the config schemas: `make reference`.

A docstring is Markdown. A line that ends in a colon, over indented `name: meaning` entries, becomes a table.
"""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import specjax
from specjax import distill, study
from specjax.cli.main import _parser
from specjax.core.protocols import Round, Scores
from specjax.distill.config import DistillConfig
from specjax.distill.students.protocol import TrainingBatch
from specjax.inputs.schema import Config
from specjax.study.config import Keys
from specjax.study.replaying import Replay

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make reference`. Change the docstring, the flag or the schema instead. -->"
DECODING = ["load", "Decoder", "SamplingParams", "Result", "Stats", "Tree", "SpecjaxError"]
PARTS = ["Drafter", "Draft", "Context", "Effort", "Span", "Policy", "Choice", "Verifier", "Verdict", "Model"]
RUNS = ["load_run", "Run"]
SHAPES = (
    "In shapes, B is the rows, S the slots of the KV cache, W the drafts, N the tokens of a pass, "
    "V the vocabulary, H the hidden size and F the features."
)
# They have docstrings for the package's own use.
INTERNAL = {"filters", "costly_filters", "request_params", "pass_metrics", "logit_width", "preferences"}
INTERNAL |= {"has_processors", "replace", "Tree.max_gamma", "Drafter.can_cut_back", "Round.notes"}
INTERNAL |= {"live_outputs"}
INTERNAL |= {"HeadDrafter.model", "WrappedDrafter.inner_name", "Context.history", "Context.lookup"}
INTERNAL |= {f"Trainer.{name}" for name in ("batch", "gradient", "update", "trace")}
_SECTION = re.compile(r"^([A-Z][\w ]*):\n((?:    .*\n?)+)", re.MULTILINE)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def split(documented: object) -> tuple[str, dict[str, dict[str, str]]]:
    """A docstring's prose, and its sections' entries."""
    text = inspect.cleandoc(documented.__doc__ or "")
    if not text or text.startswith(f"{getattr(documented, '__name__', '')}("):  # a dataclass makes up its own
        raise ValueError(f"{documented} has no docstring")
    sections = {
        title: dict(line.strip().split(": ", 1) for line in re.sub(r"\n {8}", " ", body).splitlines())
        for title, body in _SECTION.findall(text)
    }
    return _SECTION.sub("", text).strip(), sections


def entries(title: str, meanings: dict[str, str], defaults: dict[str, Any], prefix: str = "") -> str:
    def with_default(name: str) -> str:
        return prefix + name + (f"={literal(defaults[name])}" if name in defaults else "")

    rows = ([code(map(with_default, names.split(", "))), meaning] for names, meaning in meanings.items())
    return table(
        [{"Args": "Arguments"}.get(title, title) + ", with defaults" * bool(defaults), "Meaning"], rows
    )


def shape(annotation: object) -> str:
    """Of a jaxtyping array, which may be optional."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    axes = next((each.dim_str for each in options if hasattr(each, "dim_str")), "")
    return f"[{', '.join(axes.split())}]" if axes.strip() else ""


def commented_attributes(kind: type) -> dict[str, str]:
    """Each has its shape, and `#:` comments above it or a `#` one after it."""
    pattern = r"^((?:    #: .*\n)*)    ([a-z]\w*): .*?(?:  # (?!type:)(.*))?$"
    source, found = inspect.getsource(kind).replace(kind.__doc__ or "", ""), {}
    for above, name, after in re.findall(pattern, source, re.MULTILINE):
        about = " ".join(above.replace("#:", "").split()) or after[:1].upper() + after[1:]
        about += "." * (about[-1:] not in ".?")
        size = shape(kind.__annotations__[name])
        if (about or size) and f"{kind.__name__}.{name}" not in INTERNAL:
            found[name] = f"`{size}` {about}".strip() if size else about
    return found


def signature(name: str, function: Any) -> str:
    found, words = inspect.signature(function), []
    for each in (each for each in found.parameters.values() if each.name not in ("self", "in_order")):
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else literal(each.default)
        default = default and f"={default if len(default) < 20 else '...'}"
        words.append(f"{stars}{each.name}{shape(each.annotation)}{default}")
    gives = shape(found.return_annotation)
    return f"`{name}({', '.join(words)})`" + f" gives `{gives}`" * bool(gives)


def describe(name: str, value: Any, level: int = 2) -> Iterator[str]:
    prose, sections = split(value)
    defaults = {}
    yield f"{'#' * level} `{name}`"
    if inspect.isfunction(value):
        yield signature(name.rpartition(".")[2], value)
    elif value is distill.Trainer or value is specjax.Tree:
        yield signature(name, value)
    if inspect.isclass(value):
        described = sections.pop("Attributes", {})
        named = {each for names in described for each in names.split(", ")}
        commented = {key: x for key, x in commented_attributes(value).items() if key not in named}
        order = list(inspect.get_annotations(value))
        rows = [*commented.items(), *described.items()]
        rows.sort(key=lambda row: [*order, row[0].split(", ")[0]].index(row[0].split(", ")[0]))
        sections = ({"Attributes": dict(rows)} if rows else {}) | sections
        if value is specjax.SamplingParams:
            defaults = dataclasses.asdict(value())
            require_described(name, defaults, described)
        elif not dataclasses.is_dataclass(value):
            defaults = {key: vars(value)[key] for key in commented if key in vars(value)}
    yield prose
    yield from (entries(title, meanings, defaults) for title, meanings in sections.items())
    for key, member in vars(value).items() if inspect.isclass(value) or inspect.ismodule(value) else ():
        is_own = inspect.isfunction(member) and member.__module__ == getattr(
            value, "__module__", value.__name__
        )
        is_public = not key.startswith("_") and not {key, f"{name}.{key}"} & INTERNAL
        if (is_own or isinstance(member, property)) and is_public and member.__doc__:
            yield from describe(f"{name}.{key}", member, level + 1)


def require_described(owner: str, names: Iterable[str], meanings: dict[str, str]) -> None:
    if wrong := set(names) ^ {name for names in meanings for name in names.split(", ")}:
        raise ValueError(f"{owner} and its docstring differ in {sorted(wrong)}")


def keys(title: str, schema: type[Config], prefix: str = "") -> Iterator[str]:
    (prose, sections), defaults = split(schema), schema.defaults()
    inner = [name for name, default in defaults.items() if isinstance(default, dict)]
    require_described(schema.__name__, defaults.keys() - inner, sections["Attributes"])
    yield from (title, prose, entries("Keys", sections["Attributes"], defaults, prefix))
    for name in inner:
        yield from keys(f"### `{name}`", schema.model_fields[name].annotation, f"{name}.")


def commands() -> Iterator[str]:
    """A group of flags that an earlier command has is only linked to."""
    (parsers,) = (x.choices for x in _parser()._actions if isinstance(x, argparse._SubParsersAction))
    first_with: dict[str, str] = {}
    for name, parser in parsers.items():
        yield from (f"## `specjax {name}`", parser.description, parser.epilog or "")
        rows, shared = [], {}
        for action in (x for x in parser._actions if x.dest != "help"):
            choices = f"{{{','.join(action.choices)}}}" if action.choices else action.dest.upper()
            value = [] if action.nargs == 0 else [action.metavar or choices]
            flag = " ".join([", ".join(action.option_strings), *value]).strip()
            default = parser.get_default(action.dest)
            about = (action.help or "") % {"default": default} + " (required)" * action.required
            if (owner := first_with.setdefault(flag + about, name)) == name or not action.option_strings:
                rows.append([f"`{flag}`", about.strip()])
            else:
                shared.setdefault(owner, []).append(action.option_strings[0])
        yield table(["Argument", "Meaning"], rows)
        yield from (f"As for [`{owner}`](#specjax-{owner}): {code(x)}." for owner, x in shared.items())


def members(module: Any, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield from describe(name, getattr(module, name))


def pages() -> dict[str, str]:
    built_in = sorted(set(specjax.__all__) - {*DECODING, *PARTS, *RUNS, "Processor", "study", "distill"})
    found = {
        "decoding": [
            "# Decoding",
            "These names are in `specjax`. B is the batch's rows.",
            *members(specjax, DECODING),
        ],
        "parts": [
            "# Parts",
            "These names are in `specjax`. [Adding a method](../guides/extending.md) shows their use.",
            SHAPES,
            *members(specjax, [*PARTS, "Processor", *built_in]),
            *describe("Scores", Scores),
            *describe("Round", Round),
        ],
        "study": [
            "# specjax.study",
            "`load_run` and `Run` are in `specjax` itself.",
            *members(specjax, RUNS),
            *members(study, study.__all__),
            *describe("Replay", Replay),
        ],
        "distill": [
            "# specjax.distill",
            *members(distill, distill.__all__),
            *describe("TrainingBatch", TrainingBatch),
        ],
        "command-line": [
            "# Command line",
            "`python -m specjax` is the same program. Results go to standard output, with control characters "
            "spelt out. Thoughts, progress and statistics go to standard error. "
            "The exit status is 2 for a mistake, and 130 after Ctrl-C.",
            *commands(),
            "## Environment",
            entries("Variable", split(specjax)[1]["Environment"], {}),
        ],
        "configs": ["# Config keys", *keys("## Experiments", Keys), *keys("## Distillation", DistillConfig)],
    }
    return {name: "\n\n".join([NOTICE, *filter(None, parts)]) + "\n" for name, parts in found.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / f"{name}.md").write_text(text)
