// A file that is read rather than mapped: a page fault costs more than a small read, mapped pages
// count as the process's memory, and a mapped file that is cut short kills the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace moesplit {

class File {
 public:
  // Keeps a descriptor of its own.
  explicit File(int descriptor);
  // Takes over the descriptor.
  static std::unique_ptr<File> Adopt(int descriptor);
  File(const File&) = delete;
  ~File();

  // Whether all the bytes were there. Any thread may call it.
  [[nodiscard]] bool Read(int64_t offset, size_t bytes, std::byte* out) const;
  // Starts the disk on bytes that will be read soon.
  void Announce(int64_t offset, size_t bytes) const;

 private:
  File() = default;

  int descriptor_ = -1;
};

}  // namespace moesplit
