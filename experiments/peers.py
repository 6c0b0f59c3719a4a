"""Time transformers and a native llama.cpp on CPU: greedy, batch 1.

Neither adapter warms up on a real prompt, so discard the first run of each mode.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Literal, Self

HOST = "127.0.0.1"
STARTUP_SECONDS = 180
REQUEST_SECONDS = 600


@dataclass(frozen=True)
class Timing:
    """One generation. Prefill yields the first token or block, which `decoded` leaves out."""

    tokens: list[int]  # All new ids, including an end-of-sequence id.
    decoded: int  # How many were produced within decode_seconds; can be zero.
    prefill_seconds: float
    decode_seconds: float


class _Stopwatch:
    """A transformers streamer. It is handed the prompt, then each token or verified block."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.blocks: list[list[int]] = []

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())
        self.blocks.append(ids.flatten().tolist())

    def end(self) -> None:
        pass

    def timing(self) -> Timing:
        tokens = [token for block in self.blocks[1:] for token in block]
        started, first, last = self.times[0], self.times[1], self.times[-1]
        return Timing(tokens, len(tokens) - len(self.blocks[1]), first - started, last - first)


class Transformers:
    """`generate` with SDPA attention, uncompiled, which is how transformers runs it on CPU."""

    def __init__(self, target: str, draft: str, threads: int, lookup_tokens: int = 10) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self.lookup_tokens = lookup_tokens
        self.target, self.draft = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="sdpa")
            for name in (target, draft)
        )
        # Memory-mapped weights can be misaligned, or evicted while another system takes its turn.
        for weight in (*self.target.parameters(), *self.draft.parameters()):
            weight.data = weight.data.clone()

    def run(
        self, mode: Literal["plain", "assisted", "lookup"], prompt: list[int], max_new_tokens: int
    ) -> Timing:
        import torch

        modes = {
            "plain": {},
            "assisted": {"assistant_model": self.draft},
            "lookup": {"prompt_lookup_num_tokens": self.lookup_tokens},
        }
        if mode not in modes:
            raise ValueError(f"mode must be one of {list(modes)}, not {mode!r}")
        ids, stopwatch = torch.tensor([prompt]), _Stopwatch()
        with torch.inference_mode():
            self.target.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                repetition_penalty=1.0,
                streamer=stopwatch,
                **modes[mode],
            )
        return stopwatch.timing()


class LlamaCpp:
    """A private llama-server for the length of a `with` block, timed by its own clock."""

    def __init__(
        self,
        programs: Path,
        target_gguf: Path,
        threads: int,
        draft_gguf: Path | None = None,
        draft_max: int = 3,
        draft_p_min: float = 0.0,
        flash_attention: bool = True,
        share_weights: bool = False,  # With other servers, so that many fit in memory.
    ) -> None:
        options = {"model": target_gguf, "threads": threads, "threads-batch": threads, "device": "none"}
        options |= {"parallel": 1, "ctx-size": 2048, "flash-attn": "on" if flash_attention else "off"}
        options |= {"cache-ram": 0, "ctx-checkpoints": 0}
        # Between turns, mapped weights could be evicted and polling threads would take others' cores.
        options |= {"load-mode": "mmap" if share_weights else "none", "poll": 0}
        if draft_gguf is not None:
            options |= {"spec-type": "draft-simple", "spec-draft-model": draft_gguf}
            options |= {"spec-draft-n-max": draft_max, "spec-draft-p-min": draft_p_min}
            options |= {"spec-draft-threads": threads, "spec-draft-threads-batch": threads}
        self._command = [str(programs.resolve() / "llama-server"), "--offline", "--no-ui"]
        for name, value in options.items():
            self._command += [f"--{name}", str(value)]

    def __enter__(self) -> Self:
        with socket.create_server((HOST, 0)) as unused:
            self._port = unused.getsockname()[1]
        command = [*self._command, "--host", HOST, "--port", str(self._port)]
        # llama-server also takes options from the environment.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with ExitStack() as cleanup:
            # Append mode, so that reading the log does not move where the server writes.
            self._log = cleanup.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            self._server = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment)
            cleanup.callback(self._server.wait, timeout=30)
            cleanup.callback(self._server.kill)  # It has nothing to save.
            self._wait_until_ready()
            self.version: str = self._request("/props")["build_info"]
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def run(self, prompt: list[int], max_new_tokens: int) -> Timing:
        request = {"prompt": prompt, "n_predict": max_new_tokens, "return_tokens": True}
        # Top-1 alone is greedy, with no penalties and no softmax over the vocabulary.
        request |= {"samplers": ["top_k"], "top_k": 1, "temperature": 0, "cache_prompt": False}
        reply = self._request("/completion", request)
        tokens, timings = reply["tokens"], reply["timings"]
        if reply["truncated"] or (timings["prompt_n"], timings["predicted_n"]) != (len(prompt), len(tokens)):
            raise self._failure(f"ran out of context or timed other tokens than it was given: {timings}")
        # prompt_ms ends, and predicted_ms starts, once the first token is sampled, even with a draft.
        return Timing(tokens, len(tokens) - 1, timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3)

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while self._server.poll() is None:
            try:
                self._request("/health", timeout=5)
                return
            except RuntimeError:
                if time.monotonic() > deadline:
                    raise self._failure(f"was not ready after {STARTUP_SECONDS} s") from None
                time.sleep(0.2)
        raise self._failure(f"exited with status {self._server.returncode}")

    def _request(self, path: str, body: dict | None = None, timeout: float = REQUEST_SECONDS) -> Any:
        connection = HTTPConnection(HOST, self._port, timeout=timeout)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise self._failure(f"did not answer {path}: {error}") from error
        finally:
            connection.close()
        if response.status != 200:
            raise self._failure(f"answered {path} with {response.status}: {text}")
        return json.loads(text)

    def _failure(self, problem: str) -> RuntimeError:
        self._log.seek(0)
        return RuntimeError(f"llama-server {problem}\nIts log ends:\n{self._log.read()[-3000:]}")
