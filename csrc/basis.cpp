#include "basis.h"

namespace gramlet {

Basis::Basis(int code_bytes, std::vector<int> given_edges, std::vector<Ring> given_rings,
             std::vector<int64_t> given_starts, std::span<const int8_t> matrices,
             std::span<const float> scales)
    : edges(std::move(given_edges)), rings(std::move(given_rings)), starts(std::move(given_starts)),
      code_bytes_(code_bytes) {
  require(edges.size() >= 2 && edges[0] == 0, "a basis needs a stretch");
  width = edges.back();
  require(kMinWidth <= width && width <= kMaxBasisWidth, "width out of range");
  for (size_t at = 1; at < edges.size(); ++at)
    require(edges[at - 1] < edges[at] && edges[at - 1] % 8 == 0, "edges out of range");
  require(0 < code_bytes && code_bytes <= kMaxBasisWidth, "code bytes out of range");
  place_rings();

  const size_t count = matrices.size() / width / width, stretches = edges.size() - 1;
  require(!starts.empty() && count && count % starts.size() == 0 && matrices.size() == count * width * width,
          "matrices have the wrong shape");
  require(count <= INT32_MAX && scales.size() == count * stretches * width, "scales have the wrong shape");
  slices = int(count / starts.size());

  const size_t matrix_quads = columns() / kPanel * quads();
  panels_.resize(count * matrix_quads);
  std::memset(panels_.data(), kEntryOffset, panels_.size() * sizeof(Quad));
  for (size_t line = 0; line < count * width; ++line) {
    const size_t coordinate = line % width;
    for (int column = 0; column < width; ++column) {
      const int entry = matrices[line * width + column];
      require(-kMaxEntry <= entry && entry <= kMaxEntry, "a matrix entry is out of range");
      Quad& quad = panels_[line / width * matrix_quads + column / kPanel * quads() + coordinate / 4];
      quad.entries[column % kPanel][coordinate % 4] = entry + kEntryOffset;
    }
  }
  scales_.resize(count * stretches * columns());
  for (size_t line = 0; line < count * stretches; ++line)
    std::copy_n(&scales[line * width], width, &scales_[line * columns()]);
}

// A level's record is its rings' codes, then their weights.
void Basis::place_rings() {
  require(!rings.empty() && rings.size() <= kMaxRings, "rings out of range");
  auto ring = rings.begin();
  for (levels = 0; ring != rings.end(); ++levels) {
    require(ring->level == levels && levels < kMaxLevels, "rings do not rise level by level");
    const auto first = ring;
    int used = 0, staged = 0;
    for (; ring != rings.end() && ring->level == levels; ++ring) {
      require(ring->codec.levels == 1 && std::ranges::binary_search(edges, ring->start) &&
                  std::ranges::binary_search(edges, ring->stop()),
              "a ring does not lie between edges");
      ring->code_at = used, used += ring->codec.code_bytes();
      ring->staged_at = staged, staged += ring->codec.ring_bytes() + sizeof(float);
    }
    for (auto weighed = first + (levels == 0); weighed != ring; ++weighed) weighed->weight_at = used++;
    require(used <= code_bytes_, "rings overflow their record");
    level_bytes_ = std::max(level_bytes_, staged);
  }
  for (Ring& placed : rings) placed.staged_at += placed.level * level_bytes_;
}

}  // namespace gramlet
