"""Stand-ins for LeRobot's ACT and diffusion policies, with the conventions of its release 0.4.4 and small networks.

LeRobot itself imports torchvision, whose wheels do not load beside the CPU build of torch that these tests use.
In both, `forward` is the loss, `select_action` gives one action for each row, and `reset` must precede an episode.
"""

from collections import deque

import torch
from torch import nn

STATE, ENV_STATE, ACTION = "observation.state", "observation.environment_state", "action"
FEATURES, HORIZON = 2 + 16, 8


class ACTLike(nn.Module):
    """Plays from a queue of actions or, with temporal ensembling, the weighted mean of all plans for this step."""

    def __init__(self, n_action_steps=5, temporal_ensemble_coeff=None):
        super().__init__()
        self.n_action_steps = n_action_steps
        self.model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, HORIZON * 2))
        self.temporal_ensembler = None if temporal_ensemble_coeff is None else Ensembler(temporal_ensemble_coeff)
        self.reset()

    def reset(self):
        if self.temporal_ensembler is None:
            self._action_queue = deque(maxlen=self.n_action_steps)
        else:
            self.temporal_ensembler.reset()

    def forward(self, batch):
        loss = ((self.plan(batch) - batch[ACTION]).abs() * ~batch["action_is_pad"][..., None]).mean()
        return loss, {"l1_loss": loss.item()}

    def plan(self, batch):
        return self.model(torch.cat([batch[STATE], batch[ENV_STATE]], 1)).unflatten(1, (HORIZON, 2))

    @torch.no_grad()
    def predict_action_chunk(self, batch):
        self.eval()
        return self.plan(batch)

    @torch.no_grad()
    def select_action(self, batch):
        self.eval()
        if self.temporal_ensembler is not None:
            return self.temporal_ensembler.update(self.predict_action_chunk(batch))
        if not self._action_queue:
            self._action_queue.extend(self.predict_action_chunk(batch).unbind(1)[: self.n_action_steps])
        return self._action_queue.popleft()


class Ensembler:
    """No module, and it updates its tensors in place."""

    def __init__(self, coefficient):
        self.weights = (-coefficient * torch.arange(HORIZON)).exp()
        self.reset()

    def reset(self):
        self.means = self.counts = None

    def update(self, chunk):
        if self.means is None:
            self.means, self.counts = chunk[:, :-1] * 0, torch.zeros(HORIZON - 1, 1, dtype=torch.long)
        self.means += (chunk[:, :-1] - self.means) * (self.weights / self.weights.cumsum(0))[self.counts]
        action = self.means[:, 0]
        self.means = torch.cat([self.means[:, 1:], chunk[:, -1:]], 1)
        self.counts = torch.cat([self.counts[1:], self.counts[:1] * 0]) + 1
        return action


class DiffusionLike(nn.Module):
    """Keeps a dict of queues, which `reset` replaces, and denoises a draw from torch's global generator."""

    def __init__(self, n_obs_steps=2, n_action_steps=5):
        super().__init__()
        self.lengths = {STATE: n_obs_steps, ENV_STATE: n_obs_steps, ACTION: n_action_steps}
        self.denoiser = nn.Linear(n_obs_steps * FEATURES + HORIZON * 2, HORIZON * 2)
        self.reset()

    def reset(self):
        self._queues = {key: deque(maxlen=length) for key, length in self.lengths.items()}

    def forward(self, batch):
        noise = torch.randn_like(batch[ACTION])
        return (self.noise_in(batch[ACTION] + noise, batch) - noise).square().mean(), None

    def noise_in(self, sample, history):
        inputs = [each.flatten(1) for each in (history[STATE], history[ENV_STATE], sample)]
        return self.denoiser(torch.cat(inputs, 1)).view_as(sample)

    @torch.no_grad()
    def predict_action_chunk(self, batch, noise=None):
        history = {key: torch.stack(list(self._queues[key]), 1) for key in batch if key in self._queues}
        sample = torch.randn(len(history[STATE]), HORIZON, 2) if noise is None else noise
        for spread in (0.2, 0.1, 0.0):
            sample = (sample - self.noise_in(sample, history)).clamp(-1, 1) + spread * torch.randn_like(sample)
        return sample[:, self.lengths[STATE] - 1 :][:, : self.lengths[ACTION]]

    @torch.no_grad()
    def select_action(self, batch, noise=None):
        batch.pop(ACTION, None)
        for key in batch.keys() & self._queues.keys():
            queue = self._queues[key]
            queue.extend([batch[key]] * (1 if queue else queue.maxlen))
        if not self._queues[ACTION]:
            self._queues[ACTION].extend(self.predict_action_chunk(batch, noise).unbind(1))
        return self._queues[ACTION].popleft()
