// Checks at the edge of native code. A failure reaches Python as ValueError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace moesplit {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Refuse(parts...);
}

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

}  // namespace moesplit
