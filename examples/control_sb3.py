"""The peer for control.py: sb3-contrib's RecurrentPPO on the same task.

    pip install sb3-contrib
    python examples/control_sb3.py --seed 0

Its PPO settings are RL Baselines3 Zoo's for this task; it has normalised observations and the width of our agent.
It is scored every 5,120 steps, off the clock, and stops as soon as it reaches the goal.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

GOAL, EPISODES, INTERVAL = 475, 50, 5120


def cart_poles(count, seed):
    def hide_velocities(env):
        return gym.wrappers.TransformObservation(env, lambda seen: seen[::2], gym.spaces.Box(-np.inf, np.inf, (2,)))

    return make_vec_env("CartPole-v1", count, seed, wrapper_class=hide_velocities)


class StopAtGoal(BaseCallback):
    def __init__(self):
        super().__init__()
        self.start = time.process_time()

    def _on_step(self):
        if self.num_timesteps % INTERVAL:
            return True
        paused = time.process_time()
        envs = VecNormalize(cart_poles(EPISODES, 1000), training=False, norm_reward=False)
        sync_envs_normalization(self.training_env, envs)
        score, _ = evaluate_policy(self.model, envs, EPISODES)
        print(f"{self.num_timesteps:,} steps, {paused - self.start:.1f} s of CPU: mean return {score:.1f}", flush=True)
        self.start += time.process_time() - paused
        return score < GOAL


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(cart_poles(8, seed), gamma=0.98),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        policy_kwargs=network,
        seed=seed,
        device="cpu",
    ).learn(100_000, StopAtGoal())
