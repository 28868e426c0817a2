// Rows on their way from a table to a kernel. They are found, warmed in the cache, and then staged.
#pragma once

#include <span>
#include <type_traits>

#include "basis.h"
#include "floats.h"

namespace gramlet {

// Where the records of a row, or of one of its slices, lie.
struct FoundRow {
  const uint8_t *first, *deeper;
  int64_t id;
  int64_t place;  // among the slices that were asked for
  int levels;     // 0 for a row of zeros
  int slice;
};

// A row's records, copied out of their table to where wide loads are safe.
struct StagedRow {
  const uint8_t* rings;  // [levels, ring_bytes]
  int levels;
  int matrix;  // of a basis
  float gain;
  const float* mean;  // null unless the row is centred
  int64_t place;
};

// A prefetch that misses the TLB holds up the processor, and only neighbouring ones wait together. So rows
// are warmed in bursts, one burst before their turn. Longer bursts overflow the queue of misses.
constexpr size_t kBurst = 8;

template <class Code>
struct Batch {
  std::conditional_t<std::is_same_v<Code, Codec>, Codec, const Code&> code;  // a copy, so no store aliases it
  const Means& means;
  int slices;
  std::span<const FoundRow> rows;  // the first burst is warm, and two more bursts follow the last row
  StagedRow* staged;               // room for all of them
  uint8_t* rings;

  // Left to itself, GCC finds that these functions have no effect and drops the calls.
  [[gnu::always_inline]] void warm_burst(size_t first) const {
    for (const FoundRow& row : std::span(rows.data() + first, kBurst)) {
      if (row.levels > 0) [[likely]]
        warm(row.first);
      for (int level = 1; level < row.levels; ++level) [[unlikely]]
        warm(deeper_record(row, level));
    }
  }

  [[gnu::always_inline]] void warm(const uint8_t* record) const {
    constexpr int kSecondCache = 2;
    __builtin_prefetch(record, 0, kSecondCache);
    __builtin_prefetch(record + code.code_bytes() + 1, 0, kSecondCache);
    for (int at = 64; at < code.code_bytes(); at += 64) [[unlikely]]
      __builtin_prefetch(record + at, 0, kSecondCache);
  }

  [[gnu::always_inline]] void stage(size_t index, size_t slot) const {
    if (index % kBurst == 0) warm_burst(index + kBurst);
    const FoundRow& row = rows[index];
    uint8_t* own = rings + slot * code.levels * code.ring_bytes();
    const auto read = [&](const uint8_t* record, int level) __attribute__((always_inline)) {
      code.unroll(record, level, own);
      return load<uint16_t>(record + code.code_bytes());
    };
    uint16_t gain = row.levels > 0 ? read(row.first, 0) : 0;
    for (int level = 1; level < row.levels; ++level) [[unlikely]]
      gain = read(deeper_record(row, level), level);
    const float* mean =
        gain & kCentred ? means.of(row.id, slices * code.width) + row.slice * code.width : nullptr;
    staged[slot] = {own, row.levels, 0, from_bfloat16(gain & ~kCentred), mean, row.place};
    if constexpr (std::is_same_v<Code, Basis>)
      staged[slot].matrix = int(run_of(code.starts, row.id)) * slices + row.slice;
  }

  // Reads the table, which may fault: call it before owning anything.
  std::span<StagedRow> stage_all() const {
    for (size_t index = 0; index < rows.size(); ++index) stage(index, index);
    return {staged, rows.size()};
  }

  const uint8_t* deeper_record(const FoundRow& row, int level) const {
    return row.deeper + (level - 1) * slices * code.record_bytes();
  }
};

}  // namespace gramlet
