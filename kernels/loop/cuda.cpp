#include "loop/cuda.h"

#include <dlfcn.h>

#include <new>
#include <stdexcept>

#include "runtime/check.h"

namespace moesplit {
namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2;  // of CUresult

}  // namespace

// The library is never closed: torch has it open too.
CudaStream::CudaStream(const std::string& library, uintptr_t handle)
    : library_(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)),
      stream_(reinterpret_cast<void*>(handle)) {
  if (!library_) throw std::runtime_error(Text("cannot load the CUDA driver: ", dlerror()));
  Find("cuGetErrorName", get_error_name_);
  Find("cuCtxGetCurrent", get_context_);
  Find("cuCtxSetCurrent", set_context_);
  Find("cuGraphLaunch", launch_graph_);
  Find("cuStreamSynchronize", synchronize_);
  Check(get_context_(&context_), "cuCtxGetCurrent");
  if (!context_) throw std::runtime_error("this thread has no CUDA context");
}

void CudaStream::Launch(uintptr_t graph) const {
  EnterContext();
  Check(launch_graph_(reinterpret_cast<void*>(graph), stream_), "cuGraphLaunch");
}

void CudaStream::Wait() const {
  EnterContext();
  Check(synchronize_(stream_), "cuStreamSynchronize");
}

template <class Function>
void CudaStream::Find(const char* name, Function*& function) const {
  function = reinterpret_cast<Function*>(dlsym(library_, name));
  if (!function) throw std::runtime_error(Text("the CUDA driver lacks ", name));
}

void CudaStream::Check(int result, const char* call) const {
  if (result == kSuccess) return;
  if (result == kOutOfMemory) throw std::bad_alloc();
  const char* name = nullptr;
  get_error_name_(result, &name);
  throw std::runtime_error(Text(call, " failed: ", name ? name : "error", " (", result, ")"));
}

// Unlike CUDA's runtime, the driver gives a new thread no context by itself.
void CudaStream::EnterContext() const {
  void* current = nullptr;
  Check(get_context_(&current), "cuCtxGetCurrent");
  if (current != context_) Check(set_context_(context_), "cuCtxSetCurrent");
}

}  // namespace moesplit
