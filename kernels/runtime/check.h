// Checks at the edge of native code. A failure reaches Python as ValueError.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace moesplit {

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(const Parts&... parts) {
  throw std::invalid_argument(Text(parts...));
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Refuse(parts...);
}

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

}  // namespace moesplit
