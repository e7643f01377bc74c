// Chooses an instruction set, and runs a program's launches with its kernels.
#include "launcher.h"

#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/call.h"
#include "ort/scratch.h"
#include "program/errors.h"

namespace fuseline::cpu {

// Each list ends with a null entry.
#define FUSELINE_DECLARE(name)       \
  namespace name {                   \
  extern const EntryPoint kernels[]; \
  }
FUSELINE_DECLARE(avx512_vnni)
FUSELINE_DECLARE(avx512)
FUSELINE_DECLARE(avx2_vnni)
FUSELINE_DECLARE(avx2)
FUSELINE_DECLARE(neon_dot)
FUSELINE_DECLARE(neon)
FUSELINE_DECLARE(baseline)

namespace {

struct InstructionSet {
  std::string name;
  const EntryPoint* kernels;
  const EntryPoint* inherited = nullptr;  // from the set that it extends
};

#if defined(__x86_64__)
// Older compilers' __builtin_cpu_supports does not know these two flags.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}
#elif defined(__aarch64__)
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

// The instruction sets that this machine supports, the fastest first.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni"))
      sets.push_back({"avx512_vnni", avx512_vnni::kernels, avx512::kernels});
    sets.push_back({"avx512", avx512::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (has_avx_vnni()) sets.push_back({"avx2_vnni", avx2_vnni::kernels, avx2::kernels});
    sets.push_back({"avx2", avx2::kernels});
  }
#elif defined(__aarch64__)
  if (has_dot_product()) sets.push_back({"neon_dot", neon_dot::kernels, neon::kernels});
  sets.push_back({"neon", neon::kernels});
#endif
  sets.push_back({"baseline", baseline::kernels});
  return sets;
}

const std::string& instruction_set_names() {
  static const std::string names = [] {
    std::string text;
    for (const InstructionSet& set : instruction_sets())
      text += (text.empty() ? "" : ", ") + set.name;
    return text;
  }();
  return names;
}

InstructionSet choose_instruction_set() {
  const char* forced = std::getenv("FUSELINE_CPU_ISA");
  for (const InstructionSet& set : instruction_sets())
    if (!forced || !*forced || set.name == forced) return set;
  throw KernelError(std::string("FUSELINE_CPU_ISA is ") + forced + ", but this machine runs only " +
                    instruction_set_names());
}

const ort::OrtMemoryInfo* host_memory() {
  static const ort::OrtMemoryInfo* const memory = [] {
    ort::OrtMemoryInfo* made;
    ort::check(ort::CreateCpuMemoryInfo(ort::kArenaAllocator, ort::kDefaultMemory, &made));
    return made;
  }();
  return memory;
}

class CpuLauncher final : public Launcher {
 public:
  explicit CpuLauncher(const Program& program) : set_(choose_instruction_set()) {
    for (const Bucket& bucket : program.buckets)
      for (const Launch& launch : bucket.launches) find(launch.entry);
  }

  void run(const Invocation& invocation) const override {
    size_t bytes = 0;
    for (int64_t size : invocation.workspace_bytes) bytes += size + kLine;
    const ort::Scratch scratch(invocation.context, host_memory(), bytes);
    std::vector<char*> workspace;
    char* free = scratch.data();
    for (int64_t size : invocation.workspace_bytes) {
      workspace.push_back(free + -reinterpret_cast<uintptr_t>(free) % kLine);
      free = workspace.back() + size;
    }
    for (const Launch& launch : invocation.bucket->launches) {
      CpuCall call(invocation, launch, workspace.data());
      find(launch.entry).run(call);
    }
  }

 private:
  static constexpr size_t kLine = 64;

  const EntryPoint& find(const std::string& entry) const {
    for (const EntryPoint* kernel : {set_.kernels, set_.inherited})
      for (; kernel && kernel->entry; ++kernel)
        if (entry == kernel->entry) return *kernel;
    throw KernelError("there is no CPU kernel named " + entry + "; plan the model again");
  }

  const InstructionSet set_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const char* fuseline_instruction_sets() {
  return instruction_set_names().c_str();
}

}  // namespace fuseline::cpu

std::unique_ptr<fuseline::Launcher> fuseline::make_cpu_launcher(const Program& program) {
  return std::make_unique<cpu::CpuLauncher>(program);
}
