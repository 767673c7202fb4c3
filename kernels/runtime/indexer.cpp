#include "runtime/indexer.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>

#include "runtime/pool.h"

namespace moesplit {
namespace {

constexpr int kTaskPages = 16;

// `spare` has room for the scores.
void TopPositions(float* scores, int count, int top_k, float* spare, int32_t* chosen) {
  std::replace_if(
      scores, scores + count, [](float score) { return score != score; },
      -std::numeric_limits<float>::infinity());
  std::copy_n(scores, count, spare);
  std::nth_element(spare, spare + top_k - 1, spare + count, std::greater());
  const float least = spare[top_k - 1];
  auto ties = std::count(spare, spare + top_k, least);
  for (int position = 0; position < count; ++position) {
    if (scores[position] > least || (scores[position] == least && ties-- > 0)) *chosen++ = position;
  }
}

}  // namespace

void Indexer::Run(Cpu& cpu, const Step& step, const IndexCall& call) {
  tokens_.clear();
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    for (int row = step.seq_starts[sequence]; row < step.seq_starts[sequence + 1]; ++row) {
      tokens_.push_back({row, step.positions[row] + 1, step.PagesOf(sequence)});
    }
  }
  const KvCache& cache = call.cache;
  ForEachRow(cpu.pool, step.tokens(), call.top_k, [&](size_t row) {
    const int position = step.positions[row];
    const float* key = call.keys + row * (cache.head_dim() + cache.rotary_dim());
    cache.Store(cpu.kernels, tokens_[row].pages[position / kPageTokens], 0, position % kPageTokens,
                key, key + cache.head_dim());
    int32_t* chosen = call.chosen + row * call.top_k;
    if (position < call.top_k) std::iota(chosen, chosen + position + 1, 0);
  });
  std::erase_if(tokens_, [&](const Token& token) { return token.length <= call.top_k; });
  // A few at a time, which bounds the memory of the scores.
  const size_t most = std::max(16, 2 * cpu.pool.threads());
  for (size_t first = 0; first < tokens_.size(); first += most) {
    Choose(cpu, call, std::span(tokens_).subspan(first, std::min(most, tokens_.size() - first)));
  }
}

void Indexer::Choose(Cpu& cpu, const IndexCall& call, std::span<const Token> tokens) {
  const KvCache& cache = call.cache;
  const int count = static_cast<int>(tokens.size()), threads = cpu.pool.threads();
  const int dim = cache.head_dim() + cache.rotary_dim();
  const int pages = CeilDiv(std::ranges::max(tokens, {}, &Token::length).length, kPageTokens);
  const size_t stride = static_cast<size_t>(pages) * kPageTokens;
  // Rounded up, or a growing sequence would take new memory for every page.
  float* scores = scores_.Fit(std::bit_ceil(stride * (count + threads)));
  Half* spares = spares_.Fit(cache.SpareHalves() * threads);
  // Neighbouring tasks read the same pages.
  cpu.pool.Run(CeilDiv(pages, kTaskPages) * count, [&](int task, int thread) {
    const Token& token = tokens[task % count];
    const size_t at = static_cast<size_t>(token.row) * call.heads;
    const IndexQuery query = {call.queries + at * dim, call.weights + at, call.heads, dim};
    const int first = task / count * kTaskPages, last = (token.length - 1) / kPageTokens;
    for (int page = first; page <= std::min(last, first + kTaskPages - 1); ++page) {
      const Half* keys = cache.Widen(cpu.kernels, cache.Page(token.pages[page], 0),
                                     spares + cache.SpareHalves() * thread);
      cpu.kernels.score_keys(query, keys, cache.Page(token.pages[std::min(page + 1, last)], 0),
                             scores + task % count * stride + page * kPageTokens);
    }
  });
  cpu.pool.Run(count, [&](int task, int thread) {
    TopPositions(scores + task * stride, tokens[task].length, call.top_k,
                 scores + (count + thread) * stride,
                 call.chosen + static_cast<size_t>(tokens[task].row) * call.top_k);
  });
}

}  // namespace moesplit
