#include "backend.h"

#include "parallel.h"

namespace gramlet {
namespace {

// A thread keeps a decision per state, value and lane. Wide rows get fewer threads, not more memory.
int64_t most_threads(const Backend& backend, const Codec& codec, const Search& search) {
  require(0 < search.input_rms && search.input_rms < 256 && search.seam >= 0, "search out of range");
  constexpr int64_t kDecisionBudget = 512 << 20;
  return kDecisionBudget / ((int64_t(codec.width) * backend.lanes << codec.window_bits) / 16);
}

template <class Job>
void share_out(const Backend& backend, Job& job, int64_t threads) {
  job.means.check(job.codec.width);
  const int64_t batches = (job.count + backend.lanes - 1) / backend.lanes;
  job.threads = int(std::max<int64_t>(1, std::min(threads, batches)));
  run_in_parallel(job.threads, [&](int) { backend.of(job.codec).encode(job); });
}

}  // namespace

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
  share_out(backend, job, std::min<int64_t>(threads, most_threads(backend, job.codec, job.search)));
}

void encode(const Backend& backend, BasisEncodeJob& job, int threads) {
  const Basis& basis = job.codec;
  require(basis.slices == 1 && job.search.rings.size() == basis.rings.size() &&
              job.search.analysis.size() == basis.starts.size() * basis.width * basis.width,
          "the search does not suit the basis");
  int64_t useful = threads;
  for (size_t ring = 0; ring < basis.rings.size(); ++ring)
    useful = std::min(useful, most_threads(backend, basis.rings[ring].codec, job.search.rings[ring]));
  share_out(backend, job, useful);
}

}  // namespace gramlet
