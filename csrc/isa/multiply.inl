// Staged records times queries, as an output head needs. No row is built: a query is split into two 12-bit
// digits, which multiply the points as integers.
// Needs: Expander, expand, Sums, Floats, add_pairs, sum_lanes.

constexpr int kDigit = 1 << 12;  // so that a sum over the widest row fits 32 bits

// Calls visit(codec, first coordinate, place in a staged row, weight of a staged row) for each ring.
template <class Visit>
void for_each_ring(const Codec& codec, const Visit& visit) {
  for (int level = 0; level < codec.levels; ++level) {
    const float weight = codec.levels > 1 ? codec.weights[level] : 1;
    visit(codec, 0, level * codec.ring_bytes(), [=](const uint8_t*) { return weight; });
  }
}

template <class Visit>
void for_each_ring(const Basis& basis, const Visit& visit) {
  for (const Ring& ring : basis.rings)
    visit(ring.codec, ring.start, ring.staged_at, [&](const uint8_t* staged) { return ring.weight(staged); });
}

// Writes the digits of `values`, and returns what 1 in the low digit stands for.
inline float split(const float* values, int count, int16_t* high, int16_t* low) {
  int32_t peak = 0;  // the bits of a float, which order as its magnitude does
  for (int t = 0; t < count; ++t) peak = std::max(peak, std::bit_cast<int32_t>(values[t]) & INT32_MAX);
  const float unit = std::bit_cast<float>(peak) / (kDigit * kDigit / 2);
  const double inverse = 1.0 / unit;
  if (!std::isnormal(inverse)) return unit * 0;  // zeros give 0, and an infinity or a NaN gives NaN
  for (int t = 0; t < count; ++t) {
    const auto whole = int32_t(values[t] * inverse + std::copysign(0.5, values[t]));
    high[t] = (whole + kDigit / 2) >> 12, low[t] = whole - high[t] * kDigit;
  }
  return unit;
}

inline void expand_words(const Expander& expander, const uint8_t* ring, int count, int16_t* out) {
  alignas(64) int8_t bytes[kMaxWidth];
  const auto* points = expand(expander, ring, bytes, out);
  if (sizeof *points == 1) std::copy_n(points, count, out);
}

template <class Code>
void multiply_rows(const Batch<Code>& batch, const Queries& queries, float* out) {
  const std::span<const StagedRow> rows = batch.stage_all();
  std::vector<float> products(rows.size() * queries.count);  // by row, then by query
  for_each_ring(batch.code, [&](const Codec& codec, int start, int staged_at, const auto& weight_of) {
    const Expander expander(codec);
    const int padded = codec.chunks() * kChunk, vectors = padded / kLanes;
    std::vector<Slot<Lanes>> digits(queries.count * 2 * vectors),
        points(vectors);  // zero where the ring is padded
    std::vector<float> units(queries.count);
    const auto words = [](Slot<Lanes>& first) { return reinterpret_cast<int16_t*>(&first); };
    for (int64_t q = 0; q < queries.count; ++q)
      units[q] = split(queries.values + q * batch.code.width + start, codec.width,
                       words(digits[2 * q * vectors]), words(digits[(2 * q + 1) * vectors]));

    float* product = products.data();
    for (const StagedRow& row : rows) {
      expand_words(expander, row.rings + staged_at, padded, words(points[0]));
      const float weight = weight_of(row.rings);
      for (int64_t q = 0; q < queries.count; ++q) {
        const Slot<Lanes>* own = &digits[2 * q * vectors];
        Sums high{}, low{};
        for (int v = 0; v < vectors; ++v) {
          high = add_pairs(high, points[v].lanes, own[v].lanes);
          low = add_pairs(low, points[v].lanes, own[vectors + v].lanes);
        }
        const Floats both =
            __builtin_convertvector(high, Floats) * float(kDigit) + __builtin_convertvector(low, Floats);
        *product++ += sum_lanes(both) * units[q] * weight;
      }
    }
  });
  const float* product = products.data();
  for (const StagedRow& row : rows)
    for (int64_t q = 0; q < queries.count; ++q)
      out[q * queries.stride + row.place] = row.gain * *product++ + (row.mean ? queries.shifts[q] : 0);
}
