// Staged records to rows. A level has 8 significant bits and so has a gain: their product is exact in
// float32, and a value is rounded only when the mean is added and when it is narrowed.
// Needs: Expander, whose levels() fills whole chunks and whose optional bfloat16() scales them too.

template <Output Type>
inline auto narrow(float value) {
  if constexpr (Type == Output::kFloat32) return value;
  else if constexpr (Type == Output::kFloat16) return to_float16(value);
  else return to_bfloat16(value);
}

template <Output Type, class Isa = Expander>
void decode_as(const DecodeJob& job) {
  using Value = decltype(narrow<Type>(0));
  const Isa expander(job.codec);
  const int width = job.codec.width;
  alignas(64) int8_t levels[kMaxWidth];
  Value* __restrict out = static_cast<Value*>(job.out);
  for (int index = 0; index < job.count; ++index, out += width) {
    const auto [ring, mean, gain] = job.rows[index];
    if (!ring) {
      std::fill_n(out, width, Value{});
      continue;
    }
    if constexpr (Type == Output::kBfloat16 && Isa::kScalesAlphabet) {
      if (!mean && width % kChunk == 0) {
        job.stream ? expander.template bfloat16<true>(ring, gain, out)
                   : expander.template bfloat16<false>(ring, gain, out);
        continue;
      }
    }
    expander.levels(ring, levels);
    if (mean)
      for (int t = 0; t < width; ++t) out[t] = narrow<Type>(gain * levels[t] + mean[t]);
    else
      for (int t = 0; t < width; ++t) out[t] = narrow<Type>(gain * levels[t]);
  }
}

void decode_rows(const DecodeJob& job) {
  switch (job.output) {
    case Output::kFloat32: return decode_as<Output::kFloat32>(job);
    case Output::kFloat16: return decode_as<Output::kFloat16>(job);
    case Output::kBfloat16: return decode_as<Output::kBfloat16>(job);
  }
}
