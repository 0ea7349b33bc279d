"""Learns CartPole with PPO. Each replica plays its own episodes, and the update sees them all.

    tfdist run -n 2 examples/ppo.py

Needs Gymnasium: `pip install gymnasium`.
"""

import argparse

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import strategies

DISCOUNT, CLIP, UPDATES = 0.99, 0.2, 10


def play(environments, logits_of, rng):
    """Plays an episode in each environment. Returns observations, actions, chances and returns."""
    current = np.stack([env.reset(seed=int(rng.integers(1 << 31)))[0] for env in environments])
    episodes = [[] for _ in environments]
    playing = list(range(len(environments)))
    while playing:
        logits = logits_of(current).numpy()
        actions = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
        log_chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for i in list(playing):
            episodes[i].append((current[i].copy(), actions[i], log_chances[i, actions[i]]))
            current[i], _, terminated, truncated, _ = environments[i].step(actions[i])
            if terminated or truncated:
                playing.remove(i)
    # Every step earns a reward of 1.
    left = np.concatenate([np.arange(len(episode), 0, -1) for episode in episodes])
    columns = zip(*(step for episode in episodes for step in episode), strict=True)
    return (*map(np.stack, columns), (1 - DISCOUNT**left).astype("float32"))


def main():
    parser = argparse.ArgumentParser(description="Learns CartPole with PPO on several workers.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=8, help="for each replica and epoch")
    options = parser.parse_args()

    strategy = strategies.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(strategy.worker_index)
    environments = [gymnasium.make("CartPole-v1") for _ in range(options.episodes)]

    def network(outputs):
        stack = [keras.Input([4]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(outputs)]
        return keras.Sequential(stack)

    with strategy.scope():
        policy, value = network(2), network(1)
        optimizer = keras.optimizers.Adam(0.01)
    logits_of = tf.function(policy)

    @strategy.function
    def update(observations, actions, old_log_chances, returns):
        """Its means and its deviation are over all replicas' steps, however many each played."""
        with tf.GradientTape() as tape:
            errors = returns - value(observations)[:, 0]
            advantages = tf.stop_gradient(errors - tf.reduce_mean(errors))
            advantages /= tf.math.reduce_std(advantages) + 1e-8
            logits = policy(observations)
            log_chances = -tf.nn.sparse_softmax_cross_entropy_with_logits(actions, logits)
            ratios = tf.exp(log_chances - old_log_chances)
            clipped = tf.clip_by_value(ratios, 1 - CLIP, 1 + CLIP)
            gain = tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))
            loss = tf.reduce_mean(errors**2) - gain
        variables = policy.trainable_weights + value.trainable_weights
        optimizer.apply(tape.gradient(loss, variables), variables)
        return tf.shape(actions)[0]

    for epoch in range(1, options.epochs + 1):
        rollouts = strategy.experimental_distribute_values_from_function(
            lambda _: play(environments, logits_of, rng)
        )
        for _ in range(UPDATES):
            steps = int(update(*rollouts))
        if strategy.is_chief:
            episodes = options.episodes * strategy.num_replicas_in_sync
            print(f"epoch {epoch}: mean return {steps / episodes:.1f}", flush=True)


if __name__ == "__main__":
    main()
