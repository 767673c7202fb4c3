// The Python module moesplit._kernels. Its types are in moesplit/_kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/arrays.h"
#include "python/support.h"
#include "runtime/cpu.h"
#include "runtime/experts.h"
#include "runtime/format.h"
#include "runtime/logits.h"
#include "runtime/matrix.h"
#include "runtime/roofline.h"
#include "runtime/row_reader.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace moesplit {
namespace {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

void RequireAligned(const Buffer& panels) {
  Require(reinterpret_cast<uintptr_t>(panels.bytes().data()) % alignof(Line) == 0,
          "the panels are not aligned");
}

// From whole rows as the file has them to panels, the last of which is padded with zeros.
void Repack(const std::string& type, nb::handle data, int columns, nb::handle out) {
  const Buffer from(data), to(out, PyBUF_WRITABLE);
  const Format& format = Format::Of(type, columns);
  const size_t row_bytes = format.FileBytes(columns), panel_bytes = format.PanelBytes(columns);
  const size_t rows = from.bytes().size() / row_bytes;
  const size_t out_bytes = (rows + kPanelRows - 1) / kPanelRows * panel_bytes;
  Require(from.bytes().size() % row_bytes == 0, "the data is not whole rows of ", row_bytes,
          " bytes");
  Require(to.bytes().size() == out_bytes, "the panels take ", out_bytes, " bytes, not ",
          to.bytes().size());
  RequireAligned(to);

  const Unlocked unlocked;
  std::ranges::fill(to.bytes(), std::byte{0});
  for (size_t row = 0; row < rows; ++row) {
    format.repack(&from.bytes()[row * row_bytes], columns, static_cast<int>(row % kPanelRows),
                  &to.bytes()[row / kPanelRows * panel_bytes]);
  }
}

void BindWeights(nb::module_& module) {
  module.def("repack", Repack);

  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int, const std::vector<std::vector<int>>&>(), "isa"_a,
           "threads"_a, "cores"_a)
      .def("measure_reads", MeasureReads, WithoutGil())
      .def("measure_dots", MeasureDots, WithoutGil());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Cpu& cpu, const std::string& type, nb::handle data, int count, int rows,
             int columns, nb::handle grid) {
            const Buffer buffer(data), table(grid);
            const Unlocked unlocked;
            new (self) Matrix(cpu, type, buffer.bytes(), count, rows, columns, table.bytes());
          },
          "cpu"_a, "type"_a, "data"_a, "count"_a, "rows"_a, "columns"_a, "grid"_a)
      .def_prop_ro("nbytes", &Matrix::bytes);

  nb::class_<RowReader>(module, "RowReader")
      .def("__init__",
           [](RowReader* self, const std::string& isa, const std::string& type, int file,
              int64_t offset, int rows, int columns, nb::handle grid) {
             new (self) RowReader(FindKernels(isa), type, file, offset, rows, columns,
                                  Buffer(grid).bytes());
           })
      .def("announce",
           [](const RowReader& self, const Ints& ids) {
             const Unlocked unlocked;
             self.Announce(SpanOf(ids));
           })
      .def("read", [](const RowReader& self, const Ints& ids, float scale, nb::handle out) {
        const Buffer rows(out, PyBUF_WRITABLE);
        const Unlocked unlocked;  // the file may be on a slow mount
        self.Read(SpanOf(ids), scale, rows.bytes());
      });
}

// A type, a file, an offset, a stride, a grid, a bias and scales, as in StoredMatrix.
using Stored = std::tuple<std::string, std::optional<std::shared_ptr<File>>, int64_t, int64_t,
                          nb::bytes, Floats, Floats>;

StoredMatrix Unpack(const Stored& stored) {
  const auto& [type, file, offset, stride, grid, bias, scales] = stored;
  return {type,
          file.value_or(nullptr),
          offset,
          stride,
          {static_cast<const std::byte*>(grid.data()), grid.size()},
          {bias.data(), bias.data() + bias.size()},
          {scales.data(), scales.data() + scales.size()}};
}

// `open` returns descriptors, which are closed here.
void OpenWith(ExpertLayer& layer, nb::callable open) {
  layer.OpenWith([open](const std::vector<int>& experts, bool is_awaited) {
    const std::vector<int> descriptors = InPython([&] {
      try {
        return nb::cast<std::vector<int>>(open(experts, is_awaited));
      } catch (const nb::python_error& error) {
        throw Unreadable(nb::str(error.value()).c_str());
      }
    });
    ExpertLayer::Files files;
    for (const int descriptor : descriptors) files.push_back(File::Adopt(descriptor));
    return files;
  });
}

void BindExperts(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("SWIGLU", Activation::kSwiGlu)
      .value("GEGLU", Activation::kGeGlu)
      .value("GLU", Activation::kGlu)
      .value("CLAMPED_SWIGLU", Activation::kClampedSwiGlu)
      .value("LIMITED_SWIGLU", Activation::kLimitedSwiGlu)
      .value("SITU", Activation::kSitu)
      .value("SQUARED_RELU", Activation::kSquaredRelu);
  nb::class_<Gating>(module, "Gating").def(nb::init<Activation, float, float>());
  nb::class_<File>(module, "File").def(nb::init<int>());
  nb::class_<ExpertLayer>(module, "ExpertLayer")
      .def("__init__",
           [](ExpertLayer* self, std::shared_ptr<Cpu> cpu, int experts, int hidden, int width,
              const Stored& gate, const Stored& up, const Stored& down, Gating gating) {
             new (self) ExpertLayer(std::move(cpu), experts, hidden, width,
                                    {Unpack(gate), Unpack(up), Unpack(down)}, gating);
           })
      .def("nbytes", [](const ExpertLayer& self, int expert, int strip,
                        int strips) { return self.Bytes(expert, {strip, strips}); })
      .def(
          "reset", [](ExpertLayer& self, int strip, int strips) { self.Reset({strip, strips}); },
          WithoutGil())
      .def("open_with", OpenWith)
      .def("load", &ExpertLayer::Load, WithoutGil())
      .def("evict", &ExpertLayer::Evict, WithoutGil())
      .def("matches_file", &ExpertLayer::MatchesFile, WithoutGil())
      .def("share", &ExpertLayer::Share, WithoutGil())
      .def_prop_ro("shared_bytes", &ExpertLayer::SharedBytes)
      .def("read", [](const ExpertLayer& self, const std::vector<int>& experts, int threads,
                      nb::handle out) {
        const Buffer to(out, PyBUF_WRITABLE);
        RequireAligned(to);
        const Unlocked unlocked;
        self.Read(experts, threads, to.bytes());
      });

  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::shared_ptr<Cpu>, const std::map<int64_t, std::shared_ptr<ExpertLayer>>&>())
      .def("run",
           [](Experts& self, nb::handle out, int64_t layer, int64_t top_k, nb::handle ids,
              nb::handle weights, nb::handle hidden, int dtype, int sum_dtype, int strip,
              int strips) {
             const Buffer h(hidden), i(ids), w(weights), o(out, PyBUF_WRITABLE);
             const Unlocked unlocked;
             return self.Run({layer,
                              top_k,
                              h.bytes(),
                              i.bytes(),
                              w.bytes(),
                              DType{dtype},
                              DType{sum_dtype},
                              {strip, strips}},
                             o.bytes());
           })
      .def("distrust_files", [](Experts& self, bool changed) { self.files_changed = changed; })
      .def("token_counts", &Experts::TokenCounts)
      .def_prop_ro("running", [](const Experts& self) { return self.counters().running.load(); })
      .def_prop_ro("exchanges",
                   [](const Experts& self) { return self.counters().exchanges.load(); })
      .def_prop_ro("busy_ns", [](const Experts& self) { return self.counters().busy_ns.load(); })
      .def_prop_ro("experts_from_file",
                   [](const Experts& self) { return self.counters().experts_from_file.load(); });
}

void BindWire(nb::module_& module) {
  module.def("row_bytes", [](int type, int width) { return RowBytes(DType{type}, width); });
  module.def("pack_blocks", [](nb::handle values, int width, nb::handle out) {
    const Buffer from(values), to(out, PyBUF_WRITABLE);
    Require(width > 0, "rows cannot be ", width, " wide");
    const size_t rows = from.bytes().size() / RowBytes(DType::kF32, width);
    Require(to.bytes().size() == rows * RowBytes(DType::kInt8Blocks, width),
            "the output has the wrong size");
    PackBlocks(reinterpret_cast<const float*>(from.bytes().data()), rows, width, to.bytes().data());
  });
}

void BindLogits(nb::module_& module) {
  nb::class_<Logits>(module, "Logits")
      .def("__init__",
           [](Logits* self, const std::string& isa) { new (self) Logits(FindKernels(isa)); })
      .def("load", [](Logits& self, nb::handle row) { self.Load(Buffer(row).as<float>()); })
      .def("adjust",
           [](Logits& self, nb::handle ids, nb::handle divisors, nb::handle shifts) {
             self.Adjust(Buffer(ids).as<int32_t>(), Buffer(divisors).as<float>(),
                         Buffer(shifts).as<float>());
           })
      .def("restrict",
           [](Logits& self, nb::handle allowed) { self.Restrict(Buffer(allowed).bytes()); })
      .def("draw",
           [](Logits& self, float temperature, int64_t top_k, float top_p, float min_p,
              double uniform, double spare) {
             return self.Draw({temperature, top_k, top_p, min_p}, uniform, spare);
           })
      .def("log_total", &Logits::LogTotal)
      .def("likeliest", &Logits::Likeliest);
}

}  // namespace
}  // namespace moesplit

NB_MODULE(_kernels, module) {
  using namespace moesplit;
  nb::set_leak_warnings(false);  // a service exits with its daemon threads still holding objects
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_TOP_K") = Experts::kMaxTopK;
  module.attr("MAX_TOKENS") = Experts::kMaxTokens;
  module.attr("MAX_STRIPS") = Strip::kMaxCount;
  module.def("bind_memory", BindMemory);
  module.def("panel_bytes", [](const std::string& type, int columns) {
    return Format::Of(type, columns).PanelBytes(columns);
  });
  module.def("available_isas", AvailableIsas);
  module.def("tensor_types", TensorTypes);
  BindLoop(module);
  BindWeights(module);
  BindExperts(module);
  BindWire(module);
  BindLogits(module);
  BindGraph(module);
  BindNet(module);
  BindFleet(module);
}
