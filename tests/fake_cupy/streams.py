"""Streams and events that run nothing, and track what CUDA would have put in order.

They catch a new or uploaded array that another stream uses too soon, a download that is read before
it is waited for, and a host buffer that is reused during its upload. Later writes are not tracked.
"""

import threading


class Race(AssertionError):
    pass


_lock = threading.RLock()
#: For each stream, how many of its marks the host knows to be complete.
_complete = {}
#: Copies in flight: their stream, their mark, and what happens when the host has waited for them.
_in_flight = []
#: The marks so far of streams that the default stream waits for.
_latest = {}
on_wait = None


def _merge(clock, other):
    clock.update({stream: max(mark, clock.get(stream, 0)) for stream, mark in other.items()})


class Event:
    done = False  # the worst case

    def __init__(self, clock):
        self._clock = dict(clock)

    def synchronize(self):
        on_wait()
        with _lock:
            _merge(_complete, self._clock)
            for copy in [c for c in _in_flight if c[1] <= _complete.get(c[0], 0)]:
                _in_flight.remove(copy)
                copy[2]()


class Stream:
    def __init__(self, null=False):
        self.ptr = 0 if null else id(self)
        self._clock = {}

    def __enter__(self):
        _current.stack.append(self)
        return self

    def __exit__(self, *exception):
        _current.stack.pop()

    def record(self):
        with _lock:
            return Event(self._follow())

    def wait_event(self, event):
        with _lock:
            _merge(self._clock, event._clock)

    def synchronize(self):
        self.record().synchronize()

    def _follow(self):
        """The default stream follows all others, and they follow it."""
        _merge(self._clock, _latest if self is _DEFAULT else _DEFAULT._clock)
        return self._clock

    def _mark(self, then=None):
        """Count one piece of queued work."""
        with _lock:
            mark = self._follow()[self] = _latest[self] = _latest.get(self, 0) + 1
            if then:
                _in_flight.append((self, mark, then))
        return self, mark

    def _require(self, work):
        stream, mark = work
        with _lock:
            if mark > max(self._follow().get(stream, 0), _complete.get(stream, 0)):
                raise Race("a stream uses an array that another has yet to finish")


_DEFAULT = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.stack = [_DEFAULT]


_current = _Current()


def current():
    return _current.stack[-1]
