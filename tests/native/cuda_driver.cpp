// A stand-in for libcuda, with the signatures and results that cuda.h gives.
//
// A graph is a function without arguments. As on a GPU, a launch only queues it, and here it runs
// as late as it may: when its stream is synchronised.
#include <cstdint>
#include <string>
#include <vector>

namespace {

enum Result { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kInvalidHandle = 400 };

void* const kContext = reinterpret_cast<void*>(0xC0);
void* const kStream = reinterpret_cast<void*>(0x57);

thread_local void* current = nullptr;
std::vector<void (*)()> queued;
std::string calls;
int next_failure = kSuccess;

int Check(char call, void* stream) {
  calls += call;
  if (current != kContext) return kInvalidContext;
  if (stream != kStream) return kInvalidHandle;
  const int failure = next_failure;
  next_failure = kSuccess;
  return failure;
}

}  // namespace

extern "C" {

int cuGetErrorName(int result, const char** name) {
  *name = result == kInvalidContext  ? "CUDA_ERROR_INVALID_CONTEXT"
          : result == kInvalidHandle ? "CUDA_ERROR_INVALID_HANDLE"
          : result == 700            ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                     : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

int cuCtxGetCurrent(void** context) {
  *context = current;
  return kSuccess;
}

int cuCtxSetCurrent(void* context) {
  calls += 'C';
  current = context;
  return kSuccess;
}

int cuGraphLaunch(void* graph, void* stream) {
  const int result = Check('L', stream);
  if (result == kSuccess) queued.push_back(reinterpret_cast<void (*)()>(graph));
  return result;
}

int cuStreamSynchronize(void* stream) {
  const int result = Check('W', stream);
  if (result != kSuccess) return result;
  for (const auto graph : queued) graph();
  queued.clear();
  return kSuccess;
}

// For the test: a letter for each call since it last asked.
const char* take_calls() {
  static std::string taken;
  taken.swap(calls);
  calls.clear();
  return taken.c_str();
}

void fail_next(int result) { next_failure = result; }
}
