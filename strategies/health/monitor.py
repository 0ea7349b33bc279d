"""Finds out why an exchange between workers does not finish, and ends it with that reason."""

import dataclasses
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from strategies.health import messages, save_detection, timeout
from strategies.health.event_log import Bulletin, Notice
from strategies.runtime import logs
from strategies.transport.base import Wire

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

    def __init__(self, wire: Wire, bulletin: Bulletin) -> None:
        self._wire, self._bulletin = wire, bulletin
        self.wait: Wait | None = None
        self.exchanges = 0
        self.failed_steps = 0
        self.saving = 0
        self.missing_replicas = ""
        self.failure: tf.errors.OpError | None = None
        self.culprit: int | None = None
        self.on_failure: list[Callable[[Exception], None]] = [wire.interrupt]
        self.statuses: dict[int, Notice] = {}
        self.departures: dict[int, Notice] = {}
        self._stumbles: dict[int, Notice] = {}
        self._last_saving: float | None = None
        self._lock = threading.Lock()
        bulletin.on("status", self._note_status)
        bulletin.on("roll call", lambda _: self._post_status())
        bulletin.on("stumbled", lambda notice: self._stumbles.update({notice["worker"]: notice}))
        bulletin.on("failed", lambda n: self._adopt(n["error"], n["culprit"], n["cause"]))

    def announce(self) -> None:
        if (wait := self.wait) and not wait.announced:
            wait.announced = True
            self._post_status()

    def stumble(self, error: BaseException) -> None:
        """Notes that a step failed here, so that it is not silently paired with a peer's."""
        self.failed_steps += 1
        if self.failure is None:
            self._bulletin.post(
                "stumbled",
                steps=self.failed_steps,
                exchanges=self.exchanges,
                cause=messages.describe(error),
            )

    def fail(self, kind: str, culprit: int | None, cause: str) -> tf.errors.OpError:
        """Ends the job for all workers. Returns the first failure, which may be an earlier one."""
        if self.failure is None:
            self._bulletin.post("failed", error=kind, culprit=culprit, cause=cause)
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
                logs.note_failure(self._wire.index, culprit, cause)
                # Said at once: the job may be killed before the exception reaches the top.
                logs.logger.error("%s: %s", _ERRORS[kind].__name__, cause)
                self.culprit, self.failure = culprit, _ERRORS[kind](None, None, cause)
                for interrupt in self.on_failure:
                    interrupt(self.failure)
            return self.failure

    def _post_status(self) -> None:
        wait, saved = self.wait, self._last_saving
        self._bulletin.post(
            "status",
            number=wait.number if wait else self.exchanges,
            tag=wait and wait.tag,
            signature=wait and wait.signature,
            failed_steps=self.failed_steps,
            since_saving=None if saved is None else time.monotonic() - saved,
            missing_replicas=self.missing_replicas,
        )

    def _note_status(self, notice: Notice) -> None:
        self.statuses[notice["worker"]] = {**notice, "time": time.monotonic()}

    def tick(self, elapsed: float, interrupted: bool) -> None:
        if self.saving or save_detection.main_thread_is_saving():
            self._last_saving = time.monotonic()
        wait = self.wait
        if wait is None or self.failure is not None:
            return
        wait.waited += elapsed
        if interrupted and wait.waited > 0.5:
            me = self._wire.index
            self.fail("lost", me, f"worker {me} was interrupted in {wait.operation}.")
        if wait.waited >= _SUSPICIOUS_SECONDS:
            self.announce()
        for check in (self._check_stumbles, self._check_departures, self._check_signatures):
            check(wait)
        if wait.waited >= wait.next_probe:
            wait.next_probe = wait.waited + 2
            self._check_deaths(wait)
        self._check_clock(wait)

    def _check_stumbles(self, wait: Wait) -> None:
        for worker, notice in list(self._stumbles.items()):
            if notice["steps"] > self.failed_steps and notice["exchanges"] < wait.number:
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} raised {notice['cause']}\nIt gave up a step that the other "
                    f"workers are still in ({wait.operation}), so the job cannot go on.",
                )

    def _check_departures(self, wait: Wait) -> None:
        for worker, notice in list(self.departures.items()):
            if notice["exchanges"] < wait.number:
                how = f"raised {notice['cause']}\nIt left" if notice["cause"] else "left"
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
                sides = {self._wire.index: wait.signature, worker: status["signature"]}
                self.fail("mismatch", None, messages.mismatch_message(sides))

    def _check_deaths(self, wait: Wait) -> None:
        for worker in self._peers():
            if worker in self.departures or not self._wire.is_gone(worker):
                continue
            # Its last notice, or that of the worker that it followed, may be on its way.
            if not self._bulletin.wait_until(lambda: self.failure or self.wait is not wait, 0.3):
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
                self._bulletin.post("roll call")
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

    def _absentees(self, wait: Wait, answers: dict[int, Notice]) -> tuple[list[int], str]:
        if self._wire.index not in answers and self._wire.index != 0:
            return [0], "worker 0 (no answer: frozen or cut off)"
        silent = [w for w in self._peers() if w not in answers and w not in self.departures]
        late = [w for w in self._peers() if w in answers and answers[w]["number"] < wait.number]
        groups = {"no answer: frozen or cut off": silent}
        for worker in late:
            groups.setdefault(messages.why_late(answers[worker]), []).append(worker)
        text = " and ".join(f"{logs.name_all('worker', w)} ({s})" for s, w in groups.items() if w)
        return silent + late, text or "the network (every worker has got there)"

    def _peers(self) -> list[int]:
        return [worker for worker in range(self._wire.size) if worker != self._wire.index]
