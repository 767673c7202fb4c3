#include "net/responder.h"

#include <new>
#include <stdexcept>
#include <utility>

#include "net/errors.h"

namespace moesplit {
namespace {

ExchangeResponse Failure(ExchangeError::Kind kind, std::string message) {
  return {.error = ExchangeError{kind, std::move(message)}};
}

}  // namespace

Responder::Responder(std::shared_ptr<Experts> experts)
    : experts_(std::move(experts)), file_reads_(experts_->counters().experts_from_file) {}

ExchangeResponse Responder::Respond(ByteSpan message) {
  try {
    return Compute(DecodeRequest(message));
  } catch (const LayerNotHere& error) {
    return Failure(ExchangeError::kLayerNotHere, error.what());
  } catch (const std::invalid_argument& error) {
    return Failure(ExchangeError::kInvalidRequest, error.what());
  } catch (const std::bad_alloc&) {
    return Failure(ExchangeError::kOutOfMemory, "the node is out of memory; send fewer tokens");
  } catch (const Unreadable& error) {
    return Failure(ExchangeError::kUnreadable, error.what());
  }
}

ExchangeResponse Responder::Compute(const ExpertRequest& request) {
  const size_t size = experts_->SumBytes(request);
  if (size > charged_) {
    Charge(size - charged_);
    charged_ = size;
  }
  const std::span<std::byte> sums(sums_.Fit(size), size);
  const int64_t compute_ns = experts_->Run(request, sums);

  const int64_t file_reads = experts_->counters().experts_from_file;
  const bool has_read = std::exchange(file_reads_, file_reads) != file_reads;
  if (has_read || experts_->files_changed) {
    if (const auto problem = FileProblem()) throw Unreadable(*problem);
  }
  if (!std::exchange(has_answered_, true)) OnFirstAnswer();
  return {.compute_ns = compute_ns, .sums = sums};
}

void Responder::Serve(Connection& connection, Stream& stream) {
  while (!stream.reset) {
    const std::optional<ByteSpan> message = connection.ReceiveMessage(stream);
    if (!message) return;
    const ExchangeResponse response = Respond(*message);
    connection.SendMessage(stream, Encoded(response).parts());
  }
}

}  // namespace moesplit
