// One file of records, mapped or read into RAM, of which every byte has been checked.
#pragma once

#include <sys/stat.h>

#include <memory>

#include "descriptor.h"

namespace gramlet {

class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  ~File();

  void read(size_t offset, std::span<uint8_t> into) const;
  size_t size() const { return opened_as_.st_size; }
  bool has_changed() const;  // since it was opened

  const std::string path;
  const int handle;

 private:
  struct stat opened_as_;
};

class Part {
 public:
  Part(const PartDescriptor& part, size_t row_bytes, int64_t block_rows, bool resident);

  std::span<const uint8_t> records() const { return records_; }
  // A mapping shows later writes to its file, which no checksum has seen.
  void require_unchanged() const;

 private:
  struct Unmap {
    size_t size;
    void operator()(uint8_t* memory) const;
  };

  void read_and_check(const PartDescriptor& part, size_t block_bytes);
  uint32_t checksum(std::span<const uint8_t> bytes) const;

  const File file_;
  const bool resident_;
  std::unique_ptr<uint8_t, Unmap> memory_;
  std::span<uint8_t> records_;
};

}  // namespace gramlet
