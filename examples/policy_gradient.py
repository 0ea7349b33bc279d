"""Learns CartPole with a plain policy gradient. Each rank plays its own episodes.

    tfdist run -n 2 examples/policy_gradient.py

Needs Gymnasium: `pip install gymnasium`.
"""

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import strategies
from strategies.mpi import MpiAdamOptimizer, mpi_mean, mpi_moments, sync_all_params

DISCOUNT = 0.99


def play(environments, logits_of, rng):
    """Plays one episode in each environment, side by side, so that the policy sees batches."""
    current = np.stack([env.reset(seed=int(rng.integers(1 << 31)))[0] for env in environments])
    episodes = [[] for _ in environments]
    playing = list(range(len(environments)))
    while playing:
        logits = logits_of(current).numpy()
        actions = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
        for i in list(playing):
            seen = current[i].copy()
            current[i], reward, terminated, truncated, _ = environments[i].step(actions[i])
            episodes[i].append((seen, actions[i], reward))
            if terminated or truncated:
                playing.remove(i)
    return episodes


def discounted_returns(episode):
    following, returns = 0.0, []
    for _, _, reward in reversed(episode):
        following = reward + DISCOUNT * following
        returns.append(following)
    return returns[::-1]


def main():
    parser = argparse.ArgumentParser(description="Learns CartPole on several ranks.")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--episodes", type=int, default=16, help="for each rank and epoch")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    # Only to learn this process's rank, with or without MPI. Training uses no strategy.
    job = strategies.MultiWorkerMirroredStrategy()
    rank, ranks = job.worker_index, job.num_workers
    keras.utils.set_random_seed(options.seed + rank)
    rng = np.random.default_rng([options.seed, rank])
    environments = [gymnasium.make("CartPole-v1") for _ in range(options.episodes)]

    policy = keras.Sequential(
        [keras.Input([4]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)]
    )
    sync_all_params(policy)
    optimizer = MpiAdamOptimizer(learning_rate=0.02)
    logits_of = tf.function(policy)

    @tf.function(reduce_retracing=True)
    def update(observations, actions, weights):
        with tf.GradientTape() as tape:
            surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(actions, policy(observations))
            loss = tf.reduce_sum(surprise * weights)
        variables = policy.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)

    for epoch in range(1, options.epochs + 1):
        episodes = play(environments, logits_of, rng)
        observations, actions, _ = zip(*(step for e in episodes for step in e), strict=True)
        returns = np.concatenate([discounted_returns(e) for e in episodes], dtype=np.float32)
        mean, std, steps = mpi_moments(returns)
        advantages = (returns - mean) / (std + 1e-8)
        # Ranks play unequal numbers of steps. This weighs all steps equally in the mean gradient.
        update(np.stack(observations), np.array(actions), advantages * (ranks / steps))

        mean_return, played = mpi_mean([sum(reward for *_, reward in e) for e in episodes])
        if rank == 0:
            print(f"epoch {epoch}: mean return {mean_return:.1f} in {played} episodes", flush=True)


if __name__ == "__main__":
    main()
