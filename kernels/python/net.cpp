// Bindings for the thin end and for a node's side of Exchange.
#include "python/net.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "net/messages.h"
#include "net/responder.h"

namespace moesplit {

void PyConnection::OnFrame(const Frame& frame) {
  InPython([&] {
    MethodOf(this, "on_frame")(frame.kind, frame.flags, frame.stream_id, CopyOf(frame.payload));
  });
}

void PyConnection::Charge(int64_t bytes) {
  InPython([&] { MethodOf(this, "charge")(bytes); });
}

nb::bytes Joined(std::span<const ByteSpan> parts) {
  size_t size = 0;
  for (const ByteSpan part : parts) size += part.size();
  auto joined = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!joined.is_valid()) throw nb::python_error();
  auto* to = reinterpret_cast<std::byte*>(PyBytes_AsString(joined.ptr()));
  for (const ByteSpan part : parts) to = std::ranges::copy(part, to).out;
  return joined;
}

namespace {

// It must not be kept beyond the call that it is passed to.
nb::object ViewOf(ByteSpan bytes, int access) {
  char* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
  return nb::steal(PyMemoryView_FromMemory(data, bytes.size(), access));
}

// With `in_python`, the subclass moves the bytes, as it must for TLS.
class PyTransport : public Transport {
 public:
  PyTransport(int descriptor, bool in_python) : Transport(descriptor), in_python_(in_python) {}

  size_t Send(std::span<const ByteSpan> parts) override {
    if (!in_python_) return Transport::Send(parts);
    return InPython([&] {
      nb::list views;
      for (const ByteSpan part : parts) {
        if (!part.empty()) views.append(ViewOf(part, PyBUF_READ));
      }
      return nb::cast<size_t>(MethodOf(this, "send")(views));
    });
  }

  size_t Receive(std::span<std::byte> into, bool whole) override {
    if (!in_python_) return Transport::Receive(into, whole);
    return InPython(
        [&] { return nb::cast<size_t>(MethodOf(this, "receive")(ViewOf(into, PyBUF_WRITE))); });
  }

  bool AwaitRoom() override {
    if (!in_python_) return Transport::AwaitRoom();
    return InPython([&] { return nb::cast<bool>(MethodOf(this, "await_room")()); });
  }

 protected:
  void OnSignal() override { HandleSignals(); }

 private:
  bool in_python_;
};

class PyResponder : public Responder {
 public:
  using Responder::Responder;

 protected:
  void Charge(int64_t bytes) override {
    InPython([&] { MethodOf(this, "charge")(bytes); });
  }

  void OnFirstAnswer() override {
    InPython([&] { MethodOf(this, "on_first_answer")(); });
  }

  std::optional<std::string> FileProblem() override {
    return InPython(
        [&] { return nb::cast<std::optional<std::string>>(MethodOf(this, "file_problem")()); });
  }
};

void TranslateErrors(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* name, auto... arguments) {
    const nb::object type = nb::module_::import_("moesplit.net.http2.errors").attr(name);
    PyErr_SetObject(type.ptr(), type(arguments...).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonNetworkError& error) {
    error.original.restore();
  } catch (const ProtocolError& error) {
    raise("ProtocolError", error.what(), static_cast<int>(error.code));
  } catch (const CallError& error) {
    raise("CallError", static_cast<int>(error.status), error.what());
  } catch (const DeadlinePassed& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  } catch (const NetworkError& error) {
    PyErr_SetString(PyExc_ConnectionError, error.what());
  }
}

void BindConnection(nb::module_& module) {
  module.attr("FRAME_BYTES") = Connection::kFrameBytes;
  nb::class_<PyTransport>(module, "Transport")
      .def(nb::init<int, bool>())
      .def("wait", &PyTransport::Wait, WithoutGil())
      .def("set_deadline", &PyTransport::SetDeadline, nb::arg("seconds_from_now").none())
      .def("detach", &PyTransport::Detach);

  nb::class_<Stream>(module, "Stream")
      .def(nb::init<uint32_t, int64_t>())
      .def_ro("id", &Stream::id)
      .def_rw("send_window", &Stream::send_window)
      .def_rw("ended", &Stream::ended)
      .def_rw("reset", &Stream::reset);

  nb::class_<PyConnection>(module, "Connection")
      .def("__init__",
           [](PyConnection* self, std::shared_ptr<PyTransport> transport, size_t max_message_bytes,
              nb::bytes preface) {
             new (self)
                 PyConnection(transport, max_message_bytes, {preface.c_str(), preface.size()});
           })
      .def_rw("send_window", &PyConnection::send_window)
      .def_rw("peer_frame_bytes", &PyConnection::peer_frame_bytes)
      .def_rw("in_header_block", &PyConnection::in_header_block)
      .def_rw("last_stream_id", &PyConnection::last_stream_id)
      .def_prop_ro("data_bytes", &PyConnection::data_bytes)
      .def_prop_ro("own_window", &PyConnection::own_window)
      .def("idle_s", &PyConnection::IdleSeconds)
      .def("select", &PyConnection::Select)
      .def("release", &PyConnection::Release)
      .def("queue_bytes",
           [](PyConnection& self, nb::handle bytes) { self.QueueBytes(Buffer(bytes).bytes()); })
      .def("queue_frame",
           [](PyConnection& self, int kind, int flags, uint32_t stream_id, nb::handle payload) {
             self.QueueFrame({kind, flags, stream_id, Buffer(payload).bytes()});
           })
      .def("send_last",
           [](PyConnection& self, int kind, nb::handle payload) {
             self.SendLast({kind, 0, 0, Buffer(payload).bytes()});
           })
      .def("flush", &PyConnection::Flush, WithoutGil())
      .def("poll", &PyConnection::Poll, WithoutGil())
      .def("await_message", &PyConnection::AwaitMessage, WithoutGil())
      .def("send_message",
           [](PyConnection& self, Stream& stream, nb::handle message) {
             const Buffer buffer(message);
             const ByteSpan parts[] = {buffer.bytes()};
             const Unlocked unlocked;
             self.SendMessage(stream, parts);
           })
      .def("receive_message", [](PyConnection& self, Stream& stream) -> nb::object {
        const auto message = (Unlocked(), self.ReceiveMessage(stream));
        return message ? nb::object(CopyOf(*message)) : nb::none();
      });
}

void BindMessages(nb::module_& module) {
  module.def("encode_request", [](uint32_t layer, uint32_t top_k, nb::handle ids,
                                  nb::handle weights, nb::handle hidden) {
    const Buffer h(hidden), i(ids), w(weights);
    return Joined(Encoded(ExpertRequest{layer, top_k, h.bytes(), i.bytes(), w.bytes()}).parts());
  });
  module.def("decode_response", [](nb::handle message, size_t sum_bytes) {
    const Buffer buffer(message);
    const ExchangeResponse response = DecodeResponse(buffer.bytes(), sum_bytes);
    nb::object error = nb::none();
    if (response.error) {
      error = nb::make_tuple(response.error->kind, Decoded(response.error->message));
    }
    return nb::make_tuple(error, CopyOf(response.sums));
  });

  nb::class_<PyResponder>(module, "Responder")
      .def(nb::init<std::shared_ptr<Experts>>())
      .def("respond",
           [](PyResponder& self, nb::handle message) {
             const Buffer buffer(message);
             const ExchangeResponse response = (Unlocked(), self.Respond(buffer.bytes()));
             return Joined(Encoded(response).parts());
           })
      .def(
          "serve",
          [](PyResponder& self, PyConnection& connection, Stream& stream) {
            self.Serve(connection, stream);
          },
          WithoutGil());
}

}  // namespace

void BindNet(nb::module_& module) {
  nb::register_exception_translator(TranslateErrors);
  BindConnection(module);
  BindMessages(module);
}

}  // namespace moesplit
