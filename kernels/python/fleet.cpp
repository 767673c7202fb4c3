// Bindings for the attention service's side of Exchange.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "fleet/dispatcher.h"
#include "python/arrays.h"
#include "python/net.h"
#include "python/support.h"

namespace moesplit {
namespace {

using namespace nb::literals;

// A thin call is carried natively. Any other goes through the subclass's `call`.
class PyLink : public Link {
 public:
  using Link::Link;

  void UseStream(std::shared_ptr<PyConnection> connection, std::shared_ptr<Stream> stream) {
    connection_ = std::move(connection);
    stream_ = std::move(stream);
  }

 protected:
  void SendMessage(std::span<const ByteSpan> parts) override {
    if (connection_) return connection_->SendMessage(*stream_, parts);
    InPython([&] { MethodOf(this, "call").attr("send")(Joined(parts)); });
  }

  ByteSpan ReceiveMessage() override {
    if (connection_) {
      if (const auto message = connection_->ReceiveMessage(*stream_)) return *message;
    }
    return InPython([&] {  // which, for a thin call that has ended, raises its status
      message_ = nb::cast<nb::bytes>(MethodOf(this, "call").attr("receive")());
      return ByteSpan(static_cast<const std::byte*>(message_.data()), message_.size());
    });
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Stream> stream_;
  nb::bytes message_;
};

class PyRoutes : public Routes {
 public:
  using Routes::Routes;

 protected:
  Table MakeTable(int layer) override {
    return InPython([&] { return nb::cast<Table>(MethodOf(this, "make_table")(layer)); });
  }
};

class PyDispatcher : public Dispatcher {
 public:
  using Dispatcher::Dispatcher;

 protected:
  void Reroute() override {
    InPython([&] { MethodOf(this, "reroute")(); });
  }
};

void TranslateErrors(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* name, const std::exception& error) {
    const nb::object type = nb::module_::import_("moesplit.errors").attr(name);
    PyErr_SetObject(type.ptr(), Decoded(error.what()).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Uncovered& error) {
    raise("Uncovered", error);
  } catch (const NodesFailing& error) {
    raise("Unavailable", error);
  }
}

void BindLinks(nb::module_& module) {
  nb::class_<Timings>(module, "Timings")
      .def(nb::init<>())
      .def_prop_ro("exchanges", [](const Timings& self) { return self.exchanges.load(); })
      .def_prop_ro("compute_ns", [](const Timings& self) { return self.compute_ns.load(); })
      .def_prop_ro("cost", [](const Timings& self) { return self.cost.load(); })
      .def_prop_ro("recent", &Timings::Recent);

  nb::class_<Link>(module, "BaseLink")
      .def_ro("compact", &Link::compact)
      .def_prop_ro("problem",
                   [](const Link& self) {
                     const auto problem = self.problem();
                     return problem ? nb::object(Decoded(*problem)) : nb::none();
                   })
      .def_prop_ro("waited_s", &Link::WaitedSeconds)
      .def_prop_ro("blocked_s", &Link::BlockedSeconds)
      .def("mark_broken", &Link::Break)
      .def("await_unused", &Link::AwaitUnused, WithoutGil());
  nb::class_<PyLink, Link>(module, "Link")
      .def(nb::init<bool, std::shared_ptr<Timings>>())
      .def("use_stream", &PyLink::UseStream);
}

void BindDispatcher(nb::module_& module) {
  using Links = std::vector<std::shared_ptr<Link>>;
  nb::class_<Table>(module, "Table")
      .def(nb::init<Links, std::vector<double>, std::vector<std::vector<int>>>());
  nb::class_<PyRoutes>(module, "Routes")
      .def(nb::init<std::optional<std::string>, Links>(), "problem"_a.none(), "strips"_a)
      .def_ro("problem", &PyRoutes::problem)
      .def_ro("strips", &PyRoutes::strips);

  nb::class_<PyPending>(module, "Pending")
      .def(
          "receive",
          [](PyPending& self, Rows<float> sums) {
            Require(self.pending != nullptr, "this exchange has been received already");
            float* to = SumsFrom(sums, self.routed);
            const std::unique_ptr<Pending> pending = std::move(self.pending);
            const Unlocked unlocked;
            pending->Receive(to);
          },
          "sums"_a.noconvert());

  nb::class_<PyDispatcher, Exchanger>(module, "Dispatcher")
      .def("__init__",
           [](PyDispatcher* self, std::shared_ptr<PyRoutes> routes, size_t piece_bytes,
              int enough_tokens) { new (self) PyDispatcher(routes, {piece_bytes, enough_tokens}); })
      .def_prop_rw(
          "routes",
          [](const PyDispatcher& self) {
            return std::static_pointer_cast<PyRoutes>(self.routes());
          },
          [](PyDispatcher& self, std::shared_ptr<PyRoutes> routes) { self.set_routes(routes); })
      .def_prop_ro("exchanges", [](const PyDispatcher& self) { return self.exchanges.load(); })
      .def("set_gathers", &PyDispatcher::set_gathers)
      .def("spent_ns",
           [](const PyDispatcher& self) {
             return std::pair(self.experts_ns.load(), self.hop_ns.load());
           })
      .def("send", SendFromPython<PyDispatcher>, "layer"_a, "hidden"_a.noconvert(),
           "ids"_a.noconvert(), "weights"_a.noconvert());
}

}  // namespace

void BindFleet(nb::module_& module) {
  nb::register_exception_translator(TranslateErrors);
  BindLinks(module);
  BindDispatcher(module);
}

}  // namespace moesplit
