// Bindings for the step's loop.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>

#include "loop/cuda.h"
#include "loop/miss_filter.h"
#include "loop/program.h"
#include "python/arrays.h"
#include "python/support.h"
#include "runtime/clock.h"

namespace moesplit {
namespace {

using namespace nb::literals;

// For a device whose graphs only Python can replay.
class PySegment : public Segment {
 public:
  PySegment(nb::callable launch, nb::callable wait) : launch_(launch), wait_(wait) {}

  void Launch() override {
    InPython([&] { launch_(); });
  }
  void Wait() override {
    InPython([&] { wait_(); });
  }

 private:
  nb::callable launch_, wait_;
};

template <class T>
nb::object ArrayAt(const T* data, size_t rows, size_t columns) {
  const nb::ndarray<nb::numpy, T> array(const_cast<T*>(data), {rows, columns});
  return nb::cast(array, nb::rv_policy::reference);
}

// For experts that are computed in Python. The arrays that it passes are the step's own buffers.
class PyExchanger : public Exchanger {
 public:
  explicit PyExchanger(nb::handle exchanger) : exchanger_(exchanger) {}

  // What was given, if that is native.
  Exchanger& Fastest() {
    return nb::isinstance<Exchanger>(exchanger_) ? nb::cast<Exchanger&>(exchanger_) : *this;
  }

  std::unique_ptr<Pending> Send(const RoutedTokens& routed) override {
    InPython([&] {
      pending_ =
          exchanger_.attr("send")(routed.layer, ArrayAt(routed.hidden, routed.tokens, routed.width),
                                  ArrayAt(routed.ids, routed.tokens, routed.top_k),
                                  ArrayAt(routed.weights, routed.tokens, routed.top_k));
    });
    return std::make_unique<Receiver>(pending_, routed);
  }

 private:
  struct Receiver : Pending {
    Receiver(nb::handle handle, const RoutedTokens& sent) : pending(handle), routed(sent) {}

    void Receive(float* sums) override {
      InPython([&] { pending.attr("receive")(ArrayAt(sums, routed.tokens, routed.width)); });
    }

    nb::handle pending;
    RoutedTokens routed;
  };

  nb::handle exchanger_;
  nb::object pending_;  // kept here, since a Receiver is destroyed without the GIL
};

class PyObserver : public StepObserver {
 public:
  PyObserver(Interrupt& interrupt, nb::handle on_interrupt)
      : interrupt_(interrupt), on_interrupt_(on_interrupt), signals_due_ns_(NowNs() + kSignalsNs) {}

  void AfterLayer() override {
    if (NowNs() > signals_due_ns_) {
      HandleSignals();
      signals_due_ns_ = NowNs() + kSignalsNs;
    }
    if (interrupt_.requested && interrupt_.requested.exchange(false)) {
      InPython([&] { on_interrupt_(); });
    }
  }

 private:
  // A long prompt's step takes seconds, and Python's signal handlers would wait for its end.
  static constexpr int64_t kSignalsNs = 200'000'000;

  Interrupt& interrupt_;
  nb::handle on_interrupt_;
  int64_t signals_due_ns_;
};

// It keeps alive the arrays that the actions point into.
struct PyProgram {
  StepProgram program;
  nb::list arrays;
  std::optional<RoutedTokens> last_send;
};

void Run(const PyProgram& self, nb::handle exchanger, int tokens, int outputs, Interrupt& interrupt,
         nb::handle on_interrupt) {
  PyExchanger in_python(exchanger);
  Exchanger& chosen = in_python.Fastest();
  PyObserver observer(interrupt, on_interrupt);
  const Unlocked unlocked;
  self.program.Run(chosen, tokens, outputs, observer);
}

// A program, its exchanger, and its counts of tokens and outputs.
using PyLane = std::tuple<const PyProgram*, nb::handle, int, int>;

void RunBoth(PyLane first, PyLane second, Interrupt& interrupt, nb::handle on_interrupt) {
  PyExchanger first_exchanger(std::get<1>(first)), second_exchanger(std::get<1>(second));
  const auto lane_of = [](const PyLane& lane, PyExchanger& exchanger) {
    const auto& [program, given, tokens, outputs] = lane;
    return StepProgram::Lane(program->program, exchanger.Fastest(), tokens, outputs);
  };
  StepProgram::Lane first_lane = lane_of(first, first_exchanger);
  StepProgram::Lane second_lane = lane_of(second, second_exchanger);
  PyObserver observer(interrupt, on_interrupt);
  const Unlocked unlocked;
  RunInTurns(std::move(first_lane), std::move(second_lane), observer);
}

// It keeps alive its arrays and the step's nodes.
struct PyMissFilter : MissFilter {
  PyMissFilter(std::vector<int> layers, Rows<const int32_t> slots, Rows<int32_t> uses)
      : MissFilter(std::move(layers), slots.shape(1), {slots.data(), slots.size()},
                   {uses.data(), uses.size()}),
        arrays(nb::make_tuple(slots, uses)) {}

  nb::object arrays, nodes;
  std::unique_ptr<PyExchanger> in_python;
};

void BindMissFilter(nb::module_& module) {
  nb::class_<PyMissFilter, Exchanger>(module, "MissFilter")
      .def(nb::init<std::vector<int>, Rows<const int32_t>, Rows<int32_t>>(), "layers"_a,
           "slots"_a.noconvert(), "uses"_a.noconvert())
      .def_prop_ro("hits", [](const PyMissFilter& self) { return self.hits.load(); })
      .def_prop_ro("misses", [](const PyMissFilter& self) { return self.misses.load(); })
      .def("start_step",
           [](PyMissFilter& self, nb::object nodes, nb::handle output_rows) {
             self.nodes = nodes;
             self.in_python = std::make_unique<PyExchanger>(nodes);
             self.StartStep(self.in_python->Fastest(), Buffer(output_rows).as<int32_t>());
           })
      .def(
          "count",
          [](PyMissFilter& self, int layer, Rows<const int32_t> ids) {
            Require(ids.size() > 0, "there is no choice to count");
            self.Count(layer, {ids.data(), ids.size()}, ids.shape(1));
          },
          "layer"_a, "ids"_a.noconvert())
      .def("send", SendFromPython<PyMissFilter>, "layer"_a, "hidden"_a.noconvert(),
           "ids"_a.noconvert(), "weights"_a.noconvert());
}

}  // namespace

void BindLoop(nb::module_& module) {
  nb::class_<Exchanger>(module, "Exchanger");
  BindMissFilter(module);
  nb::class_<Segment>(module, "Segment")
      .def("__call__", &Segment::Launch, WithoutGil())
      .def("wait", &Segment::Wait, WithoutGil());
  nb::class_<PySegment, Segment>(module, "PythonSegment")
      .def(nb::init<nb::callable, nb::callable>());
  nb::class_<CudaStream>(module, "CudaStream").def(nb::init<const std::string&, uintptr_t>());
  nb::class_<CudaSegment, Segment>(module, "CudaSegment")
      .def(nb::init<std::shared_ptr<CudaStream>, uintptr_t>());

  nb::class_<Interrupt>(module, "Interrupt").def(nb::init<>()).def("request", [](Interrupt& self) {
    self.requested = true;
  });

  nb::class_<PyProgram>(module, "StepProgram")
      .def(nb::init<>())
      .def("add_segment",
           [](PyProgram& self, std::shared_ptr<Segment> segment) {
             self.program.AddSegment(std::move(segment));
           })
      .def(
          "add_send",
          [](PyProgram& self, int layer, Rows<const float> hidden, Rows<const int32_t> ids,
             Rows<const float> weights, bool outputs_only) {
            self.last_send = RoutedFrom(layer, hidden, ids, weights);
            self.arrays.append(nb::make_tuple(hidden, ids, weights));
            self.program.AddSend(*self.last_send, outputs_only);
          },
          "layer"_a, "hidden"_a.noconvert(), "ids"_a.noconvert(), "weights"_a.noconvert(),
          "outputs_only"_a)
      .def(
          "add_receive",
          [](PyProgram& self, Rows<float> sums) {
            Require(self.last_send.has_value(), "nothing has been sent");
            self.program.AddReceive(SumsFrom(sums, *self.last_send));
            self.arrays.append(sums);
          },
          "sums"_a.noconvert())
      .def("run", Run);
  module.def("run_in_turns", RunBoth);
}

}  // namespace moesplit
