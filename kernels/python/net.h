// The network's classes, as Python subclasses complete them.
#pragma once

#include <span>

#include "net/connection.h"
#include "python/support.h"

namespace moesplit {

class PyConnection : public Connection {
 public:
  using Connection::Connection;

 protected:
  void OnFrame(const Frame& frame) override;
  void Charge(int64_t bytes) override;
};

// The parts, copied into one object.
nb::bytes Joined(std::span<const ByteSpan> parts);

}  // namespace moesplit
