// Row ids to decoded rows.
#pragma once

#include "backend.h"
#include "tier.h"

namespace gramlet {

struct Integers {
  const void* data;
  bool wide;  // int64, not int32

  int64_t operator[](int64_t at) const {
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

struct Request {
  int64_t count;
  Integers ids;
  Integers levels;  // to read for each id; or null
  int level;        // to read for all ids otherwise
  bool refining;    // the output already holds level 1, so rows that need no more are left alone
};

struct Served {
  int64_t begin, end;
  bool shard;  // other ids give zeros, not an error

  bool has(int64_t id) const { return uint64_t(id) - uint64_t(begin) < uint64_t(end - begin); }
};

struct Counts {
  int64_t lookups = 0, deeper_reads = 0, deeper_levels = 0, zero_gains = 0;
};

class Table {
 public:
  // tiers: the first records; then, in a ladder, the deeper ones of each row side by side.
  Table(const Backend& backend, Codec codec, Means means, std::vector<Tier> tiers, Served served);

  // out: [count, width]. The text of std::out_of_range is a bad id, and of std::domain_error a bad level.
  // Returns whether any gain was zero, as it is past the end of a file that shrank within a page.
  bool lookup(const Request& request, Output output, void* out, int threads) const;
  void prefetch(const Request& request) const;
  Counts counts(bool reset) const;

 private:
  struct Read {
    int64_t id;
    int levels;  // 0 if the id is not served
  };

  Read read(const Request& request, int64_t at) const;
  void check(const Request& request) const;
  void warm(const Request& request, int64_t at) const;
  void announce_rows(const Request& request, int64_t begin, int64_t end) const;
  Counts gather(Request request, int64_t begin, int64_t end, Output output, uint8_t* out,
                uint8_t* rings) const;

  const Backend& backend_;
  const Codec codec_;
  const Means means_;
  const std::vector<Tier> tiers_;
  const Served served_;
  const int record_bytes_;
  mutable std::atomic<int64_t> lookups_{0}, deeper_reads_{0}, deeper_levels_{0};
};

}  // namespace gramlet
