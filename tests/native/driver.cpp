// Runs the kernels without Python, for sanitizers, emulators and other compilers.
//
// Standard input and output are arrays, each behind its length in bytes as a uint64. The input is
// a list of commands with their arguments. test_builds.py writes it, and judges the output.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "runtime/experts.h"
#include "runtime/graph.h"
#include "runtime/logits.h"
#include "runtime/row_reader.h"

using namespace moesplit;

namespace {

template <class T>
std::vector<T> Read() {
  uint64_t bytes = 0;
  std::cin.read(reinterpret_cast<char*>(&bytes), sizeof(bytes));
  std::vector<T> values(bytes / sizeof(T));
  std::cin.read(reinterpret_cast<char*>(values.data()), bytes);
  return values;
}

template <class T>
void Write(const T* values, size_t count) {
  const uint64_t bytes = count * sizeof(T);
  std::cout.write(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
  std::cout.write(reinterpret_cast<const char*>(values), bytes);
}

std::string ReadText() {
  const auto text = Read<char>();
  return {text.begin(), text.end()};
}

Matrix ReadMatrix(Cpu& cpu) {
  const std::string type = ReadText();
  const auto shape = Read<int32_t>();
  const auto data = Read<std::byte>();
  const auto grid = Read<std::byte>();
  return {cpu, type, data, shape[0], shape[1], shape[2], grid};
}

StoredMatrix ReadStored(std::vector<int32_t>& shape, std::vector<std::byte>& grid) {
  const std::string type = ReadText();
  shape = Read<int32_t>();
  const auto data = Read<std::byte>();
  grid = Read<std::byte>();
  std::FILE* stream = std::tmpfile();
  std::fwrite(data.data(), 1, data.size(), stream);
  std::fflush(stream);
  const auto file = std::make_shared<File>(fileno(stream));
  std::fclose(stream);
  return {type, file, 0, static_cast<int64_t>(data.size() / shape[0]), grid, {}};
}

// One output for each of a list of token counts, which all start at the first token, while another
// thread loads and evicts the experts. Then the sum of two strips, on the compact wire.
void RunExperts(const std::shared_ptr<Cpu>& cpu) {
  std::vector<int32_t> shape;
  std::vector<std::byte> grids[3];
  std::array<StoredMatrix, 3> matrices;
  for (const Role role : {kGate, kUp, kDown}) matrices[role] = ReadStored(shape, grids[role]);
  for (StoredMatrix& matrix : matrices) matrix.bias = Read<float>();
  const auto activation =
      matrices[0].bias.empty() ? Activation::kSwiGlu : Activation::kClampedSwiGlu;
  const int width = shape[1];
  const auto layer =
      std::make_shared<ExpertLayer>(cpu, shape[0], width, shape[2], matrices, activation);
  Experts experts(cpu, {{0, layer}});
  const auto states = Read<float>();
  const auto ids = Read<std::byte>(), weights = Read<std::byte>();
  const size_t row_bytes = width * 4, total = states.size() / width;
  const int64_t top_k = ids.size() / 4 / total;
  std::vector<std::byte> hidden(total * row_bytes + 1);  // off alignment, as it may be on the wire
  std::memcpy(&hidden[1], states.data(), total * row_bytes);
  std::thread keeper([&] {
    layer->Load({0, 1});
    layer->Evict(0);
  });
  for (const size_t tokens : Read<int32_t>()) {
    std::vector<std::byte> out(tokens * row_bytes);
    experts.Run(
        {0, top_k, std::span(hidden).subspan(1, out.size()),
         std::span(ids).first(tokens * top_k * 4), std::span(weights).first(tokens * top_k * 4)},
        out);
    Write(out.data(), out.size());
  }
  keeper.join();

  std::vector<std::byte> packed(RowBytes(DType::kInt8Blocks, width)), part(row_bytes / 2),
      out(row_bytes);
  PackBlocks(states.data(), 1, width, packed.data());
  layer->Reset({1, 2});
  layer->Load({1});
  PartialSums sums;
  sums.Start(1, width);
  for (const int strip : {0, 1}) {
    experts.Run({0,
                 top_k,
                 packed,
                 std::span(ids).first(top_k * 4),
                 std::span(weights).first(top_k * 4),
                 DType::kInt8Blocks,
                 DType::kBf16,
                 {strip, 2}},
                part);
    sums.Add(std::vector{0}, part, DType::kBf16);
  }
  sums.Finish(out);
  Write(out.data(), out.size());
}

// The graph's other ops on one sequence. For each chunk, both attentions' outputs and the routing.
void RunLayer(const std::shared_ptr<Cpu>& cpu) {
  const auto sizes = Read<int32_t>();
  const int kv_heads = sizes[0], head_dim = sizes[1], window = sizes[2], top_k = sizes[3];
  const bool quantized = sizes[4];
  const std::vector<Matrix> matrices = {ReadMatrix(*cpu), ReadMatrix(*cpu), ReadMatrix(*cpu)};
  const Matrix scores = ReadMatrix(*cpu), stack = ReadMatrix(*cpu), share = ReadMatrix(*cpu);
  const auto sinks = Read<float>();
  const auto norm = Read<float>(), frequencies = Read<float>(), inputs = Read<float>();
  const auto chunks = Read<int32_t>();
  const int width = static_cast<int>(norm.size()), total = static_cast<int>(inputs.size()) / width;
  std::vector<int32_t> pages(CeilDiv(total, kPageTokens));
  std::iota(pages.rbegin(), pages.rend(), 0);

  const int most = *std::max_element(chunks.begin(), chunks.end());
  const auto graph = std::make_shared<Graph>(cpu, most, 1, pages.size());
  const Tensor x = graph->Empty(width, false), h = graph->RmsNorm(x, norm, 1e-6f);
  const std::vector<Tensor> qkv = graph->Project(h, matrices);
  const Tensor angles = graph->RopeAngles(frequencies, 1.1f);
  const Tensor queries = graph->Rope(qkv[0], angles, head_dim, false);
  const Tensor heads =
      graph->Attend(queries, graph->Rope(qkv[1], angles, head_dim, true), qkv[2],
                    KvCache(pages.size(), kv_heads, head_dim, 0, quantized), 0.2f, window, sinks);
  const Tensor latents =
      graph->Gate(graph->Activate(Activation::kGeGlu, graph->AddBias(graph->Center(h), norm),
                                  graph->SoftCap(graph->Scale(x, 2), 3)),
                  graph->Project(h, {share})[0]);
  const Tensor mixed =
      graph->AttendLatents(graph->ProjectHeads(queries, stack), queries, latents, qkv[2],
                           KvCache(pages.size(), 1, width, qkv[2].width, quantized), 0.1f);
  const Tensor logits =
      graph->Project(graph->SelectOutputs(graph->AddScaled(x, h, 0.5f)), {scores})[0];
  const auto [ids, weights] = graph->Route(logits, {scores.rows(), top_k, true, {}, 4, 2, true, 1});
  Graph::OpList segment = graph->Cut();

  int start = 0;
  for (const int32_t count : chunks) {
    std::vector<int32_t> positions(count);
    std::iota(positions.begin(), positions.end(), start);
    graph->step().Load(positions, std::vector{0, count}, pages, std::vector{count - 1});
    std::copy_n(inputs.data() + start * width, count * width, x.data());
    segment.Launch();
    Write(heads.data(), count * heads.width);
    Write(mixed.data(), count * mixed.width);
    Write(weights.data(), top_k);
    start += count;
  }
}

// Gated DeltaNet and sparse attention on one sequence. For each chunk, the outputs of both.
void RunSequence(const std::shared_ptr<Cpu>& cpu) {
  const auto sizes = Read<int32_t>(), widths = Read<int32_t>(), chunks = Read<int32_t>();
  const auto taps = Read<float>(), scales = Read<float>(), biases = Read<float>();
  const int most = *std::max_element(chunks.begin(), chunks.end());
  std::vector<int32_t> pages(CeilDiv(std::reduce(chunks.begin(), chunks.end()), kPageTokens));
  std::iota(pages.rbegin(), pages.rend(), 0);
  const auto graph = std::make_shared<Graph>(cpu, most, 1, pages.size(), 2);
  std::vector<Tensor> x;
  std::vector<std::vector<float>> inputs;
  for (const int width : widths)
    x.push_back(graph->Empty(width, false)), inputs.push_back(Read<float>());

  const DeltaLayer layer(2, sizes[0], sizes[1], sizes[2], true, taps, scales, biases);
  const Tensor recalled = graph->GatedDelta(x[0], x[1], x[2], x[3], x[4], layer);
  const KvCache keys(pages.size(), 1, widths[6] / 2, widths[6] / 2, sizes[4]);
  const KvCache latents(pages.size(), 1, widths[10], widths[11], sizes[4], true);
  const Tensor mixed = graph->AttendLatents(x[8], x[9], x[10], x[11], latents, 0.2f,
                                            graph->ChooseKeys(x[5], x[6], x[7], keys, sizes[3]));
  Graph::OpList segment = graph->Cut();

  int start = 0, state = 0;
  for (const int32_t count : chunks) {
    std::vector<int32_t> positions(count), reads(count, state), writes(count, -1);
    std::iota(positions.begin(), positions.end(), start);
    writes.back() = state ^= 1;
    graph->step().Load(positions, std::vector{0, count}, pages, {}, reads, writes);
    for (size_t i = 0; i < x.size(); ++i) {
      std::copy_n(inputs[i].data() + start * widths[i], count * widths[i], x[i].data());
    }
    segment.Launch();
    Write(recalled.data(), count * recalled.width);
    Write(mixed.data(), count * mixed.width);
    start += count;
  }
}

void RunRows(const Cpu& cpu) {
  const std::string type = ReadText();
  const auto shape = Read<int32_t>();
  const auto data = Read<std::byte>(), grid = Read<std::byte>();
  const auto ids = Read<int32_t>();
  std::FILE* file = std::tmpfile();
  std::fwrite(data.data(), 1, data.size(), file);
  std::fflush(file);
  std::vector<std::byte> out(ids.size() * shape[2] * sizeof(float));
  RowReader(cpu.kernels, type, fileno(file), 0, shape[1], shape[2], grid).Read(ids, 1, out);
  std::fclose(file);
  Write(out.data(), out.size());
}

// The likeliest tokens, and then one drawn at each of some fractions of the distribution.
void RunLogits(const Cpu& cpu) {
  const auto row = Read<float>();
  const auto allowed = Read<std::byte>();
  Logits logits(cpu.kernels);
  logits.Load(row);
  std::vector<int32_t> ids = logits.Likeliest(5);
  for (const float uniform : Read<float>()) {
    logits.Load(row);
    logits.Adjust(std::vector{3}, std::vector{2.0f}, std::vector{6.0f});
    logits.Restrict(allowed);
    ids.push_back(logits.Draw({1.5f, 900, 0.9f, 0.001f}, uniform, 0.5));
  }
  Write(ids.data(), ids.size());
}

// Many small jobs, with pauses in which the workers fall asleep. Counts how often each task ran.
void RunPool(Pool& pool) {
  const int jobs = Read<int32_t>()[0];
  std::vector<int32_t> runs(64), busy(pool.threads());
  for (int job = 0; job < jobs; ++job) {
    if (job % 1000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    pool.Run(job % 65, [&](int task, int thread) { ++runs[task], ++busy[thread]; });
  }
  Write(runs.data(), runs.size());
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    for (const std::string& isa : AvailableIsas()) std::cout << isa << "\n";
    return 0;
  }
  const auto cpu =
      std::make_shared<Cpu>(arguments[1], std::stoi(arguments[2]), std::vector<std::vector<int>>());
  for (std::string command; !(command = ReadText()).empty();) {
    if (command == "experts") RunExperts(cpu);
    if (command == "layer") RunLayer(cpu);
    if (command == "sequence") RunSequence(cpu);
    if (command == "rows") RunRows(*cpu);
    if (command == "logits") RunLogits(*cpu);
    if (command == "pool") RunPool(cpu->pool);
  }
}
