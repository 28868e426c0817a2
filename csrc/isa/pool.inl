// Decoded rows into their bag, one after another.
// Needs: Floats, load_vector.

// Pools `Count` values of type Value at a time, from `column` on. Returns the first column that is left.
template <class Value, int Count, class Combine>
inline int pool_columns(const PoolJob& job, int column, const Combine& combine) {
  constexpr int kStep = sizeof(Value) / sizeof(float);
  for (; column + Count * kStep <= job.width; column += Count * kStep) {
    Value pooled[Count];
    for (int v = 0; v < Count; ++v) pooled[v] = load_vector<Value>(job.bag + column + v * kStep);
    const float* row = job.rows + column;
    for (int r = 0; r < job.count; ++r, row += job.width)
      for (int v = 0; v < Count; ++v) pooled[v] = combine(pooled[v], load_vector<Value>(row + v * kStep), r);
    for (int v = 0; v < Count; ++v) std::memcpy(job.bag + column + v * kStep, &pooled[v], sizeof(Value));
  }
  return column;
}

void pool_rows(const PoolJob& job) {
  const auto pool = [&](const auto& combine) {
    const int blocked = pool_columns<Floats, 8>(job, 0, combine);
    pool_columns<float, 1>(job, pool_columns<Floats, 1>(job, blocked, combine), combine);
  };
  if (job.maximum) pool([](auto pooled, auto value, int) { return pooled < value ? value : pooled; });
  else if (job.weights) pool([&](auto pooled, auto value, int r) { return pooled + value * job.weights[r]; });
  else pool([](auto pooled, auto value, int) { return pooled + value; });
}
