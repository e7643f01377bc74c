from dataclasses import replace
from pkgutil import resolve_name

import pytest

from benchmarks.conformance.cases import norm
from fuseline_kernels import manifest, targets
from fuseline_kernels.backend import Candidate
from fuseline_kernels.cpu.kernel import CpuKernel
from fuseline_kernels.cpu.norm import NormKernel
from fuseline_kernels.cuda.templates.template import KernelTemplate
from fuseline_kernels.program import Bucket
from fuseline_kernels.support import InvalidConfig, Unavailable, Vectorization


class EvenNorm(NormKernel):
    """It declines odd widths, and its programs can be told from the ordinary kernel's."""

    def launches(self):
        if self.problem.width % 2:
            raise Vectorization("the width is odd")
        return Bucket(super().launches().launches * 2)


@pytest.fixture
def list_kernels(monkeypatch):
    """Leaves the manifest with just these variations of one of its kernels."""
    real = manifest.load()

    def list_kernels(model, **variations):
        kernels = {name: replace(real.kernels[model], **keys) for name, keys in variations.items()}
        monkeypatch.setattr(manifest, "load", lambda: replace(real, kernels=kernels))

    return list_kernels


EVEN = {"implementation": f"{__name__}:EvenNorm"}


def offered(target, problem):
    candidates = targets.select(target).candidates(problem, "auto")
    return list(dict.fromkeys(candidate.kernel for candidate in candidates))


@pytest.mark.parametrize("name", manifest.load().kernels)
def test_each_listed_kernel_has_an_implementation_for_its_back_end_and_problem(name):
    entry = manifest.load().kernels[name]
    (base,) = resolve_name(entry.implementation).__orig_bases__
    assert issubclass(base.__origin__, {"cpu": CpuKernel, "cuda": KernelTemplate}[entry.backend])
    assert base.__args__[0].__name__.lower() == entry.problem.replace("_", "")


def test_two_kernels_for_a_problem_are_both_candidates_and_each_builds_its_own(list_kernels):
    list_kernels("cpu_norm", even=EVEN, any={})
    cpu, problem = targets.select("cpu"), norm(8)
    launches = {
        candidate.kernel: len(cpu.build(problem, candidate).buckets[0].launches)
        for candidate in cpu.candidates(problem, "auto")
    }
    assert list(launches.items()) == [("even", 2), ("any", 1)]


def test_a_kernel_that_declines_leaves_the_problem_to_the_next(list_kernels):
    list_kernels("cpu_norm", even=EVEN, any={})
    assert offered("cpu", norm(7)) == ["any"]
    list_kernels("cpu_norm", even=EVEN)
    with pytest.raises(Vectorization, match="the width is odd"):
        offered("cpu", norm(7))


def test_a_cuda_kernel_is_offered_only_on_its_capabilities(list_kernels):
    list_kernels("cuda_norm", hopper={"capabilities": (90,)}, older={"capabilities": (80, 90)})
    assert offered("sm_90", norm(8)) == ["hopper", "older"]
    assert offered("sm_80", norm(8)) == ["older"]
    with pytest.raises(Unavailable, match="no CUDA kernel for norm on sm_120"):
        offered("sm_120", norm(8))
    with pytest.raises(Unavailable, match="no CPU kernel for norm"):
        offered("cpu", norm(8))


def test_a_candidate_of_another_problem_is_refused():
    with pytest.raises(InvalidConfig, match="needs cpu_norm, not cpu_linear"):
        targets.select("cpu").build(norm(8), Candidate("cpu_linear"))
