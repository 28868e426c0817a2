#include "table.h"

#include <chrono>
#include <memory>

#include "parallel.h"

namespace gramlet {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBlock = 8;               // rows staged, then decoded
constexpr int kSortedBlock = 1024;      // the same with a basis, where rows of one matrix must meet
constexpr int kMultipliedBlock = 128;   // the same for a product, which prepares its queries for each block
constexpr int kPooledValues = 1 << 16;  // decoded at a time, before they are pooled
constexpr int kAhead = 32;              // rows between a cache prefetch and its use
constexpr int64_t kValuesPerThread = 1 << 20;    // less work does not repay starting a thread
constexpr int64_t kAnnounced = 1 << 16;          // rows on their way from disk at once: 256 MiB of pages
constexpr int64_t kCachedOutputBytes = 8 << 20;  // larger outputs are written past the cache
constexpr auto kDiskStall = std::chrono::microseconds(40);  // staging from memory takes under one

template <class Value>
void narrow_row(const float* row, int width, Value (*narrow)(float), void* out, int64_t at) {
  std::transform(row, row + width, static_cast<Value*>(out) + at * width, narrow);
}

}  // namespace

// One thread's room for staged slices, and where their results go.
struct Table::Scratch {
  StagedRow* staged;
  uint8_t* rings;
  int batch;  // finish them once there are this many
  uint8_t* out;
  int64_t out_bytes;  // of each
};

Table::Table(const Backend& backend, Code code, Means means, std::vector<Tier> tiers, Served served,
             int slices, ExactRows exact)
    : backend_(backend), code_(std::move(code)), means_(std::move(means)), tiers_(std::move(tiers)),
      served_(served), exact_(std::move(exact)), slices_(std::clamp(slices, 1, kMaxWidth)),
      width_(slices_ * shape_of(code_).width), levels_(shape_of(code_).levels),
      record_bytes_(slices_ * shape_of(code_).record_bytes) {
  const Basis* basis = std::get_if<Basis>(&code_);
  require(slices == slices_ && width_ <= kMaxWidth && (!basis || basis->slices == slices),
          "slices out of range");
  means_.check(width_);
  require(exact_.values.size() == exact_.ids.size() * width_ && std::ranges::is_sorted(exact_.ids),
          "exact rows have the wrong shape");
  require(tiers_.size() == (levels_ > 1 ? 2 : 1), "tiers do not match the levels");
  for (const Tier& tier : tiers_) {
    const size_t records = &tier == &tiers_[0] ? 1 : levels_ - 1;
    require(tier.row_bytes == records * record_bytes_, "records have the wrong size");
    require(tier.holds(served.begin, served.end), "ids without records");
  }
}

// Safe on its own, because another thread may change the request's arrays after check().
inline Table::Read Table::read(const Request& request, int64_t at) const {
  const int64_t id = request.ids[at], wanted = request.levels.data ? request.levels[at] : request.level;
  return {id, served_.has(id) ? int(std::clamp<int64_t>(wanted, 1, levels_)) : 0};
}

void Table::check(const Request& request) const {
  const auto check_level = [&](int64_t level) {
    if (level < 1 || level > levels_) throw std::domain_error(std::to_string(level));
  };
  check_level(request.level);
  for (int64_t at = 0; request.levels.data && at < request.count; ++at) check_level(request.levels[at]);
  for (int64_t at = 0; !served_.shard && at < request.count; ++at)
    if (!served_.has(request.ids[at])) throw std::out_of_range(std::to_string(request.ids[at]));
}

[[gnu::always_inline]] inline void Table::warm(const Request& request, int64_t at) const {
  const auto [id, levels] = read(request, at);
  if (levels > request.refining) tiers_[0].warm(id, record_bytes_);
  if (levels > 1) tiers_[1].warm(id, (levels - 1) * record_bytes_);
}

void Table::announce_rows(const Request& request, int64_t begin, int64_t end) const {
  for (int64_t at = begin; at < end; ++at) {
    const auto [id, levels] = read(request, at);
    if (levels > request.refining && tiers_[0].mapped()) announce(tiers_[0].at(id), record_bytes_);
    if (levels > 1 && tiers_[1].mapped()) announce(tiers_[1].at(id), (levels - 1) * record_bytes_);
  }
}

void Table::prefetch(const Request& request) const {
  check(request);
  announce_rows(request, 0, request.count);
}

Counts Table::counts(bool reset) const {
  const auto take = [&](std::atomic<int64_t>& count) { return reset ? count.exchange(0) : count.load(); };
  return {take(lookups_), take(deeper_reads_), take(deeper_levels_)};
}

void Table::lookup(const Request& request, Output output, void* out, int threads) const {
  const int64_t row_bytes = int64_t(width_) * output_bytes(output);
  const bool stream =
      request.count * row_bytes > kCachedOutputBytes && reinterpret_cast<uintptr_t>(out) % 64 == 0;
  const bool sorted = std::holds_alternative<Basis>(code_);
  const int64_t cost = sorted ? width_ * (width_ / slices_ / 8) : width_;  // of a row, in plain values
  const auto decode = [&]<class Code>(const Code& code, std::span<StagedRow> rows) {
    if constexpr (std::is_same_v<Code, Basis>)
      std::ranges::sort(rows, {}, [](const StagedRow& row) { return int64_t(row.matrix) << 3 | row.levels; });
    backend_.of(code).decode({code, rows, output, stream});
  };
  stage(request, threads, cost, static_cast<uint8_t*>(out), row_bytes / slices_, sorted ? kSortedBlock : 1,
        decode);
  if (!exact_.ids.empty()) restore_exact_rows(request, output, out);
}

void Table::multiply(const Request& request, const Queries& queries, float* out, int threads) const {
  const Basis* basis = std::get_if<Basis>(&code_);
  require(
      slices_ == 1 && means_.starts.size() == 1 && (!basis || basis->starts.size() == 1) && !served_.shard,
      "only a whole table of one slice and one run can be multiplied");
  const auto multiply = [&](const auto& code, std::span<StagedRow> rows) {
    backend_.of(code).multiply({code, rows, queries});
  };
  stage({request.count, request.ids, {}, levels_, false}, threads, width_ * queries.count,
        reinterpret_cast<uint8_t*>(out), sizeof(float), kMultipliedBlock, multiply);
}

void Table::pool(const Request& request, const Bags& bags, float* out, int threads) const {
  const auto& offsets = bags.offsets;
  require(!offsets.empty() && offsets[0] == 0 && offsets.back() == request.count &&
              std::ranges::is_sorted(offsets),
          "offsets out of order");
  check(request);
  std::fill_n(out, (offsets.size() - 1) * width_, 0.0f);
  const int shares = int(std::clamp<int64_t>(request.count * width_ / kValuesPerThread, 1, threads));
  const int64_t piece = std::max(1, kPooledValues / width_);
  run_in_parallel(shares, [&](int share) {
    const auto first_bag = [&](int of) {
      return std::ranges::lower_bound(offsets, request.count * of / shares);
    };
    auto bag = first_bag(share);
    std::vector<float> rows(piece * width_);
    for (int64_t at = *bag, end = *first_bag(share + 1); at < end;) {
      const int64_t count = std::min(piece, end - at);
      const Integers ids{static_cast<const char*>(request.ids.data) + at * (request.ids.wide ? 8 : 4),
                         request.ids.wide};
      lookup({count, ids, {}, levels_, false}, Output::kFloat32, rows.data(), 1);
      for (const float* row = rows.data(); row < rows.data() + count * width_; row += width_, ++at) {
        while (bag[1] <= at) ++bag;
        float* pooled = out + (bag - offsets.begin()) * width_;
        const float weight = bags.weights ? bags.weights[at] : 1;
        if (bags.pooling != Pooling::kMax)
          for (int t = 0; t < width_; ++t) pooled[t] += weight * row[t];
        else if (at == bag[0]) std::copy_n(row, width_, pooled);
        else
          for (int t = 0; t < width_; ++t) pooled[t] = std::max(pooled[t], row[t]);
        if (bags.pooling == Pooling::kMean && at + 1 == bag[1])
          for (int t = 0; t < width_; ++t) pooled[t] /= float(bag[1] - bag[0]);
      }
    }
  });
}

void Table::restore_exact_rows(const Request& request, Output output, void* out) const {
  for (int64_t at = 0; at < request.count; ++at) {
    const auto [id, levels] = read(request, at);
    const size_t place = run_of(exact_.ids, id);
    if (exact_.ids[place] != id || levels <= request.refining) continue;
    const float* row = &exact_.values[place * width_];
    if (output == Output::kFloat32)
      narrow_row<float>(row, width_, [](float value) { return value; }, out, at);
    else narrow_row(row, width_, output == Output::kFloat16 ? to_float16 : to_bfloat16, out, at);
  }
}

// Shares the request among threads, given the `values` that a row costs. Each calls finish(code, slices).
template <class Finish>
void Table::stage(const Request& request, int threads, int64_t values, uint8_t* out, int64_t out_bytes,
                  int batch, const Finish& finish) const {
  check(request);
  const int shares =
      int(std::max<int64_t>(1, std::min<int64_t>(threads, request.count * values / kValuesPerThread)));
  const auto work = [&](const auto& code, int share) {
    const int64_t begin = request.count * share / shares, end = request.count * (share + 1) / shares;
    const size_t room = std::min<int64_t>(batch - 1 + kBlock * slices_, (end - begin) * slices_);
    const auto staged = std::make_unique_for_overwrite<StagedRow[]>(room);
    std::vector<uint8_t> rings(room * levels_ * code.ring_bytes());
    const Scratch scratch{staged.get(), rings.data(), batch, out, out_bytes};
    survive_read_faults([&] {
      const Counts done = slices_ > 1 ? gather<true>(code, request, begin, end, scratch, finish)
                                      : gather<false>(code, request, begin, end, scratch, finish);
      if (!request.refining) lookups_ += done.lookups;
      deeper_reads_ += done.deeper_reads;
      deeper_levels_ += done.deeper_levels;
    });
  };
  try {
    run_in_parallel(shares,
                    [&](int share) { std::visit([&](const auto& code) { work(code, share); }, code_); });
  } catch (const ReadFault&) {
    for (const Tier& tier : tiers_) tier.require_unchanged(~0ull);  // names the file, if one was cut
    throw;
  }
}

template <bool Sliced, class Code, class Finish>
Counts Table::gather(const Code& shared, const Request request, int64_t begin, int64_t end,
                     const Scratch& room, const Finish& finish) const {
  // Copies that the byte stores below cannot alias.
  constexpr bool kPlain = std::is_same_v<Code, Codec>;
  const std::conditional_t<kPlain, Code, const Code&> code = shared;
  const auto [staged, rings, batch, out, out_bytes] = room;
  const int slices = Sliced ? slices_ : 1;
  const bool mapped = tiers_.front().mapped() || tiers_.back().mapped();
  for (int64_t at = begin; at < std::min(end, begin + kAhead); ++at) warm(request, at);

  Counts done;
  uint64_t files[2] = {};  // that each tier was read from
  int count = 0;
  uint8_t* ring = rings;
  for (int64_t at = begin, announced = begin; at < end;) {
    // Announcing a row costs many times more than reading a cached one, so wait for the first stall.
    const bool watching = mapped && at >= announced;
    const auto started = watching ? Clock::now() : Clock::time_point();
    for (const int64_t stop = std::min(end, at + kBlock); at < stop; ++at) {
      if (at + kAhead < end) warm(request, at + kAhead);
      const auto [id, levels] = read(request, at);
      if (request.refining && levels <= 1) continue;
      if (levels > 0) files[0] |= tiers_[0].check(id, record_bytes_);
      if (levels > 1) files[1] |= tiers_[1].check(id, (levels - 1) * record_bytes_);
      for (int slice = 0; slice < slices; ++slice) {
        StagedRow& row =
            staged[count++] = {ring, levels, 0, 0, nullptr, out + (at * slices + slice) * out_bytes};
        if (levels == 0) continue;
        const uint8_t* record = tiers_[0].at(id) + slice * code.record_bytes();
        code.unroll(record, 0, ring);
        for (int level = 1; level < levels; ++level) {
          record = tiers_[1].at(id) + ((level - 1) * slices + slice) * code.record_bytes();
          code.unroll(record, level, ring);
        }
        ring += levels * code.ring_bytes();
        const auto gain = load<uint16_t>(record + code.code_bytes());
        row.gain = from_bfloat16(gain & ~kCentred);
        if (gain & kCentred) row.mean = means_.of(id, slices * code.width) + slice * code.width;
        if constexpr (!kPlain) row.matrix = int(run_of(code.starts, id)) * slices + slice;
      }
      if (levels) done.lookups += 1, done.deeper_reads += levels > 1, done.deeper_levels += levels - 1;
    }
    if (watching && Clock::now() - started > kDiskStall) {
      announced = std::min(end, at + kAnnounced);
      announce_rows(request, at, announced);
    }
    if (count >= batch || at == end) {
      finish(code, std::span(staged, count));
      count = 0, ring = rings;
    }
  }
#if defined(__x86_64__)
  __builtin_ia32_sfence();  // other threads may not see streamed stores until then
#endif
  // Afterwards, so that it covers the rows just read.
  for (size_t tier = 0; tier < tiers_.size(); ++tier) tiers_[tier].require_unchanged(files[tier]);
  return done;
}

}  // namespace gramlet
