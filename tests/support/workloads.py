"""Seeded streams of prompts, each a list of block ids, with different reasons for reuse."""

import heapq
import itertools

import numpy as np


class Workloads:
    def __init__(self, seed=0):
        self.random, self._ids = np.random.default_rng(seed), itertools.count()

    def fresh(self, low, high):
        return list(itertools.islice(self._ids, self.random.integers(low, high + 1)))

    def _popular(self, prefixes, count):
        weights = 1 / np.arange(1, len(prefixes) + 1)
        return [
            prefixes[at]
            for at in self.random.choice(len(prefixes), count, p=weights / weights.sum())
        ]

    def system_prompts(self, count):
        prompts = [self.fresh(4, 30) for _ in range(200)]
        return [prefix + self.fresh(1, 12) for prefix in self._popular(prompts, count)]

    def document_questions(self, count):
        def visits():
            document = self.fresh(10, 80)
            for _ in range(self.random.geometric(0.25)):
                yield document + self.fresh(0, 2), self.random.exponential(150)

        return self._sessions(count, visits, 4)

    def agent_loops(self, count):
        tools = self.fresh(8, 8)

        def visits():
            context = tools + self.fresh(2, 6)
            for _ in range(self.random.integers(5, 30)):
                context = context + self.fresh(1, 4)
                yield context, self.random.uniform(200, 1200)

        return self._sessions(count, visits, 17)

    def conversations(self, count):
        def visits():
            context, stays = self.fresh(2, 30), self.random.choice([0.2, 0.85])
            yield context, self.random.lognormal(5.5, 0.8)
            while self.random.random() < stays:
                context = context + self.fresh(1, 3)
                yield context, self.random.lognormal(5.5, 0.8)

        return self._sessions(count, visits, 4)

    def pure_recency(self, count):
        """A prompt's chance to return depends only on its place in the order of last use."""
        stack, prompts = [], []
        for depth in self.random.exponential(120, count).astype(int):
            is_new = depth >= len(stack) or self.random.random() < 0.3
            stack.insert(0, self.fresh(4, 30) if is_new else stack.pop(depth))
            prompts.append(stack[0])
        return prompts

    def sudden_shifts(self, count):
        phases = self.system_prompts, self.pure_recency, self.document_questions, self.agent_loops
        return [prompt for phase in phases for prompt in phase(count // len(phases))]

    def reversal(self, count):
        """For a long time only short prompts come back, and then only long ones."""

        def phase(returning, other):
            def visits():
                comes_back = self.random.random() < 0.5
                prompt = self.fresh(*(returning if comes_back else other))
                for _ in range(1 + comes_back):
                    yield prompt, self.random.exponential(60)

            return self._sessions(count // 2, visits, 1.5)

        return phase((3, 6), (20, 30)) + phase((20, 30), (3, 6))

    def _sessions(self, count, visits, start_gap):
        """Interleaves sessions, each of which yields its prompts with the pause after each."""
        starts = np.cumsum(self.random.exponential(start_gap, count)).tolist()
        due, prompts = [(at, number, visits()) for number, at in enumerate(starts)], []
        while len(prompts) < count:
            at, number, session = heapq.heappop(due)
            for prompt, pause in itertools.islice(session, 1):
                prompts.append(prompt)
                heapq.heappush(due, (at + pause, number, session))
        return prompts


NAMES = (
    "system_prompts",
    "document_questions",
    "agent_loops",
    "conversations",
    "pure_recency",
    "sudden_shifts",
    "reversal",
)


def workload(name, count, seed=0):
    return [np.array(prompt, np.int64) for prompt in getattr(Workloads(seed), name)(count)]
