// A stretch of a step between two exchanges: C++ ops on the CPU, or a CUDA graph.
#pragma once

namespace moesplit {

class Segment {
 public:
  virtual ~Segment() = default;
  // It may return before the work is done.
  virtual void Launch() = 0;
  // Returns when all that was launched on its device is done.
  virtual void Wait() {}
};

}  // namespace moesplit
