// Fixed-size records by row id, in RAM or mapped from disk.
#pragma once

#include <span>

#include "codec.h"
#include "mapped.h"

namespace gramlet {

class Tier {
 public:
  // Every part but the last holds the same power-of-two number of rows. The caller keeps them alive.
  Tier(std::vector<std::span<const uint8_t>> parts, size_t row_bytes, int64_t first_row, bool mapped)
      : row_bytes(row_bytes), mapped(mapped), parts_(std::move(parts)), first_row_(first_row) {
    require(row_bytes > 0 && first_row >= 0, "a tier needs records");
    if (parts_.size() > 1) part_shift_ = std::countr_zero(parts_[0].size() / row_bytes | 1ull << 62);
    for (const auto& part : parts_) {
      const uint64_t rows = part.size() / row_bytes, full = 1ull << part_shift_;
      require(part.size() % row_bytes == 0, "a part ends inside a record");
      require(&part == &parts_.back() ? rows <= full : rows == full, "parts are uneven");
      rows_ += rows;
    }
    if (mapped) install_fault_handler();
  }

  bool holds(int64_t begin, int64_t end) const {
    return first_row_ <= begin && begin <= end && end - first_row_ <= rows_;
  }

  const uint8_t* at(int64_t id) const {
    const uint64_t row = id - first_row_, part = row >> part_shift_;
    return parts_[part].data() + (row - (part << part_shift_)) * row_bytes;
  }

  // Left to itself, GCC finds that this function has no effect and drops the call.
  [[gnu::always_inline]] void warm(int64_t id, int bytes) const {
    const uint8_t* record = at(id);
    __builtin_prefetch(record);
    __builtin_prefetch(record + bytes / 2);
    __builtin_prefetch(record + bytes - 1);
  }

  const size_t row_bytes;
  const bool mapped;

 private:
  const std::vector<std::span<const uint8_t>> parts_;
  const int64_t first_row_;
  int64_t rows_ = 0;
  int part_shift_ = 63;
};

}  // namespace gramlet
