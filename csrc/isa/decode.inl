// Staged records to rows. A gain has 8 significant bits and a sum of points has 15: their product is exact
// in float32, so a value is rounded only when the mean is added and when it is narrowed.
// Needs: Expander, whose points() fills whole chunks and whose optional bfloat16() scales them too.

template <Output Type>
inline auto narrow(float value) {
  if constexpr (Type == Output::kFloat32) return value;
  else if constexpr (Type == Output::kFloat16) return to_float16(value);
  else return to_bfloat16(value);
}

template <Output Type, class Number, class Value>
inline void scale(const Number* code, int width, float gain, const float* mean, Value* __restrict out) {
  if (mean)
    for (int t = 0; t < width; ++t) out[t] = narrow<Type>(gain * code[t] + mean[t]);
  else
    for (int t = 0; t < width; ++t) out[t] = narrow<Type>(gain * code[t]);
}

template <Output Type, class Isa = Expander>
void decode_as(const DecodeJob<Codec>& job) {
  using Value = decltype(narrow<Type>(0));
  const Isa expander(job.codec);
  const int width = job.codec.width;
  alignas(64) int8_t points[kMaxWidth];
  alignas(64) int16_t sum[kMaxWidth];
  for (const auto [rings, levels, matrix, gain, mean, buffer] : job.rows) {
    Value* out = static_cast<Value*>(buffer);
    if constexpr (Type == Output::kBfloat16 && Isa::kScalesAlphabet) {
      if (levels == 1 && !mean && width % kChunk == 0) {
        if (job.stream) expander.template bfloat16<true>(rings, gain, out);
        else expander.template bfloat16<false>(rings, gain, out);
        continue;
      }
    }
    if (levels == 0) {
      std::fill_n(out, width, Value{});
    } else if (levels == 1) {
      expander.points(rings, points);
      scale<Type>(points, width, gain, mean, out);
    } else {
      for (int level = 0; level < levels; ++level) {
        expander.points(rings + level * job.codec.ring_bytes(), points);
        const int16_t weight = job.codec.weights[level];
        for (int t = 0; t < width; ++t) sum[t] = (level ? sum[t] : 0) + weight * points[t];
      }
      scale<Type>(sum, width, gain, mean, out);
    }
  }
}

void decode_rows(const DecodeJob<Codec>& job) {
  switch (job.output) {
    case Output::kFloat32: return decode_as<Output::kFloat32>(job);
    case Output::kFloat16: return decode_as<Output::kFloat16>(job);
    case Output::kBfloat16: return decode_as<Output::kBfloat16>(job);
  }
}
