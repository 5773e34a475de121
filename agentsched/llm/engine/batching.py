"""Continuous batching. A step chooses a batch, runs it and accounts for it.

- Completions start in the order in which they came, when their prompt and `max_tokens` fit the KV budget.
  That room is reserved, so whatever has started can finish, and nothing overtakes a large one.
- A step is a prefill or a decode. When both have work they take turns, so a long prompt holds the
  others up for one chunk at a time.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Literal

import torch

from agentsched.core.errors import InputError, LlmError, check_count, unknown
from agentsched.llm.engine import loading, sampling, template
from agentsched.llm.engine.completion import Completion
from agentsched.llm.engine.kv import Extent, KvPool, affordable_tokens
from agentsched.llm.engine.packed import Chunk
from agentsched.llm.engine.params import is_whole, parse_params
from agentsched.llm.engine.runner import Runner
from agentsched.llm.engine.text import TextStream, hidden_tokens
from agentsched.llm.messages import Prompt
from agentsched.llm.steps import EngineInfo, Progress, Step

_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}

_Batch = list[tuple[Completion, Chunk]]


class Engine:
    """A model and the completions under way. It has no thread and no clock: its owner calls `step`."""

    def __init__(
        self,
        folder: Path,
        *,
        device: str = "auto",
        attention: str = "agentsched",
        kv_tokens: int | None = None,
        max_seqs: int = 256,
        prefill_tokens: int | None = None,
    ) -> None:
        check_count("kv_tokens", kv_tokens, minimum=2)
        check_count("max_seqs", max_seqs)
        check_count("prefill_tokens", prefill_tokens)
        if attention not in ("agentsched", "sdpa"):
            raise unknown("attention", str(attention), ("agentsched", "sdpa"))
        target = loading.pick_device(device)
        name = loading.model_name(Path(folder))
        try:
            with loading.silenced():
                model, self._tokenizer = loading.load(Path(folder), target)
                sampling.check_generation_config(model.generation_config)
                with torch.inference_mode():
                    self._runner = Runner(model, own_kernel=attention == "agentsched")
        except Exception as error:  # transformers has no error type for a folder that it cannot use.
            raise InputError(f"cannot run model {name}: {_first_line(error)}") from error
        self._generation = model.generation_config
        self._context_tokens = loading.context_tokens(model.config)
        self._hidden = hidden_tokens(self._tokenizer)
        self._pool = self._make_pool(kv_tokens, max_seqs)
        self._prefill_tokens = prefill_tokens or _PREFILL_TOKENS[target.type]
        self._waiting: OrderedDict[int, Completion] = OrderedDict()
        self._running: dict[int, tuple[Completion, Extent]] = {}
        self._prefilled_last = False
        self.info = EngineInfo(
            model=name,
            device=target.type,
            dtype=str(model.dtype).removeprefix("torch."),
            attention=self._runner.kernel_name,
            kv_tokens=self._pool.tokens,
            max_seqs=max_seqs,
        )

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def waiting(self) -> int:
        """The completions whose prefill has not begun."""
        return len(self._waiting)

    @property
    def kv_used(self) -> int:
        """The tokens of the KV budget that running completions have reserved."""
        return self._pool.used

    def add(self, id: int, prompt: Prompt) -> None:
        """Queue a completion, or raise LlmError if it can never run."""
        if id in self._waiting or id in self._running:
            raise LlmError(f"completion {id} is already under way")
        if not is_whole(prompt.max_tokens) or prompt.max_tokens < 1:
            raise LlmError(f"max_tokens must be a whole number of at least 1, not {prompt.max_tokens!r}")
        params = parse_params(prompt.params)
        tools = prompt.tools if prompt.tools and params.tool_choice != "none" else ()
        tokens = template.encode(self._tokenizer, prompt.messages, tools)
        self._check_fits(tokens, prompt.max_tokens)
        config = self._generation
        stop = config.stop_strings or ()
        stop = (*params.stop, *([stop] if isinstance(stop, str) else stop))
        self._waiting[id] = Completion(
            id,
            tokens,
            prompt.max_tokens,
            eos=() if params.ignore_eos else sampling.eos_tokens(config),
            sampler=sampling.Sampler(params, config, len(tokens), prompt.max_tokens, self._runner.device),
            stream=TextStream(self._tokenizer, self._hidden, stop, bool(tools)),
        )

    def abort(self, id: int) -> None:
        """Forget a completion, and free its KV cache. No later step mentions it."""
        self._waiting.pop(id, None)
        if id in self._running:
            self._pool.release(self._running.pop(id)[1])

    def step(self) -> Step:
        """Run one forward pass. An engine that is not busy returns an empty step."""
        with torch.inference_mode():
            kind, batch = self._choose()
            progress = self._run(batch, decode=kind == "decode") if batch else []
        for entry in progress:
            if entry.reply or entry.error:
                self.abort(entry.id)
        return Step(kind, tuple(progress))

    def warm_up(self) -> None:
        """Pay the costs of a first call now: compiling the template, starting threads, growing the heap."""
        template.encode(self._tokenizer, [{"role": "user", "content": "Hello"}], ())
        with torch.inference_mode():
            self._runner.rehearse([[0] * max(4, min(32, self._context_tokens or 32))] * 4)

    def _make_pool(self, tokens: int | None, max_seqs: int) -> KvPool:
        shapes, device = self._runner.shapes, self._runner.device
        if tokens is None:
            tokens = affordable_tokens(shapes, device)
            tokens = min(tokens, max_seqs * (self._context_tokens or tokens))
        try:
            return KvPool(shapes, tokens, device)
        except (RuntimeError, TypeError) as error:
            size_gb = tokens * sum(shape.token_bytes for shape in shapes) / 1e9
            raise InputError(
                f"a KV budget of {tokens} tokens ({size_gb:.1f} GB) does not fit in memory"
            ) from error

    def _check_fits(self, tokens: list[int], max_tokens: int) -> None:
        if not tokens:
            raise LlmError("the prompt is empty")
        if max(tokens) >= self._runner.vocabulary:
            raise LlmError(f"the prompt holds token {max(tokens)}, for which the model has no embedding")
        for what, limit in (("model's context", self._context_tokens), ("KV budget", self._pool.tokens)):
            if limit is not None and len(tokens) + max_tokens > limit:
                raise LlmError(
                    f"a prompt of {len(tokens)} tokens with max_tokens={max_tokens} "
                    f"exceeds the {what} of {limit} tokens"
                )

    def _choose(self) -> tuple[Literal["prefill", "decode"], _Batch]:
        decodes = [
            (c, Chunk(c.tokens[-1:], extent)) for c, extent in self._running.values() if c.output_tokens
        ]
        prefills = [] if decodes and self._prefilled_last else self._choose_prefills()
        self._prefilled_last = bool(prefills)
        return ("prefill", prefills) if prefills else ("decode", decodes)

    def _choose_prefills(self) -> _Batch:
        batch: _Batch = []
        room = self._prefill_tokens
        begun = (entry for entry in list(self._running.values()) if not entry[0].output_tokens)
        while room and (entry := next(begun, None) or self._start_next()):
            completion, extent = entry
            tokens = completion.tokens[extent.filled : extent.filled + room]
            batch.append((completion, Chunk(tokens, extent)))
            room -= len(tokens)
        return batch

    def _start_next(self) -> tuple[Completion, Extent] | None:
        if not self._waiting or len(self._running) >= self.info.max_seqs:
            return None
        completion = next(iter(self._waiting.values()))
        extent = self._pool.reserve(completion.kv_tokens)
        if extent is None:
            return None
        del self._waiting[completion.id]
        self._running[completion.id] = completion, extent
        return completion, extent

    def _run(self, batch: _Batch, *, decode: bool) -> list[Progress]:
        try:
            logits = self._runner.forward(self._pool, [chunk for _, chunk in batch], decode=decode)
        except (RuntimeError, MemoryError) as error:  # Out of memory, say. The next batch may well run.
            reason = f"the model failed: {_first_line(error)}"
            return [Progress(c.id, c.output_tokens, error=reason) for c, _ in batch]
        peaks, largest = logits.max(dim=-1)
        rows = zip(batch, logits, peaks.isfinite().tolist(), largest.tolist(), strict=True)
        return [
            Progress(c.id, 0) if chunk.extent.filled < len(c.tokens) else _advance(c, scores, finite, token)
            for (c, chunk), scores, finite, token in rows
        ]


def _advance(c: Completion, logits: torch.Tensor, finite: bool, largest: int) -> Progress:
    if not finite:
        return Progress(c.id, c.output_tokens, error="the model's logits are not finite")
    try:
        token = largest if c.sampler.takes_largest else c.sampler.pick(logits, c.tokens)
    except (ValueError, IndexError) as error:
        return Progress(c.id, c.output_tokens, error=f"no token can be picked: {_first_line(error)}")
    return c.accept(token)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
