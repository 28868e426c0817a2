// The two kernels that each instruction set provides. All of them produce the same bytes.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "codec.h"
#include "floats.h"

namespace gramlet {

// How hard the encoder looks; no decoder needs it.
struct Search {
  float input_rms;    // rows are scaled to this, in the alphabet's units
  int seam;           // values on each side of the seam that choose the state there; 0 tries every state
  bool restore_norm;  // or else store the least-squares gain
};

struct EncodeJob {
  const Codec& codec;
  const Search& search;
  const Means& means;
  const float* rows;  // [count, width], finite
  int64_t first_row, count;
  uint8_t* records;              // [count, levels, record_bytes]
  double* squares;               // [count, 1 + levels]: of each row, and of its error at each level
  std::atomic<int64_t> next{0};  // the first row that no thread has taken
};

// A row's records, copied out of their table to where wide loads are safe.
struct StagedRow {
  const uint8_t* rings;  // [levels, ring_bytes]
  int levels;            // 0 for a row of zeros
  float gain;
  const float* mean;  // null unless the row is centred
  void* out;
};

struct DecodeJob {
  const Codec& codec;
  const StagedRow* rows;
  int count;
  Output output;
  bool stream;  // the output is 64-byte aligned, and too large to stay in the cache
};

struct Backend {
  const char* name;
  int lanes;
  bool (*supported)();
  void (*encode)(EncodeJob& job);  // called by each thread
  void (*decode)(const DecodeJob& job);
};

std::vector<const Backend*> supported_backends();  // fastest first
const Backend& backend_named(const std::string& name);

void encode(const Backend& backend, EncodeJob& job, int threads);

extern const Backend kPortable, kAvx2, kAvx512, kNeon;

}  // namespace gramlet
