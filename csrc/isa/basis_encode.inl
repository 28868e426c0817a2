// Rows to records, through a basis. A row is centred, scaled to unit norm and taken to its coordinates. Each
// ring then codes what the rings before it left of its own coordinates, as the plain encoder would code a
// row. Needs: encode_rows, Expander, combine_all.

class BasisEncoder {
 public:
  BasisEncoder(const BasisEncodeJob& job, size_t most_rows)
      : job_(job), basis_(job.codec), width_(basis_.width), columns_(basis_.columns()), rows_(most_rows),
        staged_(most_rows), wide_(columns_), analysis_(size_t(width_) * columns_),
        units_(most_rows * columns_), coordinates_(most_rows * columns_), code_(most_rows * columns_),
        left_(most_rows * width_), ring_records_(most_rows * (width_ / 2 + 3)), ring_squares_(2 * most_rows),
        rings_(most_rows * basis_.levels * basis_.ring_bytes()), points_(columns_) {}

  void encode(int64_t first, int count) {
    first_ = first, count_ = count;
    std::fill(code_.begin(), code_.end(), 0.0f);
    std::fill_n(record(0, 0), size_t(count) * basis_.levels * basis_.record_bytes(), 0);
    for (int at = 0; at < count; ++at) centre(at);
    for (int at = 0; at < count;) at += analyse(at);
    for (int level = 0; level < basis_.levels; ++level) {
      for (size_t ring = 0; ring < basis_.rings.size(); ++ring)
        if (basis_.rings[ring].level == level) encode_ring(ring);
      finish_level(level);
    }
  }

 private:
  struct Row {
    double norm;
    float unit;  // what a weight of 1 stands for
  };

  uint8_t* record(int at, int level) const {
    return job_.records + ((first_ + at) * basis_.levels + level) * basis_.record_bytes();
  }
  uint8_t* rings(int at) { return &rings_[size_t(at) * basis_.levels * basis_.ring_bytes()]; }
  double* squares(int at) const { return job_.squares + (first_ + at) * (1 + basis_.levels); }
  double wide_energy() const { return dot(wide_.data(), wide_.data(), columns_); }

  double length(const float* values) {
    std::copy_n(values, width_, wide_.data());
    return std::sqrt(wide_energy());
  }

  // Leaves the row, less its mean if it has one, in wide_.
  void load_values(int at, const float* mean) {
    const float* source = job_.rows + (first_ + at) * width_;
    if (mean)
      for (int t = 0; t < width_; ++t) wide_[t] = double(source[t]) - mean[t];
    else std::copy_n(source, width_, wide_.data());
  }

  // As in the plain encoder, a row is centred only if that shortens it.
  void centre(int at) {
    const int64_t id = job_.first_row + first_ + at;
    const float* mean = job_.means.of(id, width_);
    load_values(at, nullptr);
    const double plain = squares(at)[0] = wide_energy();
    load_values(at, mean);
    const double centred = wide_energy();
    require(std::isfinite(plain + centred), "a row or a mean is not finite");
    if (centred >= plain) load_values(at, mean = nullptr);

    const double norm = rows_[at].norm = std::sqrt(std::min(plain, centred)),
                 inverse = norm > 0 ? 1 / norm : 0;
    for (int t = 0; t < width_; ++t) units_[at * columns_ + t] = float(wide_[t] * inverse);
    staged_[at] = {rings(at), 0, int(run_of(basis_.starts, id)), 0, mean, at};
  }

  // The coordinates of up to kGroup rows of one run. Returns how many.
  int analyse(int at) {
    const int run = staged_[at].matrix;
    if (run != analysed_run_) {  // a copy with padded lines
      for (int t = 0; t < width_; ++t)
        std::copy_n(&job_.search.analysis[(size_t(run) * width_ + t) * width_], width_,
                    &analysis_[t * columns_]);
      analysed_run_ = run;
    }
    if (at + kGroup <= count_ && staged_[at + kGroup - 1].matrix == run) return multiply<kGroup>(at), kGroup;
    return multiply<1>(at), 1;
  }

  // Each sum runs over the values in order, so that every instruction set rounds alike.
  template <int Rows>
  void multiply(int at) {
    for (int column = 0; column < width_; column += kTile * kSums) {
      Floats sums[Rows][kTile] = {};
      const float *line = &analysis_[column], *unit = &units_[at * columns_];
      for (int t = 0; t < width_; ++t, line += columns_)
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
          for (int v = 0; v < kTile; ++v) sums[r][v] += as_floats(line + v * kSums) * unit[r * columns_ + t];
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kTile; ++v)
          store_vector(&coordinates_[(at + r) * columns_ + column + v * kSums], sums[r][v]);
    }
  }

  void encode_ring(size_t number) {
    const Ring& ring = basis_.rings[number];
    const int size = ring.codec.width;
    for (int at = 0; at < count_; ++at) {
      const float *wanted = &coordinates_[at * columns_ + ring.start],
                  *code = &code_[at * columns_ + ring.start];
      const float unit = number ? rows_[at].unit : 0;
      for (int t = 0; t < size; ++t) left_[at * size + t] = wanted[t] - unit * code[t];
    }
    const Means none{{0}, std::vector<float>(size)};
    EncodeJob plain{ring.codec,           job_.search.rings[number], none, left_.data(), 0, count_,
                    ring_records_.data(), ring_squares_.data()};
    encode_rows(plain);

    const Expander expander(ring.codec);
    for (int at = 0; at < count_; ++at) {
      const uint8_t* coded = &ring_records_[at * ring.codec.record_bytes()];
      std::copy_n(coded, ring.codec.code_bytes(), record(at, ring.level) + ring.code_at);
      const float gain = from_bfloat16(load<uint16_t>(coded + ring.codec.code_bytes()));
      Row& row = rows_[at];
      // Where the first ring is nearly empty, a floor keeps the other weights within their range.
      if (number == 0)
        row.unit = std::max(gain, float(length(&coordinates_[at * columns_]) / std::sqrt(width_) / 1024));
      const int byte = number && row.unit > 0 ? to_weight(gain / row.unit) : kUnitWeight;
      if (number) record(at, ring.level)[ring.weight_at] = byte;

      uint8_t* unrolled = rings(at) + ring.staged_at;
      ring.codec.unroll(coded, unrolled);
      expander.points(unrolled, points_.data());
      const float weight = from_weight(byte);
      float* code = &code_[at * columns_ + ring.start];
      for (int t = 0; t < size; ++t) code[t] += weight * points_[t];
    }
  }

  // The gain restores the norm of the coordinates that have been coded.
  void finish_level(int level) {
    for (int at = 0; at < count_; ++at) {
      basis_.unroll(record(at, level), level, rings(at));
      staged_[at].levels = level + 1;
    }
    combine_all(basis_, {staged_.data(), size_t(count_)}, [&](size_t at, const float* total) {
      int32_t peak = 1;  // the bits of a float, which order as its magnitude does
      for (int t = 0; t < width_; ++t) peak = std::max(peak, std::bit_cast<int32_t>(total[t]) & INT32_MAX);
      const float *code = &code_[at * columns_], *coordinates = &coordinates_[at * columns_];
      for (int t = 0; t < width_; ++t) wide_[t] = code[t] != 0 ? coordinates[t] : 0;
      const double coded = std::sqrt(wide_energy());
      const double wanted = rows_[at].norm * coded / std::max(length(code), 1.0);
      const double largest = kLargestValue / std::max(std::bit_cast<float>(peak), 1.0f);
      const uint16_t stored = to_bfloat16(float(std::min(wanted, largest)));
      store<uint16_t>(record(at, level) + basis_.code_bytes(), stored | (staged_[at].mean ? kCentred : 0));

      load_values(at, staged_[at].mean);
      const double gain = from_bfloat16(stored);
      for (int t = 0; t < width_; ++t) wide_[t] -= gain * total[t];
      squares(at)[1 + level] = wide_energy();
    });
  }

  const BasisEncodeJob& job_;
  const Basis& basis_;
  const int width_, columns_;
  int64_t first_ = 0;
  int count_ = 0, analysed_run_ = -1;
  std::vector<Row> rows_;
  std::vector<StagedRow> staged_;
  std::vector<double> wide_;
  std::vector<float> analysis_, units_, coordinates_, code_, left_;
  std::vector<uint8_t> ring_records_;
  std::vector<double> ring_squares_;
  std::vector<uint8_t> rings_;
  std::vector<int8_t> points_;
};

void encode_basis_rows(BasisEncodeJob& job) {
  // Lanes idle at the end of each ring's search, so take many rows at a time, but leave some for every
  // thread.
  const int64_t rows = std::min<int64_t>(32 * kLanes, job.count / job.threads + 1);
  BasisEncoder encoder(job, rows);
  for (int64_t first; (first = job.next.fetch_add(rows)) < job.count;)
    encoder.encode(first, int(std::min(rows, job.count - first)));
}
