"""The real CPU back end, with a fault in the kernel for the middle layers of `LAYERS`."""

import os
import signal
from dataclasses import replace

import numpy as np

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.program import Launch


def is_middle(problem):
    return isinstance(problem, Linear) and (problem.depth, problem.widths) == (48, (48,))


def relaunched(program, change):
    buckets = (replace(bucket, launches=change(bucket.launches)) for bucket in program.buckets)
    return replace(program, buckets=tuple(buckets))


class Wrong(CpuBackend):
    def __init__(self, factor=1.01, where=lambda problem, weights: is_middle(problem)):
        super().__init__()
        self.factor, self.where = factor, where

    def pack(self, problem, candidate, weights):
        packed = super().pack(problem, candidate, weights)
        return tuple(a * self.factor for a in packed) if self.where(problem, weights) else packed


class WrongFor(CpuBackend):
    """Wrong in the one layer that has this weight, whatever other layers share its signature."""

    def __init__(self, weight, factor):
        super().__init__()
        self.weight, self.factor = weight, factor

    def pack(self, problem, candidate, weights):
        if np.array_equal(weights.get("weight0"), self.weight):
            weights = {**weights, "weight0": self.weight * np.float32(self.factor)}
        return super().pack(problem, candidate, weights)


class Refusing(CpuBackend):
    def __init__(self, refusal, stage):
        super().__init__()
        self.refusal, self.stage = refusal, stage

    def candidates(self, problem, precision):
        if self.stage == "candidates" and is_middle(problem):
            raise self.refusal
        return super().candidates(problem, precision)

    def build(self, problem, candidate):
        if self.stage == "build" and is_middle(problem):
            raise self.refusal
        return super().build(problem, candidate)


class Unlaunchable(CpuBackend):
    def build(self, problem, candidate):
        program = super().build(problem, candidate)
        missing = (Launch("no_such_kernel", ()),)
        return relaunched(program, lambda _: missing) if is_middle(problem) else program


class Crashing(CpuBackend):
    """Weights are packed as the model is opened for its trial, inside the journal's entry."""

    def pack(self, problem, candidate, weights):
        if is_middle(problem):
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().pack(problem, candidate, weights)


class Slow(CpuBackend):
    """So slow that no noise on a busy machine can hide it."""

    def build(self, problem, candidate):
        program = super().build(problem, candidate)
        return relaunched(program, lambda once: once * 200) if is_middle(problem) else program
