// The Python module moesplit._kernels. Its types are in moesplit/_kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/ceilings.h"
#include "runtime/cpu.h"
#include "runtime/experts.h"
#include "runtime/format.h"
#include "runtime/graph.h"
#include "runtime/matrix.h"
#include "runtime/protobuf.h"
#include "runtime/row_reader.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace moesplit {
namespace {

using Ints = nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
// [count][rows][bytes in a row]. Only its matrices may lie apart.
using Stack = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::span<const int32_t> SpanOf(const Ints& array) { return {array.data(), array.size()}; }

std::vector<float> CopyOf(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

// The bytes of any contiguous Python buffer. Far cheaper than nb::ndarray, which matters per layer.
class Buffer {
 public:
  explicit Buffer(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_;
};

nb::dict ProtobufFields(nb::handle message) {
  nb::dict fields;
  ForEachField(
      Buffer(message).bytes(),
      [&](uint64_t key, uint64_t value) { fields[nb::int_(key)] = static_cast<uint32_t>(value); },
      [&](uint64_t key, size_t first, size_t end) {
        PyObject* slice = PySequence_GetSlice(message.ptr(), first, end);
        if (slice == nullptr) throw nb::python_error();
        fields[nb::int_(key)] = nb::steal(slice);
      });
  return fields;
}

void BindWeights(nb::module_& module) {
  nb::class_<Cpu>(module, "Cpu")
      .def(nb::init<const std::string&, int, const std::vector<std::vector<int>>&>(), "isa"_a,
           "threads"_a, "cores"_a)
      .def("measure_reads", MeasureReads, WithoutGil())
      .def("measure_dots", MeasureDots, WithoutGil());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Cpu& cpu, const std::string& type, const Stack& data, int columns,
             nb::handle grid) {
            const int64_t count = data.shape(0), rows = data.shape(1), row_bytes = data.shape(2);
            const int64_t gap = count > 1 ? data.stride(0) - rows * row_bytes : 0;
            Require(data.stride(2) == 1 && (rows == 1 || data.stride(1) == row_bytes) && gap >= 0,
                    "a matrix must be contiguous");
            const auto* bytes = reinterpret_cast<const std::byte*>(data.data());
            const Buffer table(grid);
            nb::gil_scoped_release unlocked;
            new (self) Matrix(cpu, type, std::span(bytes, data.size() + gap * (count - 1)), count,
                              rows, columns, table.bytes(), gap);
          },
          "cpu"_a, "type"_a, "data"_a.noconvert(), "columns"_a, "grid"_a)
      .def_prop_ro("nbytes", &Matrix::bytes);

  nb::class_<RowReader>(module, "RowReader")
      .def("__init__",
           [](RowReader* self, const std::string& isa, const std::string& type, int file,
              int64_t offset, int rows, int columns, nb::handle grid) {
             new (self) RowReader(FindKernels(isa), type, file, offset, rows, columns,
                                  Buffer(grid).bytes());
           })
      .def("read", [](const RowReader& self, const Ints& ids, float scale, nb::handle out) {
        self.Read(SpanOf(ids), scale, Buffer(out, PyBUF_WRITABLE).bytes());
      });
}

void BindExperts(nb::module_& module) {
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::shared_ptr<Cpu>>(), "cpu"_a)
      .def("add_layer",
           [](Experts& self, int index, const Matrix& gate, const Matrix& up, const Matrix& down,
              bool clamped, const std::vector<Floats>& biases) {
             Require(biases.empty() || biases.size() == 3, "give three biases, or none");
             const auto bias = [&](int i) {
               return biases.empty() ? std::vector<float>() : CopyOf(biases[i]);
             };
             self.AddLayer(
                 index, {gate, up, down, clamped ? Activation::kClampedSwiGlu : Activation::kSwiGlu,
                         bias(0), bias(1), bias(2)});
           })
      .def("run", [](Experts& self, int64_t layer, int64_t top_k, nb::handle hidden, nb::handle ids,
                     nb::handle weights, bool wide, nb::handle out) {
        const Buffer h(hidden), i(ids), w(weights), o(out, PyBUF_WRITABLE);
        nb::gil_scoped_release unlocked;
        return self.Run({layer, top_k, h.bytes(), i.bytes(), w.bytes()}, wide, o.bytes());
      });
}

void BindGraph(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_ro("width", &Tensor::width)
      .def_ro("per_output", &Tensor::per_output);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<int, int, int, int>(), "pages"_a, "kv_heads"_a, "head_dim"_a, "rotary_dim"_a);
  nb::class_<Router>(module, "Router")
      .def(nb::init<int, int, bool, std::vector<float>, int, int, bool, float>(), "experts"_a,
           "top_k"_a, "sigmoid"_a, "bias"_a, "groups"_a, "groups_used"_a, "renormalize"_a,
           "scale"_a);
  nb::class_<Graph::Segment>(module, "Segment")
      .def("run", &Graph::Segment::Run, WithoutGil())
      .def_prop_ro("empty", &Graph::Segment::empty);

  nb::class_<Graph>(module, "Graph")
      .def(nb::new_([](std::shared_ptr<Cpu> cpu, int max_tokens, int max_outputs, int pages) {
             return std::make_shared<Graph>(std::move(cpu), max_tokens, max_outputs, pages);
           }),
           "cpu"_a, "max_tokens"_a, "max_outputs"_a, "pages"_a)
      .def("load",
           [](Graph& self, const Ints& positions, const Ints& seq_starts, const Ints& page_table,
              const Ints& output_rows) {
             self.step().Load(SpanOf(positions), SpanOf(seq_starts), SpanOf(page_table),
                              SpanOf(output_rows));
           })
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
      .def("swiglu", &Graph::SwiGlu)
      .def("gate", &Graph::Gate)
      .def("add_scaled", &Graph::AddScaled)
      .def("select_outputs", &Graph::SelectOutputs)
      .def("rope_angles", &Graph::RopeAngles)
      .def("rope", &Graph::Rope)
      .def("attend", &Graph::Attend)
      .def("attend_latents", &Graph::AttendLatents)
      .def("route", &Graph::Route);
}

}  // namespace
}  // namespace moesplit

NB_MODULE(_kernels, module) {
  using namespace moesplit;
  nb::set_leak_warnings(false);  // a service exits with its daemon threads still holding objects
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_TOP_K") = Experts::kMaxTopK;
  module.def("available_isas", AvailableIsas);
  module.def("tensor_types", TensorTypes);
  module.def("protobuf_fields", ProtobufFields);
  BindWeights(module);
  BindExperts(module);
  BindGraph(module);
}
