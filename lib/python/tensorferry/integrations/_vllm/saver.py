"""Prefill's side: a prompt's blocks go to the arena, a few layers to a ticket, beside the model."""

from __future__ import annotations

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

import tensorferry
from tensorferry.integrations._vllm import layout
from tensorferry.integrations._vllm.messages import Step
from tensorferry.integrations._vllm.worker import Worker

_logger = logging.getLogger("vllm.tensorferry")


@dataclass
class _Saving:
    key: str
    blocks: np.ndarray[tuple[int], np.dtype[np.int64]]
    parts: list[list[str]]
    puts: list[Future[None]] = field(default_factory=list)  # One for each part, once it is ready.
    failed: bool = False
    request_has_finished: bool = False


class Saver:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._thread = ThreadPoolExecutor(1, "tensorferry-save")
        self._savings: dict[str, _Saving] = {}  # By request.
        self._of_this_step: list[_Saving] = []
        self._computed: set[str] = set()

    def before_step(self, step: Step) -> None:
        """Returns once nothing reads the blocks that this step may overwrite."""
        for key in step.aborted_saves:
            self._worker.endpoint.cancel(key)
        for name in step.losing_blocks:
            if saving := self._savings.get(name):
                wait(saving.puts)

    def begin_step(self, step: Step) -> None:
        self._computed.clear()
        for name, save in step.saves.items():
            parts = layout.parts_of(self._worker.layers, len(save.blocks))
            self._savings[name] = _Saving(save.key, np.array(save.blocks, np.int64), parts)
            self._of_this_step.append(self._savings[name])

    def on_computed(self, layer: str) -> None:
        if self._of_this_step:
            self._computed.add(layer)
            self._start_ready_parts()

    def end_step(self) -> None:
        """Saves the rest. Within a CUDA graph, vLLM reports no layer."""
        if self._of_this_step:
            self._computed.update(self._worker.layers)
            self._start_ready_parts()
            self._of_this_step.clear()

    def take_finished(self, finished_requests: set[str]) -> set[str]:
        """The finished requests whose blocks are no longer read."""
        for name in finished_requests & self._savings.keys():
            self._savings[name].request_has_finished = True
        ended = {
            name
            for name, saving in self._savings.items()
            if saving.request_has_finished and all(put.done() for put in saving.puts)
        }
        for name in ended:
            del self._savings[name]
        return ended

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start_ready_parts(self) -> None:
        mark = None
        for saving in self._of_this_step:
            for index in range(len(saving.puts), len(saving.parts)):
                if not self._computed.issuperset(saving.parts[index]):
                    break
                mark = mark or self._worker.mark()
                saving.puts.append(self._thread.submit(self._put, saving, index, mark))

    def _put(self, saving: _Saving, index: int, mark: tensorferry.StreamMark | None) -> None:
        endpoint, caches = self._worker.endpoint, self._worker.caches
        key = f"{saving.key}/{index}"
        if not saving.failed:
            pages = {
                name: tensorferry.Pages(caches[name], saving.blocks) for name in saving.parts[index]
            }
            try:
                endpoint.put(pages, saving.key, key, readers=None, stream=mark)
                return
            except tensorferry.Cancelled:
                return
            except tensorferry.Error as error:
                saving.failed = True
                _logger.error("cannot save a KV cache, so its load will fail: %s", error)
        # A key that has ended fails a get at once. One that was never put would have it wait.
        endpoint.drop(endpoint.put({}, key=key))
