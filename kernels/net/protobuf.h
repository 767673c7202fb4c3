// Walks the fields of a protobuf message. The library would copy its tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/check.h"

namespace moesplit {

enum WireType { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

constexpr uint64_t Key(uint64_t field_number, WireType type) { return field_number << 3 | type; }

// Calls on_number(key, value) for a varint, and on_bytes(key, bytes) for a field of any other type.
template <class OnNumber, class OnBytes>
void ForEachField(std::span<const std::byte> message, OnNumber on_number, OnBytes on_bytes) {
  constexpr int kMaxFields = 256;
  constexpr const char* kInvalid = "the message is not valid protobuf: ";
  size_t at = 0;
  const auto varint = [&] {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      Require(shift < 70, kInvalid, "a number is too long");
      Require(at < message.size(), kInvalid, "it ends inside a field");
      const auto byte = static_cast<uint64_t>(message[at++]);
      value |= (byte & 127) << shift;
      if (byte < 128) return value;
    }
  };
  for (int fields = 0; at < message.size(); ++fields) {
    Require(fields < kMaxFields, "the message has more than ", kMaxFields, " fields");
    const uint64_t key = varint(), type = key & 7;
    if (type == kVarint) {
      on_number(key, varint());
      continue;
    }
    Require(type == kBytes || type == kFixed64 || type == kFixed32, kInvalid, "wire type ", type);
    const uint64_t size = type == kBytes ? varint() : type == kFixed64 ? 8 : 4;
    Require(size <= message.size() - at, kInvalid, "it ends inside a field");
    on_bytes(key, message.subspan(at, size));
    at += size;
  }
}

}  // namespace moesplit
