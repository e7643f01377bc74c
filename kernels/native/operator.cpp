// The one operator that runs every program, and its registration with ORT.
#include <cstdio>
#include <mutex>

#include "launcher.h"
#include "ort/value.h"
#include "program/errors.h"

namespace fuseline {
namespace {

using namespace ort;

constexpr const char* kDomain = "ai.fuseline";

struct Operator : CustomOp {
  const char* name;
  const char* provider;
  std::unique_ptr<Launcher> (*make_launcher)(const Program&, const OrtKernelInfo*);
};

struct LoadedNode {
  Program program;
  std::unique_ptr<Launcher> launcher;
};

const Operator& ours(const OrtCustomOp* op) { return *reinterpret_cast<const Operator*>(op); }

// No exception may cross into ORT.
template <class Body>
OrtStatus* status_of(Body body) noexcept {
  const auto status = [](OrtErrorCode code, const char* kind, const std::exception& error) {
    char message[2048];
    std::snprintf(message, sizeof message, "fuseline %s: %s", kind, error.what());
    return CreateStatus(code, message);
  };
  try {
    body();
    return nullptr;
  } catch (const GuardError& error) {
    return status(kInvalidArgument, "guard", error);
  } catch (const std::exception& error) {
    return status(kFail, "kernel", error);
  }
}

Program read_program(const OrtKernelInfo* info) {
  size_t count = 0;
  check(KernelInfoGetAttributeArray_int64(info, "words", nullptr, &count));
  std::vector<int64_t> words(count);
  check(KernelInfoGetAttributeArray_int64(info, "words", words.data(), &count));

  OrtAllocator* allocator;
  OrtValue* bytes;
  check(GetAllocatorWithDefaultOptions(&allocator));
  check(KernelInfoGetAttribute_tensor(info, "bytes", allocator, &bytes));
  const std::unique_ptr<OrtValue, void (*)(OrtValue*)> owner(bytes, ReleaseValue);
  const auto [type, shape] = describe(bytes);
  if (type != kUint8 || shape.size() != 1)
    throw KernelError("the program is malformed: its bytes are not a vector of uint8");
  return decode(words, {data(bytes), size_t(shape[0])});
}

OrtStatus* create(const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info, void** out) {
  *out = nullptr;
  return status_of([&] {
    auto kernel = std::make_unique<LoadedNode>();
    kernel->program = read_program(info);
    size_t inputs, outputs;
    check(KernelInfo_GetInputCount(info, &inputs));
    check(KernelInfo_GetOutputCount(info, &outputs));
    if (inputs != kernel->program.inputs.size() || outputs != kernel->program.outputs.size())
      throw KernelError("the node and its program differ in their numbers of inputs or outputs");
    kernel->launcher = ours(op).make_launcher(kernel->program, info);
    *out = kernel.release();
  });
}

OrtStatus* compute(void* state, OrtKernelContext* context) {
  const auto& kernel = *static_cast<const LoadedNode*>(state);
  return status_of([&] { kernel.launcher->run(Invocation(kernel.program, context)); });
}

// Any number of inputs and outputs, of any types.
CustomOp variadic() {
  CustomOp op{};
  op.version = kApiVersion;
  op.GetName = [](const OrtCustomOp* self) { return ours(self).name; };
  op.GetExecutionProviderType = [](const OrtCustomOp* self) { return ours(self).provider; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp*, size_t) { return kAnyType; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const OrtCustomOp*) { return size_t(1); };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return kVariadic; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return kDefaultMemory; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
  op.GetVariadicInputHomogeneity =
      op.GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
  op.CreateKernelV2 = create;
  op.KernelComputeV2 = compute;
  op.KernelDestroy = [](void* kernel) { delete static_cast<LoadedNode*>(kernel); };
  return op;
}

// Sessions keep pointers to the domain, so there is one, and it is never released.
OrtCustomOpDomain* make_domain() {
  static const Operator operators[] = {
      {variadic(), "CpuProgram", "CPUExecutionProvider",
       [](const Program& program, const OrtKernelInfo*) { return make_cpu_launcher(program); }},
      {variadic(), "CudaProgram", "CPUExecutionProvider",
       [](const Program& program, const OrtKernelInfo*) { return make_staged_launcher(program); }},
      {variadic(), "CudaProgram", "CUDAExecutionProvider", make_direct_launcher},
  };
  OrtCustomOpDomain* domain;
  check(CreateCustomOpDomain(kDomain, &domain));
  for (const Operator& op : operators)
    check(CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&op)));
  return domain;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const ApiBase* base) {
  const OrtApi* table = base->GetApi(kApiVersion);
  if (!table) {
    // CreateStatus is the first slot of every version.
    const auto create_status = *reinterpret_cast<const decltype(CreateStatus)*>(base->GetApi(1));
    return create_status(kFail, "fuseline kernel: ONNX Runtime 1.18 or later is needed");
  }
  static std::once_flag bound;
  std::call_once(bound, bind, table);
  return status_of([&] {
    static OrtCustomOpDomain* const domain = make_domain();
    check(AddCustomOpDomain(options, domain));
  });
}

}  // namespace fuseline
