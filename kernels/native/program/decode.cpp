#include <cstring>
#include <limits>

#include "program/errors.h"
#include "program/program.h"

namespace fuseline {
namespace {

constexpr int64_t kFormat = 1;
constexpr int64_t kMapFollows = Argument::kKinds;  // in place of an argument's kind
constexpr int64_t kAny = std::numeric_limits<int64_t>::max();

void require(bool condition, const char* complaint) {
  if (!condition) throw KernelError(std::string("the program is malformed: ") + complaint);
}

class Decoder {
 public:
  Decoder(const std::vector<int64_t>& words, std::string_view bytes)
      : words_(words), bytes_(bytes) {}

  Program run() {
    if (const int64_t format = word(); format != kFormat)
      throw KernelError("the program has format " + std::to_string(format) +
                        ", which this library can't read; plan the model again");
    fill(program_.terms, &Decoder::term);
    fill(program_.inputs, &Decoder::tensor);
    program_.witnesses = below(program_.inputs.size() + 1);
    fill(program_.outputs, &Decoder::tensor);
    program_.rows = extent();
    fill(program_.guards, &Decoder::guard);
    fill(program_.cubins, &Decoder::text);
    fill(program_.buckets, &Decoder::bucket);
    // This last list is left out where it would be empty.
    if (next_ + 1 < words_.size()) fill(program_.updated, &Decoder::input_slot);
    require(next_ == words_.size(), "words are left over");
    for (const Term& term : program_.terms)
      require(term.kind != Term::kAxis || (size_t(term.a) < program_.inputs.size() &&
                                           size_t(term.b) < program_.inputs[term.a].shape.size()),
              "a symbol names an axis that is not there");
    return std::move(program_);
  }

 private:
  int64_t word() {
    require(next_ < words_.size(), "it ends early");
    return words_[next_++];
  }

  int64_t below(uint64_t limit) {
    const int64_t value = word();
    require(uint64_t(value) < limit, "a number is out of range");
    return value;
  }

  template <class T>
  void fill(std::vector<T>& list, T (Decoder::*read)()) {
    for (int64_t count = below(words_.size()); count > 0; --count) list.push_back((this->*read)());
  }

  int64_t natural() { return below(kAny); }
  size_t input_slot() { return below(program_.inputs.size() - program_.witnesses); }
  Extent extent() { return Extent(below(program_.terms.size())); }

  std::string text() {
    const size_t start = below(bytes_.size() + 1);
    return std::string(bytes_.substr(start, below(bytes_.size() - start + 1)));
  }

  Term term() {
    const auto kind = Term::Kind(below(Term::kKinds));
    if (kind == Term::kConstant || kind == Term::kAxis) return {kind, word(), word()};
    return {kind, int64_t(extent()), int64_t(extent())};
  }

  Tensor tensor() {
    Tensor tensor{int(below(256)), below(17), {}, text()};
    fill(tensor.shape, &Decoder::extent);
    return tensor;
  }

  Guard guard() { return {extent(), extent(), below(2) == 1, text()}; }

  TensorMap::Axis map_axis() { return {extent(), extent(), below(257)}; }

  Argument argument() {
    const int64_t kind = below(kMapFollows + 1);
    if (kind != kMapFollows) return plain_argument(kind);
    Argument start = plain_argument(below(Argument::kWorkspace + 1));
    require(start.kind >= Argument::kInput, "a tensor map starts at no pointer");
    TensorMap map{int(below(256)), int(below(256)), {}};
    fill(map.axes, &Decoder::map_axis);
    require(!map.axes.empty() && map.axes.size() <= TensorMap::kMaxRank,
            "a tensor map has no axes, or too many");
    start.map = std::move(map);
    return start;
  }

  Argument plain_argument(int64_t kind) {
    Argument argument{Argument::Kind(kind), 0, {}, 0, {}};
    if (argument.kind == Argument::kNull || argument.kind == Argument::kNonce) return argument;
    if (argument.kind == Argument::kReal) {
      const auto bits = uint32_t(below(uint64_t(1) << 32));
      std::memcpy(&argument.real, &bits, sizeof bits);
      return argument;
    }
    if (argument.kind == Argument::kInput) argument.slot = input_slot();
    if (argument.kind == Argument::kOutput) argument.slot = below(program_.outputs.size());
    if (argument.kind == Argument::kWorkspace) argument.slot = below(workspaces_);
    argument.extent = extent();
    return argument;
  }

  Launch launch() {
    Launch launch{text(), {}, {}};
    fill(launch.arguments, &Decoder::argument);
    if (below(2) == 0) return launch;
    DeviceCode code{size_t(below(program_.cubins.size())),
                    {extent(), extent(), extent()},
                    natural(),
                    natural(),
                    {}};
    fill(code.alignments, &Decoder::natural);
    require(code.alignments.size() == launch.arguments.size(), "an argument has no alignment");
    launch.code = std::move(code);
    return launch;
  }

  Bucket bucket() {
    Bucket bucket;
    if (const int64_t limit = word(); limit >= 0) bucket.max_rows = limit;
    fill(bucket.workspace, &Decoder::extent);
    workspaces_ = bucket.workspace.size();
    fill(bucket.launches, &Decoder::launch);
    return bucket;
  }

  const std::vector<int64_t>& words_;
  std::string_view bytes_;
  size_t next_ = 0, workspaces_ = 0;
  Program program_{};
};

}  // namespace

Program decode(const std::vector<int64_t>& words, std::string_view bytes) {
  return Decoder(words, bytes).run();
}

}  // namespace fuseline
