// What the plug-in is told about a pack, so that it needs no JSON. `_serving/llama/descriptor.py` writes it.
#pragma once

#include <span>
#include <string>

#include "../table.h"

namespace gramlet {

struct PartDescriptor {
  std::string path, header;  // the file must be this header, then the records
  int64_t rows;
  std::vector<uint32_t> checksums;  // of each block of records
};

struct TableDescriptor {
  int64_t rows, block_rows;
  Code code;
  Means means;
  int slices;
  ExactRows exact;
  int level;  // to read
  std::vector<std::vector<PartDescriptor>> tiers;
};

struct Descriptor {
  bool resident;                        // read into RAM, not mapped
  std::vector<TableDescriptor> tables;  // end to end in the stand-in
};

// Throws std::invalid_argument unless the bytes are a whole descriptor of this version.
Descriptor parse_descriptor(std::span<const uint8_t> bytes);

}  // namespace gramlet
