// A node's side of an Exchange call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "net/connection.h"
#include "net/messages.h"
#include "runtime/experts.h"
#include "runtime/memory.h"

namespace moesplit {

// Answers one stream's requests, from a buffer that it reuses.
class Responder {
 public:
  explicit Responder(std::shared_ptr<Experts> experts);
  virtual ~Responder() = default;

  // A bad request gets an error. The sums are valid until the next call.
  ExchangeResponse Respond(ByteSpan message);
  // Reads, computes and writes until the peer is done.
  void Serve(Connection& connection, Stream& stream);

 protected:
  // For the buffer's growth. This may throw.
  virtual void Charge(int64_t bytes) = 0;
  virtual void OnFirstAnswer() = 0;
  // Why what was read from the files cannot be trusted, if so.
  virtual std::optional<std::string> FileProblem() = 0;

 private:
  ExchangeResponse Compute(const ExpertRequest& request);

  std::shared_ptr<Experts> experts_;
  Scratch<std::byte> sums_;
  size_t charged_ = 0;
  int64_t file_reads_;
  bool has_answered_ = false;
};

}  // namespace moesplit
