#include "part.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>

#include "../mapped.h"
#include "../parallel.h"
#include "crc32.h"

namespace gramlet {
namespace {

constexpr unsigned kMaxReaders = 8;

[[noreturn]] void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

[[noreturn]] void damaged(const std::string& what) {
  throw std::runtime_error("the pack is damaged: " + what);
}

timespec modified(const struct stat& status) {
#ifdef __APPLE__
  return status.st_mtimespec;
#else
  return status.st_mtim;
#endif
}

}  // namespace

// O_NONBLOCK, or a pipe under the file's name would hang the server.
File::File(std::string name)
    : path(std::move(name)), handle(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (handle < 0 || fstat(handle, &opened_as_) != 0) throw_errno("cannot open " + path);
}

File::~File() { close(handle); }

void File::read(size_t offset, std::span<uint8_t> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(handle, into.data(), into.size(), offset);
    if (count == 0) throw std::runtime_error(path + " was cut while it was being read");
    if (count < 0 && errno != EINTR) throw_errno("cannot read " + path);
    if (count > 0) offset += count, into = into.subspan(count);
  }
}

bool File::has_changed() const {
  struct stat now;
  return fstat(handle, &now) != 0 || now.st_size != opened_as_.st_size ||
         modified(now).tv_sec != modified(opened_as_).tv_sec ||
         modified(now).tv_nsec != modified(opened_as_).tv_nsec;
}

void Part::Unmap::operator()(uint8_t* memory) const { munmap(memory, size); }

Part::Part(const PartDescriptor& part, size_t row_bytes, int64_t block_rows, bool resident)
    : file_(part.path), resident_(resident) {
  const size_t start = part.header.size(), size = start + part.rows * row_bytes;
  if (file_.size() != size)
    damaged(part.path + (file_.size() < size ? " is truncated, with " : " is too long, with ") +
            std::to_string(file_.size()) + " bytes for " + std::to_string(size));
  std::string header(start, 0);
  file_.read(0, {reinterpret_cast<uint8_t*>(header.data()), start});
  if (header != part.header) damaged(part.path + " has the header of another pack or part, or a broken one");

  void* memory = resident ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                          : mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.handle, 0);
  if (memory == MAP_FAILED) throw_errno("no memory for " + part.path);
  memory_ = {static_cast<uint8_t*>(memory), {size}};
  records_ = std::span(memory_.get(), size).subspan(start);
#ifdef MADV_HUGEPAGE
  if (resident) madvise(memory, size, MADV_HUGEPAGE);
#endif
  if (!resident) install_fault_handler();
  read_and_check(part, block_rows * row_bytes);
  // From here on, read-ahead would fetch thousands of rows for each one wanted.
  if (!resident) madvise(memory, size, MADV_RANDOM);
}

// A mapped part is read through its mapping, so that as much of it as there is room for is ready to serve.
void Part::read_and_check(const PartDescriptor& part, size_t block_bytes) {
  const size_t blocks = part.checksums.size(), row_bytes = records_.size() / part.rows;
  const unsigned cores = std::clamp(std::thread::hardware_concurrency(), 1u, kMaxReaders);
  std::atomic<size_t> next = 0;
  run_in_parallel(int(std::min<size_t>(cores, blocks)), [&](int) {
    for (size_t block; (block = next++) < blocks;) {
      const size_t begin = block * block_bytes, end = std::min(records_.size(), begin + block_bytes);
      const auto bytes = records_.subspan(begin, end - begin);
      if (resident_) file_.read(part.header.size() + begin, bytes);
      if (checksum(bytes) == part.checksums[block]) continue;
      next = blocks;
      damaged("records " + std::to_string(begin / row_bytes) + " to " + std::to_string(end / row_bytes - 1) +
              " of " + part.path + " fail their checksum");
    }
  });
}

uint32_t Part::checksum(std::span<const uint8_t> bytes) const try {
  uint32_t found = 0;
  survive_read_faults([&] { found = crc32(bytes); });
  return found;
} catch (const ReadFault&) {
  throw std::runtime_error("cannot read " + file_.path + ": it was cut, or its disk failed");
}

void Part::require_unchanged() const {
  if (!resident_ && file_.has_changed())
    throw std::runtime_error(file_.path + " changed while it was being served");
}

}  // namespace gramlet
