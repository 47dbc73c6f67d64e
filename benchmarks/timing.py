"""Contenders take turns, so that a noisy machine slows them alike."""

import gc
import statistics
import time

import torch


def in_turns(contenders, rounds, warm_up=2):
    """Each contender's seconds in each round."""
    seconds = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, contender in contenders.items():
            gc.collect()
            started = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - started)
    return {name: each[warm_up:] for name, each in seconds.items()}


def ms(seconds):
    return 1000 * statistics.median(seconds)


def ratio(seconds, baseline):
    """The median of the ratios within a round."""
    return statistics.median(one / other for one, other in zip(seconds, baseline, strict=True))


def with_threads(threads, contender):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return contender()
    finally:
        torch.set_num_threads(before)
