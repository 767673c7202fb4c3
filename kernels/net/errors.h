// The ways in which a connection or a call fails. Each reaches Python as a kind of OSError.
#pragma once

#include <stdexcept>
#include <string>

namespace moesplit {

struct NetworkError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The peer broke the rules of HTTP/2.
struct ProtocolError : NetworkError {
  enum Code { kProtocol = 1, kFlowControl = 3, kStreamClosed = 5, kFrameSize = 6 };

  explicit ProtocolError(const std::string& message, Code kind = kProtocol)
      : NetworkError(message), code(kind) {}

  Code code;  // for the GOAWAY frame
};

struct DeadlinePassed : NetworkError {
  DeadlinePassed() : NetworkError("the deadline has passed") {}
};

// Ends a call with a gRPC status. The connection lives on.
struct CallError : NetworkError {
  enum Status { kResourceExhausted = 8, kUnimplemented = 12, kInternal = 13 };

  CallError(Status code, const std::string& message) : NetworkError(message), status(code) {}

  Status status;
};

}  // namespace moesplit
