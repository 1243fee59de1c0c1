"""The passes over a block in PyTorch, whose spinning threads leave no core free for ours."""

import math
from collections.abc import Sequence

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

    def count_bits(
        self, parts: Sequence[np.ndarray], shift: int, length: int, is_signed: bool
    ) -> np.ndarray:
        # `scatter_add_` gives each row to a thread, where `bincount` has one for all.
        most = min(_MOST_TABLES, 1 << torch.get_num_threads().bit_length() - 1)
        counts = torch.from_numpy(np.zeros((most, length), np.int32))
        ones = counts.new_ones(parts[0].size)  # quicker than a single one, expanded
        for part in parts:
            tables = math.gcd(part.size, most)
            bits = torch.from_numpy(part).reshape(tables, -1).view(torch.int32)
            if is_signed:
                places = (bits >> 31).add_(bits).bitwise_right_shift_(shift)
            else:
                places = bits >> shift
            places = places.bitwise_and_(length - 1).long()
            counts[:tables].scatter_add_(1, places, ones[: part.size].view(tables, -1))
        total: np.ndarray = counts.numpy().sum(0, np.int32)
        return total
