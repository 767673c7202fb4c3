#include "net/messages.h"

#include <algorithm>
#include <cstring>

#include "net/protobuf.h"
#include "runtime/check.h"

namespace moesplit {
namespace {

enum RequestKey : uint64_t {
  kLayer = Key(1, kVarint),
  kTopK = Key(2, kVarint),
  kDType = Key(3, kVarint),
  kSumDType = Key(4, kVarint),
  kExpertIds = Key(5, kBytes),
  kWeights = Key(6, kBytes),
  kHidden = Key(7, kBytes),
  kStrip = Key(8, kVarint),
  kStrips = Key(9, kVarint),
};
enum ResponseKey : uint64_t {
  kError = Key(1, kBytes),
  kComputeNs = Key(2, kFixed64),
  kSums = Key(3, kBytes),
};
enum ErrorKey : uint64_t { kKind = Key(1, kVarint), kMessage = Key(2, kBytes) };

// No exchange takes longer, and adding up what a faulty node claims must not overflow.
constexpr uint64_t kDayNs = 86'400'000'000'000;

size_t VarintBytes(uint64_t value) { return value < 128 ? 1 : 1 + VarintBytes(value >> 7); }

ExchangeError DecodeError(ByteSpan message) {
  ExchangeError error;
  ForEachField(
      message,
      [&](uint64_t key, uint64_t value) {
        if (key == kKind) error.kind = static_cast<int>(value);
      },
      [&](uint64_t key, ByteSpan bytes) {
        if (key != kMessage) return;
        error.message.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      });
  return error;
}

}  // namespace

Encoded::Encoded(const ExpertRequest& request) {
  AddNumber(kLayer, request.layer);
  AddNumber(kTopK, request.top_k);
  AddNumber(kDType, static_cast<int>(request.dtype));
  AddNumber(kSumDType, static_cast<int>(request.sum_dtype));
  AddNumber(kStrip, request.strip.index);
  AddNumber(kStrips, request.strip.count);
  AddBytes(kExpertIds, request.ids);
  AddBytes(kWeights, request.weights);
  AddBytes(kHidden, request.hidden);
}

Encoded::Encoded(const ExchangeResponse& response) {
  if (const auto& error = response.error) {
    const size_t length = error->message.size();
    AddNumber(kError, 2 + VarintBytes(error->kind) + VarintBytes(length) + length);
    AddNumber(kKind, error->kind);
    AddBytes(kMessage, std::as_bytes(std::span(error->message)));
    return;
  }
  AddVarint(kComputeNs);
  std::memcpy(scalars_ + written_, &response.compute_ns, sizeof(int64_t));
  written_ += sizeof(int64_t);
  AddBytes(kSums, response.sums);
}

void Encoded::AddVarint(uint64_t value) {
  for (; value > 127; value >>= 7) scalars_[written_++] = static_cast<std::byte>(value | 128);
  scalars_[written_++] = static_cast<std::byte>(value);
}

void Encoded::AddNumber(uint64_t key, uint64_t value) {
  AddVarint(key);
  AddVarint(value);
}

// Also lists the scalars before it, so every message ends with one of these.
void Encoded::AddBytes(uint64_t key, ByteSpan bytes) {
  AddNumber(key, bytes.size());
  parts_[part_count_++] = {scalars_ + listed_, scalars_ + written_};
  parts_[part_count_++] = bytes;
  listed_ = written_;
}

ExpertRequest DecodeRequest(ByteSpan message) {
  ExpertRequest request = {};
  uint32_t dtype = 0, sum_dtype = 0, strip = 0, strips = 0;
  ForEachField(
      message,
      [&](uint64_t key, uint32_t value) {
        if (key == kLayer) request.layer = value;
        if (key == kTopK) request.top_k = value;
        if (key == kDType) dtype = value;
        if (key == kSumDType) sum_dtype = value;
        if (key == kStrip) strip = value;
        if (key == kStrips) strips = value;
      },
      [&](uint64_t key, ByteSpan bytes) {
        if (key == kExpertIds) request.ids = bytes;
        if (key == kWeights) request.weights = bytes;
        if (key == kHidden) request.hidden = bytes;
      });
  if (dtype != 0) request.dtype = static_cast<DType>(dtype);
  if (sum_dtype != 0) request.sum_dtype = static_cast<DType>(sum_dtype);
  strips = std::max(strips, 1u);
  Require(request.dtype == DType::kF32 || request.dtype == DType::kInt8Blocks, "dtype ", dtype,
          " is not supported; send F32 or INT8_BLOCKS");
  Require(sum_dtype <= static_cast<uint32_t>(DType::kBf16), "sum_dtype ", sum_dtype,
          " is not supported; ask for F32, F64 or BF16");
  Require(strip < strips && strips <= Strip::kMaxCount, "there is no strip ", strip, " of ", strips,
          "; the most is ", Strip::kMaxCount);
  request.strip = {static_cast<int>(strip), static_cast<int>(strips)};
  return request;
}

ExchangeResponse DecodeResponse(ByteSpan message, size_t sum_bytes) {
  ExchangeResponse response;
  ForEachField(
      message, [](uint64_t, uint64_t) {},
      [&](uint64_t key, ByteSpan bytes) {
        if (key == kError) response.error = DecodeError(bytes);
        if (key == kComputeNs)
          response.compute_ns = std::min(At<uint64_t>(bytes.data(), 0), kDayNs);
        if (key == kSums) response.sums = bytes;
      });
  Require(response.error || response.sums.size() == sum_bytes, "the node sent ",
          response.sums.size(), " bytes of sums instead of ", sum_bytes);
  return response;
}

}  // namespace moesplit
