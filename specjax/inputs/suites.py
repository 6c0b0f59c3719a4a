"""A paper's benchmarks: prompt files that are pinned by hash, and the figures that it gives for them."""

import hashlib
import http.client
import logging
import random
import urllib.request
from collections.abc import Container
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from specjax.inputs import schema
from specjax.inputs.prompt_files import FilePrompt, OnError, read_prompts
from specjax.inputs.schema import Count, Maybe, Text
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import cache_folder
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

SUITE = "suite"  # as a config's `prompts`
MOST_BYTES, TIMEOUT_SECONDS = 2**28, 30


class Benchmark(schema.Config):
    name: Text
    path: Text  # under the suite's source
    blob: Annotated[str, StringConstraints(pattern="^[0-9a-f]{40}$")]  # as `git hash-object` gives
    sample: Maybe[Count] = None  # of a longer file, so many rows are drawn


class Published(schema.Config):
    target: Text
    draft: Text
    temperature: float
    tau: dict[str, float]  # by benchmark


class Suite(schema.Config):
    """A paper's benchmarks. They are used when `prompts` is "suite".

    Attributes:
        source: A URL or a folder.
        benchmarks: Dicts of `name`, the `path` of a prompt file of up to 256 MiB under the source, its `blob`
            from `git hash-object`, and optionally a `sample` of so many rows.
        unused: Fields of its files to leave out with no warning.
        seed: For the samples, which `random.Random(seed).shuffle` draws.
        published, citation: Dicts of `target`, `draft`, `temperature` and `tau` by benchmark; their source.
    """

    source: Text = "."  # the URL of a commit's files, or a clone
    benchmarks: tuple[Benchmark, ...] = ()
    seed: int = 0  # of the samples
    unused: tuple[Text, ...] = ()  # fields to leave out with no warning
    citation: Maybe[Text] = None
    published: tuple[Published, ...] = ()

    def prompts(
        self, beside: Path, wanted: Container[str], column: str | None, on_error: OnError
    ) -> list[FilePrompt]:
        """Each benchmark is a category. Only those that are wanted are fetched."""
        found = []
        for each in (each for each in self.benchmarks if each.name in wanted):
            rows = read_prompts(self._checked_file(each, beside), column, on_error, self.unused)
            if each.sample and len(rows) > each.sample:
                random.Random(self.seed).shuffle(rows)  # Python's own, as DeepSpec draws its rows with that
            found += [
                FilePrompt(x.prompt, x.where, each.name, x.follow_ups, x.answer) for x in rows[: each.sample]
            ]
        return found

    def _checked_file(self, benchmark: Benchmark, beside: Path) -> Path:
        is_remote = self.source.startswith(("https://", "http://"))
        if is_remote:
            with files.explained_writing(Path("SPECJAX_CACHE")):
                path = cache_folder("prompts") / f"{benchmark.blob}{Path(benchmark.path).suffix}"
            if path.is_file() and _has_hash(path.read_bytes(), benchmark.blob):
                return path
            log.info("Fetching %s", where := f"{self.source.rstrip('/')}/{benchmark.path}")
        else:
            where = str(path := locate(self.source, beside) / benchmark.path)
        try:
            opened = urllib.request.urlopen(where, timeout=TIMEOUT_SECONDS) if is_remote else path.open("rb")
            with opened:
                content = opened.read(MOST_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            remedy = "give the folder of a clone as suite.source"
            raise SpecjaxError(f"{where!r} cannot be read ({brief(error)}); {remedy}") from None
        if not _has_hash(content, benchmark.blob):
            cause = f"{where!r} is not the file that the suite pins, whose git hash is {benchmark.blob}"
            raise SpecjaxError(f"{cause}; give as suite.source a clone at the commit that the config names")
        if is_remote:
            files.write_atomically(path, content)
        return path


def _has_hash(content: bytes, blob: str) -> bool:
    """On Windows, git checks text out with other line ends."""
    versions = content, content.replace(b"\r\n", b"\n")
    return any(hashlib.sha1(b"blob %d\0%b" % (len(x), x)).hexdigest() == blob for x in versions)
