"""A custom `train_step` with two optimizers, on each backend."""

import keras
from keras import layers, ops


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        make, score = layers.Dense(4, name="make"), layers.Dense(1, name="score")
        self.generator = keras.Sequential([keras.Input((2,)), make], name="generator")
        self.critic = keras.Sequential([keras.Input((4,)), score], name="critic")
        self.built = True

    def compile(self, **options):
        super().compile(**options)
        self.critic_optimizer = keras.optimizers.SGD(0.5)
        self.generator_optimizer = keras.optimizers.SGD(0.25)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.generator_optimizer.build(self.generator.trainable_variables)

    def critic_loss(self, real):
        return -ops.mean(self.critic(real)) + ops.mean(self.critic(self.generator(real[:, :2])))

    def generator_loss(self, real):
        return -ops.mean(self.critic(self.generator(real[:, :2])))

    def rounds(self):
        yield self.critic_loss, self.critic, self.critic_optimizer
        yield self.generator_loss, self.generator, self.generator_optimizer

    def train_step(self, *args):
        return getattr(self, f"_{keras.backend.backend()}_step")(*args)

    def _tensorflow_step(self, real):
        import tensorflow as tf

        for loss_of, part, optimizer in self.rounds():
            with tf.GradientTape() as tape:
                loss = loss_of(real)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}

    def _torch_step(self, real):
        import torch

        for loss_of, part, optimizer in self.rounds():
            self.zero_grad()
            loss = loss_of(real)
            loss.backward()
            with torch.no_grad():
                weights = part.trainable_weights
                optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss.detach()}

    def _jax_step(self, state, real):
        import jax

        values = dict(zip(map(id, self.trainable_variables), state[0], strict=True))
        for loss_of, part, optimizer in self.rounds():
            keys = list(map(id, part.trainable_variables))

            def stateless_loss(own, keys=keys, loss_of=loss_of, values=values):
                current = values | dict(zip(keys, own, strict=True))
                with keras.StatelessScope([(v, current[id(v)]) for v in self.trainable_variables]):
                    return loss_of(real)

            own = [values[key] for key in keys]
            loss, gradients = jax.value_and_grad(stateless_loss)(own)
            # Plain SGD has no state worth carrying over.
            own, _ = optimizer.stateless_apply(
                [v.value for v in optimizer.variables], gradients, own
            )
            values |= dict(zip(keys, own, strict=True))
        return {"loss": loss}, ([values[id(v)] for v in self.trainable_variables], *state[1:])
