// Prints the GFLOP/s that this many threads reach on multiply-adds that never touch memory.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains =
    12;  // independent sums: enough to hide the latency, few enough for registers
constexpr long kSteps = 20'000'000;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

volatile float seed = 0.5f;

void Spin() {
  const Vector factor = Vector{} + seed, addend = factor * factor;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + seed;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + addend;
  }
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (total[lane] < 0) std::abort();
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::atoi(argv[1]) : 1;
  double best = 0;
  for (int round = 0; round < 10; ++round) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int i = 0; i < threads; ++i) team.emplace_back(Spin);
    for (std::thread& member : team) member.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    best = std::max(best, 2e-9 * kLanes * kChains * kSteps * threads / took.count());
  }
  std::printf("%.0f\n", best);
}
