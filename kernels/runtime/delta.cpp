#include "runtime/delta.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"

namespace moesplit {
namespace {

// Their queries and keys share the first cache with a strip of the state.
constexpr int kBlockTokens = 12;
constexpr int kMaxDim = 1024;
constexpr float kZeros[kMaxDim] = {};

// A token's queries, keys and values, and then any decays and decayed keys.
size_t TokenFloats(const DeltaLayer& layer) {
  return (layer.decays_by_channel() ? 4 : 2) * layer.key_dim + layer.value_dim;
}

// One value head of one sequence.
class Task {
 public:
  Task(const Kernels& kernels, const Step& step, const DeltaCall& call, int sequence, int head)
      : kernels_(kernels),
        step_(step),
        call_(call),
        layer_(call.layer),
        first_(step.seq_starts[sequence]),
        end_(step.seq_starts[sequence + 1]),
        head_(head) {
    const int group = layer_.value_heads() / layer_.key_heads, dim = layer_.key_dim;
    const int key_head = layer_.tiled ? head % layer_.key_heads : head / group;
    const bool leads = layer_.tiled ? head < layer_.key_heads : head % group == 0;
    const int width = layer_.key_heads * dim, at = key_head * dim;
    const int value_width = layer_.value_heads() * layer_.value_dim;
    const int value_at = head * layer_.value_dim;
    const float length = layer_.is_mamba() ? 0 : 1;
    parts_[0] = {
        call.queries + at, width, at, dim, length / std::sqrt(static_cast<float>(dim)), leads};
    parts_[1] = {call.keys + at, width, width + at, dim, length, leads};
    parts_[2] = {call.values + value_at, value_width, 2 * width + value_at,
                 layer_.value_dim,       0,           true};
  }

  // `block` has room for kBlockTokens.
  void Run(float* block) const {
    const float* from = step_.positions[first_] ? Matrix(step_.state_reads[first_]) : nullptr;
    for (int token = first_; token < end_;) {
      int last = token;
      while (step_.state_writes[last] < 0) ++last;
      float* to = Matrix(step_.state_writes[last]);
      if (from == nullptr) from = to, std::fill_n(to, layer_.HeadFloats(), 0.0f);
      while (token <= last) {
        const int count = std::min(kBlockTokens, last + 1 - token);
        RunBlock(token, count, from, to, block);
        token += count;
        from = to;
      }
      KeepInputs(last);
    }
  }

 private:
  // The head's queries, keys or values.
  struct Part {
    const float* inputs;
    int stride, channel, width;
    float length;  // to normalise to, or 0
    bool is_own;   // of the heads that share it, this one writes its history
  };

  float* Matrix(int state) const { return layer_.State(state) + head_ * layer_.HeadFloats(); }

  // `token` may lie before the step's first.
  const float* Input(const Part& part, int token) const {
    if (token >= first_) return part.inputs + static_cast<size_t>(token) * part.stride;
    if (step_.positions[first_] < first_ - token) return kZeros;
    const int row = layer_.tap_count() - 1 - (first_ - token);
    return layer_.History(step_.state_reads[first_]) + row * layer_.channels() + part.channel;
  }

  DeltaGates Gates(int token) const {
    const size_t at = static_cast<size_t>(token) * layer_.value_heads() + head_;
    const float rate = 1 / (1 + std::exp(-call_.rates[at]));
    if (layer_.decays_by_channel()) return {1, rate, 1};
    const float x = call_.decays[at] + layer_.decay_biases[head_];
    const float time = x > 20 ? x : std::log1p(std::exp(x));
    const float log = layer_.decay_scales[head_] * time;
    // A smaller decay would make subnormal numbers, which are slow.
    const float decay = log < -40 ? 0 : std::exp(log);
    return layer_.is_mamba() ? DeltaGates{decay, time, 0} : DeltaGates{decay, rate, decay};
  }

  // Writes the decays, and then the keys times those.
  void DecayChannels(int token, const float* keys, float* out) const {
    const size_t dim = layer_.key_dim, at = head_ * dim;
    kernels_.decays(call_.decays + token * layer_.decay_biases.size() + at,
                    &layer_.decay_biases[at], layer_.decay_scales[head_], layer_.decay_bound,
                    layer_.key_dim, out);
    for (size_t i = 0; i < dim; ++i) out[dim + i] = keys[i] * out[i];
  }

  void RunBlock(int first, int count, const float* from, float* to, float* block) const {
    const int taps = layer_.tap_count(), channels = layer_.channels(), dim = layer_.key_dim;
    DeltaGates gates[kBlockTokens];
    const size_t stride = TokenFloats(layer_), out_stride = parts_[2].stride;
    for (int token = first; token < first + count; ++token) {
      float* const own = block + (token - first) * stride;
      float* out = own;
      gates[token - first] = Gates(token);
      for (const Part& part : parts_) {
        const float* inputs[DeltaLayer::kMaxTaps];
        for (int tap = 0; tap < taps; ++tap) inputs[tap] = Input(part, token + tap + 1 - taps);
        const float* later = Input(part, std::min(token + 4, end_ - 1));
        for (int i = 0; i < part.width; i += 16) __builtin_prefetch(later + i);
        const float* bias = layer_.tap_biases.empty() ? nullptr : &layer_.tap_biases[part.channel];
        kernels_.convolve(inputs, layer_.taps.data() + part.channel, channels, taps, bias,
                          part.width, part.length, out);
        out += part.width;
      }
      if (layer_.decays_by_channel()) DecayChannels(token, own + dim, out);
    }
    const float* values = block + 2 * dim;
    const float* decays = layer_.decays_by_channel() ? values + layer_.value_dim : nullptr;
    float* results = call_.out + first * out_stride + head_ * layer_.value_dim;
    for (int column = 0; column < layer_.value_dim; column += kPanelRows) {
      kernels_.recur({from + column * dim, to + column * dim, dim, count, block, block + dim,
                      values + column, stride, gates, results + column, out_stride, decays,
                      decays ? decays + dim : nullptr});
    }
    for (int i = 0; layer_.is_mamba() && i < count; ++i, results += out_stride) {
      kernels_.add_scaled(results, values + i * stride, layer_.skips[head_], layer_.value_dim,
                          results);
    }
  }

  void KeepInputs(int token) const {
    const int rows = layer_.tap_count() - 1;
    float* history = layer_.History(step_.state_writes[token]);
    for (const Part& part : parts_) {
      for (int row = 0; part.is_own && row < rows; ++row) {
        std::copy_n(Input(part, token + row + 1 - rows), part.width,
                    history + row * layer_.channels() + part.channel);
      }
    }
  }

  const Kernels& kernels_;
  const Step& step_;
  const DeltaCall& call_;
  const DeltaLayer& layer_;
  const int first_, end_, head_;
  Part parts_[3];
};

}  // namespace

DeltaLayer::DeltaLayer(int states, int key_heads, int key_dim, int value_dim, bool tiled,
                       std::vector<float> taps, std::vector<float> decay_scales,
                       std::vector<float> decay_biases, float decay_bound,
                       std::vector<float> tap_biases, std::vector<float> skips)
    : states(states),
      key_heads(key_heads),
      key_dim(key_dim),
      value_dim(value_dim),
      tiled(tiled),
      taps(std::move(taps)),
      decay_scales(std::move(decay_scales)),
      decay_biases(std::move(decay_biases)),
      decay_bound(decay_bound),
      tap_biases(std::move(tap_biases)),
      skips(std::move(skips)) {
  for (const int dim : {key_dim, value_dim}) {
    Require(dim > 0 && dim <= kMaxDim && dim % kPanelRows == 0, "a recurrent head of ", dim,
            " is not a multiple of 32 up to ", kMaxDim);
  }
  Require(
      key_heads > 0 && value_heads() > 0 && value_heads() <= 1024 && value_heads() % key_heads == 0,
      value_heads(), " value heads cannot share ", key_heads, " key heads");
  Require(std::ssize(this->decay_biases) == value_heads() * (decays_by_channel() ? key_dim : 1) &&
              (this->tap_biases.empty() || std::ssize(this->tap_biases) == channels()) &&
              (!is_mamba() || std::ssize(this->skips) == value_heads()),
          "a recurrent layer's vectors do not fit its heads");
  Require(this->taps.size() % channels() == 0 && tap_count() >= 1 && tap_count() <= kMaxTaps,
          "a convolution takes 1 to ", kMaxTaps, " taps for each channel");
  Require(states > 0, "a recurrent layer needs states");
  memory = Reserve(states * StateFloats() * sizeof(float));
}

void Delta::Run(Cpu& cpu, const Step& step, const DeltaCall& call) {
  const int heads = call.layer.value_heads();
  const size_t floats = kBlockTokens * TokenFloats(call.layer);
  float* blocks = blocks_.Fit(floats * cpu.pool.threads());
  cpu.pool.Run(step.sequences() * heads, [&](int task, int thread) {
    Task(cpu.kernels, step, call, task / heads, task % heads).Run(blocks + floats * thread);
  });
}

}  // namespace moesplit
