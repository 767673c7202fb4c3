// Gated DeltaNet, KDA and Mamba-2: a layer's recurrent states, and the sharing of its work among
// threads.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace moesplit {

// Copies share the states. A state is [value head][value_dim / 32][key_dim][32], and then the
// convolution's last inputs, [taps - 1][channels]. Channels are the queries, keys and values.
struct DeltaLayer {
  static constexpr int kMaxTaps = 8;

  DeltaLayer(int states, int key_heads, int key_dim, int value_dim, bool tiled,
             std::vector<float> taps, std::vector<float> decay_scales,
             std::vector<float> decay_biases, float decay_bound = 0,
             std::vector<float> tap_biases = {}, std::vector<float> skips = {});

  int value_heads() const { return static_cast<int>(decay_scales.size()); }
  bool decays_by_channel() const { return decay_biases.size() > decay_scales.size(); }
  bool is_mamba() const { return !skips.empty(); }
  int channels() const { return 2 * key_heads * key_dim + value_heads() * value_dim; }
  int tap_count() const { return static_cast<int>(taps.size()) / channels(); }
  size_t HeadFloats() const { return static_cast<size_t>(key_dim) * value_dim; }
  size_t StateFloats() const { return value_heads() * HeadFloats() + taps.size() - channels(); }
  float* State(int index) const {
    return reinterpret_cast<float*>(memory.get()) + index * StateFloats();
  }
  float* History(int index) const { return State(index) + value_heads() * HeadFloats(); }

  int states, key_heads, key_dim, value_dim;
  bool tiled;                       // value heads take the key heads in turn, and not in runs
  std::vector<float> taps;          // [taps][channels], the oldest first
  std::vector<float> decay_scales;  // [value heads]
  std::vector<float> decay_biases;  // the same, or [value heads][key_dim]
  float decay_bound;                // of the logarithm of a channel's decay, or 0
  std::vector<float> tap_biases;    // empty, or [channels]
  std::vector<float> skips;         // Mamba's share of a head's value in its result
  std::shared_ptr<std::byte> memory;
};

struct DeltaCall {
  DeltaLayer layer;
  const float *queries, *keys;  // [tokens][key heads][key_dim]
  const float* values;          // [tokens][value heads][value_dim]
  const float* decays;          // logits, like the layer's decay_biases for each token
  const float* rates;           // logits, [tokens][value heads]
  float* out;                   // like values
};

// Working memory that all layers share.
class Delta {
 public:
  void Run(Cpu& cpu, const Step& step, const DeltaCall& call);

 private:
  Scratch<float> blocks_;
};

}  // namespace moesplit
