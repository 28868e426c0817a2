#include "backend.h"

#include "parallel.h"

namespace gramlet {

std::vector<const Backend*> supported_backends() {
  std::vector<const Backend*> backends = {
#if defined(__x86_64__)
      &kAvx512, &kAvx2,
#elif defined(__aarch64__)
      &kNeon,
#endif
      &kPortable};
  std::erase_if(backends, [](const Backend* backend) { return !backend->supported(); });
  return backends;
}

const Backend& backend_named(const std::string& name) {
  for (const Backend* backend : supported_backends())
    if (name == backend->name) return *backend;
  throw std::invalid_argument("this CPU cannot run " + name);
}

void encode(const Backend& backend, EncodeJob& job, int threads) {
  const auto& [input_rms, seam, restore_norm] = job.search;
  require(0 < input_rms && input_rms < 256 && seam >= 0, "search out of range");
  job.means.check(job.codec.width);
  // A thread keeps a decision per state, value and lane. Wide rows get fewer threads, not more memory.
  constexpr int64_t kDecisionBudget = 512 << 20;
  const int64_t decision_bytes = (int64_t(job.codec.width) * backend.lanes << job.codec.window_bits) / 16;
  const int64_t batches = (job.count + backend.lanes - 1) / backend.lanes;
  const auto useful = std::min({int64_t(threads), batches, kDecisionBudget / decision_bytes});
  run_in_parallel(int(useful), [&](int) { backend.encode(job); });
}

}  // namespace gramlet
