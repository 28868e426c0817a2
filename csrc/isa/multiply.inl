// Staged records times queries, as an output head needs: points are multiplied as they are, and no row is
// built. Needs: Expander, Floats, widen, sum_lanes.

// What a product needs of a ring, with or without a basis.
struct Factor {
  const Codec& codec;
  int start, staged_at;
  const Ring* ring;  // that knows each row's weight; or else:
  float weight;

  int padded() const { return codec.chunks() * kChunk; }
};

inline std::vector<Factor> factors_of(const Codec& codec) {
  std::vector<Factor> factors;
  for (int level = 0; level < codec.levels; ++level)
    factors.push_back(
        {codec, 0, level * codec.ring_bytes(), nullptr, codec.levels > 1 ? codec.weights[level] : 1.0f});
  return factors;
}

inline std::vector<Factor> factors_of(const Basis& basis) {
  std::vector<Factor> factors;
  for (const Ring& ring : basis.rings) factors.push_back({ring.codec, ring.start, ring.staged_at, &ring, 0});
  return factors;
}

template <class Code>
void multiply_rows(const MultiplyJob<Code>& job) {
  const std::vector<Factor> factors = factors_of(job.codec);
  size_t length = 0;  // of all rings, each in whole chunks
  for (const Factor& factor : factors) length += factor.padded();
  const auto points = std::make_unique_for_overwrite<int8_t[]>(job.rows.size() * length);
  std::vector<float> query(length);  // zero where a ring is padded

  for (size_t at = 0; const Factor& factor : factors) {
    const Expander expander(factor.codec);
    for (size_t r = 0; r < job.rows.size(); ++r)
      expander.points(job.rows[r].rings + factor.staged_at, &points[r * length + at]);
    at += factor.padded();
  }
  for (int64_t number = 0; number < job.queries.count; ++number) {
    for (size_t at = 0; const Factor& factor : factors) {
      std::copy_n(job.queries.values + number * job.codec.width + factor.start, factor.codec.width,
                  &query[at]);
      at += factor.padded();
    }
    const int8_t* point = points.get();
    for (const StagedRow& row : job.rows) {
      Floats total{};
      const float* value = query.data();
      for (const Factor& factor : factors) {
        Floats even{}, odd{};
        for (const int8_t* end = point + factor.padded(); point < end;
             point += 2 * kSums, value += 2 * kSums) {
          even += widen(point) * load_floats(value);
          odd += widen(point + kSums) * load_floats(value + kSums);
        }
        total += (even + odd) * (factor.ring ? factor.ring->weight(row.rings) : factor.weight);
      }
      const float shift = row.mean ? job.queries.shifts[number] : 0;
      static_cast<float*>(row.out)[number * job.queries.stride] = row.gain * sum_lanes(total) + shift;
    }
  }
}
