"""Finds out why an exchange between workers does not finish, and ends it with that reason."""

import dataclasses
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from strategies.health import long_work, messages, reports, stacks
from strategies.health.event_log import EventLog, Peers
from strategies.health.events import (
    Departure,
    Failure,
    FailureKind,
    Status,
    StatusRequest,
    StepError,
)
from strategies.health.timeout import Deadline
from strategies.runtime import logs

_SUSPICIOUS_SECONDS = 1.0
_PROBE_SECONDS = 0.3
_ANSWER_SECONDS = 1.0
_LONG_SAVE_SECONDS = 600.0
_SILENT = "no answer: frozen or cut off"
_ERRORS = {
    "deadline": tf.errors.DeadlineExceededError,
    "mismatch": tf.errors.InvalidArgumentError,
    "lost": tf.errors.AbortedError,
}


@dataclasses.dataclass(kw_only=True)
class Wait(Deadline):
    """This worker's exchange in progress."""

    number: int
    tag: int | None
    signature: str
    announced: bool = False
    forgiven: float = 0.0
    next_probe: float = _PROBE_SECONDS
    answers: dict[int, Status] | None = None  # Collected from a status request on.


class Monitor:
    """Watches this worker's exchanges, and calls `interrupt` once when the job fails.

    An exchange costs nothing until it has waited a second. Then the workers compare statuses.
    """

    def __init__(
        self, peers: Peers, events: EventLog, interrupt: Callable[[Exception], None]
    ) -> None:
        self._peers, self._events, self._interrupt = peers, events, interrupt
        self._others = [worker for worker in range(peers.size) if worker != peers.index]
        self.host_wait: Wait | None = None
        self.device_wait: Wait | None = None
        self.exchanges = self.failed_steps = 0
        self.missing_replicas = ""
        self.failure: tf.errors.OpError | None = None
        self.culprit: int | None = None
        self.statuses: dict[int, Status] = {}
        self.departures: dict[int, Departure] = {}
        self._step_errors: dict[int, StepError] = {}
        self._last_request: StatusRequest | None = None
        self._lock = threading.Lock()
        events.subscribe(Status, self._note_status)
        events.subscribe(StatusRequest, self._answer)
        events.subscribe(StepError, lambda event: self._step_errors.update({event.worker: event}))
        events.subscribe(Departure, lambda event: self.departures.update({event.worker: event}))
        events.subscribe(Failure, self._adopt)

    @property
    def wait(self) -> Wait | None:
        """The exchange in progress, or else a device collective that has stalled."""
        return self.host_wait or self.device_wait

    def announce(self) -> None:
        """Tells the others, once, which exchange this worker is in."""
        if (wait := self.wait) and not wait.announced:
            wait.announced = True
            self._post_status()

    def report_step_error(self, error: BaseException) -> None:
        """Notes that a step failed here, so that it is not silently paired with a peer's."""
        self.failed_steps += 1
        if self.failure is None:
            cause = messages.describe(error)
            self._events.post(StepError(self.failed_steps, self.exchanges, cause))

    def fail(self, kind: FailureKind, culprit: int | None, cause: str) -> tf.errors.OpError:
        """Ends the job for all workers. Returns the first failure, which may be an earlier one."""
        event = Failure(kind, culprit, messages.printable(cause))
        if self.failure is None:
            self._events.post(event)
        return self._adopt(event)

    def explain(self, wait: Wait, error: BaseException) -> tf.errors.OpError:
        """Returns the cause of a transport's own error, which rarely names it."""
        wait.waited = max(wait.waited, wait.next_probe, _SUSPICIOUS_SECONDS)
        deadline = time.monotonic() + 4
        while self.failure is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.fail("lost", None, f"{wait.operation} failed with {messages.describe(error)}")

    def wait_while_alive(self, awaited: Callable[[], list[int]], deadline: Deadline) -> bool:
        """Waits until no worker is `awaited`. Only the time in which one is silent counts.

        Returns False if the job ends first, and raises if that is because of this wait.
        """
        interval = min(2.0, deadline.seconds / 4)
        answers: dict[int, Status] = {}
        request = None
        while not self._events.wait_until(lambda: self.failure or not awaited(), interval):
            if not self._events.is_open:
                break
            workers = awaited()
            for worker in filter(self._peers.is_gone, workers):
                raise self.fail("lost", worker, f"worker {worker} died while {deadline.operation}.")
            before, answers = answers, dict(self.statuses)
            silent = [worker for worker in workers if answers.get(worker) is before.get(worker)]
            if self._last_request is request and self._peers.index != 0:
                silent = [0]  # Not even the request came back, and events pass through the chief.
            request = self._last_request
            # Counted in rounds, so that a pause of this process does not count against another.
            deadline.waited = deadline.waited + interval if silent else 0.0
            if message := deadline.check(f"{logs.name_all('worker', silent)} ({_SILENT})"):
                raise self.fail("deadline", silent[0], message)
            self._events.post(StatusRequest(workers))
        return not awaited()

    def _adopt(self, event: Failure) -> tf.errors.OpError:
        with self._lock:
            if self.failure is None:
                error, cause = _ERRORS[event.kind], event.cause
                reports.note_failure(self._peers.index, event.culprit, cause)
                # Said at once: the job may be killed before the exception reaches the top.
                logs.logger.error("%s: %s", error.__name__, cause)
                self.culprit, self.failure = event.culprit, error(None, None, cause)
                self._interrupt(self.failure)
            return self.failure

    def _answer(self, request: StatusRequest) -> None:
        self._last_request = request
        if request.workers is None or self._peers.index in request.workers:
            self._post_status(request.behind)

    def _post_status(self, behind: int = 0) -> None:
        wait, age = self.wait, long_work.seconds_since()
        number, tag, signature = self.exchanges, None, ""
        if wait:
            number, tag, signature = wait.number, wait.tag, wait.signature
        status = Status(number, tag, signature, self.failed_steps, age, self.missing_replicas)
        status.stack = stacks.of_this_process() if number < behind else ""
        self._events.post(status)

    def _note_status(self, status: Status) -> None:
        self.statuses[status.worker] = status
        if (wait := self.wait) and (answers := wait.answers) is not None:
            if not status.stack and status.worker in answers:  # An answer to another request.
                status.stack = answers[status.worker].stack
            answers[status.worker] = status

    def tick(self, elapsed: float, interrupted: bool) -> None:
        """Implements `watchdog.Watched`."""
        wait = self.wait
        if wait is None or self.failure is not None:
            return
        wait.waited += elapsed
        if interrupted and wait.waited > 0.5:
            me = self._peers.index
            self.fail("lost", me, f"worker {me} was interrupted in {wait.operation}.")
        if wait.waited >= _SUSPICIOUS_SECONDS:
            self.announce()
        for check in (self._check_step_errors, self._check_departures, self._check_signatures):
            check(wait)
        if wait.waited >= wait.next_probe:
            wait.next_probe = wait.waited + _PROBE_SECONDS
            self._check_deaths(wait)
        self._check_clock(wait)

    def _check_step_errors(self, wait: Wait) -> None:
        for worker, event in list(self._step_errors.items()):
            if event.failed_steps > self.failed_steps and event.exchanges < wait.number:
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} raised {event.cause}\nIt gave up a step that the other "
                    f"workers are still in ({wait.operation}), so the job cannot go on.",
                )

    def _check_departures(self, wait: Wait) -> None:
        for worker, event in list(self.departures.items()):
            if event.exchanges < wait.number:
                how = f"raised {event.cause}\nIt left" if event.cause else "left"
                self.fail(
                    "lost",
                    worker,
                    f"worker {worker} {how} while the others still need it for {wait.operation}. "
                    "Every worker must run the same steps.",
                )

    def _check_signatures(self, wait: Wait) -> None:
        for worker, status in list(self.statuses.items()) if wait.tag is not None else ():
            if status.failed_steps != self.failed_steps:
                continue  # That explains the tags, and the worker with fewer says so.
            if status.number == wait.number and status.tag not in (None, wait.tag):
                self.announce()
                sides = {self._peers.index: wait.signature, worker: status.signature}
                self.fail("mismatch", None, messages.mismatch_message(sides))

    def _check_deaths(self, wait: Wait) -> None:
        for worker in self._others:
            if worker in self.departures or not self._peers.is_gone(worker):
                continue
            # Its last event, or that of the worker that it followed, may be on its way.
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
        if wait.answers is None:
            if wait.waited >= wait.due - _ANSWER_SECONDS:
                wait.answers = {}
                self._events.post(StatusRequest(behind=wait.number))
            return
        if wait.waited < wait.due:
            return
        answers, wait.answers = wait.answers, None
        absent, text = self._absent(wait, answers)
        if not (message := wait.check(text)):
            return
        # The clock starts again at the end of a save, unless the save itself seems stuck.
        ages = [answers[worker].since_saving for worker in absent if worker in answers]
        since_saving = min((age for age in ages if age is not None), default=wait.seconds)
        longest_save = max(9 * wait.seconds, _LONG_SAVE_SECONDS)
        if since_saving < wait.seconds and wait.forgiven < longest_save:
            wait.forgiven += wait.waited - since_saving
            wait.waited = wait.next_probe = since_saving
        elif self.wait is wait:
            message += stacks.describe({w: answers[w].stack for w in absent if w in answers})
            self.fail("deadline", absent[0] if absent else None, message)

    def _absent(self, wait: Wait, answers: dict[int, Status]) -> tuple[list[int], str]:
        """Returns the workers that the exchange waits for, and words for them."""
        if self._peers.index not in answers and self._peers.index != 0:
            return [0], f"worker 0 ({_SILENT})"
        silent = [w for w in self._others if w not in answers and w not in self.departures]
        late = [w for w in self._others if w in answers and answers[w].number < wait.number]
        groups = {_SILENT: silent}
        for worker in late:
            groups.setdefault(answers[worker].why_late(), []).append(worker)
        text = " and ".join(f"{logs.name_all('worker', w)} ({s})" for s, w in groups.items() if w)
        return silent + late, text or "the network (every worker has got there)"
