// The kernels that each instruction set provides. All of them write the same records and decode the same
// rows.
#pragma once

#include <atomic>
#include <string>
#include <variant>
#include <vector>

#include "basis.h"
#include "floats.h"

namespace gramlet {

// How hard the encoder looks; no decoder needs it.
struct Search {
  float input_rms;    // rows are scaled to this, in the alphabet's units
  int seam;           // values on each side of the seam that choose the state there; 0 tries every state
  bool restore_norm;  // or else store the least-squares gain
};

using Code = std::variant<Codec, Basis>;  // of a row, or of each of its slices

struct CodeShape {
  int width, levels, record_bytes;
};

inline CodeShape shape_of(const Code& code) {
  return std::visit([](const auto& own) { return CodeShape{own.width, own.levels, own.record_bytes()}; },
                    code);
}

// How to encode under a basis, which must have one slice.
struct BasisSearch {
  std::vector<Search> rings;
  std::span<const float> analysis;  // [runs, width, width]: takes a row to its coordinates
};

template <class Code, class Search>
struct Encoding {
  const Code& codec;
  const Search& search;
  const Means& means;
  const float* rows;  // [count, width], finite
  int64_t first_row, count;
  uint8_t* records;              // [count, levels, record_bytes]
  double* squares;               // [count, 1 + levels]: of each row, and of its error at each level
  std::atomic<int64_t> next{0};  // the first row that no thread has taken
};

using EncodeJob = Encoding<Codec, Search>;
using BasisEncodeJob = Encoding<Basis, BasisSearch>;

// A row's records, copied out of their table to where wide loads are safe.
struct StagedRow {
  const uint8_t* rings;  // [levels, ring_bytes]
  int levels;            // 0 for a row of zeros
  int matrix;            // of a basis
  float gain;
  const float* mean;  // null unless the row is centred
  void* out;
};

// With a basis, rows of one matrix and one depth decode fastest as neighbours.
template <class Code>
struct DecodeJob {
  const Code& codec;
  std::span<const StagedRow> rows;
  Output output;
  bool stream;  // the output is 64-byte aligned, and too large to stay in the cache
};

// Vectors to multiply rows by, without decoding those.
struct Queries {
  int64_t count;
  const float* values;  // [count, width]; with a basis, each coordinate's product with the query
  const float* shifts;  // [count]: the mean's product with each
  int64_t stride;       // between a row's products with two queries, in floats
};

template <class Code>
struct MultiplyJob {
  const Code& codec;
  std::span<const StagedRow> rows;  // read to their last level
  const Queries& queries;
};

template <class Code, class Search>
struct Kernels {
  void (*encode)(Encoding<Code, Search>& job);  // called by each thread
  void (*decode)(const DecodeJob<Code>& job);
  void (*multiply)(const MultiplyJob<Code>& job);
};

struct Backend {
  const char* name;
  int lanes;
  bool (*supported)();
  Kernels<Codec, Search> plain;
  Kernels<Basis, BasisSearch> basis;

  const auto& of(const Codec&) const { return plain; }
  const auto& of(const Basis&) const { return basis; }
};

std::vector<const Backend*> supported_backends();  // fastest first
const Backend& backend_named(const std::string& name);

void encode(const Backend& backend, EncodeJob& job, int threads);
void encode(const Backend& backend, BasisEncodeJob& job, int threads);

extern const Backend kPortable, kAvx2, kAvx512, kNeon;

}  // namespace gramlet
