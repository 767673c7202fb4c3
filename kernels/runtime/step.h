// The data that differs from one replay of a graph to the next.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moesplit {

// One step's tokens, packed sequence after sequence.
struct Step {
  // Checks all that the ops rely on, and changes nothing if that fails.
  void Load(std::span<const int32_t> new_positions, std::span<const int32_t> new_seq_starts,
            std::span<const int32_t> new_page_table, std::span<const int32_t> new_output_rows,
            std::span<const int32_t> new_state_reads = {},
            std::span<const int32_t> new_state_writes = {},
            std::span<const int32_t> new_window_table = {});
  // After Load, which gives each token its own position.
  void SetHorizons(std::span<const int32_t> new_horizons);

  int tokens() const { return static_cast<int>(positions.size()); }
  int sequences() const { return static_cast<int>(seq_starts.size()) - 1; }
  int PageCount(bool has_window) const {
    return has_window && window_page_count > 0 ? window_page_count : page_count;
  }
  const int32_t* PagesOf(int sequence, bool has_window = false) const {
    const auto& table = has_window && window_page_count > 0 ? window_table : page_table;
    return table.data() + table.size() / sequences() * sequence;
  }

  const int max_tokens, max_outputs, page_count, state_count;
  const int window_page_count = 0;        // if layers with a window have pages of their own
  std::vector<int32_t> positions = {};    // [tokens], consecutive within a sequence
  std::vector<int32_t> seq_starts = {0};  // [sequences + 1], offsets into the tokens
  std::vector<int32_t> page_table = {};   // [sequences][pages of the longest]
  std::vector<int32_t> output_rows = {};  // the tokens whose logits are wanted
  // With recurrent layers, the state that a sequence's first token starts from, unless that is at
  // position 0. And for each token, the state that keeps its result, or -1.
  std::vector<int32_t> state_reads = {}, state_writes = {};
  std::vector<int32_t> sequence_of = {};   // [tokens]
  std::vector<int32_t> window_table = {};  // like page_table; any page will do before the window
  std::vector<int32_t> horizons = {};      // [tokens], the last position that each sees in a window
};

}  // namespace moesplit
