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
    parts_[0] = {call.queries + at, width, at, dim, 1 / std::sqrt(static_cast<float>(dim)), leads};
    parts_[1] = {call.keys + at, width, width + at, dim, 1, leads};
    parts_[2] = {call.values + value_at, value_width, 2 * width + value_at,
                 layer_.value_dim,       0,           true};
  }

  // `block` has room for the queries, keys and values of kBlockTokens.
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
    const float x = call_.decays[at] + layer_.decay_biases[head_];
    const float log = layer_.decay_scales[head_] * (x > 20 ? x : std::log1p(std::exp(x)));
    // A smaller decay would make subnormal numbers, which are slow.
    return {log < -40 ? 0 : std::exp(log), 1 / (1 + std::exp(-call_.rates[at]))};
  }

  void RunBlock(int first, int count, const float* from, float* to, float* block) const {
    const int taps = layer_.tap_count(), channels = layer_.channels(), dim = layer_.key_dim;
    DeltaGates gates[kBlockTokens];
    float* out = block;
    for (int token = first; token < first + count; ++token) {
      gates[token - first] = Gates(token);
      for (const Part& part : parts_) {
        const float* inputs[DeltaLayer::kMaxTaps];
        for (int tap = 0; tap < taps; ++tap) inputs[tap] = Input(part, token + tap + 1 - taps);
        const float* later = Input(part, std::min(token + 4, end_ - 1));
        for (int i = 0; i < part.width; i += 16) __builtin_prefetch(later + i);
        kernels_.convolve(inputs, layer_.taps.data() + part.channel, channels, taps, part.width,
                          part.length, out);
        out += part.width;
      }
    }
    const size_t stride = 2 * dim + layer_.value_dim, out_stride = parts_[2].stride;
    float* results = call_.out + first * out_stride + head_ * layer_.value_dim;
    for (int column = 0; column < layer_.value_dim; column += kPanelRows) {
      kernels_.recur({from + column * dim, to + column * dim, dim, count, block, block + dim,
                      block + 2 * dim + column, stride, gates, results + column, out_stride});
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
                       std::vector<float> decay_biases)
    : states(states),
      key_heads(key_heads),
      key_dim(key_dim),
      value_dim(value_dim),
      tiled(tiled),
      taps(std::move(taps)),
      decay_scales(std::move(decay_scales)),
      decay_biases(std::move(decay_biases)) {
  for (const int dim : {key_dim, value_dim}) {
    Require(dim > 0 && dim <= kMaxDim && dim % kPanelRows == 0, "a recurrent head of ", dim,
            " is not a multiple of 32 up to ", kMaxDim);
  }
  Require(key_heads > 0 && value_heads() > 0 && value_heads() <= 1024 &&
              value_heads() % key_heads == 0 && std::ssize(this->decay_biases) == value_heads(),
          value_heads(), " value heads cannot share ", key_heads, " key heads");
  Require(this->taps.size() % channels() == 0 && tap_count() >= 1 && tap_count() <= kMaxTaps,
          "a convolution takes 1 to ", kMaxTaps, " taps for each channel");
  Require(states > 0, "a recurrent layer needs states");
  memory = Reserve(states * StateFloats() * sizeof(float));
}

void Delta::Run(Cpu& cpu, const Step& step, const DeltaCall& call) {
  const int heads = call.layer.value_heads();
  const size_t floats = kBlockTokens * (2 * call.layer.key_dim + call.layer.value_dim);
  float* blocks = blocks_.Fit(floats * cpu.pool.threads());
  cpu.pool.Run(step.sequences() * heads, [&](int task, int thread) {
    Task(cpu.kernels, step, call, task / heads, task % heads).Run(blocks + floats * thread);
  });
}

}  // namespace moesplit
