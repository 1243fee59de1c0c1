"""The passes over a block in PyTorch, whose spinning threads leave no core free for ours."""

import math

import numpy as np
import torch

from keras_activations.summaries import passes

_MOST_TABLES = 8


class Passes(passes.Passes):
    def range(self, x: np.ndarray) -> tuple[float, float]:
        low, high = torch.from_numpy(x).aminmax()
        return low.item(), high.item()

    def of_rows(self, x: np.ndarray) -> list[np.ndarray]:
        values = torch.from_numpy(x)
        highs, means = values.amax(1), values.mean(1, keepdim=True)
        work = (values - means).square_()
        found = highs, means[:, 0], work.sum(1), work.square_().sum(1)
        return [each.numpy() for each in found]

    def count_bits(self, x: np.ndarray, shift: int, length: int, is_signed: bool) -> np.ndarray:
        bits = torch.from_numpy(x).reshape(-1).view(torch.int32)
        places = (bits >> 31).add_(bits).bitwise_right_shift_(shift) if is_signed else bits >> shift
        # `scatter_add_` gives each row to a thread, where `bincount` has one for all.
        tables = math.gcd(len(bits), _MOST_TABLES, 1 << torch.get_num_threads().bit_length() - 1)
        places = places.bitwise_and_(length - 1).view(tables, -1).long()
        counts = bits.new_zeros(tables, length)
        counts.scatter_add_(1, places, bits.new_ones(1).expand(places.shape))
        total: np.ndarray = counts.numpy().sum(0, np.int32)
        return total
