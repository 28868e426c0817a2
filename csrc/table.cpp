#include "table.h"

#include <chrono>

#include "mapped.h"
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

// Left to itself, GCC finds that this function has no effect and drops the call.
[[gnu::always_inline]] inline void warm(const uint8_t* record, int bytes) {
  if (!record) return;
  __builtin_prefetch(record);
  __builtin_prefetch(record + bytes / 2);
  __builtin_prefetch(record + bytes - 1);
}

}  // namespace

Table::Table(const Backend& backend, Codec codec, Means means, std::vector<std::span<const uint8_t>> parts,
             Placement placement)
    : backend_(backend), codec_(codec), means_(std::move(means)), parts_(std::move(parts)),
      placement_(placement), record_bytes_(codec.record_bytes()) {
  means_.check(codec_.width);
  if (parts_.size() > 1) part_shift_ = std::countr_zero(parts_[0].size() / record_bytes_ | 1ull << 62);
  int64_t held = 0;
  for (const auto& part : parts_) {
    const uint64_t rows = part.size() / record_bytes_, full = 1ull << part_shift_;
    require(part.size() % record_bytes_ == 0, "a part ends inside a record");
    require(&part == &parts_.back() ? rows <= full : rows == full, "parts are uneven");
    held += rows;
  }
  const auto [first_row, begin, end, shard, mapped] = placement;
  require(0 <= first_row && first_row <= begin && begin <= end && end - first_row <= held,
          "ids without records");
  if (mapped) install_fault_handler();
}

inline const uint8_t* Table::record(int64_t id) const {
  if (!placement_.serves(id)) return nullptr;
  const uint64_t row = id - placement_.first_row, part = row >> part_shift_;
  return parts_[part].data() + (row - (part << part_shift_)) * record_bytes_;
}

void Table::check(Ids ids) const {
  if (placement_.shard) return;
  for (int64_t at = 0; at < ids.count; ++at)
    if (!placement_.serves(ids[at])) throw std::out_of_range(std::to_string(ids[at]));
}

void Table::announce_rows(Ids ids, int64_t begin, int64_t end) const {
  for (int64_t at = begin; at < end; ++at)
    if (const uint8_t* bytes = record(ids[at])) announce(bytes, record_bytes_);
}

void Table::prefetch(Ids ids) const {
  check(ids);
  if (placement_.mapped) announce_rows(ids, 0, ids.count);
}

void Table::lookup(Ids ids, Output output, void* out, int threads) const {
  check(ids);
  const int64_t shares =
      std::max<int64_t>(1, std::min<int64_t>(threads, ids.count * codec_.width / kValuesPerThread));
  run_in_parallel(int(shares), [&](int share) {
    const int64_t begin = ids.count * share / shares, end = ids.count * (share + 1) / shares;
    std::vector<uint8_t> rings(kBlock * codec_.ring_bytes());
    survive_read_faults([&] { gather(ids, begin, end, output, static_cast<uint8_t*>(out), rings.data()); });
  });
}

void Table::gather(Ids ids, int64_t begin, int64_t end, Output output, uint8_t* out, uint8_t* rings) const {
  const Codec codec = codec_;  // a copy that the byte stores below cannot alias
  const int64_t row_bytes = int64_t(codec.width) * output_bytes(output);
  const bool stream =
      ids.count * row_bytes > kCachedOutputBytes && reinterpret_cast<uintptr_t>(out) % 64 == 0;
  for (int64_t at = begin; at < std::min(end, begin + kAhead); ++at) warm(record(ids[at]), record_bytes_);

  int64_t announced = begin;
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = int(std::min<int64_t>(kBlock, end - first));
    // Announcing a row costs many times more than reading a cached one, so wait for the first stall.
    const bool watching = placement_.mapped && first >= announced;
    const auto started = watching ? Clock::now() : Clock::time_point();
    StagedRow staged[kBlock];
    for (int index = 0; index < count; ++index) {
      if (first + index + kAhead < end) warm(record(ids[first + index + kAhead]), codec.record_bytes());
      StagedRow& row = staged[index];
      const int64_t id = ids[first + index];
      const uint8_t* bytes = record(id);
      if (!bytes) continue;
      uint8_t* ring = rings + index * codec.ring_bytes();
      codec.unroll(bytes, ring);
      const auto gain = load<uint16_t>(bytes + codec.code_bytes());
      row.ring = ring;
      row.gain = from_bfloat16(gain & ~kCentred);
      if (gain & kCentred) row.mean = means_.of(id, codec.width);
    }
    if (watching && Clock::now() - started > kDiskStall) {
      announced = std::min(end, first + kAnnounced);
      announce_rows(ids, first + count, announced);
    }
    backend_.decode({codec, staged, count, output, out + first * row_bytes, stream});
  }
#if defined(__x86_64__)
  if (stream) __builtin_ia32_sfence();  // other threads may not see streamed stores until then
#endif
}

}  // namespace gramlet
