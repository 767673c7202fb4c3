// Launches and awaits CUDA graphs through the driver, which is found at run time. Nothing of CUDA
// is needed to build this.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "loop/segment.h"

namespace moesplit {

// One stream of the context that is current where this is made. Any thread may then use it.
// A failure throws std::runtime_error, or std::bad_alloc if the device is out of memory.
class CudaStream {
 public:
  // `library` is for dlopen, and `handle` is a CUstream.
  CudaStream(const std::string& library, uintptr_t handle);

  // `graph` is a CUgraphExec.
  void Launch(uintptr_t graph) const;
  void Wait() const;

 private:
  template <class Function>
  void Find(const char* name, Function*& function) const;
  void Check(int result, const char* call) const;
  void EnterContext() const;

  void* library_;
  void* stream_;
  void* context_ = nullptr;
  int (*get_error_name_)(int result, const char** name);
  int (*get_context_)(void** context);
  int (*set_context_)(void* context);
  int (*launch_graph_)(void* graph, void* stream);
  int (*synchronize_)(void* stream);
};

class CudaSegment : public Segment {
 public:
  // The graph stays its maker's, and must outlive this.
  CudaSegment(std::shared_ptr<CudaStream> stream, uintptr_t graph)
      : stream_(std::move(stream)), graph_(graph) {}

  void Launch() override { stream_->Launch(graph_); }
  void Wait() override { stream_->Wait(); }

 private:
  std::shared_ptr<CudaStream> stream_;
  uintptr_t graph_;
};

}  // namespace moesplit
