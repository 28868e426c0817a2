// Rows to records: centre, scale, search, then store the gain that restores the norm.
// Needs: Viterbi, Expander.

// Sums in one fixed order, so that every instruction set rounds alike.
inline double energy(const double* values, int padded_width) {
  double partial[8] = {};
  for (int at = 0; at < padded_width; at += 8)
    for (int i = 0; i < 8; ++i) partial[i] += values[at + i] * values[at + i];
  double sum = 0;
  for (double part : partial) sum += part;
  return sum;
}

template <int K>
class Encoder {
 public:
  explicit Encoder(const EncodeJob& job)
      : job_(job), codec_(job.codec), width_(codec_.width), padded_(codec_.chunks() * kChunk),
        viterbi_(codec_, job.search), plain_(padded_), centred_(padded_), rounded_(width_), targets_(width_),
        symbols_(size_t(padded_) * kLanes), ring_(codec_.ring_bytes()), levels_(padded_) {}

  void encode_batch(int64_t first, int count) {
    Norm norms[kLanes];
    for (int lane = 0; lane < count; ++lane) norms[lane] = load_row(first + lane, lane);
    viterbi_.run(targets_.data(), symbols_.data());
    for (int lane = 0; lane < count; ++lane) {
      uint8_t* record = job_.records + (first + lane) * codec_.record_bytes();
      write_code(lane, record);
      // The gain and the error come from what a decoder will produce, not from what the search believes.
      codec_.unroll(record, ring_.data());
      Expander(codec_).levels(ring_.data(), levels_.data());
      const uint16_t gain = restoring_gain(norms[lane].energy);
      store<uint16_t>(record + codec_.code_bytes(), gain | (norms[lane].centred ? kCentred : 0));
      job_.squares[2 * (first + lane)] =
          squared_error(first + lane, from_bfloat16(gain), norms[lane].centred);
    }
  }

 private:
  struct Norm {
    double energy;
    bool centred;
  };

  // A row is centred only if that shortens it. Zero and tiny rows would otherwise drown in the mean.
  Norm load_row(int64_t index, int lane) {
    const int width = width_;
    const float* row = job_.rows + index * width;
    const float* mean = job_.means.of(job_.first_row + index, width);
    double *plain = plain_.data(), *centred = centred_.data();
    for (int t = 0; t < width; ++t) plain[t] = row[t], centred[t] = double(row[t]) - mean[t];
    const double plain_energy = energy(plain, padded_), centred_energy = energy(centred, padded_);
    require(std::isfinite(plain_energy + centred_energy), "a row or a mean is not finite");
    job_.squares[2 * index + 1] = plain_energy;
    const Norm norm{std::min(plain_energy, centred_energy), centred_energy < plain_energy};

    const double* values = norm.centred ? centred : plain;
    const double wanted_rms = double(job_.search.input_rms) * Viterbi<K>::kResolution;
    const double scale = norm.energy > 0 ? wanted_rms / std::sqrt(norm.energy / width) : 0;
    int16_t* rounded = rounded_.data();
    for (int t = 0; t < width; ++t)
      rounded[t] = std::clamp(int32_t(values[t] * scale), -INT16_MAX, INT16_MAX);
    Slot* targets = targets_.data();
    for (int t = 0; t < width; ++t) targets[t].lanes[lane] = rounded[t];
    return norm;
  }

  void write_code(int lane, uint8_t* record) const {
    const uint8_t* symbols = symbols_.data() + lane;
    for (int at = 0, bytes = codec_.code_bytes(); at < bytes; at += K, symbols += 8 * kLanes) {
      uint32_t eight = 0;  // symbols past the row's end stay zero
      for (int t = 0; t < 8; ++t) eight |= uint32_t(symbols[t * kLanes]) << K * t;
      for (int byte = 0; byte < K && at + byte < bytes; ++byte) record[at + byte] = eight >> 8 * byte;
    }
  }

  uint16_t restoring_gain(double energy) const {
    int32_t code_energy = 0, peak = 0;
    for (int t = 0; t < width_; ++t) {
      const int32_t square = levels_[t] * levels_[t];
      code_energy += square, peak = std::max(peak, square);
    }
    constexpr double kLargestValue = 0x1.f8p127;  // stays finite through rounding to bfloat16
    return to_bfloat16(
        float(std::sqrt(std::min(energy / code_energy, kLargestValue * kLargestValue / peak))));
  }

  double squared_error(int64_t index, float gain, bool centred) {
    const float* row = job_.rows + index * width_;
    const float* mean = job_.means.of(job_.first_row + index, width_);
    const float weight = centred;
    for (int t = 0; t < width_; ++t) plain_[t] = double(row[t]) - (gain * levels_[t] + weight * mean[t]);
    return energy(plain_.data(), padded_);
  }

  const EncodeJob& job_;
  const Codec& codec_;
  const int width_, padded_;
  Viterbi<K> viterbi_;
  std::vector<double> plain_, centred_;
  std::vector<int16_t> rounded_;
  std::vector<Slot> targets_;
  std::vector<uint8_t> symbols_, ring_;
  std::vector<int8_t> levels_;
};

template <int K>
void encode_batches(EncodeJob& job) {
  Encoder<K> encoder(job);
  for (int64_t first; (first = job.next.fetch_add(kLanes)) < job.count;)
    encoder.encode_batch(first, int(std::min<int64_t>(kLanes, job.count - first)));
}

void encode_rows(EncodeJob& job) {
  constexpr std::array kByBits = {encode_batches<1>, encode_batches<2>, encode_batches<3>, encode_batches<4>};
  kByBits[job.codec.bits - 1](job);
}
