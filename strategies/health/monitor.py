"""Finds out why an exchange between workers does not finish, and ends it with that reason."""

import dataclasses
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from strategies.health import messages, save_detection, timeout
from strategies.health.event_log import Event, EventLog
from strategies.runtime import logs
from strategies.transport.base import Transport

_SUSPICIOUS_SECONDS = 1.0
_ROLL_CALL_SECONDS = 1.0
_LONG_SAVE_SECONDS = 600.0
_ERRORS = {
    "deadline": tf.errors.DeadlineExceededError,
    "mismatch": tf.errors.InvalidArgumentError,
    "lost": tf.errors.AbortedError,
}


@dataclasses.dataclass
class Wait:
    """This worker's exchange in progress."""

    number: int
    tag: int
    signature: str
    timeout: float
    waited: float = 0.0
    announced: bool = False
    forgiven: float = 0.0
    warned: bool = False
    next_probe: float = _SUSPICIOUS_SECONDS
    roll_called: float | None = None

    @property
    def operation(self) -> str:
        return messages.excerpt(self.signature, 0)


class Monitor:
    """Costs an exchange nothing until it has waited a second. Then the workers compare notes."""

    def __init__(self, transport: Transport, events: EventLog) -> None:
        self._transport, self._events = transport, events
        self.wait: Wait | None = None
        self.exchanges = 0
        self.failed_steps = 0
        self.saving = 0
        self.missing_replicas = ""
        self.failure: tf.errors.OpError | None = None
        self.culprit: int | None = None
        self.on_failure: list[Callable[[Exception], None]] = [transport.interrupt]
        self.statuses: dict[int, Event] = {}
        self.departures: dict[int, Event] = {}
        self._step_errors: dict[int, Event] = {}
        self._last_saving: float | None = None
        self._lock = threading.Lock()
        events.on("status", self._note_status)
        events.on("roll call", lambda _: self._post_status())
        events.on("step_error", lambda event: self._step_errors.update({event["worker"]: event}))
        events.on("failed", lambda n: self._adopt(n["error"], n["culprit"], n["cause"]))

    def announce(self) -> None:
        if (wait := self.wait) and not wait.announced:
            wait.announced = True
            self._post_status()

    def report_step_error(self, error: BaseException) -> None:
        """Notes that a step failed here, so that it is not silently paired with a peer's."""
        self.failed_steps += 1
        if self.failure is None:
            self._events.post(
                "step_error",
                steps=self.failed_steps,
                exchanges=self.exchanges,
                cause=messages.describe(error),
            )

    def fail(self, kind: str, culprit: int | None, cause: str) -> tf.errors.OpError:
        """Ends the job for all workers. Returns the first failure, which may be an earlier one."""
        if self.failure is None:
            self._events.post("failed", error=kind, culprit=culprit, cause=cause)
        return self._adopt(kind, culprit, cause)

    def explain(self, wait: Wait, error: BaseException) -> tf.errors.OpError:
        """Returns the cause of a transport's own error, which rarely names it."""
        wait.waited = max(wait.waited, wait.next_probe)
        deadline = time.monotonic() + 4
        while self.failure is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.fail("lost", None, f"{wait.operation} failed with {messages.describe(error)}")

    def _adopt(self, kind: str, culprit: int | None, cause: str) -> tf.errors.OpError:
        with self._lock:
            if self.failure is None:
                logs.note_failure(self._transport.index, culprit, cause)
                # Said at once: the job may be killed before the exception reaches the top.
                logs.logger.error("%s: %s", _ERRORS[kind].__name__, cause)
                self.culprit, self.failure = culprit, _ERRORS[kind](None, None, cause)
                for interrupt in self.on_failure:
                    interrupt(self.failure)
            return self.failure

    def _post_status(self) -> None:
        wait, saved = self.wait, self._last_saving
        self._events.post(
            "status",
            number=wait.number if wait else self.exchanges,
            tag=wait and wait.tag,
            signature=wait and wait.signature,
            failed_steps=self.failed_steps,
            since_saving=None if saved is None else time.monotonic() - saved,
            missing_replicas=self.missing_replicas,
        )

    def _note_status(self, event: Event) -> None:
        self.statuses[event["worker"]] = {**event, "time": time.monotonic()}

    def tick(self, elapsed: float, interrupted: bool) -> None:
        if self.saving or save_detection.main_thread_is_saving():
            self._last_saving = time.monotonic()
        wait = self.wait
        if wait is None or self.failure is not None:
            return
        wait.waited += elapsed
        if interrupted and wait.waited > 0.5:
            me = self._transport.index
            self.fail("lost", me, f"worker {me} was interrupted in {wait.operation}.")
        if wait.waited >= _SUSPICIOUS_SECONDS:
            self.announce()
        for check in (self._check_step_errors, self._check_departures, self._check_signatures):
            check(wait)
        if wait.waited >= wait.next_probe:
            wait.next_probe = wait.waited + 2
            self._check_deaths(wait)
        self._check_clock(wait)

    def _check_step_errors(self, wait: Wait) -> None:
        for worker, event in list(self._step_errors.items()):
            if event["steps"] > self.failed_steps and event["exchanges"] < wait.number:
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} raised {event['cause']}\nIt gave up a step that the other "
                    f"workers are still in ({wait.operation}), so the job cannot go on.",
                )

    def _check_departures(self, wait: Wait) -> None:
        for worker, event in list(self.departures.items()):
            if event["exchanges"] < wait.number:
                how = f"raised {event['cause']}\nIt left" if event["cause"] else "left"
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} {how} while the others still need it for {wait.operation}. "
                    "Every worker must run the same steps.",
                )

    def _check_signatures(self, wait: Wait) -> None:
        for worker, status in list(self.statuses.items()):
            if status["failed_steps"] != self.failed_steps:
                continue  # That explains the tags, and the worker with fewer says so.
            if status["number"] == wait.number and status["tag"] not in (None, wait.tag):
                self.announce()
                sides = {self._transport.index: wait.signature, worker: status["signature"]}
                self.fail("mismatch", None, messages.mismatch_message(sides))

    def _check_deaths(self, wait: Wait) -> None:
        for worker in self._peers():
            if worker in self.departures or not self._transport.is_gone(worker):
                continue
            # Its last notice, or that of the worker that it followed, may be on its way.
            if not self._events.wait_until(lambda: self.failure or self.wait is not wait, 0.3):
                if worker in self.departures:
                    return
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} died (it was killed, or crashed) while the others need it "
                    f"for {wait.operation}.",
                )
            return

    def _check_clock(self, wait: Wait) -> None:
        due = wait.timeout if wait.warned else min(wait.timeout, timeout.WARN_AFTER_SECONDS)
        if wait.roll_called is None:
            if wait.waited >= due - _ROLL_CALL_SECONDS:
                wait.roll_called = time.monotonic()
                self._events.post("roll call")
            return
        if wait.waited < due:
            return
        answers = {w: s for w, s in list(self.statuses.items()) if s["time"] >= wait.roll_called}
        wait.roll_called = None
        absent, text = self._absentees(wait, answers)
        if due < wait.timeout:
            wait.warned = True
            logs.logger.warning(timeout.warning_message(wait.waited, wait.operation, text))
            return
        # The clock starts again at the end of a save, unless the save itself seems stuck.
        ages = [answers[worker]["since_saving"] for worker in absent if worker in answers]
        since_saving = min((age for age in ages if age is not None), default=wait.timeout)
        if since_saving < wait.timeout and wait.forgiven < max(
            9 * wait.timeout, _LONG_SAVE_SECONDS
        ):
            wait.forgiven += wait.waited - since_saving
            wait.waited = wait.next_probe = since_saving
        elif self.wait is wait:
            message = timeout.expiry_message(wait.timeout, wait.operation, text)
            self.fail("deadline", absent[0] if absent else None, message)

    def _absentees(self, wait: Wait, answers: dict[int, Event]) -> tuple[list[int], str]:
        if self._transport.index not in answers and self._transport.index != 0:
            return [0], "worker 0 (no answer: frozen or cut off)"
        silent = [w for w in self._peers() if w not in answers and w not in self.departures]
        late = [w for w in self._peers() if w in answers and answers[w]["number"] < wait.number]
        groups = {"no answer: frozen or cut off": silent}
        for worker in late:
            groups.setdefault(messages.why_late(answers[worker]), []).append(worker)
        text = " and ".join(f"{logs.name_all('worker', w)} ({s})" for s, w in groups.items() if w)
        return silent + late, text or "the network (every worker has got there)"

    def _peers(self) -> list[int]:
        return [worker for worker in range(self._transport.size) if worker != self._transport.index]
