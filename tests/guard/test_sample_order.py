"""The order in which a guard times prompts of different lengths."""

import random

from nextword_bench.guard.sample_order import SampleOrder
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.tasks.prompt_workload import GenerateWorkload


def create_workload(lengths, batch_size=1):
    pool = [[index] * length for index, length in enumerate(lengths)]
    return GenerateWorkload("data", "revision", 0, 0, pool, memory_input=GenerateInput(pool[:batch_size], 0))


def list_lengths(workload, count):
    samples = map(SampleOrder(workload).get_sample, range(count))
    return [sorted(map(len, workload.get_input(sample).prompts)) for sample in samples]


def test_extremes_come_first_and_every_prompt_follows_once():
    lengths = list_lengths(create_workload(random.Random(0).sample(range(1, 10), 9)), 10)
    assert lengths == [[9], [1], [5], [7], [3], [8], [6], [4], [2], [9]]


def test_batches_with_the_extremes_come_first():
    assert list_lengths(create_workload([4, 5, 1, 8, 9, 6], 2), 3) == [[6, 9], [1, 8], [4, 5]]


def test_equal_lengths_keep_their_order_and_repeats_count_once():
    order = SampleOrder(create_workload([4] * 3))
    assert [order.get_sample(position) for position in range(5)] == [0, 1, 2, 3, 4]
    assert order.count_prompts({0, 1, 3}) == 2
