"""Policies that remember, in each of the ways that people write them."""

from collections import deque

import torch
from torch import nn


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.reset()


class History(Remembers):
    def reset(self):
        self.past = []

    def forward(self, obs):
        self.past.append(obs)
        return self.net(sum(self.past[-3:]))


class HistoryClearedInPlace(History):
    def reset(self):
        vars(self).setdefault("past", []).clear()


class Delayed(History):
    """Its memory shows only from the fifth step on."""

    def forward(self, obs):
        self.past.append(obs)
        return self.net(self.past[-5] if len(self.past) >= 5 else obs)


class Recurrent(Remembers):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(2, 2)

    def reset(self):
        self.hidden = None

    def forward(self, obs):
        self.hidden = self.cell(obs, self.hidden)
        return self.net(self.hidden[0])


class Smoothing(Remembers):
    """Its blank state has one row, and is broadcast."""

    def reset(self):
        self.register_buffer("last", torch.zeros(1, 1))

    def forward(self, obs):
        self.last = 0.5 * self.last + self.net(obs)
        return self.last


class Clock(Remembers):
    def reset(self):
        self.t = 0

    def forward(self, obs):
        self.t += 1
        return self.net(obs) * (2 if self.t > 4 else 1)


class Integrator(Remembers):
    def reset(self):
        self.total = None

    def forward(self, obs):
        if self.total is None:
            self.total = torch.zeros_like(obs)
        self.total += obs
        return self.net(self.total)


class Goal(Remembers):
    """Writes once in an episode."""

    def reset(self):
        self.start = None

    def forward(self, obs):
        if self.start is None:
            self.start = obs
        return self.net(obs - self.start)


class FlaggedGoal(Remembers):
    def reset(self):
        self.is_first = True

    def forward(self, obs):
        if self.is_first:
            self.start, self.is_first = obs, False
        return self.net(obs - self.start)


class DeletedGoal(Remembers):
    def reset(self):
        self.forget()

    def forget(self):
        if hasattr(self, "start"):
            del self.start

    def forward(self, obs):
        return self.net(obs - vars(self).setdefault("start", obs))


class MustBeReset(History):
    def __init__(self):
        super().__init__()
        del self.past


class OptionalRows(History):
    def reset(self, dones=None):
        self.past = []


class Scripted(Remembers):
    """A generator keeps its place where no walk can see."""

    def reset(self):
        self.script = None

    def forward(self, obs):
        self.script = self.script or (gain for gain in range(1, 100))
        return self.net(obs) * next(self.script)


class Chunks(nn.Module):
    """In LeRobot's manner: `forward` is the loss, and `select_action` takes a dict."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 3)
        self.reset()

    def reset(self):
        self._action_queue = deque(maxlen=3)

    def forward(self, batch):
        return (self.net(batch["observation.state"]) - batch["action"]).square().mean(), {}

    def predict_action_chunk(self, batch):
        return self.net(batch["observation.state"])[..., None]

    @torch.no_grad()
    def select_action(self, batch):
        self.eval()
        if not self._action_queue:
            self._action_queue.extend(self.predict_action_chunk(batch).transpose(0, 1))
        return self._action_queue.popleft()


class Queues(Chunks):
    def reset(self):
        self._queues = {"observation.state": deque(maxlen=2), "action": deque(maxlen=3)}

    def select_action(self, batch, noise=None):
        states, actions = self._queues.values()
        states.extend([batch["observation.state"]] * (1 if states else 2))
        if not actions:
            actions.extend(self.predict_action_chunk({"observation.state": states[1] - states[0] / 2}).unbind(1))
        return actions.popleft()


class Ensembler:
    def reset(self):
        self.sums = self.counts = None

    def update(self, chunk):
        counts = torch.ones(chunk.shape[1], 1)
        if self.sums is not None:
            chunk[:, :-1] += self.sums
            counts[:-1] += self.counts
        self.sums, self.counts = chunk[:, 1:], counts[1:]
        return chunk[:, 0] / counts[0]


class Ensembling(Chunks):
    def reset(self):
        vars(self).setdefault("ensembler", Ensembler()).reset()

    def select_action(self, batch):
        return self.ensembler.update(self.predict_action_chunk(batch))


KINDS = [History, HistoryClearedInPlace, Delayed, Recurrent, Smoothing, Clock, Integrator, Goal, MustBeReset]
KINDS += [FlaggedGoal, DeletedGoal, OptionalRows]
ROBOTS = [Chunks, Queues, Ensembling]
