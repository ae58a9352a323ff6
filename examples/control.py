"""Balance a pole without seeing any velocity: recurrent PPO on CartPole.

    python examples/control.py train runs/control
    python examples/control.py play runs/control

The policy sees the cart's position and the pole's angle, so it has to remember them to know how they move. A rollout
runs across the ends of episodes, and `resets` clears the memory there. `--memoryless` clears it at every step.
"""

import time
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import recurra
from recurra.training import Settings, fit

ENVIRONMENTS, HORIZON, EPOCHS = 32, 32, 8
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2
SCALE = torch.tensor([1.0, 25.0])  # Brings position and angle to about unit size.

app = typer.Typer(help=__doc__, add_completion=False)


class Agent(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.memory = recurra.sLSTM(2, width, batch_first=True)
        self.head = nn.Sequential(recurra.nn.Linear(width, width), nn.ReLU(), recurra.nn.Linear(width, 3))

    def decide(self, memory):
        """The log-probabilities of pushing left and right, and the return expected."""
        outputs = self.head(memory)
        return outputs[..., :2].log_softmax(-1), outputs[..., 2]


class Rollout(NamedTuple):
    """Each field is (environments, time, ...)."""

    seen: Tensor
    resets: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    rewards: Tensor
    fell: Tensor
    over: Tensor  # The step after an episode's last, whose action gymnasium ignores while it starts the next.


class Game:
    """Many carts, each with the agent's memory of its episode."""

    def __init__(self, agent, count, seed, memoryless):
        self.agent, self.memoryless = agent, memoryless
        self.stepper = recurra.Stepper(agent.memory, count)
        self.carts = gym.make_vec("CartPole-v1", count)
        self.observation, _ = self.carts.reset(seed=seed)
        self.resets, self.over = torch.ones(count, dtype=torch.bool), torch.zeros(count, dtype=torch.bool)

    def look(self):
        return torch.from_numpy(self.observation[:, ::2]) * SCALE

    @torch.no_grad()
    def step(self, greedy=False):
        seen, resets, over = self.look(), self.resets, self.over
        if resets.any():
            self.stepper.reset(resets)
        policy, values = self.agent.decide(self.stepper(seen))
        actions = (policy[:, 1].exp() > (0.5 if greedy else torch.rand(len(seen)))).long()
        self.observation, rewards, fell, timed_out, _ = self.carts.step(actions.numpy())
        self.resets, self.over = over | self.memoryless, torch.from_numpy(fell | timed_out)
        return Rollout(seen, resets, actions, policy, values, torch.tensor(rewards), torch.tensor(fell), over)

    @torch.no_grad()
    def rollout(self):
        """The starting state, the next steps under the latest weights, and their advantages."""
        self.stepper.refresh()
        state = self.stepper.state
        steps = Rollout(*(torch.stack(field, 1) for field in zip(*(self.step() for _ in range(HORIZON)), strict=True)))
        memory, _ = self.agent.memory(self.look()[:, None], self.stepper.state, resets=self.resets[:, None])
        next_values = torch.cat([steps.values[:, 1:], self.agent.decide(memory)[1]], 1)
        # Rewards are scaled so that balancing for ever is worth 5.
        errors = 5 * (1 - DISCOUNT) * steps.rewards + DISCOUNT * next_values * ~steps.fell - steps.values
        advantages = errors * ~steps.over
        for t in reversed(range(HORIZON - 1)):
            advantages[:, t] += DISCOUNT * TRACE_DECAY * advantages[:, t + 1] * ~steps.over[:, t]
        return state, steps, advantages


def ppo_loss(agent, batch):
    state, steps, advantages = batch
    policy, values = agent.decide(agent.memory(steps.seen, state, resets=steps.resets)[0])
    ratio = (policy - steps.log_probabilities).gather(2, steps.actions[..., None])[..., 0].exp()
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratio * scaled, ratio.clamp(1 - CLIP, 1 + CLIP) * scaled)
    return (0.5 * (values - steps.values - advantages).square() - gain)[~steps.over].mean()


def mean_return(agent, episodes, seed, memoryless):
    game = Game(agent, episodes, seed, memoryless)
    returns, playing = torch.zeros(episodes), torch.ones(episodes, dtype=torch.bool)
    while playing.any():
        returns += game.step(greedy=True).rewards * playing
        playing &= ~game.over
    return returns.mean().item()


@app.command()
def train(model: Path, rollouts: int = 200, seed: int = 0, memoryless: bool = False):
    """Train until validation episodes all last 500 steps, or for at most `rollouts`, and save into MODEL."""
    model.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    start, agent = time.process_time(), Agent()
    game = Game(agent, ENVIRONMENTS, seed, memoryless)

    def batches():
        while True:
            yield from [game.rollout()] * EPOCHS

    def validate(agent):
        return -mean_return(agent, 64, seed + 500, memoryless)

    budget = {"steps": rollouts * EPOCHS, "validations": 20, "target": -500}
    settings = Settings(**budget, learning_rate=5e-3, weight_decay=0, seed=seed, device="cpu")
    history = fit(agent, batches(), ppo_loss, settings, validate=validate)
    save_file(agent.state_dict(), model / "agent.safetensors")
    print(f"{history.step // EPOCHS * ENVIRONMENTS * HORIZON:,} steps, {time.process_time() - start:.1f} s of CPU")
    play(model, memoryless=memoryless)


@app.command()
def play(model: Path, episodes: int = 50, seed: int = 1000, memoryless: bool = False):
    """Score the agent saved in MODEL on new episodes."""
    agent = Agent()
    agent.load_state_dict(load_file(model / "agent.safetensors"))
    print(f"mean return {mean_return(agent, episodes, seed, memoryless):.1f} over {episodes} episodes")


if __name__ == "__main__":
    app()
