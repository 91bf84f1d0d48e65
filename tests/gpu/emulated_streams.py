"""CUDA's streams, with the least order that CUDA promises.

Work runs only when a wait on the host depends on it. So work that nothing orders before its reader has not run when
the reader does. A wait for a whole card takes the latest work first, so that a writer overtakes an unordered reader.
"""

import itertools
import threading

_numbers = itertools.count()


class Work:
    def __init__(self, action, after):
        self.action, self.after, self.number = action, after, next(_numbers)
        self.is_done = False


class Queue:
    """One stream. A blocking stream and its card's legacy default stream wait for each other."""

    def __init__(self, card, is_blocking):
        self.card, self.is_blocking = card, is_blocking
        self.last = None


class Streams:
    def __init__(self, cards):
        self.legacy = [Queue(card, True) for card in range(cards)]
        self._queues = list(self.legacy)
        self._hasty = []
        self._running = threading.RLock()  # the emulator runs one kernel at a time

    def new(self, card, is_blocking):
        self._queues.append(Queue(card, is_blocking))
        return self._queues[-1]

    def ahead_in(self, queue):
        """The work that anything new in `queue` must follow."""
        legacy = self.legacy[queue.card]
        if queue is legacy:
            return _unfinished(each for each in self._queues if each.card == queue.card and each.is_blocking)
        return _unfinished([queue, legacy] if queue.is_blocking else [queue])

    def ahead_on(self, card=None):
        """The last work of each stream of this card, or of all cards."""
        return _unfinished(each for each in self._queues if card in (None, each.card))

    def add(self, queue, action, after=()):
        queue.last = Work(action, [*self.ahead_in(queue), *after])

    def as_soon_as(self, works, action):
        """Run `action` once `works` are done, ahead of any other work."""
        self._hasty.append(Work(action, works))

    def finish(self, works):
        with self._running:
            stack = _latest_last(works)
            self._run_hasty()
            while stack:
                if earlier := [each for each in stack[-1].after if not each.is_done]:
                    stack += _latest_last(earlier)
                else:
                    _run(stack.pop())
                    self._run_hasty()

    def _run_hasty(self):
        for work in list(self._hasty):
            if all(each.is_done for each in work.after):
                self._hasty.remove(work)
                _run(work)


def _unfinished(queues):
    return [queue.last for queue in queues if queue.last and not queue.last.is_done]


def _latest_last(works):
    return sorted(works, key=lambda work: work.number)


def _run(work):
    action, work.action, work.after, work.is_done = work.action, None, (), True
    if action:
        action()
