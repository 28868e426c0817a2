// Row ids to decoded rows.
#pragma once

#include <span>

#include "backend.h"

namespace gramlet {

struct Ids {
  const void* data;
  int64_t count;
  bool wide;  // int64, not int32

  int64_t operator[](int64_t at) const {
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

struct Placement {
  int64_t first_row;   // the id of the first record held
  int64_t begin, end;  // the ids served
  bool shard;          // other ids give zeros, not an error
  bool mapped;         // records may still be on disk

  bool serves(int64_t id) const { return uint64_t(id) - uint64_t(begin) < uint64_t(end - begin); }
};

class Table {
 public:
  // Every part but the last holds the same power-of-two number of records. The caller keeps them alive.
  Table(const Backend& backend, Codec codec, Means means, std::vector<std::span<const uint8_t>> parts,
        Placement placement);

  // out: [ids.count, width]. An id outside the table throws std::out_of_range, whose text is that id.
  void lookup(Ids ids, Output output, void* out, int threads) const;
  void prefetch(Ids ids) const;

 private:
  const uint8_t* record(int64_t id) const;  // null if not served
  void check(Ids ids) const;
  void announce_rows(Ids ids, int64_t begin, int64_t end) const;
  void gather(Ids ids, int64_t begin, int64_t end, Output output, uint8_t* out, uint8_t* rings) const;

  const Backend& backend_;
  const Codec codec_;
  const Means means_;
  const std::vector<std::span<const uint8_t>> parts_;
  const Placement placement_;
  const int record_bytes_;
  int part_shift_ = 63;
};

}  // namespace gramlet
