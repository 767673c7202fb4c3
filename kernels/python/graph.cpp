// The native backend's graph, and what it keeps of each sequence.
#include "runtime/graph.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/arrays.h"

using namespace nanobind::literals;

namespace moesplit {
namespace {

nb::ndarray<nb::numpy, uint8_t> Blocks(void* memory, size_t count, size_t bytes) {
  return {memory, {count, bytes}};
}

}  // namespace

void BindGraph(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_ro("width", &Tensor::width)
      .def_ro("per_output", &Tensor::per_output)
      .def_ro("is_integer", &Tensor::is_integer);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<int, int, int, int, bool, bool, bool>(), "pages"_a, "kv_heads"_a, "head_dim"_a,
           "rotary_dim"_a, "quantized"_a, "sparse"_a = false, "latent"_a = false)
      .def(
          "blocks",
          [](const KvCache& self) {
            return Blocks(self.Page(0, 0), self.pages(), self.BlockBytes());
          },
          nb::rv_policy::reference_internal);
  nb::class_<DeltaLayer>(module, "DeltaLayer")
      .def(nb::init<int, int, int, int, bool, std::vector<float>, std::vector<float>,
                    std::vector<float>, float, std::vector<float>, std::vector<float>>(),
           "states"_a, "key_heads"_a, "key_dim"_a, "value_dim"_a, "tiled"_a, "taps"_a,
           "decay_scales"_a, "decay_biases"_a, "decay_bound"_a, "tap_biases"_a, "skips"_a)
      .def(
          "blocks",
          [](const DeltaLayer& self) {
            return Blocks(self.State(0), self.states, self.StateFloats() * sizeof(float));
          },
          nb::rv_policy::reference_internal);
  nb::class_<Router>(module, "Router")
      .def(nb::init<int, int, bool, std::vector<float>, int, int, bool, float, std::vector<float>,
                    bool>(),
           "experts"_a, "top_k"_a, "sigmoid"_a, "bias"_a, "groups"_a, "groups_used"_a,
           "renormalize"_a, "scale"_a, "expert_scales"_a, "root_softplus"_a);
  nb::class_<History>(module, "History")
      .def(nb::init<int, int, int>())
      .def(
          "blocks",
          [](const History& self) {
            return Blocks(self.State(0), self.states, self.StateFloats() * sizeof(float));
          },
          nb::rv_policy::reference_internal);
  nb::class_<Entries>(module, "Entries")
      .def(nb::init<int, int, int>())
      .def(
          "blocks",
          [](const Entries& self) { return Blocks(self.data(), self.pages(), self.BlockBytes()); },
          nb::rv_policy::reference_internal);
  nb::class_<Grouping>(module, "Grouping").def(nb::init<int, bool, int>());
  nb::enum_<Function>(module, "Function")
      .value("SIGMOID", Function::kSigmoid)
      .value("SILU", Function::kSilu)
      .value("SIGNED_ROOT", Function::kSignedRoot)
      .value("SOFTMAX", Function::kSoftmax);
  nb::class_<Graph::OpList, Segment>(module, "OpList").def_prop_ro("empty", &Graph::OpList::empty);

  nb::class_<Graph>(module, "Graph")
      .def(nb::new_([](std::shared_ptr<Cpu> cpu, int max_tokens, int max_outputs, int pages,
                       int states, int window_pages) {
             return std::make_shared<Graph>(std::move(cpu), max_tokens, max_outputs, pages, states,
                                            window_pages);
           }),
           "cpu"_a, "max_tokens"_a, "max_outputs"_a, "pages"_a, "states"_a = 0,
           "window_pages"_a = 0)
      .def(
          "load",
          [](Graph& self, const Ints& positions, const Ints& seq_starts, const Ints& page_table,
             const Ints& output_rows, const Ints& state_reads, const Ints& state_writes,
             const std::optional<Ints>& window_table) {
            self.step().Load(SpanOf(positions), SpanOf(seq_starts), SpanOf(page_table),
                             SpanOf(output_rows), SpanOf(state_reads), SpanOf(state_writes),
                             window_table ? SpanOf(*window_table) : std::span<const int32_t>());
          },
          "positions"_a, "seq_starts"_a, "page_table"_a, "output_rows"_a, "state_reads"_a,
          "state_writes"_a, "window_table"_a = nb::none())
      .def("set_horizons",
           [](Graph& self, const Ints& horizons) { self.step().SetHorizons(SpanOf(horizons)); })
      .def(
          "view",
          [](Graph& self, const Tensor& x) {
            const size_t rows = self.Capacity(x), width = x.width;
            return nb::ndarray<nb::numpy, float>(x.data(), {rows, width});
          },
          nb::rv_policy::reference_internal)
      .def("cut", &Graph::Cut)
      .def("empty", &Graph::Empty)
      .def("rms_norm", &Graph::RmsNorm)
      .def("project", &Graph::Project)
      .def("project_heads", &Graph::ProjectHeads)
      .def("add_bias", &Graph::AddBias)
      .def("center", &Graph::Center)
      .def("scale", &Graph::Scale)
      .def("soft_cap", &Graph::SoftCap)
      .def("activate", &Graph::Activate)
      .def("gate", &Graph::Gate)
      .def("add_scaled", &Graph::AddScaled)
      .def("select_outputs", &Graph::SelectOutputs)
      .def("rope_angles", &Graph::RopeAngles)
      .def("rope", &Graph::Rope)
      .def("attend", &Graph::Attend)
      .def("attend_latents", &Graph::AttendLatents)
      .def("attend_compressed", &Graph::AttendCompressed)
      .def("choose_entries", &Graph::ChooseEntries)
      .def("choose_blocks", &Graph::ChooseBlocks)
      .def("choose_keys", &Graph::ChooseKeys)
      .def("gated_delta", &Graph::GatedDelta)
      .def("route", &Graph::Route)
      .def("columns", &Graph::Columns)
      .def("join", &Graph::Join)
      .def("weigh", &Graph::Weigh)
      .def("apply", &Graph::Apply)
      .def("dots", &Graph::Dots)
      .def("mix", &Graph::Mix)
      .def("sinkhorn", &Graph::Sinkhorn)
      .def("remember", &Graph::Remember)
      .def("convolve", &Graph::Convolve)
      .def("store_keys", &Graph::StoreKeys)
      .def("previous_rows", &Graph::PreviousRows)
      .def("previous_entries", &Graph::PreviousEntries)
      .def("pool", &Graph::PoolGroups)
      .def("store_entries", &Graph::StoreEntries);
}

}  // namespace moesplit
