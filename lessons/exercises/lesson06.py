"""Lesson 6: the hardware and the roofline."""

import math

from lessons.exercises.predictions import computes, predicts
from lessons.grading import Exercise


def which_limit():
    return {"a": "overhead", "b": "memory", "c": "compute", "d": "memory"}


_NUDGES = {
    "a": "How many microseconds do 12,000 bytes take?",
    "b": "Each number is read once and written once: 8 bytes for its 40 FLOPs.",
    "c": "Each of the three matrices has 8192² numbers, and there are 2 × 8192³ FLOPs.",
    "d": "With few rows, the intensity is about half their number.",
}


def useful_share(k, n):
    tiles = math.ceil(k / 128) * math.ceil(n / 128)
    return k * n / (tiles * 128 * 128)


def tokens_per_second(weights, bytes_per_weight, batch, peak, bandwidth):
    computing = 2 * weights * batch / peak
    reading = weights * bytes_per_weight / bandwidth
    return batch / max(computing, reading)


def rows_to_reach(ridge, k, n):
    spare_flops_per_row = 2 * k * n - ridge * 4 * (k + n)
    if spare_flops_per_row <= 0:
        return None
    return math.ceil(ridge * 4 * k * n / spare_flops_per_row)


EXERCISES = {
    "6.1": Exercise(
        solution=[which_limit],
        why="(a) needs 0.012 microseconds of traffic, far less than its dispatch. The other intensities "
        "are 5, about 1,365 and about 16, against a ridge of 100. Even 40 fused operations leave "
        "elementwise work far down the slope.",
        checks=[predicts(which_limit, _NUDGES, ["memory", "compute", "overhead"])],
    ),
    "6.2": Exercise(
        solution=[useful_share],
        why="A weight of 129 × 129 takes four tiles and fills a quarter of them. This is why the widths of "
        "real models are nearly always multiples of 64 or 128.",
        checks=[
            computes(
                useful_share,
                ((256, 512), "These tiles are all full."),
                ((128, 64), "Half of one tile is padding. Round the number of tiles up."),
                ((129, 129), "Both axes need a second tile."),
                ((147, 1000), "Count the tiles along each axis, and multiply."),
            )
        ],
    ),
    "6.3": Exercise(
        solution=[tokens_per_second],
        why="For one text, the speed is the bandwidth over the size of the model, and the peak plays no "
        "part. Halving the bytes of a weight doubles it, which is the case for quantization in lesson 27.",
        checks=[
            computes(
                tokens_per_second,
                ((8e9, 2, 1, 197e12, 820e9), "A step takes the longer of its two times, not their sum."),
                (
                    (8e9, 1, 16, 197e12, 820e9),
                    "The batch shares one reading of the weights, and each text gets a token.",
                ),
                (
                    (1e8, 4, 64, 2e11, 4e10),
                    "This batch is compute-bound: 2 FLOPs for each weight and each text.",
                ),
            )
        ],
    ),
    "6.4": Exercise(
        solution=[rows_to_reach],
        why="Each row must pay for its own bytes, and what is left over goes towards the weights. With "
        "small weights nothing is left over, and no batch makes the matmul compute-bound. Only fusion can, "
        "by sparing the rows their trips, as our MLP kernel did in lesson 5.",
        checks=[
            computes(
                rows_to_reach,
                ((240, 4096, 4096), "Count the bytes of x and of the result too, and round up."),
                ((7, 300, 1000), "The weight need not be square."),
                ((240, 64, 1024), "Here each row brings too few FLOPs for its own bytes."),
                ((240, 960, 960), "Here each row pays for just its own bytes, and never for the weights."),
            )
        ],
    ),
}
