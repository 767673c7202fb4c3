// The native backend's graph: ops are recorded once and replayed by one call for each segment.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "loop/segment.h"
#include "runtime/attention.h"
#include "runtime/cpu.h"
#include "runtime/delta.h"
#include "runtime/indexer.h"
#include "runtime/matrix.h"
#include "runtime/projection.h"
#include "runtime/router.h"
#include "runtime/step.h"

namespace moesplit {

// A static buffer of four-byte values, with a row for each of the step's tokens or outputs.
// Once its last copy is gone, later ops may be given the same memory: replay keeps their order.
struct Tensor {
  float* data() const { return lease.get(); }

  std::shared_ptr<float> lease;
  int width;
  bool per_output;
  bool is_integer = false;
};

// A tensor of the step, with the history of its earlier rows.
using Past = std::pair<Tensor, History>;

enum class Function { kSigmoid, kSilu, kSignedRoot, kSoftmax };

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  class OpList : public Segment {
   public:
    void Launch() override;
    bool empty() const { return ops_.empty(); }

   private:
    friend class Graph;
    std::shared_ptr<Graph> graph_;
    std::vector<std::function<void()>> ops_;
  };

  Graph(std::shared_ptr<Cpu> cpu, int max_tokens, int max_outputs, int page_count,
        int state_count = 0, int window_page_count = 0);

  Step& step() { return step_; }
  int Capacity(const Tensor& x) const {
    return x.per_output ? step_.max_outputs : step_.max_tokens;
  }

  // Hands over the ops recorded since the last cut.
  OpList Cut();

  Tensor Empty(int width, bool per_output);
  // Normalises each run of as many values as there are weights: a whole row, or each head.
  Tensor RmsNorm(const Tensor& x, std::vector<float> weights, float epsilon);
  std::vector<Tensor> Project(const Tensor& x, const std::vector<Matrix>& weights);
  // Each head of x goes through its own matrix of the stack.
  Tensor ProjectHeads(const Tensor& x, const Matrix& weights);
  Tensor AddBias(const Tensor& x, std::vector<float> bias);
  // Each row less its mean.
  Tensor Center(const Tensor& x);
  Tensor Scale(const Tensor& x, float factor);
  Tensor SoftCap(const Tensor& x, float cap);
  Tensor Activate(Gating gating, const Tensor& gate, const Tensor& up);
  // Each row times the sigmoid of its one logit.
  Tensor Gate(const Tensor& x, const Tensor& logits);
  Tensor AddScaled(const Tensor& x, const Tensor& y, float scale);
  Tensor SelectOutputs(const Tensor& x);
  // Cosines, then sines, of each token's position less `lag`, times the frequencies, all times
  // `magnitude`.
  Tensor RopeAngles(std::vector<float> frequencies, float magnitude, int lag = 0);
  // Rotates the start of each head, as far as there are angles.
  Tensor Rope(const Tensor& x, const Tensor& angles, int head_dim, bool adjacent);
  Tensor Attend(const Tensor& queries, const Tensor& keys, const Tensor& values,
                const KvCache& cache, float scale, int window, std::vector<float> sinks,
                const std::optional<Tensor>& chosen = {}, Grouping grouping = {});
  Tensor AttendLatents(const Tensor& queries, const std::optional<Tensor>& rotary_queries,
                       const Tensor& latents, const std::optional<Tensor>& rotary_keys,
                       const KvCache& cache, float scale, const std::optional<Tensor>& chosen = {},
                       Grouping grouping = {});
  // A token's row is its keys and then its values, or the two parts of its latent key.
  void StoreKeys(const Tensor& rows, const KvCache& cache);
  Tensor AttendCompressed(const Tensor& queries, const Past& recent,
                          const std::optional<Entries>& entries,
                          const std::optional<Tensor>& chosen, float scale,
                          std::vector<float> sinks);
  // These three give int32, which only attention may read.
  Tensor ChooseEntries(const Tensor& queries, const std::optional<Tensor>& weights,
                       const Entries& entries, int top_k);
  Tensor ChooseBlocks(const Tensor& queries, const Tensor& keys, const KvCache& cache, int top_k,
                      int block);
  Tensor ChooseKeys(const Tensor& queries, const Tensor& keys, const Tensor& weights,
                    const KvCache& cache, int top_k);
  Tensor GatedDelta(const Tensor& queries, const Tensor& keys, const Tensor& values,
                    const Tensor& decays, const Tensor& rates, const DeltaLayer& layer);
  // Expert ids, as int32, and their weights.
  std::pair<Tensor, Tensor> Route(const Tensor& logits, Router router,
                                  const std::optional<Tensor>& given = {});

  // In graph_streams.cpp. attention_service/ops says what these do.
  Tensor Columns(const Tensor& x, int first, int count);
  Tensor Join(const std::vector<Tensor>& parts);
  Tensor Weigh(const Tensor& x, std::vector<float> weights);
  Tensor Apply(Function function, const Tensor& x, float factor);
  Tensor Dots(const Tensor& x, const std::optional<Tensor>& y, int size);
  Tensor Mix(const Tensor& x, const std::optional<Tensor>& weights, int streams);
  std::vector<Tensor> Sinkhorn(const Tensor& logits, int streams, int iterations, float epsilon);

  // In graph_past.cpp, likewise.
  void Remember(const Past& past);
  Tensor Convolve(const Past& past, std::vector<float> taps, int dilation);
  Tensor PoolGroups(const Past& values, const std::optional<Past>& logits,
                    std::vector<float> biases, int ratio, bool overlaps);
  void StoreEntries(const Tensor& x, const Entries& entries);
  Tensor PreviousRows(const Past& past);
  Tensor PreviousEntries(const Entries& entries);

 private:
  struct Buffer {
    std::shared_ptr<std::byte> memory;
    size_t bytes;
    std::weak_ptr<float> lease;
  };

  int Rows(bool per_output) const {
    return per_output ? static_cast<int>(step_.output_rows.size()) : step_.tokens();
  }

  template <class Body>
  void RecordRows(const Tensor& like, int cost_per_row, Body body) {
    recorded_.push_back([=, this, per_output = like.per_output] {
      ForEachRow(cpu_->pool, Rows(per_output), cost_per_row, body);
    });
  }

  PastRows RowsOf(const Past& past) const;
  // Gives the call the choice, if there is one.
  void RecordAttention(AttentionCall call, const std::optional<Tensor>& chosen);
  Tensor RecordChoice(IndexCall call);

  std::shared_ptr<Cpu> cpu_;
  Step step_;
  std::vector<Buffer> buffers_;
  std::vector<std::function<void()>> recorded_;
  Projection projection_;
  Attention attention_;
  Indexer indexer_;
  Delta delta_;
};

}  // namespace moesplit
