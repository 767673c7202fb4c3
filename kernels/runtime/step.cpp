#include "runtime/step.h"

#include <algorithm>
#include <functional>

#include "kernels.h"
#include "runtime/check.h"

namespace moesplit {
namespace {

// No two tasks may meet in a state, unless both only read it.
void CheckStates(std::span<const int32_t> positions, std::span<const int32_t> seq_starts,
                 std::span<const int32_t> reads, std::span<const int32_t> writes, int count) {
  Require(reads.size() == positions.size() && writes.size() == positions.size(),
          "each token needs a state to read and one to write");
  std::vector<bool> used(count);
  for (size_t sequence = 0; sequence + 1 < seq_starts.size(); ++sequence) {
    Require(writes[seq_starts[sequence + 1] - 1] >= 0, "a sequence's last state must be kept");
    const int first = seq_starts[sequence];
    if (positions[first] == 0) continue;
    Require(reads[first] >= 0 && reads[first] < count, "state ", reads[first], " does not exist");
    used[reads[first]] = true;
  }
  for (const int state : writes) {
    if (state < 0) continue;
    Require(state < count && !used[state], "state ", state, " does not exist, or is in use");
    used[state] = true;
  }
}

}  // namespace

void Step::Load(std::span<const int32_t> new_positions, std::span<const int32_t> new_seq_starts,
                std::span<const int32_t> new_page_table, std::span<const int32_t> new_output_rows,
                std::span<const int32_t> new_state_reads, std::span<const int32_t> new_state_writes,
                std::span<const int32_t> new_window_table) {
  const int64_t count = std::ssize(new_positions), outputs = std::ssize(new_output_rows);
  Require(count >= 1 && count <= max_tokens, "a step takes 1 to ", max_tokens, " tokens, not ",
          count);
  Require(outputs <= max_outputs, "a step gives at most ", max_outputs, " outputs, not ", outputs);
  Require(
      new_seq_starts.size() >= 2 && new_seq_starts.front() == 0 && new_seq_starts.back() == count &&
          std::adjacent_find(new_seq_starts.begin(), new_seq_starts.end(), std::greater_equal()) ==
              new_seq_starts.end(),
      "seq_starts must rise from 0 to the number of tokens");
  const size_t rows = new_seq_starts.size() - 1, width = new_page_table.size() / rows;
  Require(width * rows == new_page_table.size(), "page_table must have a row for each sequence");
  for (size_t sequence = 0; sequence < rows; ++sequence) {
    const int first = new_seq_starts[sequence], end = new_seq_starts[sequence + 1];
    const int64_t start = new_positions[first];
    Require(start >= 0 && static_cast<size_t>(start + end - first) <= width * kPageTokens,
            "sequence ", sequence, " reaches beyond its pages");
    for (int token = first; token < end; ++token) {
      Require(new_positions[token] == start + token - first, "positions must be consecutive");
    }
  }
  for (const int page : new_page_table) {
    Require(page >= 0 && page < page_count, "page ", page, " does not exist");
  }
  Require(new_window_table.size() == (window_page_count > 0 ? new_page_table.size() : 0),
          "window_table must be like page_table, if there are window pages");
  for (const int page : new_window_table) {
    Require(page >= 0 && page < window_page_count, "window page ", page, " does not exist");
  }
  for (const int row : new_output_rows) {
    Require(row >= 0 && row < count, "output row ", row, " is not a token of this step");
  }
  if (state_count > 0) {
    CheckStates(new_positions, new_seq_starts, new_state_reads, new_state_writes, state_count);
    state_reads.assign(new_state_reads.begin(), new_state_reads.end());
    state_writes.assign(new_state_writes.begin(), new_state_writes.end());
  }
  positions.assign(new_positions.begin(), new_positions.end());
  horizons = positions;
  seq_starts.assign(new_seq_starts.begin(), new_seq_starts.end());
  sequence_of.clear();
  for (int sequence = 0; sequence < sequences(); ++sequence) {
    sequence_of.resize(seq_starts[sequence + 1], sequence);
  }
  page_table.assign(new_page_table.begin(), new_page_table.end());
  window_table.assign(new_window_table.begin(), new_window_table.end());
  output_rows.assign(new_output_rows.begin(), new_output_rows.end());
}

void Step::SetHorizons(std::span<const int32_t> new_horizons) {
  Require(new_horizons.size() == positions.size(), "each token needs a horizon");
  for (int token = 0; token < tokens(); ++token) {
    const bool is_last = token + 1 == seq_starts[sequence_of[token] + 1];
    const int furthest = is_last ? positions[token] : new_horizons[token + 1];
    Require(positions[token] <= new_horizons[token] && new_horizons[token] <= furthest,
            "horizons must rise, and stay within their chunk");
  }
  horizons.assign(new_horizons.begin(), new_horizons.end());
}

}  // namespace moesplit
