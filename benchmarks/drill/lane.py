"""A thread of an actor, which performs its share of each round."""

import time
import traceback

from benchmarks.drill.contents import WrongBytesError
from benchmarks.drill.journal import ALIVE, FAILURE, RESTING
from benchmarks.drill.plan import AUDIT, LANES, PhaseReader

_IDLE_POLL_S, _ALIVE_S = 0.1, 1.0
_MAX_ROUNDS_BEHIND = 8
_AUDIT_RETRY_DELAY_S = 0.25


class StoppedError(Exception):
    pass


class StopFlag:
    """Set by a signal handler, which could deadlock on the lock of a `threading.Event`."""

    def __init__(self):
        self._frames_by_signal = {}
        # A method written in C, so that an interrupt cannot arrive inside the handler.
        self.handle_signal = self._frames_by_signal.__setitem__

    def is_set(self):
        return bool(self._frames_by_signal)


class Lane:
    def __init__(self, name, plan, journal, stopping):
        self.name, self.role, self.plan = name, name.partition(".")[0], plan
        self._journal, self._stopping, self._reported_at = journal, stopping, 0.0
        self.read_phase = PhaseReader(plan).read_phase

    def operate(self, dice, number):
        """Performs or starts one operation of round `number`."""
        raise NotImplementedError

    def check_work(self, rng):
        """Performs each kind of operation on new data. Returns what failed, or None."""
        raise NotImplementedError

    def pause(self, seconds):
        """Passes up to that long."""
        time.sleep(min(seconds, _IDLE_POLL_S))

    def finish(self):
        """Returns once every operation has ended."""

    def note(self, kind, route="", outcome=""):
        self._journal.write(self.name, kind, route, outcome)

    def require_running(self):
        if self._stopping.is_set():
            raise StoppedError

    def run(self):
        done = 0
        while not self._stopping.is_set():
            try:
                if (phase := self.read_phase()).stop > done:
                    done = phase.stop
                    if phase.name == AUDIT:
                        self.guarded(self._audit, phase)
                    else:
                        self._perform(phase)
                    self.note(RESTING, phase.name)
                self._idle_until(time.monotonic() + _IDLE_POLL_S)
            except StoppedError:
                return

    def _perform(self, phase):
        options = self.plan.options
        share = options.rate * options.round_s / len(LANES)
        has_faults = phase.name == "faults"  # without them, a lane skips no round
        first_round = phase.round_at(time.monotonic()) if has_faults else phase.first
        for number in range(first_round, phase.stop):
            if has_faults and phase.round_at(time.monotonic()) - number > _MAX_ROUNDS_BEHIND:
                continue
            self._idle_until(phase.time_of(number))
            for index in range(int(number * share), int((number + 1) * share)):
                self._report_alive()
                self.guarded(self.operate, options.dice(self.name, index), number)
        self.finish()

    def _audit(self, phase):
        rng = self.plan.options.dice(self.name, AUDIT, phase.first)
        deadline = time.monotonic() + self.plan.options.recovery_timeout_s
        while problem := self.check_work(rng):
            if time.monotonic() > deadline:
                self.note(FAILURE, "no recovery", problem)
                return
            self._idle_until(time.monotonic() + _AUDIT_RETRY_DELAY_S)

    def guarded(self, action, *arguments):
        try:
            action(*arguments)
        except StoppedError:
            raise
        except WrongBytesError as error:
            self.note(FAILURE, "wrong bytes", str(error))
        except Exception:  # noqa: BLE001 - the drill fails with it
            self.note(FAILURE, "error", traceback.format_exc())

    def _idle_until(self, moment):
        while (left_s := moment - time.monotonic()) > 0:
            self._report_alive()
            self.pause(min(left_s, _ALIVE_S))

    def _report_alive(self):
        self.require_running()
        if time.monotonic() > self._reported_at + _ALIVE_S:
            self._reported_at = time.monotonic()
            self.note(ALIVE)
