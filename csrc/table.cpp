#include "table.h"

#include <chrono>

#include "parallel.h"

namespace gramlet {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBlock = 8;                        // rows staged, then decoded
constexpr int kAhead = 32;                       // rows between a cache prefetch and its use
constexpr int64_t kValuesPerThread = 1 << 20;    // less work does not repay starting a thread
constexpr int64_t kAnnounced = 1 << 16;          // rows on their way from disk at once: 256 MiB of pages
constexpr int64_t kCachedOutputBytes = 8 << 20;  // larger outputs are written past the cache
constexpr auto kDiskStall = std::chrono::microseconds(40);  // staging from memory takes under one

}  // namespace

Table::Table(const Backend& backend, Codec codec, Means means, std::vector<Tier> tiers, Served served)
    : backend_(backend), codec_(codec), means_(std::move(means)), tiers_(std::move(tiers)), served_(served),
      record_bytes_(codec.record_bytes()) {
  means_.check(codec.width);
  require(tiers_.size() == (codec.levels > 1 ? 2 : 1), "tiers do not match the levels");
  for (const Tier& tier : tiers_) {
    const size_t records = &tier == &tiers_[0] ? 1 : codec.levels - 1;
    require(tier.row_bytes == records * record_bytes_, "records have the wrong size");
    require(tier.holds(served.begin, served.end), "ids without records");
  }
}

// Safe on its own, because another thread may change the request's arrays after check().
inline Table::Read Table::read(const Request& request, int64_t at) const {
  const int64_t id = request.ids[at], wanted = request.levels.data ? request.levels[at] : request.level;
  return {id, served_.has(id) ? int(std::clamp<int64_t>(wanted, 1, codec_.levels)) : 0};
}

void Table::check(const Request& request) const {
  const auto check_level = [&](int64_t level) {
    if (level < 1 || level > codec_.levels) throw std::domain_error(std::to_string(level));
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
    if (levels > request.refining && tiers_[0].mapped) announce(tiers_[0].at(id), record_bytes_);
    if (levels > 1 && tiers_[1].mapped) announce(tiers_[1].at(id), (levels - 1) * record_bytes_);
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

bool Table::lookup(const Request& request, Output output, void* out, int threads) const {
  check(request);
  const int64_t worthwhile = request.count * codec_.width / kValuesPerThread;
  const int shares = int(std::max<int64_t>(1, std::min<int64_t>(threads, worthwhile)));
  std::atomic<bool> zero_gain = false;
  run_in_parallel(shares, [&](int share) {
    const int64_t begin = request.count * share / shares, end = request.count * (share + 1) / shares;
    std::vector<uint8_t> rings(kBlock * codec_.levels * codec_.ring_bytes());
    survive_read_faults([&] {
      const Counts done = gather(request, begin, end, output, static_cast<uint8_t*>(out), rings.data());
      if (!request.refining) lookups_ += done.lookups;
      deeper_reads_ += done.deeper_reads;
      deeper_levels_ += done.deeper_levels;
      if (done.zero_gains) zero_gain = true;
    });
  });
  return zero_gain;
}

Counts Table::gather(const Request request, int64_t begin, int64_t end, Output output, uint8_t* out,
                     uint8_t* rings) const {
  const Codec codec = codec_;  // a copy that the byte stores below cannot alias
  const int64_t row_bytes = int64_t(codec.width) * output_bytes(output);
  const bool stream =
      request.count * row_bytes > kCachedOutputBytes && reinterpret_cast<uintptr_t>(out) % 64 == 0;
  const bool mapped = tiers_.front().mapped || tiers_.back().mapped;
  for (int64_t at = begin; at < std::min(end, begin + kAhead); ++at) warm(request, at);

  Counts done;
  for (int64_t at = begin, announced = begin; at < end;) {
    // Announcing a row costs many times more than reading a cached one, so wait for the first stall.
    const bool watching = mapped && at >= announced;
    const auto started = watching ? Clock::now() : Clock::time_point();
    StagedRow staged[kBlock];
    int count = 0;
    uint8_t* ring = rings;
    for (const int64_t stop = std::min(end, at + kBlock); at < stop; ++at) {
      if (at + kAhead < end) warm(request, at + kAhead);
      const auto [id, levels] = read(request, at);
      if (request.refining && levels <= 1) continue;
      StagedRow& row = staged[count++] = {ring, levels, 0, nullptr, out + at * row_bytes};
      if (levels == 0) continue;
      const uint8_t* record = tiers_[0].at(id);
      codec.unroll(record, ring);
      ring += codec.ring_bytes();
      for (int level = 1; level < levels; ++level, ring += codec.ring_bytes()) {
        record = tiers_[1].at(id) + (level - 1) * codec.record_bytes();
        codec.unroll(record, ring);
      }
      const auto gain = load<uint16_t>(record + codec.code_bytes());
      row.gain = from_bfloat16(gain & ~kCentred);
      if (gain & kCentred) row.mean = means_.of(id, codec.width);
      done.zero_gains += gain == 0;
      done.lookups += 1, done.deeper_reads += levels > 1, done.deeper_levels += levels - 1;
    }
    if (watching && Clock::now() - started > kDiskStall) {
      announced = std::min(end, at + kAnnounced);
      announce_rows(request, at, announced);
    }
    backend_.decode({codec, staged, count, output, stream});
  }
#if defined(__x86_64__)
  if (stream) __builtin_ia32_sfence();  // other threads may not see streamed stores until then
#endif
  return done;
}

}  // namespace gramlet
