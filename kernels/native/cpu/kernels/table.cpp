// One instruction set's kernels, by the names that build.toml gives them.
#include "cpu/call.h"

namespace fuseline::cpu::FUSELINE_ISA {

#define FUSELINE_KERNEL(name) void name(CpuCall&);
#include "kernels.inc"
#undef FUSELINE_KERNEL

extern const EntryPoint kernels[];
const EntryPoint kernels[] = {
#define FUSELINE_KERNEL(name) {#name, name},
#include "kernels.inc"
    {nullptr, nullptr}};

}  // namespace fuseline::cpu::FUSELINE_ISA
