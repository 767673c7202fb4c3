"""Whether the attention service can answer a request, and if not, why."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence

from attention_service.engine.engine import STOPPING, Engine
from attention_service.engine.generation import Generation, GenerationSettings
from attention_service.engine.outbox import Outbox
from attention_service.fleet.fleet import Fleet
from attention_service.layers.embeddings import overwritten
from moesplit.errors import InvalidRequest, MoesplitError, Overloaded
from moesplit.host import process
from moesplit.host.process import Condition
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.model_file import ModelFile

log = logging.getLogger(__name__)

STUCK_S = 300.0  # within one layer, apart from the waits for nodes, which have their own limits
_CHECK_S = 0.4
_RETEST_S = 2.0


class Health:
    def __init__(
        self,
        engine: Engine,
        fleet: Fleet,
        settings: GenerationSettings,
        files: Sequence[ModelFile],
        publish: Callable[[bool], None],
    ) -> None:
        self._engine = engine
        self._fleet = fleet
        self._settings = settings
        self._files = files
        self._publish = publish
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._changed_file: str | None = None
        self._stall: str | None = None
        self._failed_test: str | None = None
        self._logged: str | None = None

    def problem(self) -> str | None:
        if self._engine.stop_by is not None:
            return STOPPING
        return self._own_problem() or self._fleet.problem()

    def start(self) -> None:
        """Each has a thread, since a mount or the engine may hang."""
        for watch in (self._watch_files, self._watch_progress, self._watch_faults):
            process.vital_thread("health", watch).start()

    def stop(self) -> None:
        self._stopped.set()

    def update(self) -> None:
        """Tells the health service, the log and a supervisor. For any thread."""
        with self._lock:
            self._publish(not self.problem())
            own = self._own_problem()
            if own == self._logged:
                return
            self._logged = own
            if own:
                log.error("no longer serving: %s", own)
            else:
                log.info("serving again")
            condition = Condition.FILE_CHANGED if self._changed_file else Condition.RUNNING
            process.report(Condition.STUCK if self._stall else condition)

    def _own_problem(self) -> str | None:
        return self._stall or self._changed_file or self._failed_test

    def _watch_files(self) -> None:
        while not self._stopped.wait(_CHECK_S):
            changed = next((file for file in self._files if file.has_changed()), None)
            self._changed_file = overwritten(changed) if changed else None
            self.update()

    def _watch_progress(self) -> None:
        while not self._stopped.wait(_RETEST_S):
            answered = self._engine.ping()
            silent_s = 0.0  # counted in waits, so that a pause of the whole process is left out
            while not answered.wait(_CHECK_S) and not self._stopped.is_set():
                silent_s = 0.0 if self._fleet.is_awaited() else silent_s + _CHECK_S
                if silent_s > STUCK_S:
                    self._stall = f"a step has made no progress for {STUCK_S:.0f} s"
                    self.update()
            self._stall = None
            self.update()

    def _watch_faults(self) -> None:
        """After a step has failed, the smallest of requests shows whether all would."""
        while not self._stopped.is_set():
            if self._engine.has_faulted.wait(_RETEST_S):
                self._engine.has_faulted.clear()
            elif not self._failed_test:
                continue
            self._failed_test = self._test()
            self.update()
            if self._failed_test:
                time.sleep(_RETEST_S)

    def _test(self) -> str | None:
        if self._fleet.outage():
            return None
        prompt = [pb.Piece(text="a")]
        request = pb.GenerateRequest(prompt=prompt, max_tokens=1, cache_salt=secrets.token_hex(8))
        request.request_id = "self-check"
        generation = Generation(request, self._settings, Outbox())
        try:
            generation.prepare()
            self._engine.reserve(generation)
        except (InvalidRequest, Overloaded):  # neither says anything about the steps
            return None
        self._engine.submit([generation])
        last = generation.outbox.get()[-1]
        while not last.is_last:
            last = generation.outbox.get()[-1]
        if isinstance(last.outcome, MoesplitError) and not self._fleet.outage():
            return f"even a request for one token fails: {last.outcome}"
        return None
