#include "runtime/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

File::File(int descriptor) : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  Require(descriptor_ >= 0, "cannot keep the file open");
}

std::unique_ptr<File> File::Adopt(int descriptor) {
  std::unique_ptr<File> file(new File);
  file->descriptor_ = descriptor;
  return file;
}

File::~File() { close(descriptor_); }

bool File::Read(int64_t offset, size_t bytes, std::byte* out) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, out + done, bytes - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

void File::Announce(int64_t offset, size_t bytes) const { ReadAhead(descriptor_, offset, bytes); }

}  // namespace moesplit
