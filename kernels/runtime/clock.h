// The clock that durations and deadlines are measured on.
#pragma once

#include <chrono>
#include <cstdint>

namespace moesplit {

inline int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace moesplit
