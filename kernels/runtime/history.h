// A sequence's latest rows of some tensor, kept as part of its recurrent state.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/pool.h"
#include "runtime/step.h"

namespace moesplit {

// Copies share the states. A state is [rows][width], the latest first.
struct History {
  History(int states, int rows, int width);

  size_t StateFloats() const { return static_cast<size_t>(rows) * width; }
  float* State(int index) const {
    return reinterpret_cast<float*>(memory.get()) + index * StateFloats();
  }

  int states, rows, width;
  std::shared_ptr<std::byte> memory;
};

// The step's own rows, and those before them.
struct PastRows {
  // The row `age` positions before a token's, or null if the sequence is not that long.
  const float* Row(const Step& step, int token, int age) const {
    if (age > step.positions[token]) return nullptr;
    const int first = step.seq_starts[step.sequence_of[token]];
    const size_t width = history.width;
    if (token - age >= first) return fresh + (token - age) * width;
    return history.State(step.state_reads[first]) + (first - 1 - (token - age)) * width;
  }

  // Writes the states that the step keeps.
  void Remember(Pool& pool, const Step& step) const;

  const float* fresh;
  History history;
};

}  // namespace moesplit
