// Decoded rows, pooled by bag as they come.
#pragma once

#include "backend.h"

namespace gramlet {

enum class Pooling { kSum, kMean, kMax };

// Bag b is the ids from offsets[b] up to offsets[b + 1].
struct Bags {
  std::vector<int64_t> offsets;
  const float* weights;  // for each id, in a sum; or null
  Pooling pooling;

  // The first bag that starts at or after an id's place.
  size_t from(int64_t at) const { return std::ranges::lower_bound(offsets, at) - offsets.begin(); }
};

class BagFiller {
 public:
  // out: [bags, width], zeros.
  BagFiller(const Backend& backend, const Bags& bags, size_t first_bag, int width, float* out)
      : backend_(backend), bags_(bags), width_(width), out_(out), bag_(first_bag), at_(bags.offsets[bag_]) {}

  // rows: [count, width], of the next ids.
  void add(const float* rows, int64_t count) {
    const bool maximum = bags_.pooling == Pooling::kMax;
    for (const int64_t end = at_ + count; at_ < end;) {
      while (bags_.offsets[bag_ + 1] <= at_) ++bag_;
      const int64_t start = bags_.offsets[bag_], stop = bags_.offsets[bag_ + 1];
      const int own = int(std::min(stop, end) - at_);
      float* pooled = out_ + bag_ * width_;
      if (maximum && at_ == start) std::copy_n(rows, width_, pooled);
      backend_.pool({rows, own, width_, bags_.weights ? bags_.weights + at_ : nullptr, maximum, pooled});
      at_ += own, rows += own * width_;
      if (bags_.pooling == Pooling::kMean && at_ == stop)
        for (int t = 0; t < width_; ++t) pooled[t] /= float(stop - start);
    }
  }

 private:
  const Backend& backend_;
  const Bags& bags_;
  const int width_;
  float* const out_;
  size_t bag_;
  int64_t at_;
};

}  // namespace gramlet
