// What all bindings share: the GIL, buffers, and calls back into Python.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cstddef>
#include <exception>
#include <span>
#include <string>

#include "net/errors.h"

namespace moesplit {

namespace nb = nanobind;

// Python ends a daemon thread that wants the GIL during shutdown by unwinding its stack, which in a
// destructor aborts the process. Such a thread sleeps here until the exit instead.
template <class Body>
auto SurvivingShutdown(const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    for (;;) pause();
  }
}

// Releases the GIL.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    SurvivingShutdown([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};
using WithoutGil = nb::call_guard<Unlocked>;

// Takes the GIL, whether or not this thread has it.
class Locked {
 public:
  Locked() : state_(SurvivingShutdown(PyGILState_Ensure)) {}
  Locked(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// An OSError on its way through native code, which takes it for one of its own.
struct PythonNetworkError : NetworkError {
  explicit PythonNetworkError(const nb::python_error& error)
      : NetworkError(nb::str(error.value()).c_str()), original(error) {}

  mutable nb::python_error original;
};

// Runs Python from native code. Everything that is not the steady state goes through here.
template <class Body>
auto InPython(const Body& body) {
  const Locked locked;
  try {
    return SurvivingShutdown(body);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_OSError)) throw PythonNetworkError(error);
    throw;
  }
}

// Runs the handlers of signals that have come, if this is the main thread.
inline void HandleSignals() {
  InPython([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

// A method of the Python subclass that `self` is the native part of.
template <class T>
nb::object MethodOf(const T* self, const char* name) {
  return nb::find(self).attr(name);
}

// For text that may have come from a peer.
inline nb::str Decoded(const std::string& text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

inline nb::bytes CopyOf(std::span<const std::byte> bytes) {
  return nb::bytes(static_cast<const void*>(bytes.data()), bytes.size());
}

// The bytes of any contiguous Python buffer. Far cheaper than nb::ndarray.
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

  template <class T>
  std::span<const T> as() const {
    return {static_cast<const T*>(view_.buf), view_.len / sizeof(T)};
  }

 private:
  Py_buffer view_;
};

void BindNet(nb::module_& module);
void BindGraph(nb::module_& module);
void BindLoop(nb::module_& module);
void BindFleet(nb::module_& module);

}  // namespace moesplit
