"""Which workers of a cluster hold which device, kept up to date as they join and leave."""

import threading
import time
import uuid
from typing import Any

from autotune.measure.cluster import worker
from autotune.measure.cluster.results import fetched
from autotune.measure.remote import wire
from autotune.measure.remote.measurer import SILENCE_SECONDS
from autotune.measure.remote.models import model_of

_POLL_SECONDS = 0.25


class Roster:
    def __init__(self, client: Any, target: str | None) -> None:
        self._client, self._target = client, target
        self._questions: dict[str, Any] = {}  # Dask futures, by the worker's address
        self._answers: dict[str, wire.Offer | str] = {}  # or why it has no device
        self._heard = time.monotonic()
        self._closed = threading.Event()
        self.is_complete = False  # every worker present has answered
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _is_current(self) -> bool:
        return time.monotonic() - self._heard < SILENCE_SECONDS

    def offers(self) -> dict[str, wire.Offer]:
        answers = self._answers if self._is_current() else {}
        return {address: answer for address, answer in answers.items() if isinstance(answer, wire.Offer)}

    def trouble(self) -> str:
        if not self._is_current() or self._client.status != "running":
            return "the Dask scheduler does not answer"
        reasons = {
            each if isinstance(each, str) else f"it has {model_of(each.device)}" for each in self._answers.values()
        }
        return f"no Dask worker has the device: {'; '.join(sorted(reasons))}" if reasons else "no Dask worker is ready"

    def _watch(self) -> None:
        while not self._closed.is_set():
            try:
                self._update()
            except Exception:  # Dask has many for a scheduler that is gone
                self._answers, self._questions = {}, {}
            self._closed.wait(_POLL_SECONDS if self._answers else _POLL_SECONDS / 5)

    def _update(self) -> None:
        # Not `scheduler_info`, which answers from memory when the scheduler is gone.
        present = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        answers = {
            address: answer
            for address, answer in self._answers.items()
            if address in present and _still_holds(answer, present[address]["resources"])
        }
        questions = {
            address: self._questions.get(address) or self._ask(address) for address in present.keys() - answers.keys()
        }
        for address in [address for address, question in questions.items() if question.done()]:
            question = questions.pop(address)
            try:
                answers[address] = wire.decode(fetched(self._client, question, SILENCE_SECONDS), wire.Offer)
            except TimeoutError:
                continue
            except Exception as error:  # whatever a worker with no device, or no autotune, raises
                answers[address] = " ".join(str(error).split()) or type(error).__name__
            finally:
                question.release()
        self._answers, self._questions, self._heard = answers, questions, time.monotonic()
        self.is_complete = not questions

    def _ask(self, address: str) -> Any:
        key = f"autotune-open-{uuid.uuid4().hex}"
        return self._client.submit(
            worker.open_device, wire.PROTOCOL, self._target, key=key, workers=[address], priority=1
        )

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(_POLL_SECONDS)


def _still_holds(answer: wire.Offer | str, resources: dict[str, float]) -> bool:
    """Not so after a restart at the same address."""
    return isinstance(answer, str) or worker.resource_of(model_of(answer.device)) in resources
