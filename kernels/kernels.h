// The functions that are compiled once for each instruction set. They run on the calling thread,
// allocate nothing and check nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "activations.h"
#include "formats/all.h"
#include "layouts.h"

namespace moesplit {

// out[i][r] = row r of the panel · input number ids[i], for i < count and r < 32.
struct PanelProduct {
  const std::byte* panel;
  const std::byte* next_panel;  // fetched into the cache meanwhile; may point anywhere
  const uint16_t* grid;         // the table of a GridBlock
  int columns;
  const std::byte* inputs;  // in the format's ActivationForm
  size_t input_bytes;
  const int32_t* ids;
  int count;
  float* out;
  size_t out_stride;
};

struct FormatKernels {
  ActivationForm form;
  void (*multiply)(const PanelProduct&);
  // At least the first `rows` rows of a panel, as f32.
  void (*decode)(const std::byte* panel, const uint16_t* grid, int columns, int rows,
                 FloatColumn<float>* out);
};

// A page holds, for one KV head, keys as [head_dim][32 tokens], and then values as
// [padded head_dim / 32][32 tokens][32]. Both are thus panels of F16 weights.
// A page of latents holds only keys, [head_dim + rotary_dim][32 tokens]. Their first part is also
// the values. One for sparse attention holds both parts as values instead.
inline constexpr int kPageTokens = kPanelRows;

// A quantised page is tiles of 32 dimensions, which hold what the f16 page does in the same order.
struct ByteTile {
  int8_t codes[kPanelRows][kPageTokens];  // keys: [dimension][token]; values: [token][dimension]
  Half scales[kPageTokens];               // one for each token
};

// Softmax runs over spans of keys that start at multiples of this, and spans are merged in order.
// So a query's result does not depend on its neighbours or on how spans are shared among threads.
inline constexpr int kSpanPages = 8;
inline constexpr int kSpanTokens = kSpanPages * kPageTokens;

// Attention over some keys, not yet normalised. Followed by [padded head_dim] weighted values.
struct alignas(64) PartialAttention {
  float max, sum;
};

struct Query {
  const float* values;  // [head_dim]
  const float* rotary;  // [rotary_dim]
  int first, end;       // the keys that it sees, counted from the span's start
  PartialAttention* out;
};

struct Span {
  const Half* keys[2 * kSpanPages];  // its own, then the next span's, which are only prefetched
  const Half* values[kSpanPages];
  int head_dim, rotary_dim, padded_dim;
  float scale;
};

// A key's score is the sum, over the heads, of weight * max(floor, query · key).
struct IndexQuery {
  const float* values;   // [heads][dim]
  const float* weights;  // [heads]
  int heads, dim;
  float floor;
};

struct DeltaGates {
  float decay, rate;
  float erased;  // the decay, or 0 for a state that is only added to
};

// 32 columns of one head's state, taken through some tokens. Each does this:
//   state = decay * state + key ⊗ rate * (value - erased * key · state),  out = query · state.
struct DeltaStrip {
  const float* from;  // [key_dim][32]
  float* to;          // may be the same
  int key_dim, tokens;
  const float *queries, *keys, *values;
  size_t stride;  // of those three, from token to token
  const DeltaGates* gates;
  float* out;
  size_t out_stride;
  // If each row of the state has a decay of its own: those, and the keys times those. They have
  // the same stride, and take the place of the gates' decay.
  const float *decays, *decayed_keys;
};

enum class Activation {
  kSwiGlu,         // SiLU(gate) * up
  kGeGlu,          // GELU(gate) * up, in its tanh form
  kGlu,            // sigmoid(gate) * up
  kClampedSwiGlu,  // (u + 1) * g * sigmoid(1.702 g), with g = min(gate, 7) and u = up within ±7
  kLimitedSwiGlu,  // SiLU(min(gate, a)) * u, with u = up within ±b
  kSitu,           // a tanh(gate / a) * sigmoid(gate) * b tanh(up / b), or just up if b is 0
  kSquaredRelu,    // max(up, 0)²; it has no gate
};

struct Gating {
  Gating(Activation activation, float gate_limit = 0, float up_limit = 0)
      : activation(activation), gate_limit(gate_limit), up_limit(up_limit) {}

  Activation activation;
  float gate_limit, up_limit;  // a and b
};

struct PooledRow {
  const float *values, *logits, *biases;  // the last two are null for a plain mean
};

inline constexpr int kLogitRun = 64;

// Of the tokens whose logits reach some floor.
struct Tally {
  int count;
  float weight;
};

struct Kernels {
  FormatKernels formats[formats::All::kCount];
  // `values` is f32 and need not be aligned.
  void (*quantize)(const ActivationForm&, const std::byte* values, int columns, std::byte* out);

  void (*store_key)(const float* key, int dim, int slot, Half* keys);
  void (*store_value)(const float* value, int dim, int slot, Half* values);
  void (*store_bytes)(const float* values, int dim, int slot, bool as_key, ByteTile* tiles);
  void (*widen_bytes)(const ByteTile* tiles, int dim, bool as_keys, Half* out);
  // Lays a page's first `padded_dim` key dimensions out as values, or the other way round.
  void (*transpose_page)(const Half* from, int padded_dim, Half* to);
  void (*attend)(const Span&, const Query* queries, int count);
  void (*merge)(PartialAttention* total, const PartialAttention* next, int padded_dim);
  // Of one page. The next is only prefetched.
  void (*score_keys)(const IndexQuery&, const Half* keys, const void* next_page, float* scores);

  // SiLU of any bias plus the sum of inputs[i] * taps[i], scaled to a length unless that is 0.
  void (*convolve)(const float* const* inputs, const float* taps, size_t tap_stride, int count,
                   const float* bias, int width, float length, float* out);
  // With z = logit + bias: exp(scale * softplus(z)), or exp(bound * sigmoid(-scale * z)) if there
  // is a bound.
  void (*decays)(const float* logits, const float* biases, float scale, float bound, int width,
                 float* out);
  void (*recur)(const DeltaStrip&);

  void (*rms_norm)(const float* x, const float* weights, float epsilon, int width, float* out);
  // `angles` is [pairs] cosines, then [pairs] sines.
  void (*rotate)(const float* x, const float* angles, int pairs, bool adjacent, float* out);
  void (*add_scaled)(const float* x, const float* y, float scale, int width, float* out);
  // cap * tanh(x / cap).
  void (*soft_cap)(const float* x, float cap, int width, float* out);
  // out[i][0..32) from gate[i] and up[i], which are [count][32].
  void (*activate)(const Gating&, const float* gate, const float* up, int count, float* out,
                   size_t out_stride);
  // values[i] += bias, where values is [count][32].
  void (*add_bias)(const float* bias, int count, float* values);
  void (*scale)(const float* x, float factor, int width, float* out);
  // 1 / (1 + exp(-factor * x)).
  void (*sigmoid)(const float* x, float factor, int width, float* out);
  float (*dot)(const float* x, const float* y, int width);
  // For each column, the mean of the rows of `values`, weighted by the softmax of logit + bias.
  void (*pool)(const PooledRow* rows, int count, int width, float* out);
  // sums[ids[i]][0..32) += weights[i] * values[i], rounded to f32. `values` is [count][32].
  void (*add_weighted)(const float* values, const float* weights, const int32_t* ids, int count,
                       double* sums);

  // These take a multiple of kLogitRun logits. The largest is NaN if any is.
  float (*largest)(const float* logits, int count);
  // weights[i] = exp((logits[i] - top) * scale).
  void (*weigh)(const float* logits, int count, float top, float scale, float* weights);
  // For one floor, or for three in one pass. `weights` may be null.
  void (*tally)(const float* logits, const float* weights, int count, const float* floor, Tally*);
  void (*tally_three)(const float* logits, const float* weights, int count, const float* floors,
                      Tally*);
  // Lists the ids with floor <= logit < ceiling, and returns how many. It may write one more.
  int (*find_between)(const float* logits, int count, float floor, float ceiling, int32_t* ids);
  // Sets the logits whose bit is clear to minus infinity.
  void (*forbid)(const uint32_t* allowed, int count, float* logits);

  // These two only show how fast the machine can go. They return what they computed, so that it
  // cannot be optimised away.
  int32_t (*probe_reads)(const std::byte* from, size_t bytes);
  int32_t (*probe_dots)(int64_t multiply_adds);
};

}  // namespace moesplit
