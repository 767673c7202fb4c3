#include "runtime/indexer.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <numeric>

#include "runtime/pool.h"

namespace moesplit {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// `spare` has room for the scores.
void TopPositions(float* scores, int count, int top_k, float* spare, int32_t* chosen) {
  std::replace_if(scores, scores + count, [](float score) { return score != score; }, kLowest);
  std::copy_n(scores, count, spare);
  std::nth_element(spare, spare + top_k - 1, spare + count, std::greater());
  const float least = spare[top_k - 1];
  auto ties = std::count(spare, spare + top_k, least);
  for (int position = 0; position < count; ++position) {
    if (scores[position] > least || (scores[position] == least && ties-- > 0)) *chosen++ = position;
  }
}

size_t SpareHalves(const IndexCall& call) {
  return call.cache ? call.cache->SpareHalves() : 2 * call.entries->padded_size() * kPageTokens;
}

// The nth 32 of a sequence's `count` keys, as [dim][32].
const Half* KeysOf(const Kernels& kernels, const IndexCall& call, const int32_t* pages, int nth,
                   int count, Half* spare) {
  if (call.cache) return call.cache->Widen(kernels, call.cache->Page(pages[nth], 0), spare);
  const int padded = call.entries->padded_size();
  for (int slot = 0; slot < kPageTokens; ++slot) {
    call.entries->CopyTo(pages, std::min(nth * kPageTokens + slot, count - 1), slot, spare);
  }
  kernels.transpose_page(spare, padded, spare + padded * kPageTokens);
  return spare + padded * kPageTokens;
}

}  // namespace

void Indexer::Run(Cpu& cpu, const Step& step, const IndexCall& call) {
  const Grouping& grouping = call.grouping;
  const size_t each = grouping.choosers;
  ForEachRow(cpu.pool, step.tokens(), call.top_k, [&](size_t row) {
    const int position = step.positions[row], candidates = grouping.Candidates(position);
    if (call.cache) {
      const float* key = call.keys + row * call.dim;
      const int page = step.PagesOf(step.sequence_of[row])[position / kPageTokens];
      call.cache->Store(cpu.kernels, page, 0, position % kPageTokens, key,
                        key + call.cache->head_dim());
    }
    for (size_t i = row * each; i < (row + 1) * each && candidates <= call.top_k; ++i) {
      std::iota(call.chosen + i * call.top_k, call.chosen + i * call.top_k + candidates, 0);
    }
  });

  const bool by_largest = call.cache && grouping.size > 1;
  const int heads = call.heads / grouping.choosers;
  ones_.resize(std::max<size_t>(ones_.size(), heads), 1);
  choosers_.clear();
  for (size_t i = 0; i < step.tokens() * each; ++i) {
    const int candidates = grouping.Candidates(step.positions[i / each]);
    if (candidates <= call.top_k) continue;
    const float* weights = call.weights ? call.weights + i * heads : ones_.data();
    choosers_.push_back(
        {{call.queries + i * heads * call.dim, weights, heads, call.dim, by_largest ? kLowest : 0},
         candidates,
         by_largest ? candidates * grouping.size : candidates,
         step.PagesOf(step.sequence_of[i / each]),
         call.chosen + i * call.top_k});
  }
  // A few at a time, which bounds the memory of the scores.
  const size_t most = std::max(16, 2 * cpu.pool.threads());
  for (size_t first = 0; first < choosers_.size(); first += most) {
    Choose(cpu, call,
           std::span(choosers_).subspan(first, std::min(most, choosers_.size() - first)));
  }
}

// A task is a few pages for a band: the choosers of one sequence, the longest of which comes last.
void Indexer::Choose(Cpu& cpu, const IndexCall& call, std::span<const Chooser> choosers) {
  const int count = static_cast<int>(choosers.size()), threads = cpu.pool.threads();
  const int pages = CeilDiv(std::ranges::max(choosers, {}, &Chooser::keys).keys, kPageTokens);
  const size_t stride = static_cast<size_t>(pages) * kPageTokens;
  band_starts_.clear();
  for (int i = 0; i < count; ++i) {
    if (i == 0 || choosers[i].pages != choosers[i - 1].pages) band_starts_.push_back(i);
  }
  const int bands = static_cast<int>(band_starts_.size());
  const int task_pages = std::clamp(pages * bands / (4 * threads), 1, 16);
  band_starts_.push_back(count);
  // Rounded up, or a growing sequence would take new memory for every page.
  float* scores = scores_.Fit(std::bit_ceil(stride * (count + threads)));
  Half* spares = spares_.Fit(SpareHalves(call) * threads);
  cpu.pool.Run(CeilDiv(pages, task_pages) * bands, [&](int task, int thread) {
    const int start = band_starts_[task % bands], end = band_starts_[task % bands + 1];
    const Chooser& longest = choosers[end - 1];
    const int first = task / bands * task_pages, last = (longest.keys - 1) / kPageTokens;
    for (int page = first; page <= std::min(last, first + task_pages - 1); ++page) {
      const Half* keys = KeysOf(cpu.kernels, call, longest.pages, page, longest.keys,
                                spares + SpareHalves(call) * thread);
      const void* next = keys;
      if (call.cache) next = call.cache->Page(longest.pages[std::min(page + 1, last)], 0);
      for (int i = start; i < end; ++i) {
        cpu.kernels.score_keys(choosers[i].query, keys, next,
                               scores + i * stride + page * kPageTokens);
      }
    }
  });
  cpu.pool.Run(count, [&](int task, int thread) {
    const Chooser& chooser = choosers[task];
    float* own = scores + task * stride;
    const int size = chooser.keys / chooser.candidates;
    for (int i = 0; size > 1 && i < chooser.candidates; ++i) {
      own[i] = *std::max_element(own + i * size, own + (i + 1) * size);
    }
    TopPositions(own, chooser.candidates, call.top_k, scores + (count + thread) * stride,
                 chooser.chosen);
  });
}

}  // namespace moesplit
